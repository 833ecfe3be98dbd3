"""Every command whose figures the manual quotes, one after another: `make figures`.

Each command's output goes to a file in `build/figures`. Give words to run only the commands that have one of
them. Run nothing else until the timed commands have ended.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMED = """
bench/speed.py --rounds 7 --out .
bench/per_example.py --rounds 15 --out .
bench/layers.py
bench/twin.py
bench/llama.py --rounds 5
bench/caches.py
bench/early_updates.py
bench/checkers.py
bench/threads.py
bench/scaling.py
bench/tables.py --rows 600000 --forms plain
bench/imports.py
-m funnet train --data sample
-m funnet train --data mnist
-m funnet train --data mnist --model paper-mlp
-m funnet train --data mnist --model paper-cnn
examples/kfac.py
"""
UNTIMED = """
bench/step_memory.py
bench/memory.py
bench/depth.py
bench/shards.py
bench/third_party.py
examples/pretrained/against_pytorch.py
examples/pretrained/finetune.py
examples/feedback_alignment.py
examples/binary_network.py
examples/kolen_pollack.py
examples/gradient_penalty.py
examples/mislabelled.py
examples/dp_sgd.py
examples/ionosphere.py
examples/sentiment.py
examples/siamese.py
examples/vae.py
examples/unet.py
examples/vit.py
examples/shakespeare.py
bench/caches.py mnist
bench/search.py
bench/kills.py --kills 60
"""


def run(command, folder):
    """Run one command in `folder`, and say whether it succeeded."""
    arguments = [str(ROOT / word) if word.endswith(".py") else word for word in command.split()]
    began = time.monotonic()
    with (folder / (re.sub(r"\W+", "-", command).strip("-") + ".txt")).open("w") as log:
        status = subprocess.call([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
    print(f"{'FAILED' if status else 'done'} in {time.monotonic() - began:.0f} s: {command}", flush=True)
    return status == 0


if __name__ == "__main__":
    if not os.environ.get("FUNNET_DATA"):
        sys.exit("set FUNNET_DATA to the folder of the examples' data: see docs/examples.md")
    os.environ["FUNNET_DATA"] = str(Path(os.environ["FUNNET_DATA"]).resolve())
    folder = ROOT / "build" / "figures"
    folder.mkdir(parents=True, exist_ok=True)
    commands = [line for line in (TIMED + UNTIMED).splitlines() if line]
    chosen = [command for command in commands if any(word in command for word in sys.argv[1:] or [""])]
    results = [run(command, folder) for command in chosen]
    sys.exit(0 if all(results) else 1)
