"""The examples run and learn, and so does the code in the README and the manual."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import funnet as fn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHOWS = {
    "binary_network": r"true gradient\. Test accuracy: 8.*straight-through\. Test accuracy: 9[4-9]",
    "feedback_alignment": r"(alignment: cosine from -?0\.0\d to 0\.[5-9].*){2}",
    "find_a_bug": r"FAULT in layer body/2 .* 8 times too small, which is the batch size.*With sum:\nNo fault",
    "formula_regression": r"SciPy.*Test accuracy",
    "formula_scaling": r"64 inputs, 1 output: forward 3,328, backward 115.*forward 115, backward 3,328",
    "saliency": r"gradient: [1-5]\d%.*guided: [6-9]\d%",
}


def code(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_learns(script, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    assert all(float(accuracy) > 80 for accuracy in re.findall(r"Test accuracy: (.*)%", output))
    assert re.search(SHOWS.get(script.stem, r"Test accuracy: .*\n\Z"), output, re.DOTALL)
    assert {path.name for path in tmp_path.iterdir()} == {
        p.name for p in ROOT.glob(f"docs/*/{script.stem}.png")
    }


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda path: path.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = fn.models.build("paper-mlp").init(jax.random.key(0), jnp.zeros((1, 28, 28, 1)))
    fn.save("digits.safetensors", weights, {"model": "paper-mlp", "input_shape": [28, 28, 1]})
    names = {}
    with jax.numpy_rank_promotion("allow"):
        exec(compile(code(page), str(page), "exec"), names)
    assert any(isinstance(value, fn.Layer) for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
