"""The course: its notebooks, and what a student sees while working through each in a real Jupyter kernel."""

import re
import subprocess
import sys

import nbformat
import pytest

import course
from course import LESSONS, notebook
from solve_course import code_cells, is_exercise, kernel, shown, solved
from wrong_answers import WRONG_ANSWERS

# What a lesson's text claims of results that are not the same on every machine.
CLAIMS = {
    "3-dense": "losses[-1] < 0.01 < losses[0]",
    "4-softmax": "0.89 < accuracy < 0.94",
    "5-convolution": "accuracy > 0.96",
}


def exercises(lesson):
    """The number of each exercise, by its code."""
    numbers = re.findall(r"(?m)^### Exercise (\d\.\d+)", lesson.read_text("utf-8"))
    return dict(zip(filter(is_exercise, code_cells(lesson)), numbers, strict=True))


def printed(outputs):
    """What a cell printed, and the error that ended it."""
    streams = [output.text for output in outputs if output.get("name") == "stdout"]
    return "".join(streams + [f"{o.ename}: {o.evalue}" for o in outputs if o.output_type == "error"])


def try_wrong_answers(run, code, answer, number):
    unfilled = printed(run(code))
    assert "it is not written yet" in unfilled and "No fault" not in unfilled, f"{number}, unfilled"
    for right, wrong, words in WRONG_ANSWERS[number]:
        assert answer.count(right) == 1, f"{number} has no single {right!r}"
        report = printed(run(answer.replace(right, wrong)))
        assert "FAULT" in report and words in report, f"{number} with {wrong!r}: {report}"


@pytest.mark.long
@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_only_right_answers_pass_and_the_notebook_shows_what_the_page_does(lesson):
    numbers, on_the_page = exercises(lesson), shown(lesson)
    with kernel() as run:
        for code in code_cells(lesson):
            answer = solved(code, lesson)
            if code in numbers:
                try_wrong_answers(run, code, answer, numbers[code])
            outputs = run(answer)
            assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"], code
            text, picture = on_the_page.get(code, ("", ""))
            assert text in printed(outputs), code
            assert not picture or any("data" in output for output in outputs), code
            if code in numbers:
                assert "No fault" in printed(outputs) and "FAULT" not in printed(outputs), numbers[code]
        if claim := CLAIMS.get(lesson.stem):
            assert printed(run(f"print({claim})")) == "True\n", claim


def test_every_lesson_has_exercises_and_each_has_wrong_answers():
    assert len(LESSONS) == 6 and all(exercises(lesson) for lesson in LESSONS)
    assert [number for lesson in LESSONS for number in exercises(lesson).values()] == list(WRONG_ANSWERS)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_a_notebook_has_the_page_s_code_with_the_answers_as_text_or_left_out(lesson):
    page = lesson.read_text("utf-8")
    full, bare = notebook(lesson), notebook(lesson, answers=False)
    nbformat.validate(full)
    texts = ["\n".join(c.source for c in book.cells if c.cell_type == "markdown") for book in (full, bare)]
    assert len(code_cells(lesson)) + texts[0].count("```python") == page.count("```python")
    assert texts[0].count("<details") == len(exercises(lesson))
    assert "```" not in texts[1] and "<details" not in texts[1]
    assert "```text" not in texts[0] and "](../" not in texts[0] and ".md)" not in texts[0]
    assert [cell.source for cell in bare.cells if cell.cell_type == "code"] == code_cells(lesson)


def test_writing_the_notebooks_again_keeps_a_student_s_work(tmp_path):
    mine = tmp_path / "1-derivatives.ipynb"
    mine.write_text("my answers")
    subprocess.run([sys.executable, course.__file__, tmp_path], check=True, capture_output=True)
    assert mine.read_text() == "my answers"
    assert sorted(path.stem for path in tmp_path.iterdir()) == [lesson.stem for lesson in LESSONS]
