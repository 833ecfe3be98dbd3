"""Work through the course's notebooks with the model answers, in a real Jupyter kernel.

The tests do this. Run as a script, it writes the notebooks in `docs/course` again, and draws the pictures on
the course's pages, for which it needs Graphviz.
"""

import ast
import base64
import contextlib
import re
import tempfile

import nbformat
from nbclient import NotebookClient

from course import ANSWER, CODE, LESSONS, SHOWN, lesson_cells, notebook


@contextlib.contextmanager
def kernel(seconds=None):
    """A function that runs one cell in a fresh kernel, for at most `seconds`, and returns its outputs."""
    client = NotebookClient(
        nbformat.v4.new_notebook(),
        kernel_name="python3",
        allow_errors=True,
        timeout=seconds,
        interrupt_on_timeout=True,
        shutdown_kernel="immediate",
        extra_arguments=["--log-level=ERROR"],
    )

    def run(code):
        client.nb.cells = [nbformat.v4.new_code_cell(code)]
        return client.execute_cell(client.nb.cells[0], 0).outputs

    with tempfile.TemporaryDirectory() as room, client.setup_kernel(cwd=room):
        yield run


def code_cells(lesson):
    return [cell.source for cell in lesson_cells(lesson) if cell.cell_type == "code"]


def shown(lesson):
    """What the page shows below each block of code: its printed text, and the path of its picture."""
    found = re.findall(f"{CODE}(?:{SHOWN})", lesson.read_text("utf-8"), flags=re.DOTALL)
    return {code.strip(): (text, picture) for code, text, picture in found}


def is_exercise(code):
    return "raise NotImplementedError" in code


def exercises(lesson):
    """The number of each exercise, by its code."""
    numbers = re.findall(r"(?m)^### Exercise (\d\.\d+)", lesson.read_text("utf-8"))
    return dict(zip(filter(is_exercise, code_cells(lesson)), numbers, strict=True))


def printed(outputs):
    """What a cell printed, and the error that ended it."""
    streams = [output.text for output in outputs if output.get("name") == "stdout"]
    return "".join(streams + [f"{o.ename}: {o.evalue}" for o in outputs if o.output_type == "error"])


def solved(code, lesson):
    """An exercise's code, with each unwritten function replaced by its model answer."""
    answers = {}
    for answer in re.findall(ANSWER, lesson.read_text("utf-8"), flags=re.DOTALL):
        for block in re.findall(CODE, answer, flags=re.DOTALL):
            answers |= functions_in(block)
    for name, source in functions_in(code).items():
        if is_exercise(source):
            code = code.replace(source, answers[name])
    return code


def functions_in(code):
    """The source of each function that `code` defines, by name."""
    functions = (node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef))
    return {function.name: ast.get_source_segment(code, function) for function in functions}


def draw_pictures(lesson):
    on_the_page = shown(lesson)
    with kernel() as run:
        for code in code_cells(lesson):
            outputs = run(solved(code, lesson))
            if picture := on_the_page.get(code, ("", ""))[1]:
                [forms] = [output.data for output in outputs if "data" in output]
                if picture.endswith(".svg"):
                    (lesson.parent / picture).write_text(forms["image/svg+xml"], "utf-8")
                else:
                    (lesson.parent / picture).write_bytes(base64.b64decode(forms["image/png"]))


if __name__ == "__main__":
    for lesson in LESSONS:
        nbformat.write(notebook(lesson), lesson.with_suffix(".ipynb"))
        draw_pictures(lesson)
