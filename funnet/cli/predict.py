"""Answer for pictures of digits, or for the rows of tables, with a model that `funnet train` saved."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

import funnet as fn
from funnet.cli.options import add_table_format, complain, table_format
from funnet.datasets.digits import scaled
from funnet.datasets.matching import rows_like
from funnet.datasets.pictures import is_picture, read_digit
from funnet.datasets.tables import left_out
from funnet.models import REGRESSOR

# What a spreadsheet would run. A sign alone, or a plain number, is harmless.
_FORMULA = re.compile(r"""(?![-+](\d+\.?\d*)?\Z)['"\s]*[-+=@]""")
# What a terminal would obey or could not print. Tabs and line breaks are quoted instead.
_CONTROL = re.compile(r"(?![\t\n\r])[\0-\x1f\x7f-\x9f\ud800-\udfff]")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.add_argument("model", metavar="MODEL", help="a file from funnet train --save")
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a PNG or JPEG picture of one digit, or a table"
    )
    add_table_format(parser)
    parser.add_argument(
        "--json", action="store_true", help="print a JSON object a line, with each class as it is"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Print a line for each example: its place and the answer. A bad file does not stop the rest."""
    (net, weights), model, status = fn.models.restore(options.model), fn.load_metadata(options.model), 0
    classes = [] if model["model"] == REGRESSOR else list(map(str, model.get("classes", range(10))))
    for name in options.files:
        try:
            x, places = _examples(name, model, table_format(options))
        except (ValueError, OSError) as error:
            status = complain(error)
            continue
        for place, answer in zip(places, _answers(fn.predict(net, weights, x), classes), strict=True):
            print(json.dumps({"place": place} | answer) if options.json else _line(place, answer))
    return status


def _answers(outputs: np.ndarray, classes: list[str]) -> list[dict[str, Any]]:
    """Each example's class and its probability or, for a regression, which has no classes, its value."""
    if not classes:
        return [{"value": float(value)} for value in outputs[:, 0]]
    rows = np.asarray(jax.nn.softmax(outputs))
    return [{"class": classes[chances.argmax()], "probability": float(chances.max())} for chances in rows]


def _line(place: str, answer: dict[str, Any]) -> str:
    if "value" in answer:
        return f"{as_cell(place)}\t{answer['value']:.7g}"
    return f"{as_cell(place)}\t{as_cell(answer['class'])}\t{answer['probability']:.4f}"


def as_cell(text: str, separator: str = "\t") -> str:
    """`text` as a CSV cell, with an apostrophe before it if a spreadsheet would take it for a formula."""
    text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], f"'{text}" if _FORMULA.match(text) else text)
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in f'"\n\r{separator}') else text


def _examples(name: str, model: dict[str, Any], form: dict[str, Any]) -> tuple[np.ndarray, list[str]]:
    path, shape = Path(name).expanduser(), model["input_shape"]
    if not path.is_file():
        raise FileNotFoundError(
            f"{name} is a folder; name its files" if path.is_dir() else f"there is no file {name}"
        )
    if is_picture(path):
        if "columns" in model:
            raise ValueError(f"{name} is a picture, but the model was trained on a table")
        return read_digit(path, (shape[0], shape[1]))[None], [name]
    defaults = {
        "columns": [""] * math.prod(shape),
        "classes": [] if model["model"] == REGRESSOR else range(10),
    }
    x, cells = rows_like(path, defaults | model, form)
    for note in left_out(cells.skipped):
        complain(f"in {name}, {note}", "note")
    x = x if "columns" in model else scaled(x, name).reshape(-1, *shape)
    return x, [f"{name}:{line}" for line in cells.lines]
