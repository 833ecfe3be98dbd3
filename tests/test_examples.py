"""The examples run and learn."""

import os
import re
import runpy
from pathlib import Path

import pytest

from support import ROOT

SHOWS = {
    "binary_network": r"true gradient\. Test accuracy: 8.*straight-through\. Test accuracy: 9[4-9]",
    "feedback_alignment": r"(alignment: cosine from -?0\.0\d to 0\.[5-9].*){2}",
    "diffusion": r"Held-out loss: (\d+\.\d, then ){3}[3-5]\d\.",
    "dp_sgd": r"0\.0\. Test accuracy: 9.*1\.0\. Test accuracy: 9.*3\.0\. Test accuracy: 8",
    "gradient_penalty": r"On nudged images: [012]?\d\..*On nudged images: [5-9]\d\.",
    "kfac": r"K-FAC, 160 steps .* loss: 0\.00.*Adam, 160 steps .* loss: 0\.0[4-9]",
    "kolen_pollack": r"from -?0\.0\d to 0\.[89]",
    "mislabelled": r"Of the 200 longest gradients, [7-9]\d% have a changed label",
    "find_a_bug": r"FAULT in layer body/2 .* 8 times too small, which is the batch size.*With sum:\nNo fault",
    "formula_regression": r"SciPy.*Test accuracy",
    "formula_scaling": r"64 inputs, 1 output: forward 3,328, backward 115.*forward 115, backward 3,328",
    "own_layers": r"No fault.*\[\[4 5 6 7 8\]\n \[8 0 2 4 6\]\n \[4 7 0 3 6\]\]",
    "saliency": r"gradient: [1-5]\d%.*guided: [6-9]\d%",
    "shakespeare": r"Held-out loss: 2\.\d\d nats a character\n.{301}",
    "unet": r"by the best threshold: 4\d\..*by the U-Net: [78]\d\..*Pixels right: 9[5-9]",
    "vae": r"Negative ELBO of the test digits: 1[0-5]\d\.",
}
BRIEFLY = {
    "diffusion": "--steps 200",
    "ionosphere": "--epochs 20",
    "sentiment": "--epochs 2",
    "shakespeare": "--steps 60",
    "siamese": "--epochs 1",
    "unet": "--epochs 1",
    "vae": "--epochs 2",
    "vit": "--epochs 2",
}
DATA = {"ionosphere": "ionosphere", "sentiment": "sentiment", "shakespeare": "tinyshakespeare"}


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", DATA)
def test_an_example_says_where_to_get_its_data(name, run, monkeypatch, tmp_path):
    monkeypatch.setenv("FUNNET_DATA", str(tmp_path))
    for args in [], [tmp_path / "absent"]:
        with pytest.raises(
            SystemExit, match=rf"is missing. Get it from .*https://.*FUNNET_DATA/{DATA[name]}"
        ):
            run(name, *args)


@pytest.mark.parametrize(("name", "file"), [("ionosphere", ""), ("sentiment", "/a_labelled.txt")])
def test_an_example_names_a_line_that_it_cannot_read(name, file, run, tmp_path):
    path = Path(f"{tmp_path}/data{file}")
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n1,2,g\n")
    with pytest.raises(SystemExit, match=r"line 2, must be .* but is '1,2,g'"):
        run(name, tmp_path / "data")


@pytest.mark.long
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/[a-z]*.py")), ids=lambda path: path.name)
def test_an_example_learns(script, run, tmp_path):
    if script.stem in DATA and not Path(os.environ.get("FUNNET_DATA", tmp_path), DATA[script.stem]).exists():
        pytest.skip(f"needs $FUNNET_DATA/{DATA[script.stem]}")
    output = run(script.stem, *BRIEFLY.get(script.stem, "").split())
    least = 70 if script.stem == "sentiment" else 80
    assert all(float(accuracy) > least for accuracy in re.findall(r"Test accuracy: (.*)%", output))
    assert re.search(SHOWS.get(script.stem, r"Test accuracy: .*\n\Z"), output, re.DOTALL)
    assert {path.name for path in tmp_path.iterdir()} == {
        p.name for p in ROOT.glob(f"docs/*/{script.stem}.png")
    }
