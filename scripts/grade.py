"""Grade a folder of one lesson's notebooks, and write a CSV file with a mark for each exercise.

This runs the students' code with your rights, so use a container or a spare account.
"""

import argparse
import re
import sys
from pathlib import Path

import nbformat
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from course import LESSONS
from funnet.cli.predict import as_cell
from solve_course import code_cells, exercises, functions_in, is_exercise, kernel, printed

SECONDS = 120


def submitted_code(path):
    """A notebook's code, without its install cell."""
    cells = nbformat.reads(path.read_text("utf-8-sig"), as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "code" and "\nFUNNET = " not in cell.source]


def verdicts(lesson, submitted, seconds=SECONDS):
    """Each exercise's number, with why it is wrong, or with "" if it is right.

    The student's cells run first. The lesson's then run without their unwritten functions, so that all else,
    and the checks above all, is the teacher's.
    """
    numbers = exercises(lesson)
    found = dict.fromkeys(numbers.values(), "the notebook hangs or ends its kernel")
    cells = code_cells(lesson)
    try:
        with kernel(seconds) as run:
            for code in submitted:
                run(code)
            for code in cells[: cells.index(list(numbers)[-1]) + 1]:
                outputs = run(without_blanks(code))
                if code in numbers:
                    found[numbers[code]] = reason(outputs)
    except (CellTimeoutError, DeadKernelError):
        pass
    return found


def without_blanks(code):
    for source in filter(is_exercise, functions_in(code).values()):
        code = code.replace(source, "")
    return code


def reason(outputs):
    """The first thing wrong in a cell's reports, or its error."""
    errors = [f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"]
    faults = re.findall(r"(?:FAULT|NOT VERIFIED) .*", printed(outputs))
    return next(iter(faults + errors), "" if "No fault" in printed(outputs) else "it gives no report")


def rows(lesson, path):
    """The exercise, the mark and the reason, for each exercise of one submission."""
    try:
        submitted = submitted_code(path)
    except Exception as error:  # nbformat raises many kinds, and one broken file must not stop the rest.
        why = f"it cannot be read as a notebook: {type(error).__name__}: {error}".splitlines()[0]
        return [(number, "", why) for number in exercises(lesson).values()]
    return [(number, "0" if why else "1", why) for number, why in verdicts(lesson, submitted).items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lesson", type=int, choices=range(1, len(LESSONS) + 1))
    parser.add_argument("folder", type=Path, help="the submissions, which may be in subfolders")
    parser.add_argument("marks", type=Path, help="a CSV file that does not exist yet")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can print every name.
    paths = [path.relative_to(options.folder) for path in sorted(options.folder.rglob("*.ipynb"))]
    # Jupyter and macOS keep hidden copies of their own.
    paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    if not paths:
        parser.error(f"there is no .ipynb file in {options.folder}")
    try:
        marks = options.marks.open("x", encoding="utf-8-sig")  # Excel needs the mark to read UTF-8.
    except OSError as error:
        parser.error(f"cannot create {options.marks}: {error.strerror}")
    with marks:
        print("submission,exercise,mark,reason", file=marks)
        for path in paths:
            found = rows(LESSONS[options.lesson - 1], options.folder / path)
            for row in found:
                print(
                    ",".join(as_cell(text, ",") for text in (path.as_posix(), *row)), file=marks, flush=True
                )
            print(f"{path.as_posix()!r}: {sum(mark == '1' for _, mark, _ in found)} of {len(found)}")


if __name__ == "__main__":
    main()
