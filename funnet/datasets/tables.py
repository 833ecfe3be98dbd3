"""Numeric tables with a column of labels."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from funnet.core.arguments import require_flag
from funnet.datasets.cells import LABEL_NAMES, Cells, read_cells
from funnet.datasets.numerals import is_missing, number

_INDEX_NAME = re.compile(r"(?i:|index|row|no\.?|nr|unnamed: 0|(.*[\W_])?id)|.*[a-z]I[dD]")
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_TEXT_LABELS, _ALL_NUMBERS = "only the labels may be text", "regression takes only numbers"


@dataclass(frozen=True)
class Table:
    """A table's rows, in the order of the file.

    Attributes:
        x: The features, as float32 `(rows, columns)`.
        labels: Each row's class, as an int32 index into `classes`. For regression, its target as float32.
        classes: The labels as the file has them, sorted. Labels that are all numbers sort as numbers.
            For regression, there are none.
        columns: The header's name for each feature, or empty strings.
        label_column: The column of labels, in words: `"column 5 (species)"`.
        label_at: How many features come before the labels.
        ignored: The columns that only number the rows.
    """

    x: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    classes: tuple[str, ...]
    columns: tuple[str, ...]
    label_column: str
    label_at: int
    ignored: tuple[str, ...]


def table(
    path: str | os.PathLike[str],
    *,
    label: str | int | None = None,
    decimal: str | None = None,
    regression: bool = False,
) -> Table:
    """Read a CSV file, or a table with tabs, semicolons, bars or spaces between its cells.

    Args:
        label: The column of labels, by name or by number from 1. It is needed only when it is not evident.
        decimal: The decimal mark, `"."` or `","`. It is needed only when the file leaves it open.
        regression: Whether the labels are numbers to predict, and not classes. Then `label` is needed.
    """
    require_flag(regression, "regression")
    if regression and label is None:
        raise ValueError(
            f"for regression on {path}, give the name or number of the column to predict (--label)"
        )
    cells = read_cells(Path(path).expanduser(), [label] if isinstance(label, str) else [])
    values, (used, ignored) = _values(cells, decimal), _columns(cells)
    at = _evident_label(cells, values, used) if label is None else _named_label(cells, label)
    features = [column for column in used if column != at]
    if not features:
        raise ValueError(f"{path} has labels, but no column of numbers beside them")
    classes: tuple[str, ...] = ()
    if regression:
        numbers = _features(cells, values, [*features, at], _ALL_NUMBERS)
        _require_no_totals(cells, ignored, numbers)
        x, labels = numbers[:, :-1].copy(), numbers[:, -1].copy()
    else:
        classes, labels = _classes(cells, values, at)
        x = _features(cells, values, features, _TEXT_LABELS)
    names = tuple(cells.names[column] for column in features)
    left_out = tuple(cells.column(column) for column in ignored if column != at)
    return Table(
        x, labels, classes, names, cells.column(at), sum(column < at for column in features), left_out
    )


def rows_like(
    path: Path, columns: Sequence[str], classes: Sequence[str], label_at: int, decimal: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The features that a model was trained on, and each row's line.

    If both tables have a header, columns go by name. Otherwise they go in order, with or without the labels.
    A model for regression has no `classes`.
    """
    cells = read_cells(path, columns)
    (used, ignored), wanted = _columns(cells), [name.casefold() for name in columns]
    if not classes:
        _require_no_totals(cells, ignored)
    names = [name.casefold() for name in cells.names]
    if all(wanted) and len(set(wanted)) == len(wanted) and any(names):
        if unclear := [name for name in columns if names.count(name.casefold()) != 1]:
            raise ValueError(
                f"{path} must have one column named {unclear[0]!r}, which the model was trained on"
            )
        used = [names.index(name) for name in wanted]
    elif len(used) == len(columns) + 1 and not classes:
        target = cells.column(used.pop(label_at))
        warnings.warn(
            f"in {path}, {target} is taken for the target, as in training, and left out", stacklevel=2
        )
    elif len(used) == len(columns) + 1:
        held = {
            at: {cells.texts[code] for code in np.unique(cells.codes[:, at])}
            for at in (used[label_at], used[0], used[-1])
        }
        known = [
            at
            for at in held
            if all(
                text in classes or is_missing(text) or text.removesuffix(".0") in classes for text in held[at]
            )
        ]
        if not known:
            raise ValueError(
                f"{path} has a column more than the model takes, and no column of its labels; remove it"
            )
        # An image's corners are 0, as a label may be.
        used.remove(max(known, key=lambda at: held[at] != {"0"}))
    elif len(used) != len(columns):
        raise ValueError(
            f"{path} has {len(used)} columns, but the model takes {len(columns)}, and a label or none"
        )
    return _features(
        cells, _values(cells, decimal), used, _TEXT_LABELS if classes else _ALL_NUMBERS
    ), cells.lines


def _values(cells: Cells, decimal: str | None) -> np.ndarray:
    """The number that each distinct text is, or NaN. Cells that only one mark can read decide the mark."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if decimal or (not any("," in text for text in cells.texts) and cells.separator != ";"):
        return np.array([number(text, decimal or ".") for text in cells.texts])
    point, comma = (np.array([number(text, mark) for text in cells.texts]) for mark in ".,")
    for_point, for_comma = np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)
    either = ~np.isnan(point + comma) & (point != comma)

    def first(which: np.ndarray) -> str:
        row, column = np.argwhere(which[cells.codes])[0]
        return f"{cells.place(row, column)} has {cells.text(row, column)!r}"

    if for_point.any() and for_comma.any():
        raise ValueError(f"{first(for_point)}, but {first(for_comma)}; use one decimal mark throughout")
    if either.any() and not (for_point | for_comma).any():
        raise ValueError(
            f"{first(either)}, which could be a fraction or thousands; give the decimal mark (--decimal)"
        )
    return comma if for_comma.any() else point


def _columns(cells: Cells) -> tuple[list[int], list[int]]:
    """The columns that have data, and a first one that only numbers or names the rows."""
    filled = np.array([bool(text) for text in cells.texts])[cells.codes].any(axis=0)
    used = [at for at, name in enumerate(cells.names) if filled[at] or name]
    is_named = any(cells.names) and bool(_INDEX_NAME.fullmatch(cells.names[used[0]]))
    is_index = is_named and len(np.unique(cells.codes[:, used[0]])) == len(cells.codes)
    return used[is_index:], used[:is_index]


def _named_label(cells: Cells, label: str | int) -> int:
    name, width = str(label).strip().casefold(), len(cells.names)
    named = [at for at, own in enumerate(cells.names) if own.casefold() == name and isinstance(label, str)]
    if len(named) == 1:
        return named[0]
    if not named and name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    known = ", ".join(filter(None, cells.names[:12])) + (", ..." if width > 12 else "")
    choices = f"a number from 1 to {width}" + (f", or one of {known}" if any(cells.names) else "")
    raise ValueError(f"{cells.path} has {len(named) or 'no'} columns named {label!r}; give {choices}")


def _evident_label(cells: Cells, values: np.ndarray, used: list[int]) -> int:
    """The one column that is text, or else is named as labels are, or else is whole numbers at one end."""
    is_word = np.isnan(values) & ~np.array([is_missing(text) for text in cells.texts])
    wordy = is_word[cells.codes].sum(axis=0) > (~np.isnan(values))[cells.codes].sum(axis=0)

    def has_classes(column: int) -> bool:
        own = np.unique(values[cells.codes[:, column]])
        own = own[np.isfinite(own)]
        return 2 <= len(own) <= max(10, len(cells.codes) ** 0.5) and bool((own % 1 == 0).all())

    names = [name.casefold() for name in cells.names]
    known = LABEL_NAMES - {"y"} if "x" in names else LABEL_NAMES
    named = [at for at in used if names[at] in known and has_classes(at)]
    last = [used[-1]] if has_classes(used[-1]) else []
    first = [used[0]] if has_classes(used[0]) and (last or not any(names)) else []
    # Beside a column with a label's name, text may be a feature or notes, so both are candidates.
    found = [at for at in used if wordy[at] or at in named] if wordy[used].any() else []
    # A name such as `class` may be a feature's, and so may any other first column's.
    found = found or [at for at in named if names[at] in ("label", "target")]
    found = found or sorted({*(named or first), *last})
    if len(found) != 1:
        doubt = (
            f"it could be {' or '.join(map(cells.column, found[:3]))}"
            if found
            else "none is text or named label, if the table has labels at all"
        )
        raise ValueError(
            f"in {cells.path}, the column of labels is not evident: {doubt}; "
            "give its name or number (--label), and say if it has numbers to predict (--regression)"
        )
    return found[0]


def _classes(cells: Cells, values: np.ndarray, at: int) -> tuple[tuple[str, ...], np.ndarray]:
    codes, rows, back = np.unique(cells.codes[:, at], return_index=True, return_inverse=True)
    texts, numbers = [cells.texts[code] for code in codes], values[codes]
    for text, row, value in sorted(zip(texts, rows, numbers, strict=True), key=lambda found: found[1]):
        if (is_missing(text) and text.casefold() not in ("none", "-")) or (
            is_missing(text) and np.isfinite(numbers).any()
        ):
            raise ValueError(f"{cells.place(row, at)} has no label")
        if np.isfinite(numbers).all() and value % 1:
            raise ValueError(
                f"{cells.place(row, at)} has {text!r}, but labels must be text or whole numbers; "
                "to predict a number, ask for regression (--regression)"
            )
    is_numeric = np.isfinite(numbers).all()
    _, firsts, labels = np.unique(numbers if is_numeric else texts, return_index=True, return_inverse=True)
    classes, labels = tuple(texts[first] for first in firsts), labels[back].astype(np.int32)
    if not is_numeric:
        _require_meant(cells, values, at, classes, labels)
    if len(classes) < 2:
        raise ValueError(
            f"in {cells.path}, every label in {cells.column(at)} is {classes[0]!r}; two classes are needed"
        )
    return classes, labels


def _require_no_totals(cells: Cells, index: list[int], numbers: np.ndarray | None = None) -> None:
    """Refuse a first or last row that the `index` column names as totals, or whose `numbers` are sums."""
    for row in 0, len(cells.lines) - 1:
        is_total = any(cells.text(row, column).casefold().rstrip(":") in _SUMMARIES for column in index)
        if numbers is not None and len(numbers) > 3:
            is_total |= np.allclose(numbers[row], numbers.sum(axis=0, dtype=float) / 2, rtol=1e-3, atol=0)
        if is_total:
            raise ValueError(
                f"{cells.path}, line {cells.lines[row]}, has totals of the other rows; remove it"
            )


def _require_meant(
    cells: Cells, values: np.ndarray, at: int, classes: tuple[str, ...], labels: np.ndarray
) -> None:
    """Refuse a class that is more likely a header, a row of totals, a line cut short, or a slip of case."""
    counts = np.bincount(labels)
    for row in 0, len(labels) - 1:
        text = classes[labels[row]]
        is_cut = row and any(other != text and other.startswith(text) for other in classes)
        is_header = not row and not any(cells.names) and np.median(counts) > 4 and (counts == 1).sum() == 1
        if counts[labels[row]] == 1 and (is_cut or is_header or _is_summary(cells, values, row, text)):
            raise ValueError(
                f"{cells.place(row, at)} has the only label {text!r}; if that line is a header, name the "
                "column of labels (--label), and if it has totals or is cut short, remove it"
            )
    folded: dict[str, str] = {}
    for label, text in enumerate(classes):
        if len(text) > 1 and (other := folded.setdefault(text.casefold(), text)) != text:
            place = cells.place(int(np.argmax(labels == label)), at)
            raise ValueError(
                f"{place} has the label {text!r}, and other rows {other!r}; spell a class one way"
            )


def _is_summary(cells: Cells, values: np.ndarray, row: int, label: str) -> bool:
    """Whether a row is named as totals are, or has the sum of the others in every column of numbers."""
    numbers = np.nan_to_num(values)[cells.codes]
    is_sum = len(numbers) > 3 and np.allclose(2 * numbers[row], numbers.sum(axis=0), rtol=1e-3)
    return is_sum or label.casefold().rstrip(":") in _SUMMARIES


def _features(cells: Cells, values: np.ndarray, columns: list[int], rule: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        x = values.astype(np.float32)[cells.codes[:, columns]]
    if not np.isfinite(x).all():
        row, column = np.argwhere(~np.isfinite(x))[0]
        text = cells.text(row, columns[column])
        fault = "too large for float32" if np.isinf(x[row, column]) else f"not a number; {rule}"
        raise ValueError(
            f"{cells.place(row, columns[column])} "
            + (f"has {text!r}, which is {fault}" if text else "is empty")
        )
    return x
