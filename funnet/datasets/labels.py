"""From a column of labels to classes, and the rows that only look like examples."""

import itertools
import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from funnet.datasets.cells import Cells, Texts
from funnet.datasets.numerals import is_gap, number

_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "mean", "average"}


def read_classes(cells: Cells, at: int) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
    """The classes, each row's index into them or -1 for a gap, and notes on spellings that are one class."""
    texts, codes = cells.texts(at)
    rows, has_words = np.unique(codes, return_index=True)[1], cells.is_word[:, at].any()
    keys: dict[int, str | float] = {code: text for code, text in enumerate(texts) if not is_gap(text)}
    numbers = {code: number(texts[code], cells.mark) for code in keys}
    has_numbers = not all(map(math.isnan, numbers.values()))
    if has_numbers and not has_words and not any(abs(value) >= 2**53 for value in numbers.values()):
        keys = {code: value for code, value in numbers.items() if not math.isnan(value)}
        if fractions := [int(rows[code]) for code, value in numbers.items() if value % 1 > 0]:
            raise ValueError(
                f"{cells.place(min(fractions), at)}, but labels must be text or whole numbers; "
                "to predict a number, ask for regression (--regression)"
            )
    elif slip := spelled_twice(Texts(texts, codes)):
        raise ValueError(f"{cells.place(slip[0], at)}, and other rows {slip[1]!r}; spell a class one way")
    index = {key: label for label, key in enumerate(sorted(set(keys.values())))}
    labels = np.array([index[keys[code]] if code in keys else -1 for code in range(len(texts))], np.int32)
    spellings: dict[int, list[str]] = {label: [] for label in index.values()}
    for code in sorted(keys, key=rows.__getitem__):
        spellings[index[keys[code]]].append(texts[code])
    notes = [
        f"the labels {' and '.join(map(repr, own))} are one class" for own in spellings.values() if own[1:]
    ]
    return tuple(own[0] for own in spellings.values()), labels[codes], notes


def spelled_twice(column: Texts) -> tuple[int, str] | None:
    """The first row of a text that is another but for case, a full stop or Unicode, and that other."""
    seen: dict[str, str] = {}
    for code, text in enumerate(column.texts):
        plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", text))).strip()
        key = plain.removesuffix(".0").removesuffix(".").casefold() if len(plain) > 1 else plain
        if not is_gap(text) and (other := seen.setdefault(key, text)) != text:
            return int(np.argmax(column.codes == code)), other
    return None


def require_meant(cells: Cells, at: int, classes: Sequence[str], labels: np.ndarray) -> None:
    """Refuse a class of one row that is more likely a header, a row of totals or a line cut short."""
    counts, last = np.bincount(labels[labels >= 0]), len(labels) - 1
    for row in np.flatnonzero(np.isin(labels, np.flatnonzero(counts == 1)) & cells.is_word[:, at]).tolist():
        text = classes[labels[row]]
        is_cut = row == last and any(other != text and other.startswith(text) for other in classes)
        is_header = not row and not any(cells.names) and np.median(counts) > 4 and (counts == 1).sum() == 1
        if (
            is_cut
            or is_header
            or _names_totals(cells, row, text)
            or (row in (0, last) and _is_sum(cells, row))
        ):
            raise ValueError(
                f"{cells.path}, line {cells.lines[row]}, {cells.column(at)} has the only label {text!r}; if "
                "that line is a header, name the column of labels (--label), and if it has totals or is cut "
                "short, remove it"
            )


def require_no_totals(cells: Cells, naming: Sequence[int], apart: Sequence[int]) -> None:
    """Refuse a row that a `naming` column calls totals, or that sums every column not set `apart`."""
    totals = [row for row in (0, len(cells.lines) - 1) if _is_sum(cells, row, apart, least=2)]
    for column in naming:
        if len(words := np.flatnonzero(cells.is_word[:, column])):
            texts, codes = cells.texts(column)
            rare = words[np.bincount(codes)[codes[words]] == 1] if 2 * len(words) > len(codes) else words
            totals += [row for row in rare.tolist() if _names_totals(cells, row, texts[codes[row]])]
    for column in np.flatnonzero(cells.is_word.any(axis=0)).tolist():
        totals += _subtotals(cells, column, apart)
    if totals:
        line = cells.lines[min(totals)]
        raise ValueError(f"{cells.path}, line {line}, has totals of the other rows; remove it")


def _subtotals(cells: Cells, column: int, apart: Sequence[int]) -> list[int]:
    """Rows that this column calls totals, and whose numbers add up the rows since the last such."""
    texts, codes = cells.texts(column)
    named = np.flatnonzero(np.array(["total" in text.casefold() for text in texts])[codes]).tolist()
    found = []
    for last, row in itertools.pairwise([-1, *named]):
        own = [at for at in np.flatnonzero(np.isfinite(cells.values[row])) if at not in apart]
        sums = np.nansum(cells.values[last + 1 : row, own], axis=0, dtype=float)
        if row - last > 2 and sums.any() and np.allclose(cells.values[row, own], sums, rtol=1e-3):
            found.append(row)
    return found if 2 * len(found) > len(named) else []  # A few may add up by chance.


def _names_totals(cells: Cells, row: int, text: str) -> bool:
    """Among the other rows, a word such as `average` may be a grade."""
    name = text.casefold().rstrip(":")
    return name in _SUMMARIES and ("total" in name or row in (0, len(cells.lines) - 1))


def _is_sum(cells: Cells, row: int, apart: Sequence[int] = (), least: int = 1) -> bool:
    """Whether each of a row's numbers is the sum of its column's others, and `least` add up several."""
    columns = [at for at in np.flatnonzero(np.isfinite(cells.values[row])) if at not in apart]
    halves = ((cells.values[row, at], np.nansum(cells.values[:, at], dtype=float) / 2) for at in columns)
    if len(cells.lines) <= 3 or not all(math.isclose(*pair, rel_tol=1e-3) for pair in halves):
        return False
    return len([at for at in columns if np.count_nonzero(cells.values[:, at]) > 2]) >= least
