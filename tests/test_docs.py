"""The README and the manual: their code runs and prints what they show, and they leave nothing out."""

import inspect
import re
import shlex
import tomllib

import jax
import jax.numpy as jnp
import pytest

import funnet as fn
from funnet.cli import command_line
from support import ROOT, flax_nnx
from test_public import RECORDS

MANUAL = {path.relative_to(ROOT / "docs").as_posix(): path for path in sorted(ROOT.glob("docs/**/*.md"))}
PAGES = {"README.md": ROOT / "README.md", "CHANGELOG.md": ROOT / "CHANGELOG.md", **MANUAL}


def text(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


MARKS = {"contract.md": (), "derivations.md": (), "README.md": pytest.mark.long, "index.md": pytest.mark.long}
# The lessons are run by test_course.py.
WITH_CODE = [page for page in PAGES if blocks(page, "python") and not re.match(r"course/\d", page)]


@pytest.mark.parametrize("page", [pytest.param(p, marks=MARKS.get(p, pytest.mark.slow)) for p in WITH_CODE])
def test_the_code_on_a_page_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    """A block that needs NNX or PyTorch runs last, so that the others run even if it is skipped."""
    monkeypatch.chdir(tmp_path)
    weights = fn.models.build("paper-mlp").init(jax.random.key(0), jnp.zeros((1, 28, 28, 1)))
    fn.save("digits.safetensors", weights, {"model": "paper-mlp", "input_shape": [28, 28, 1]})
    names = {}
    found = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", text(page), re.DOTALL)
    for code, shown in sorted(
        found, key=lambda block: "import nnx" in block[0] or "import torch" in block[0]
    ):
        if "import nnx" in code:
            flax_nnx()
        if "import torch" in code:
            pytest.importorskip("torch")
        with jax.numpy_rank_promotion("allow"):
            exec(compile(code, page, "exec"), names)
        assert shown in capsys.readouterr().out
    assert "fn" in names


def test_each_command_that_is_shown_exists():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("funnet ")]
    assert commands and all(command_line().parse_args(command).run for command in commands)
    targets = {target for page in PAGES for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", text(page))}
    assert targets == set(re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split())


def test_each_script_that_is_named_exists():
    scripts = {
        script
        for page in PAGES
        for script in re.findall(r"((?:bench|scripts|tests)/[a-z_/]+\.py)", text(page))
    }
    assert len(scripts) > 10 and [script for script in scripts if not (ROOT / script).exists()] == []


def test_only_the_programs_that_must_run_without_funnet_escape_that_test():
    """test_export.py runs those."""
    assert [page for page in PAGES if blocks(page, "py")] == ["export.md"]


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def leads_somewhere(file, anchor):
        target = PAGES[page].parent / file if file else PAGES[page]
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", prose(target))
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(PAGES[page]))
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_manual_is_short():
    assert sum(len(text(page).split()) for page in PAGES if not page.startswith("course/")) <= 36_000


def test_the_menu_lists_every_page_once():
    menu = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    assert sorted(jax.tree.leaves(menu)) == sorted(MANUAL)


def test_every_layer_is_derived():
    functions = {name: getattr(fn, name) for name in fn.__all__ if inspect.isfunction(getattr(fn, name))}
    layers = {name for name, function in functions.items() if function.__annotations__["return"] is fn.Layer}
    named = set(re.findall(r"`(\w+)", text("derivations.md")))
    assert layers - named == {"automatic", "guarded", "lift", "native", "rewrite", "swap_backward", "tap"}


def test_the_reference_has_every_public_name_and_no_other():
    reference = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md"))
    operators = {f"funnet.graph.{name}" for name in re.findall(r"`(\w+)\(", reference)}
    public = {
        f"{module.__name__}.{name}"
        for module in (fn, fn.validation, fn.graph, fn.datasets, fn.models)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    records = {f"{record.__module__}.{record.__name__}" for record in RECORDS}
    assert set(re.findall(r"^::: (.*)", reference, re.MULTILINE)) | operators == public | records
