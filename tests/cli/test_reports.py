"""The commands `check`, `compare` and `summary`, and how every report shows a layer's name."""

import html
import json
import subprocess
import sys

import jax.numpy as jnp
import pytest

import funnet as fn
from funnet.cli import main

SOURCE = """
import jax.numpy as jnp
import funnet as fn

print("loading")
good = fn.dense(3) >> fn.tanh()
bad = fn.connect(head=fn.activation(jnp.cos, jnp.sin, name="[bold]cos"))
nan = fn.activation(jnp.log, lambda x: 1 / x)
broken = fn.relu().replace(forward=lambda *_: 1 / 0)
number = 3

def make():
    return good
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "nets.py").write_text(SOURCE)
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(arguments):
        with pytest.raises(SystemExit) as caught:
            sys.exit(main(arguments.split()))
        return caught.value.code, *capsys.readouterr()

    yield run
    sys.modules.pop("nets", None)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("model", ["nets:good", "nets:make", "nets.py:good"])
def test_check_passes_a_users_network(run, model):
    assert run(f"check {model} --input-shape 4,5")[:2] == (0, "No fault in 3 layers.\n")


@pytest.mark.slow
def test_check_exits_with_one_on_a_fault_in_a_pipe(run):
    command = [sys.executable, "-m", "funnet", "check", "nets:bad", "--input-shape", "(4, 5)"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stdout.startswith("FAULT in layer head ([bold]cos): dx: the sign is flipped\n")


def test_check_as_json(run):
    status, out, _ = run("check nets:bad --input-shape 4x5 --json --dtype float64")
    report = strict(out)
    [fault] = report["faults"]
    assert (status, report["ok"], fault["path"], fault["name"], fault["kind"]) == (
        1,
        False,
        "head",
        "[bold]cos",
        "sign",
    )
    assert fault["found"] == pytest.approx(-fault["expected"])
    assert strict(run("check nets:nan --input-shape 4,5 --json")[1])["faults"][0]["found"] == "nan"


def test_summary_and_compare_as_json(run):
    summary = strict(run("summary paper-cnn --json")[1])
    assert summary["weights"] == 1_669_002
    assert summary["rows"][1]["output"] == {"shape": [128, 24, 24, 32], "dtype": "float32"}
    status, out, _ = run("compare nets:good --input-shape 4,5 --json")
    assert (status, [row["hand"]["kept_bytes"] for row in strict(out)["rows"]]) == (0, [128, 80, 48])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("check vgg", "there is no model 'vgg'"),
        ("check nets:good", "needs --input-shape"),
        ("check nets:good --input-shape 4,five", "such as 8,28,28,1"),
        ("check nets: --input-shape 4,5", "must be module:attribute"),
        ("check absent:net --input-shape 4,5", "No module named 'absent'"),
        ("check exits:net --input-shape 4,5", "importing exits failed: SystemExit"),
        ("check nets:broken --input-shape 4,5", "ZeroDivisionError"),
        ("compare nets:god --input-shape 4,5", "nets has no 'god'; its layers are good, bad"),
        ("summary nets:number --input-shape 4,5", "must be a Layer"),
        ("summary cnn --input-shape 28,28", "layer features/0 (conv2d)"),
    ],
)
def test_bad_input_is_one_line_and_not_a_fault(run, arguments, cause):
    status, out, err = run(arguments)
    [line] = err.removeprefix("loading\n").splitlines()
    assert (status, out) == (2, "")
    assert cause in line


@pytest.mark.parametrize(
    "make",
    [
        fn.check,
        fn.summary,
        lambda net, x: fn.compare(net, x, rounds=1),
        lambda net, x: fn.probe(net, (), x, x),
    ],
    ids=["check", "summary", "compare", "probe"],
)
def test_a_name_is_text_in_terminals_and_notebooks(make):
    report = make(fn.activation(jnp.log, jnp.sin, name="[/red]<b>:smile:\x1b[2J"), -jnp.ones((2, 2)))
    assert "[/red]<b>:smile:\\x1b[2J" in repr(report)
    assert "\x1b" not in repr(report)
    inside = report._repr_html_().partition(">")[2].removesuffix("</pre>")
    assert "<" not in inside
    assert html.unescape(inside) == repr(report)
