"""What each of a table's columns is for: the labels, a feature, or only the rows' numbers."""

import re

import numpy as np

from funnet.datasets.cells import Cells
from funnet.datasets.layout import LABEL_NAMES
from funnet.datasets.numerals import tidy

_ID_NAME = re.compile(r"(?i:unnamed: 0|(.*[\W_])?id)|.*[a-z]I[dD]")
_COUNTER_NAME = re.compile(r"(?i)index|row|no\.?|nr")  # A measurement may have one of these too.


def named_column(cells: Cells, column: str | int) -> int:
    """The column that has this name, or else this number from 1."""
    name, width = tidy(str(column)).casefold(), len(cells.names)
    named = [at for at, own in enumerate(cells.names) if own.casefold() == name and isinstance(column, str)]
    if len(named) == 1:
        return named[0]
    if not named and name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    known = ", ".join(filter(None, cells.names[:12])) + (", ..." if width > 12 else "")
    choices = f"a number from 1 to {width}" + (f", or one of {known}" if any(cells.names) else "")
    raise ValueError(f"{cells.path} has {len(named) or 'no'} columns named {column!r}; give {choices}")


def filled_columns(cells: Cells) -> list[int]:
    """The columns that have a name, or anything in them."""
    has_data = ~np.isnan(cells.values).all(axis=0)
    return [at for at, name in enumerate(cells.names) if name or has_data[at] or any(cells.distinct(at))]


def id_columns(cells: Cells, columns: list[int]) -> list[int]:
    """Those that are named as ids are, and have a different text or whole number in each row."""

    def has_ids(at: int) -> bool:
        name, own = cells.names[at], cells.values[:, at]
        is_named = _ID_NAME.fullmatch(name) if name else any(cells.names) and at == columns[0]
        if not (is_named or (_COUNTER_NAME.fullmatch(name) and (cells.is_text(at) or counts(own)))):
            return False
        if name.casefold() in ("", "unnamed: 0") and (own % 1 == 0).all():
            return True  # The index of pandas repeats where frames were joined.
        return are_ids(own) if (abs(own) < 2**53).all() else len(cells.distinct(at)) == len(own)

    return list(filter(has_ids, columns))


def are_ids(column: np.ndarray) -> bool:
    """Whether numbers are whole, and all different."""
    return bool((column % 1 == 0).all()) and len(np.unique(column)) == len(column)


def either_way(cells: Cells, column: int) -> str:
    """The two answers to whether a column is a feature."""
    at = column + 1
    return f"leave it out (ignore=[{at}], --ignore {at}), or take it as it is (keep=[{at}], --keep {at})"


def counts(column: np.ndarray) -> bool:
    """Whether numbers could be a counter: whole ones that rise or fall, or even steps in any order."""
    own = column[np.isfinite(column)]
    if len(own) < 2:
        return False
    is_whole, steps = np.array_equal(own, own.round()), np.diff(own)
    if is_whole and ((steps >= 0).all() or (steps <= 0).all()):
        return bool(3 * np.count_nonzero(steps) >= len(steps))
    steps = np.diff(np.sort(own))
    step = steps.min()
    is_even = step > 0 and np.isclose(steps, step, atol=0).mean() > 0.7
    return bool(is_even and (is_whole or np.allclose(own / step, (own / step).round(), rtol=1e-9, atol=1e-3)))


def require_no_leak(cells: Cells, features: list[int], kept: np.ndarray, labels: np.ndarray) -> None:
    """Refuse a feature that numbers the rows in the order of their labels, and so gives them away."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    by_chance = len(labels) * (1 - (shares**2).sum())  # The changes of label in shuffled rows.
    for at in features if by_chance >= 4 else ():
        own, is_named = cells.values[:, at], _COUNTER_NAME.fullmatch(cells.names[at])
        start = own[:1000]  # It rules out nearly every column, unless that is of shuffled whole numbers.
        may_count = counts(start) or (len(set(start)) == len(start) and (start % 1 == 0).all())
        if may_count and (is_named or counts(own)):
            steps = np.diff(labels[np.argsort(own[kept], kind="stable")[: np.isfinite(own[kept]).sum()]])
            if (steps >= 0).all() or (steps <= 0).all() or np.count_nonzero(steps) <= by_chance / 2:
                raise ValueError(
                    f"in {cells.path}, {cells.column(at)} seems to count the rows in the order of their "
                    f"labels, so it would give the labels away; {either_way(cells, at)}"
                )


def evident_label(cells: Cells, used: list[int], has_text_features: bool) -> int:
    """The one column that is named as labels are, or else is text, or else is whole numbers at one end."""

    def has_classes(at: int) -> bool:
        own = np.unique(cells.values[:, at])
        own = own[np.isfinite(own)]
        return np.array_equal(own, own.round()) and 2 <= len(own) <= max(10, len(cells.lines) ** 0.5)

    names = [name.casefold() for name in cells.names]
    known = LABEL_NAMES - {"y"} if "x" in names else LABEL_NAMES
    wordy = list(filter(cells.is_text, used))
    named = [at for at in used if names[at] in known and (cells.is_text(at) or has_classes(at))]
    last = list(filter(has_classes, used[-1:]))
    first = list(filter(has_classes, used[:1])) if last or not any(names) else []
    # A name such as `class` may be a feature's, and so may a text or a first column.
    found = [at for at in named if names[at] in ("label", "target")]
    if wordy and not has_text_features and not found:
        found = sorted({*wordy, *(named or last)})
    found = found or sorted({*wordy, *(named or first), *last})
    if len(found) != 1:
        choices = " or ".join(map(cells.column, found[:3])) + (" or another" if found[3:] else "")
        doubt = f"it could be {choices}" if found else "none is text or named label, if the table has labels"
        raise ValueError(
            f"in {cells.path}, the column of labels is not evident: {doubt}; give its name or number "
            "(label=, --label), and say if it has numbers to predict (regression=True, --regression)"
        )
    return found[0]
