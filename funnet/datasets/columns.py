"""What each of a table's columns is for: the labels, a feature, or only the rows' numbers."""

import re

import numpy as np

from funnet.datasets.cells import Cells
from funnet.datasets.layout import LABEL_NAMES

_INDEX_NAME = re.compile(r"(?i:|index|row|no\.?|nr|unnamed: 0|(.*[\W_])?id)|.*[a-z]I[dD]")


def data_columns(cells: Cells) -> tuple[list[int], list[int]]:
    """The columns that have data, and those that only number or name the rows."""
    first, index = cells.cells(0), []
    blank = [at for at, name in enumerate(cells.names) if not (name or first[at])]
    empty = [at for at in blank if np.isnan(cells.values[:, at]).all() and cells.texts(at).texts == [""]]
    used = [at for at in range(len(first)) if at not in empty]
    for at in used:
        name, own = cells.names[at], cells.values[:, at]
        if not (any(cells.names) and _INDEX_NAME.fullmatch(name)):
            continue
        distinct = len(cells.texts(at).texts if not (abs(own) < 2**24).all() else np.unique(own))
        if distinct == len(own) and (
            at == used[0] or (name and np.array_equal(own, own.round(), equal_nan=True))
        ):
            index.append(at)
    return [at for at in used if at not in index], index


def named_column(cells: Cells, column: str | int) -> int:
    """The column that has this name, or else this number from 1."""
    name, width = " ".join(str(column).casefold().split()), len(cells.names)
    named = [at for at, own in enumerate(cells.names) if own.casefold() == name and isinstance(column, str)]
    if len(named) == 1:
        return named[0]
    if not named and name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    known = ", ".join(filter(None, cells.names[:12])) + (", ..." if width > 12 else "")
    choices = f"a number from 1 to {width}" + (f", or one of {known}" if any(cells.names) else "")
    raise ValueError(f"{cells.path} has {len(named) or 'no'} columns named {column!r}; give {choices}")


def is_text(cells: Cells, column: int) -> bool:
    """Whether a column has more words than numbers."""
    words = np.count_nonzero(cells.is_word[:, column])
    return bool(words and words > np.count_nonzero(~np.isnan(cells.values[:, column])))


def has_classes(cells: Cells, column: int) -> bool:
    """Whether a column has a few different whole numbers."""
    own = cells.values[:, column]
    own = own[np.isfinite(own)]
    return np.array_equal(own, own.round()) and 2 <= len(np.unique(own)) <= max(10, len(cells.lines) ** 0.5)


def evident_label(cells: Cells, used: list[int], has_text_features: bool) -> int:
    """The one column that is text, or else is named as labels are, or else is whole numbers at one end."""
    names = [name.casefold() for name in cells.names]
    known = LABEL_NAMES - {"y"} if "x" in names else LABEL_NAMES
    named = [at for at in used if names[at] in known and has_classes(cells, at)]
    last = [at for at in used[-1:] if has_classes(cells, at)]
    first = [at for at in used[:1] if has_classes(cells, at) and (last or not any(names))]
    has_words = np.bincount(np.flatnonzero(cells.is_word) % len(names), minlength=len(names))
    wordy = [at for at in used if has_words[at] and is_text(cells, at)]
    # A name such as `class` may be a feature's, and so may any other first column's.
    certain = [at for at in sorted(named + wordy) if names[at] in ("label", "target")]
    if has_text_features:
        found = certain or sorted({*wordy, *(named or first), *last})
    else:  # Beside a column with a label's name, text may be a feature or notes, so both are candidates.
        found = sorted({*wordy, *named}) if wordy else certain or sorted({*(named or first), *last})
    if len(found) != 1:
        choices = " or ".join(map(cells.column, found[:3])) + (" or another" if found[3:] else "")
        doubt = f"it could be {choices}" if found else "none is text or named label, if the table has labels"
        raise ValueError(
            f"in {cells.path}, the column of labels is not evident: {doubt}; "
            "give its name or number (--label), and say if it has numbers to predict (--regression)"
        )
    return found[0]
