"""Build the manual in `build/site`: the pages of `docs`, a page for each example, and the notebooks."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

from course import LESSONS, notebook

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "build" / "manual"


def add_examples():
    """The manual links to `../examples/*.py`, which is outside the site, so each of those becomes a page."""
    for page in PAGES.rglob("*.md"):
        text = page.read_text("utf-8")
        page.write_text(re.sub(r"\.\./(examples/[\w/]+\.py)\)", r"\1.md)", text), "utf-8")
    for path in ROOT.glob("examples/**/*.py"):
        name = path.relative_to(ROOT).as_posix()
        page = PAGES / f"{name}.md"
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(f"# `{name}`\n\n````python\n{path.read_text('utf-8')}````\n", "utf-8")


def add_notebooks():
    """Put each lesson's notebook beside its page, with a link below the page's title."""
    for lesson in LESSONS:
        page, name = PAGES / "course" / lesson.name, f"{lesson.stem}.ipynb"
        nbformat.write(notebook(lesson), page.with_name(name))
        title, rest = page.read_text("utf-8").split("\n", 1)
        page.write_text(
            f"{title}\n\n[Download this lesson as a notebook]({name}){{download}}\n{rest}", "utf-8"
        )


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    add_examples()
    add_notebooks()
    sys.exit(subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT))
