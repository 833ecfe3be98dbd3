"""From a table's columns to arrays: numbers, categories and classes, and the checks that they are meant."""

import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from funnet.datasets.cells import Cells
from funnet.datasets.columns import either_way
from funnet.datasets.numerals import is_missing, is_number, is_word, number, tidy

_FEW, _MOST = 10, 1000
_SUMMARY = re.compile(r"(?i).*total.*|(sum|mean|average):?")


def numbers(cells: Cells, columns: list[int], codes: Mapping[int, np.ndarray], rule: str = "") -> np.ndarray:
    """These columns as float32, with NaN for a missing value. Those of text are given as their `codes`."""
    x = np.empty((len(cells.lines), len(columns)), np.float32, order="F")
    for at, own in zip(columns, x.T, strict=True):
        with np.errstate(over="ignore"):
            own[:] = codes.get(at, cells.values[:, at])
        if at in codes:
            continue
        if (is_bad := cells.words(at) | np.isinf(own)).any():
            row = int(is_bad.argmax())
            remedy = "encode text features (text=True, --text)" if cells.is_text(at) else "correct it"
            remedy = rule or f"{remedy}, or leave the column out (ignore=, --ignore)"
            if is_number(cells.texts(at).iloc[row]):
                remedy = "use one decimal mark, or give it (decimal=, --decimal)"
            fault = "too large for float32" if np.isinf(own[row]) else f"not a number; {remedy}"
            raise ValueError(f"{cells.place(row, at)}, which is {fault}")
        if at in cells.spelled and len(set("$€£") & set("".join(cells.distinct(at)))) > 1:
            raise ValueError(f"in {cells.path}, {cells.column(at)} mixes currencies; convert them to one")
    return np.ascontiguousarray(x)


def require_sharp(cells: Cells, column: int) -> None:
    """Refuse numbers that lie so close together, for their size, that float32 would blur them."""
    own = cells.values[:, column]
    low, high = np.fmin.reduce(own), np.fmax.reduce(own)
    size = max(abs(low), abs(high))
    if not size > 0 or (1e-30 < size < 2**24 and not size / 1e14 < high - low < size / 1000):
        return
    exact = np.unique(own[~np.isnan(own)])
    rounded, (first, middle, third) = exact.astype(np.float32), np.quantile(exact, [0.25, 0.5, 0.75])
    count = sum(map(is_number, cells.distinct(column))) if size >= 2**53 else len(exact)
    # Timestamps and dates share their first digits. Prices and populations differ in theirs.
    are_merged = len(np.unique(rounded)) < count and abs(middle) > max(2**24, 10 * (third - first))
    if are_merged or (len(exact) > 1 and np.median(abs(rounded - exact)) > (third - first) / 100):
        raise ValueError(
            f"in {cells.path}, {cells.column(column)} runs from {low:.15g} to {high:.15g}, and float32 keeps "
            f"only seven digits; subtract an offset from it, or {either_way(cells, column)}"
        )


def categories_of(cells: Cells, column: int) -> tuple[str, ...]:
    """The different texts of a column of categories. A stray word among numbers does not make one."""
    if not (words := cells.words(column).sum()):
        return ()
    found, rows = (
        tuple(itertools.filterfalse(is_missing, cells.distinct(column))),
        (~cells.each(column, is_missing)).sum(),
    )
    if len(found) > min(_MOST, max(_FEW, rows / 2)) and words > rows / 10:
        raise ValueError(
            f"in {cells.path}, {cells.column(column)} has {len(found):,} different texts in {rows:,} rows; a "
            f"text that is different in nearly every row, or has over {_MOST:,} values, is no category; "
            f"leave it out (ignore=[{column + 1}], --ignore {column + 1})"
        )
    is_mixed = len(found) <= _FEW and words > 1  # Such as 0, 1, 2 and 3+.
    return found if cells.is_text(column) or is_mixed else ()


def coded(cells: Cells, column: int, categories: Sequence[str]) -> np.ndarray:
    """Each row's index into `categories`. A missing value is NaN, and a text like none of them -1."""
    index = {key(text): at for key in (_spelling, tidy) for at, text in enumerate(categories)}
    return cells.each(
        column, lambda text: np.nan if is_missing(text) else index.get(text, index.get(_spelling(text), -1))
    )


def read_classes(cells: Cells, at: int, has_gaps: bool) -> tuple[list[str], np.ndarray]:
    """The classes, and each row's index into them or -1 if it has none. Labels are text, but `1.0` is `1`."""
    texts = cells.distinct(at)
    values = {text: number(text, cells.mark) for text in texts}
    are_numbers = not cells.words(at).any() and not all(map(math.isnan, values.values()))
    gaps = {
        text for text in texts if has_gaps and (math.isnan(values[text]) if are_numbers else is_missing(text))
    }
    given = [text for text in texts if text and text not in gaps]
    if are_numbers and (fractions := [t for t in given if values[t] % 1 > 0 and not re.search("[%$€£]", t)]):
        raise ValueError(
            f"{cells.place(fractions[0], at)}, but labels must be text or whole numbers; "
            "to predict a number, ask for regression (regression=True, --regression)"
        )
    whole = {text: re.sub(rf"^(-?\d+)[{cells.mark}]0+$", r"\1", text) for text in given}
    names = {text: whole[text] if whole[text] in whole else text for text in given}
    classes = sorted(set(names.values()), key=lambda text: (values[text] if are_numbers else 0, text))
    require_one_spelling(cells, at, classes, "spell a class one way")
    index = {name: label for label, name in enumerate(classes)}
    labels = cells.each(at, lambda text: index[names[text]] if text in names else -1).astype(np.int32)
    last = cells.texts(at).iloc[-1]
    is_cut = is_word(last) and cells.text.endswith(last.encode()) and labels[-1] not in labels[:-1]
    if is_cut and sum(name.startswith(last) for name in classes) > 1:
        raise ValueError(f"{cells.place(last, at)}; unless the file is cut short, add a line break")
    return classes, labels


def require_one_spelling(cells: Cells, column: int, values: Sequence[str], remedy: str) -> None:
    """Refuse two of a column's values that look like one, typed in two ways."""
    seen: dict[str, str] = {}
    for text in values:
        if (other := seen.setdefault(_spelling(text), text)) != text:
            raise ValueError(f"{cells.place(text, column)}, and another row {other!r}; {remedy}")


def _spelling(text: str) -> str:
    """`text` without what typing leaves to chance: its case, a full stop, and a number's leading zeros."""
    plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", tidy(text)))).strip()
    plain = re.sub(r"^\+?0*(\d+)(\.0*)?$", r"\1", plain)
    return plain.removesuffix(".").casefold() if len(plain) > 1 else plain


def require_no_totals(cells: Cells, columns: list[int]) -> None:
    """Refuse a row that adds up others in most of these columns: the first, the last, or one named so."""
    last, named = len(cells.lines) - 1, np.zeros(len(cells.lines), bool)
    for at in cells.spelled:
        named |= cells.each(at, lambda text: bool(_SUMMARY.fullmatch(text)))

    def sums_up(row: int, others: slice) -> bool:
        used = [at for at in columns if abs(cells.values[row, at]) > 0][:7]
        own, terms = cells.values[row, used], np.nan_to_num(cells.values[others, used], posinf=0, neginf=0)
        agrees = np.isclose(own, terms.sum(axis=0), rtol=1e-3, atol=0)
        if named[row] and row == last and len(terms) > 3:
            agrees |= np.isclose(own, terms.mean(axis=0), rtol=1e-2, atol=0)
        is_large = len(terms) > 3 and (abs(own) > abs(terms))[:, agrees].all(0).any()
        return len(terms) > 1 and 2 * agrees.sum() > len(used) and bool(named[row] or is_large)

    rows = np.flatnonzero(named).tolist() if named.mean() <= 1 / 3 else []
    totals = [row for start, row in itertools.pairwise([-1, *rows]) if sums_up(row, slice(start + 1, row))]
    totals = totals if 2 * len(totals) > len(rows) else []  # A few may add up by chance.
    totals += [row for row, others in ((0, slice(1, None)), (last, slice(last))) if sums_up(row, others)]
    if totals:
        raise ValueError(f"{cells.path}, line {cells.lines[totals[0]]}, has totals of other rows; remove it")
