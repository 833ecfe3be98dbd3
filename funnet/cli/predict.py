"""Classify pictures of digits, or the rows of tables, with a model that `funnet train` saved."""

import argparse
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import funnet as fn
from funnet.cli.options import add_decimal, complain
from funnet.datasets.digits import scaled
from funnet.datasets.pictures import is_picture, read_digit
from funnet.datasets.tables import rows_like
from funnet.display.table import printable


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    parser.add_argument("model", metavar="MODEL", help="a file from funnet train --save")
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="a PNG or JPEG picture of one digit, or a table"
    )
    add_decimal(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Print a line for each example: its place, class and probability. A bad file does not stop the rest."""
    (net, weights), model, status = fn.models.restore(options.model), fn.load_metadata(options.model), 0
    classes = model.get("classes", range(10))
    for name in options.files:
        try:
            x, places = _examples(name, model, options.decimal)
        except (ValueError, OSError) as error:
            status = complain(error)
            continue
        for place, chances in zip(
            places, np.asarray(jax.nn.softmax(fn.predict(net, weights, x))), strict=True
        ):
            print(
                printable(place), printable(str(classes[chances.argmax()])), f"{chances.max():.4f}", sep="\t"
            )
    return status


def _examples(name: str, model: dict[str, Any], decimal: str | None) -> tuple[np.ndarray, list[str]]:
    path, shape = Path(name).expanduser(), model["input_shape"]
    if not path.is_file():
        raise FileNotFoundError(
            f"{name} is a folder; name its files" if path.is_dir() else f"there is no file {name}"
        )
    if is_picture(path):
        if "columns" in model:
            raise ValueError(f"{name} is a picture, but the model was trained on a table")
        return read_digit(path, (shape[0], shape[1]))[None], [name]
    columns, classes = model.get("columns", [""] * math.prod(shape)), model.get("classes", range(10))
    x, lines = rows_like(path, columns, list(map(str, classes)), model.get("label_at", 0), decimal)
    x = x if "columns" in model else scaled(x, name).reshape(-1, *shape)
    return x, [f"{name}:{line}" for line in lines]
