"""Write the course's notebooks. Each is made from its page in `docs/course`, which is the only source."""

import argparse
import json
import re
from pathlib import Path

import jupytext
import nbformat

ROOT = Path(__file__).resolve().parent.parent
LESSONS = sorted(ROOT.glob("docs/course/[0-9]-*.md"))
VERSION = re.search(r'__version__ = "(.*)"', (ROOT / "funnet" / "__init__.py").read_text("utf-8"))[1]
WHEEL = f"funnet-{VERSION}-py3-none-any.whl"

CODE = r"```python\n((?:(?!```).)*)```\n"
# A page shows what its code gives in a `text` block or a picture, right after that code.
SHOWN = r"\n```text\n(.*?)```\n|\n!\[[^\n]*\]\(([^\n]*)\)\n"
ANSWER = r"<details.*?</details>\n"

# Anyone could publish a package under funnet's name, so the cell never gives pip a bare name.
INSTALL = """\
# Run this cell first. It installs funnet from the wheel or the URL that your teacher gave you.
# You need not restart the kernel afterwards.
import os
from importlib.util import find_spec

FUNNET = {source}

if not find_spec("funnet"):
    if "://" not in FUNNET and not (FUNNET.endswith(".whl") and os.path.isfile(FUNNET)):
        raise FileNotFoundError(
            f"There is no wheel {{FUNNET}}. Put it beside this notebook (in Colab, upload it in "
            "the Files panel), or set FUNNET above to its URL."
        )
    %pip install --quiet "{{FUNNET}}"
if not find_spec("matplotlib"):
    %pip install --quiet matplotlib"""


def lesson_cells(lesson, *, answers=True):
    """The lesson's cells, not yet run. The model answers are folded text, and not code."""
    text = lesson.read_text("utf-8")
    text = re.sub(f"{CODE}(?:{SHOWN})", r"```python\n\1```\n", text, flags=re.DOTALL)
    as_text = r"<!-- #region -->\n\g<0><!-- #endregion -->\n"
    text = re.sub(ANSWER, as_text if answers else "", text, flags=re.DOTALL)
    text = re.sub(r"\]\((\d-[\w-]+)\.md\)", r"](\1.ipynb)", text)
    # A notebook may be anywhere, so it names the manual's pages and does not link to them.
    text = re.sub(r"\[([^\]]+)\]\(\.\./([\w-]+\.md)[^)]*\)", r"*\1* (`docs/\2` in funnet's manual)", text)
    return jupytext.reads(text, fmt={"extension": ".md", "split_at_heading": True}).cells


def notebook(lesson, *, answers=True, wheel=WHEEL):
    """The lesson as a notebook whose first cell installs funnet. The same page gives the same file."""
    install = nbformat.v4.new_code_cell(INSTALL.format(source=json.dumps(wheel, ensure_ascii=False)))
    cells = [install, *lesson_cells(lesson, answers=answers)]
    for number, cell in enumerate(cells):
        cell.id, cell.metadata = f"cell-{number}", {}
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def wheel_or_url(text):
    if "://" not in text and not text.endswith(".whl"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a URL nor the path of a .whl file")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("notebooks"), help="default: notebooks")
    parser.add_argument("--no-answers", action="store_true", help="leave the model answers out")
    parser.add_argument(
        "--wheel", type=wheel_or_url, default=WHEEL, help=f"funnet's URL or path (default: {WHEEL})"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for lesson in LESSONS:
        path = options.folder / f"{lesson.stem}.ipynb"
        if path.exists():
            print(f"{path} is already there, and is left as it is; delete it to have it written again")
        else:
            nbformat.write(notebook(lesson, answers=not options.no_answers, wheel=options.wheel), path)
            print(f"{path} is written")


if __name__ == "__main__":
    main()
