#!/usr/bin/env bash
# Install funnet in a clean environment outside the checkout, and train there.
# Usage: scripts/try_install.sh /path/to/funnet.whl, or scripts/try_install.sh "git+file://$PWD"
# A second argument is a source to install after that, with no compiler.
set -euo pipefail
source=${1:?give the absolute path of a wheel, or a git URL}
course=$(cd "$(dirname "$0")/../docs/course" && pwd)
room=$(mktemp -d)
trap 'rm -rf "$room"' EXIT
cd "$room"
unset PYTHONPATH FUNNET_DATA

"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --no-compile "$source"
env/bin/funnet --version
env/bin/python - <<'PYTHON'
from importlib.metadata import files

names = {file.name for file in files("funnet")}
assert {"LICENSE", "LICENSE.md", "py.typed"} <= names, "a licence or py.typed is missing"
PYTHON
env/bin/funnet train --epochs 1 --save digits.safetensors | tee output
grep -q '^Kernels: native' output
grep -Eq '^Test accuracy: 9[0-9]\.' output
env/bin/python -c 'from PIL import Image, ImageDraw
one = Image.new("L", (90, 90), 255)
ImageDraw.Draw(one).line((50, 15, 42, 75), 0, 6)
one.save("one.png")'
env/bin/funnet predict digits.safetensors one.png | tee output
grep -q $'^one.png\t1\t' output

if [ -n "${2:-}" ]; then
  CXX=/no/compiler env/bin/pip install --quiet --no-compile --no-cache-dir --force-reinstall --no-deps "$2"
  env/bin/funnet train --model paper-mlp | tee output
  grep -q '^Kernels: XLA.* were not built' output
  grep -q '^Test accuracy: ' output

  # A class's notebook installs funnet by itself, from the wheel that the page for teachers builds.
  env/bin/pip uninstall --quiet --yes funnet
  env/bin/pip install --quiet --no-compile ipykernel matplotlib nbclient
  CXX=/no/compiler env/bin/pip wheel --quiet "$2" --no-deps --wheel-dir handout --config-settings wheel.cmake=false
  cp "$course/1-derivatives.ipynb" handout
  PATH="$room/env/bin:$PATH" jupyter execute --allow-errors --inplace handout/1-derivatives.ipynb
  grep -q 'it is not written yet (exercise 1.1)' handout/1-derivatives.ipynb
fi
