"""The course: its notebooks, and what a student sees while working through each in a real Jupyter kernel."""

import subprocess
import sys

import nbformat
import pytest

import course
from course import LESSONS, notebook
from solve_course import code_cells, exercises, kernel, printed, shown, solved
from wrong_answers import WRONG_ANSWERS

# What a lesson's text claims of results that are not the same on every machine.
CLAIMS = {
    "3-dense": "losses[-1] < 0.01 < losses[0]",
    "4-softmax": "0.89 < accuracy < 0.94",
    "5-convolution": "accuracy > 0.96",
    "7-batch-norm": "max(sizes['without']) < 0.02 and 0.3 < sizes['with'][0] < 3 and sizes['with'][1] > 0.3",
    "8-time": "reached[0.5][0] < reached[1][0] < reached[1][-1] / 100 < reached[4][0] / 1e4",
}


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
    assert len(LESSONS) == 8 and all(exercises(lesson) for lesson in LESSONS)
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
    assert [cell.source for cell in bare.cells if cell.cell_type == "code"][1:] == code_cells(lesson)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_the_committed_notebook_is_the_one_that_the_page_gives(lesson):
    committed = nbformat.read(lesson.with_suffix(".ipynb"), as_version=4)
    assert committed == notebook(lesson), "run python scripts/solve_course.py"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in committed.cells)


@pytest.mark.long
def test_the_first_cell_gives_pip_only_the_teacher_s_wheel_or_url(tmp_path):
    """pip is replaced by a function that prints its arguments. `scripts/try_install.sh` runs the real one."""

    def installs(source):
        return printed(run(notebook(LESSONS[0], wheel=source).cells[0].source))

    wheel, url = tmp_path / "my files" / course.WHEEL, f"https://example.edu/{course.WHEEL}"
    with kernel() as run:
        run("get_ipython().register_magic_function(lambda line: print(line), magic_name='pip')")
        assert installs(url) == "", "funnet is installed already"
        run("import sys; sys.modules['funnet'] = None")
        assert installs(url) == f'install --quiet "{url}"\n'
        for missing in "funnet", str(wheel):
            assert installs(missing).startswith(f"FileNotFoundError: There is no wheel {missing}.")
        wheel.parent.mkdir()
        wheel.touch()
        assert installs(str(wheel)) == f'install --quiet "{wheel}"\n'


def test_the_teacher_sets_the_source_of_every_notebook_at_once(tmp_path):
    url, command = (
        f"https://example.edu/{course.WHEEL}",
        [sys.executable, course.__file__, tmp_path, "--wheel"],
    )
    assert "neither a URL nor" in subprocess.run([*command, "funnet"], capture_output=True, text=True).stderr
    subprocess.run([*command, url], check=True, capture_output=True)
    first_cells = [nbformat.read(path, as_version=4).cells[0].source for path in tmp_path.iterdir()]
    assert len(first_cells) == len(LESSONS) and all(f'FUNNET = "{url}"' in cell for cell in first_cells)


def test_writing_the_notebooks_again_keeps_a_student_s_work(tmp_path):
    mine = tmp_path / "1-derivatives.ipynb"
    mine.write_text("my answers")
    subprocess.run([sys.executable, course.__file__, tmp_path], check=True, capture_output=True)
    assert mine.read_text() == "my answers"
    assert sorted(path.stem for path in tmp_path.iterdir()) == [lesson.stem for lesson in LESSONS]
