"""`scripts/grade.py`, on a folder of submissions as students hand them in."""

import csv
import subprocess
import sys

import nbformat
import pytest

import grade
from course import LESSONS, notebook
from solve_course import solved

LESSON = LESSONS[0]


def submission(*edits):
    book = notebook(LESSON, answers=False)
    for cell in book.cells[1:]:
        if cell.cell_type == "code":
            cell.source = solved(cell.source, LESSON)
            for old, new in edits:
                cell.source = cell.source.replace(old, new)
    return book


def command(*arguments):
    return subprocess.run([sys.executable, grade.__file__, *arguments], capture_output=True, text=True)


@pytest.mark.long
def test_a_folder_is_graded_by_the_lesson_s_own_checks(tmp_path):
    folder = tmp_path / "submissions"
    (folder / "élève 1" / ".ipynb_checkpoints").mkdir(parents=True)
    right = submission(("return 1 / b", "return inverse(b)"))
    right.cells.insert(1, nbformat.v4.new_code_cell("def inverse(b):\n    return 1 / b"))
    (folder / "élève 1" / "work.ipynb").write_text(nbformat.writes(right), "utf-8-sig", newline="\r\n")
    nbformat.write(right, folder / "élève 1" / ".ipynb_checkpoints" / "work-checkpoint.ipynb")
    wrong = submission(
        ("return -2 * x *", "return 2 * x *"),
        ("print(fn.check(fn.activation(bell", "print('No fault', repr(fn.activation(bell"),
        ("jnp.sin(x) + x * jnp.cos(x)", "jnp.ones_like(x)"),
        ("return x * jnp.sin(x)", "return x"),
    )
    nbformat.write(wrong, folder / "=edited, twice.ipynb")
    (folder / "broken.ipynb").write_text("%PDF")

    assert command("1", folder, tmp_path / "marks.csv").returncode == 0
    with (tmp_path / "marks.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["submission"], row["exercise"], row["mark"]) for row in rows] == [
        (name, f"1.{number}", mark)
        for name, marks in [
            ("'=edited, twice.ipynb", "001"),
            ("broken.ipynb", [""] * 3),
            ("élève 1/work.ipynb", "111"),
        ]
        for number, mark in enumerate(marks, start=1)
    ]
    assert "the sign is flipped" in rows[0]["reason"] and "cannot be read" in rows[3]["reason"]


@pytest.mark.long
def test_a_dead_kernel_and_a_missing_function_get_no_marks():
    assert set(grade.verdicts(LESSON, ["import os; os._exit(1)"]).values()) == {
        "the notebook hangs or ends its kernel"
    }
    assert all("NameError" in why for why in grade.verdicts(LESSON, []).values())


@pytest.mark.long
def test_a_cell_that_never_ends_is_stopped_and_the_rest_are_graded():
    code = [cell.source for cell in submission().cells[1:] if cell.cell_type == "code"]
    assert set(grade.verdicts(LESSON, ["while True: pass", *code], seconds=30).values()) == {""}


@pytest.mark.slow
def test_marks_are_never_overwritten(tmp_path):
    (tmp_path / "a.ipynb").write_text("{}")
    (tmp_path / "marks.csv").write_text("edited by the teacher")
    done = command("1", tmp_path, tmp_path / "marks.csv")
    assert done.returncode == 2 and "cannot create" in done.stderr
    assert (tmp_path / "marks.csv").read_text() == "edited by the teacher"
