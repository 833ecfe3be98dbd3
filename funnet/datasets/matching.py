"""New rows for a trained model: finding its features in another table, and encoding them as in training."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from funnet.datasets.cells import Cells, read_cells
from funnet.datasets.columns import data_columns
from funnet.datasets.encoding import encode
from funnet.datasets.features import coded, missing, numbers
from funnet.datasets.labels import require_no_totals
from funnet.datasets.numerals import is_missing
from funnet.datasets.tables import listed, notes_on


class Rows(NamedTuple):
    """A model's inputs, the line that each row is on, and what was left out."""

    x: np.ndarray
    lines: np.ndarray
    notes: list[str]


def read_features(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], *, decimal: str | None = None
) -> np.ndarray:
    """Read new rows from a file, and encode them as the inputs of a trained model, as `funnet predict` does.

    No row is dropped. You get a warning for a category that training never saw, for a missing value in a
    feature that had none in training, and for a line that is not a row of data.

    Args:
        metadata: The metadata of a file from `funnet train --save`, as `fn.load_metadata` returns it. Or the
            `metadata` of an encoding from `fit_encoding`.
        decimal: The decimal mark, `"."` or `","`. You need it only if the file could be read either way.
    """
    if "columns" not in metadata:
        raise ValueError(
            "read_features needs the metadata of a model of a table, which has the key 'columns'"
        )
    rows = rows_like(Path(path).expanduser(), metadata, decimal)
    for note in rows.notes:
        warnings.warn(f"in {path}, {note}", stacklevel=2)
    return rows.x


def rows_like(path: Path, model: Mapping[str, Any], decimal: str | None) -> Rows:
    """If both tables have a header, columns go by name. Otherwise they go in order."""
    cells = read_cells(path, model["columns"], decimal)
    (used, index), wanted = (
        data_columns(cells),
        [" ".join(own.casefold().split()) for own in model["columns"]],
    )
    names, notes = [name.casefold() for name in cells.names], notes_on(cells)
    if all(wanted) and len(set(wanted)) == len(wanted) and any(names):
        if unclear := [model["columns"][at] for at, name in enumerate(wanted) if names.count(name) != 1]:
            raise ValueError(
                f"{path} must have one column named {unclear[0]!r}, which the model was trained on"
                + ("" if set(wanted) & set(names) else "; if its first line is a row, put a header above it")
            )
        features = [names.index(name) for name in wanted]
    else:
        # With gaps, a column that is empty in these few rows may still be a feature.
        features = _in_order(
            cells, list(range(used[0], used[-1] + 1)) if "encoding" in model else used, model
        )
        if any(names) and "encoding" in model:  # A row of texts and gaps can look like a header.
            notes.append(f"the line that begins {cells.names[used[0]]!r} is taken for a header")
    require_no_totals(cells, index, [at for at in range(len(names)) if at not in features])

    rules = model.get("encoding", [{}] * len(features))
    categories = tuple(tuple(rule.get("categories", ())) for rule in rules)
    codes = {at: coded(cells.texts(at), own) for at, own in zip(features, categories, strict=True) if own}
    x = numbers(cells, features, codes, "the model takes a number there")
    if "encoding" not in model:
        if len(gaps := np.argwhere(np.isnan(x))):
            row, feature = gaps[0].tolist()
            gap = missing(cells, row, features[feature])
            raise ValueError(f"{gap}; fill it in, or train with --gaps")
        return Rows(x, cells.lines, notes)
    for column, at, rule in zip(x.T, features, rules, strict=True):
        if at in codes:
            _warn(cells, at, column == -1, "training saw no such category, so it counts as none of them")
        if not rule["marks_gaps"]:
            stand_in = "none of the categories" if at in codes else f"the median, {rule['fill']:.7g}"
            _warn(cells, at, np.isnan(column), f"training saw no gap there, so it counts as {stand_in}")
    return Rows(encode(x, categories, rules), cells.lines, notes)


def _warn(cells: Cells, column: int, which: np.ndarray, outcome: str) -> None:
    if len(rows := np.flatnonzero(which)):
        others = f", and likewise in {listed(cells.lines[rows[1:]].tolist())}" if len(rows) > 1 else ""
        warnings.warn(f"{cells.place(int(rows[0]), column)}; {outcome}{others}", stacklevel=4)


def _in_order(cells: Cells, used: list[int], model: Mapping[str, Any]) -> list[int]:
    """The features in a table that has the columns of the training table, with or without the labels."""
    ignored, classes = model.get("ignored_at", []), list(map(str, model.get("classes", [])))
    width = len(model["columns"]) + len(ignored)
    label_at = [at for at in range(width + 1) if at not in ignored][model.get("label_at", 0)]
    if len(used) not in (width, width + 1):
        raise ValueError(
            f"{cells.path} has {len(used)} columns, but the model takes {width}, and a label or none"
            + (f"; that counts the {len(ignored)} that training left out" if ignored else "")
        )
    if len(used) > width and not classes:
        target = cells.column(used.pop(label_at))
        warnings.warn(
            f"in {cells.path}, {target} is taken for the target, as in training, and left out", stacklevel=4
        )
    elif len(used) > width:
        held = {at: cells.texts(at).texts for at in (used[label_at], used[0], used[-1])}
        known = [
            at
            for at, texts in held.items()
            if all(
                text in classes or is_missing(text) or text.removesuffix(".0") in classes for text in texts
            )
        ]
        if not known:
            raise ValueError(
                f"{cells.path} has a column more than the model takes, and no column of its labels; remove it"
            )
        used.remove(
            max(known, key=lambda at: held[at] != ["0"])
        )  # An image's corners are 0, as a label may be.
    return [column for at, column in enumerate(used) if at + (at >= label_at) not in ignored]
