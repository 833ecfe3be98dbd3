"""Write the course's notebooks. Each is made from its page in `docs/course`, which is the only source."""

import argparse
import re
from pathlib import Path

import jupytext
import nbformat

ROOT = Path(__file__).resolve().parent.parent
LESSONS = sorted(ROOT.glob("docs/course/[0-9]-*.md"))

CODE = r"```python\n((?:(?!```).)*)```\n"
# A page shows what its code gives in a `text` block or a picture, right after that code.
SHOWN = r"\n```text\n(.*?)```\n|\n!\[[^\n]*\]\(([^\n]*)\)\n"
ANSWER = r"<details.*?</details>\n"


def notebook(lesson, *, answers=True):
    """The lesson as a notebook that has not been run. The model answers are folded text, and not code."""
    text = lesson.read_text("utf-8")
    text = re.sub(f"{CODE}(?:{SHOWN})", r"```python\n\1```\n", text, flags=re.DOTALL)
    as_text = r"<!-- #region -->\n\g<0><!-- #endregion -->\n"
    text = re.sub(ANSWER, as_text if answers else "", text, flags=re.DOTALL)
    text = re.sub(r"\]\((\d-[\w-]+)\.md\)", r"](\1.ipynb)", text)
    # A notebook may be anywhere, so it names the manual's pages and does not link to them.
    text = re.sub(r"\[([^\]]+)\]\(\.\./([\w-]+\.md)[^)]*\)", r"\1 (`docs/\2`)", text)
    cells = jupytext.reads(text, fmt={"extension": ".md", "split_at_heading": True}).cells
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("notebooks"), help="default: notebooks")
    parser.add_argument("--no-answers", action="store_true", help="leave the model answers out")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for lesson in LESSONS:
        path = options.folder / f"{lesson.stem}.ipynb"
        if path.exists():
            print(f"{path} is already there, and is left as it is")
        else:
            nbformat.write(notebook(lesson, answers=not options.no_answers), path)
            print(f"{path} is written")


if __name__ == "__main__":
    main()
