"""Build the manual in `build/site`: the pages of `docs`, a page for each example, and the notebooks."""

import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

from latex2mathml.converter import convert

ROOT = Path(__file__).resolve().parent.parent
PAGES, SITE = ROOT / "build" / "manual", ROOT / "build" / "site"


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


def link_notebooks():
    """Put a link to each lesson's notebook below the title of its page."""
    for notebook in PAGES.glob("course/*.ipynb"):
        page = notebook.with_suffix(".md")
        title, rest = page.read_text("utf-8").split("\n", 1)
        link = f"[Download this lesson as a notebook]({notebook.name}){{download}}"
        page.write_text(f"{title}\n\n{link}\n{rest}", "utf-8")


def typeset(page):
    """Turn a built page's LaTeX into MathML, which a browser shows with no script and no network."""

    def as_mathml(found):
        tag, latex = found[1], html.unescape(found[2])
        mathml = convert(latex, display="block" if tag == "div" else "inline")
        if "\\" in mathml:
            sys.exit(f"{page} has mathematics that cannot be typeset: {latex}")
        return f'<{tag} class="math">{mathml}</{tag}>'

    marked = r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>'
    page.write_text(re.sub(marked, as_mathml, page.read_text("utf-8"), flags=re.DOTALL), "utf-8")


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    add_examples()
    link_notebooks()
    if status := subprocess.call(
        [sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT
    ):
        sys.exit(status)
    for page in SITE.rglob("*.html"):
        typeset(page)
