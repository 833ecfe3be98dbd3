"""A table's features as one array: its numbers, the categories of its text, and its gaps."""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from funnet.datasets.cells import Cells, Texts
from funnet.datasets.columns import is_text
from funnet.datasets.numerals import is_gap

_FEW, _MOST = 10, 1000


def text_features(cells: Cells, features: Sequence[int]) -> dict[int, Texts]:
    """The columns that have categories. A stray word among numbers does not make one."""
    found, unique = {}, []
    for at in features:
        if not (words := np.count_nonzero(cells.is_word[:, at])):
            continue
        column = cells.texts(at)
        counts = np.bincount(column.codes)[[not is_gap(text) for text in column.texts]]
        if len(counts) > min(_MOST, max(_FEW, counts.sum() / 2)) and words > counts.sum() / 10:
            unique.append(
                (at, f"{cells.column(at)} has {len(counts):,} different texts in {counts.sum():,} rows")
            )
        elif is_text(cells, at) or (len(counts) <= _FEW and words > 1):  # Such as 0, 1, 2 and 3+.
            found[at] = column
    if unique:
        flag = " ".join(
            cells.names[at] if cells.names[at].isidentifier() else str(at + 1) for at, _ in unique
        )
        raise ValueError(
            f"in {cells.path}, {', and '.join(fact for _, fact in unique)}; a text that is different in "
            f"nearly every row, or has over {_MOST:,} values, is no category; leave it out (--ignore {flag})"
        )
    return found


def categories_of(column: Texts) -> tuple[str, ...]:
    """A column's different texts, but for gaps."""
    return tuple(text for text in column.texts if not is_gap(text))


def coded(column: Texts, categories: Sequence[str]) -> np.ndarray:
    """Each row's index into `categories`. A gap is NaN, and a text that looks like none of them -1."""
    index = {text: at for at, text in enumerate(categories)}
    alike = {unicodedata.normalize("NFC", text): at for text, at in index.items()}
    codes = [index.get(text, alike.get(unicodedata.normalize("NFC", text), -1)) for text in column.texts]
    return np.where([is_gap(text) for text in column.texts], np.nan, codes)[column.codes]


def numbers(cells: Cells, columns: list[int], codes: Mapping[int, np.ndarray], rule: str = "") -> np.ndarray:
    """These columns as float32, with NaN for a gap. Those of text are given as their `codes`."""
    are_adjacent = columns == list(range(columns[0], columns[-1] + 1))  # A slice is much faster to copy.
    x, is_word = (
        own[:, columns[0] : columns[-1] + 1].copy() if are_adjacent else own.take(columns, axis=1)
        for own in (cells.values, cells.is_word)
    )
    is_bad = is_word | np.isinf(x)
    for column, own in codes.items():
        x[:, columns.index(column)], is_bad[:, columns.index(column)] = own, False
    if is_bad.any():
        row, at = divmod(int(is_bad.argmax()), len(columns))
        remedy = "encode text features (--text)" if is_text(cells, columns[at]) else "correct it"
        rule = rule or f"{remedy}, or leave the column out (--ignore)"
        fault = "too large for float32" if np.isinf(x[row, at]) else f"not a number; {rule}"
        raise ValueError(f"{cells.place(row, columns[at])}, which is {fault}")
    return x


def missing(cells: Cells, row: int, column: int) -> str:
    """A gap, as a message names it."""
    return cells.place(row, column) + (", which is not a number" if cells.cells(row)[column] else "")


def complete_rows(
    cells: Cells,
    x: np.ndarray,
    features: list[int],
    has_label: np.ndarray,
    at: int,
    gaps: str,
    are_classes: bool,
) -> np.ndarray:
    """Which rows have enough to be kept."""
    is_gap = np.isnan(x)
    kept = has_label & ~(is_gap.all(axis=1) if gaps == "keep" else is_gap.any(axis=1))
    if not kept.all() and (gaps == "refuse" or not kept.any()):
        row = int(kept.argmin())
        column = features[is_gap[row].argmax()] if has_label[row] else at
        fault = missing(cells, row, column)
        if column == at and are_classes:
            fault = f"{cells.path}, line {cells.lines[row]}, {cells.column(at)} has no label"
        remedy = "drop such rows or fill their gaps (--gaps)" if gaps == "refuse" else "every row has a gap"
        raise ValueError(f"{fault}; {remedy}")
    return kept
