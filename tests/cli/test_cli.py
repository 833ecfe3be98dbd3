"""The `funnet` command."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import funnet as fn
from funnet.cli import main
from support import assert_same, idx, write_digits


def final_accuracy(output):
    return float(re.fullmatch(r"Test accuracy: (\d+\.\d\d)%", output.splitlines()[-1])[1])


@pytest.mark.long
def test_the_installed_command_trains_on_the_sample_and_saves_a_usable_model(tmp_path):
    command = [Path(sys.executable).with_name("funnet"), "train", "--save", "model.safetensors"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "sample of MNIST; 10,000 training and 2,000 test" in result.stdout
    assert "431,754 weights" in result.stdout
    assert "epoch 1/" in result.stderr
    assert final_accuracy(result.stdout) >= 97

    net, weights = fn.models.restore(tmp_path / "model.safetensors")
    x, labels = fn.datasets.mnist_sample()[1]
    again = np.mean(fn.predict(net, weights, x).argmax(1) == labels)
    assert again == fn.load_metadata(tmp_path / "model.safetensors")["test_accuracy"]
    assert 100 * again == pytest.approx(final_accuracy(result.stdout))


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "least"), [("cnn --epochs 2", 99.2), ("paper-mlp", 89.5), ("paper-cnn", 97)]
)
def test_accuracy_on_the_full_set(full_mnist, capsys, options, least):
    assert main(["train", "--data", "mnist", "--model", *options.split()]) == 0
    output = capsys.readouterr().out
    assert "60,000 training and 10,000 test" in output
    assert final_accuracy(output) >= least


@pytest.mark.slow
def test_options_decide_the_run(tmp_path, capsys):
    folder, file = write_digits(tmp_path / "digits", size=(9, 7)), tmp_path / "model"

    def kernel(*options):
        assert (
            main(["train", "--data", str(folder), "--model", "paper-mlp", "--save", str(file), *options]) == 0
        )
        return np.asarray(fn.models.restore(file)[1][1]["kernel"]).tobytes()

    assert kernel() == kernel("--seed", "0")
    assert len({kernel(), kernel("--seed", "1"), kernel("--batch-size", "5"), kernel("--epochs", "2")}) == 4
    assert "epoch 2/2" in capsys.readouterr().err
    expected = {"model": "paper-mlp", "input_shape": [9, 7, 1], "epochs": 2, "batch_size": 128, "seed": 0}
    assert fn.load_metadata(file).items() >= expected.items()


@pytest.mark.slow
def test_a_run_of_one_step(tmp_path, capsys):
    assert main(["train", "--data", str(write_digits(tmp_path)), "--epochs", "1"]) == 0
    assert 0 <= final_accuracy(capsys.readouterr().out) <= 100


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("train --epochs 0", "--epochs: must be a whole number"),
        ("train --batch-size many", "--batch-size: must be a whole number"),
        ("train --seed -1", "--seed: must be a whole number"),
        ("train --model vgg", "invalid choice"),
        ("train --data absent", "absent does not exist"),
        ("train --data mnist", "could not download"),
        ("train --save absent/model", "there is no folder"),
        ("train --save absent/", "name a file"),
        ("train --plot curves.txt", "--plot must name a .png"),
        ("train --save a.png --plot a.png", "--plot would overwrite a.png"),
        ("train --label kind", "are for a table"),
        ("train --model table-mlp", "is not for images"),
        ("train --data tiny/t10k-images-idx3-ubyte.gz", "give the folder"),
        ("train --checkpoints tiny/t10k-images-idx3-ubyte.gz", "checkpoints need a folder"),
        ("predict absent a.png", "there is no file absent"),
        ("train --data tiny", "layer features/0 (conv2d): the window spans (5, 5)"),
        ("train --data empty", "is empty"),
        ("train --data unequal", "unequal numbers of examples and labels"),
        ("train --data letters", "test labels of letters, the label 25 is out of range"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_one_line_before_any_training(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FUNNET_DATA", raising=False)
    write_digits(tmp_path / "tiny", size=(4, 4))
    write_digits(tmp_path / "empty", train=0)
    for name, labels in ("unequal", [1, 2]), ("letters", [1, 2, 25, 3, 4]):
        (write_digits(tmp_path / name) / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(labels))
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(arguments.split()))
    [line] = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2
    assert line.startswith("funnet: error: ")
    assert cause in line


@pytest.mark.slow
def test_the_process_exits_non_zero_without_a_traceback(tmp_path):
    command = [sys.executable, "-m", "funnet", "train", "--data", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


@pytest.mark.slow
def test_the_automatic_twin_trains_to_the_same_weights(tmp_path, capsys, monkeypatch):
    twins, automatic = [], fn.automatic
    monkeypatch.setattr(fn, "automatic", lambda net: twins.append(net) or automatic(net))
    for backward in "hand", "auto":
        options = ["--model", "paper-cnn", "--backward", backward, "--save", str(tmp_path / backward)]
        assert main(["train", "--data", str(write_digits(tmp_path / "digits", size=(12, 12))), *options]) == 0
    assert len(twins) == capsys.readouterr().out.count("backward by autodiff") == 1
    assert_same(*(fn.models.restore(tmp_path / backward)[1] for backward in ("hand", "auto")), 1e-6)
