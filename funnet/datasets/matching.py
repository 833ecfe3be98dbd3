"""New rows for a trained model: finding its features in another table, and encoding them as in training."""

import collections
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from funnet.datasets.cells import Cells, read_cells
from funnet.datasets.columns import are_ids, filled_columns, id_columns
from funnet.datasets.encoding import encode
from funnet.datasets.features import coded, numbers, require_no_totals
from funnet.datasets.numerals import is_missing, is_word, tidy
from funnet.datasets.tables import left_out, listed


def read_features(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    *,
    decimal: str | None = None,
    header: bool | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> np.ndarray:
    """Read new rows from a file, and encode them as the inputs of a trained model, as `funnet predict` does.

    No row is dropped. You get a warning for a category that training never saw, for a missing value in a
    feature that had none in training, and for a line that is not a row of data. `decimal`, `header`,
    `separator` and `encoding` are as for `table`.

    Args:
        metadata: The metadata of a file from `funnet train --save`, as `fn.load_metadata` returns it. Or the
            `metadata` of an encoding from `fit_encoding`.
    """
    if "columns" not in metadata:
        raise ValueError("read_features needs the metadata of a model of a table, with the key 'columns'")
    form = dict(decimal=decimal, header=header, separator=separator, encoding=encoding)
    x, cells = rows_like(Path(path).expanduser(), metadata, form)
    for note in left_out(cells.skipped):
        warnings.warn(f"in {path}, {note}", stacklevel=2)
    return x


def rows_like(path: Path, model: Mapping[str, Any], form: Mapping[str, Any]) -> tuple[np.ndarray, Cells]:
    """A model's inputs, and their table. Columns go by name if both tables have a header, or in order."""
    rules = model.get("encoding", [{}] * len(model["columns"]))
    categories = tuple(tuple(rule.get("categories", ())) for rule in rules)
    cells = read_cells(path, model["columns"], **form)
    used = _by_name(cells, model["columns"]) or _in_order(cells, model)
    require_no_totals(cells, used)
    codes = {at: coded(cells, at, own) for at, own in zip(used, categories, strict=True) if own}
    x = numbers(cells, used, codes, "the model takes a number there")
    if "encoding" not in model:
        if len(gaps := np.argwhere(np.isnan(x))):
            raise ValueError(f"{cells.place(gaps[0, 0], used[gaps[0, 1]])}; fill it in, or train with --gaps")
        return x, cells
    for column, at, rule in zip(x.T, used, rules, strict=True):
        if at in codes:
            _warn(cells, at, column == -1, "training saw no such category, so it counts as none of them")
        if not rule["marks_gaps"]:
            stand_in = "none of the categories" if at in codes else f"the median, {rule['fill']:.7g}"
            _warn(cells, at, np.isnan(column), f"training saw no gap there, so it counts as {stand_in}")
    return encode(x, categories, rules), cells


def _warn(cells: Cells, column: int, which: np.ndarray, outcome: str) -> None:
    if len(rows := np.flatnonzero(which)):
        others = f", and likewise in {listed(cells.lines[rows[1:]].tolist())}" if len(rows) > 1 else ""
        warnings.warn(f"{cells.place(int(rows[0]), column)}; {outcome}{others}", stacklevel=4)


def _by_name(cells: Cells, columns: list[str]) -> list[int]:
    """The features, if both tables name them. Case counts only if it tells two features apart."""
    wanted = list(map(tidy, columns))
    if not (all(wanted) and len(set(wanted)) == len(wanted) and any(cells.names)):
        return []
    key = str.casefold if len(set(map(str.casefold, wanted))) == len(wanted) else str
    places = collections.defaultdict(list)
    for at, name in enumerate(cells.names):
        places[key(name)].append(at)
    if unclear := [name for name in wanted if len(places[key(name)]) != 1]:
        hint = "; if its first line is a row, say so (header=False, --no-header)"
        raise ValueError(
            f"{cells.path} must have one column named {unclear[0]!r}, which the model was trained on"
            + (hint if len(unclear) == len(wanted) else "")
        )
    return [places[key(name)][0] for name in wanted]


def _in_order(cells: Cells, model: Mapping[str, Any]) -> list[int]:
    """The features in a table that has the columns of the training table, with or without the labels."""
    ignored, used = set(model.get("ignored_at", [])), filled_columns(cells)
    width, kept = len(model["columns"]) + len(ignored), set(model["columns"] if any(model["columns"]) else ())
    ids = [at for at in id_columns(cells, used) if cells.names[at] not in kept]
    label_at = [at for at in range(width + 1) if at not in ignored][model.get("label_at", 0)]
    if "encoding" in model:  # A column that is empty in these few rows may still be a feature.
        used = list(range(used[0], used[-1] + 1))
        if len(used) < width or (len(cells.names) == width + 1 and label_at in used):
            used = list(range(len(cells.names)))
    if len(used) - len(ids) >= width:
        used = [at for at in used if at not in ids]
    if len(used) not in (width, width + 1):
        raise ValueError(
            f"{cells.path} has {len(used)} columns, but the model takes {width}, and a label or none"
            + (f"; that counts the {len(ignored)} that training left out" if ignored else "")
        )
    if len(used) > width:
        used.remove(_label_column(cells, used, used[label_at], model))
    return [column for at, column in enumerate(used) if at + (at >= label_at) not in ignored]


def _label_column(cells: Cells, used: list[int], usual: int, model: Mapping[str, Any]) -> int:
    """The column in the `usual` place of the labels, whatever it holds, unless the columns seem shifted."""
    classes, own = {str(name).removesuffix(".0") for name in model.get("classes", ())}, cells.values[:, usual]

    def has_classes(at: int) -> bool:
        texts = {text.removesuffix(".0") for text in cells.distinct(at) if not is_missing(text)}
        return texts <= classes and bool(texts - {"0"})  # An image's corners are 0, as a label may be.

    found = [at for at in (usual, used[0], used[-1]) if classes and has_classes(at)]
    if found and (found[0] == usual or any(map(is_word, classes)) or "input_range" in model):
        return found[0]
    first, span = cells.values[:, used[0]], model.get("whole_range", [-np.inf, np.inf])
    fits = span and 2 * span[0] - span[1] <= first.min() and first.max() <= 2 * span[1] - span[0]
    has_ids = usual != used[0] and are_ids(first) and not fits
    if not classes and "whole_range" not in model and are_ids(first):  # An older model's file cannot tell.
        warnings.warn(f"in {cells.path}, {cells.column(usual)} is taken for the target", stacklevel=5)
    is_no_label = classes and (np.nansum(own % 1) or (found and np.fmin.reduce(own) < np.fmax.reduce(own)))
    if is_no_label or (has_ids and not cells.is_text(usual) and np.isfinite(own).any()):
        raise ValueError(
            f"{cells.path} has a column more than the model takes, and {cells.column(usual)}, where training "
            "had the labels, may be a feature; remove the column that is no feature"
        )
    return usual
