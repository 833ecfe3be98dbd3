"""Whether a table's first row is its header."""

import itertools
from collections.abc import Set

import numpy as np

from funnet.datasets.numerals import is_number, is_word, number

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "species", "outcome"}


def is_heading(row: list[str], numeric: list[bool]) -> bool:
    """Whether a row has words, and no numbers, in the `numeric` columns. Names and units do."""
    above = list(itertools.compress(row, numeric))
    return any(map(is_word, above)) and not any(map(is_number, above))


def is_header(rows: list[list[str]], numeric: list[bool], names: Set[str], data: Set[str]) -> bool | None:
    """Whether the first row is a header, which may have these `names`, or None if the rows leave it open."""
    top, columns = rows[0], list(itertools.zip_longest(*rows, fillvalue=""))
    words = [own for own in columns if is_word(own[0])]
    texts = [own for own, a in itertools.zip_longest(columns, numeric) if is_word(own[0]) and not a]
    heading, lower = is_heading(top, numeric), {cell.casefold() for cell in top}
    counts = list(filter(None, top)) == [str(n) for n in range(sum(map(bool, top)))]  # As pandas names them.
    if (heading and len(words) > len(texts) + 1) or (len(names) > 2 and names <= lower):
        return True
    if any(own[0] in data or own[0] in own[1:] for own in texts):  # A word that comes again is a value.
        return None if heading else False
    if heading or not (names | LABEL_NAMES).isdisjoint(own[0].casefold() for own in words):
        return True
    if counts and (len(top) > 4 or (len(top) > 2 and any(map(is_word, rows[-1])))):
        return True
    is_alone = any(2 * len(set(own[1:])) < len(own) > 1 for own in texts)  # It is above a few other words.
    if words and not any(map(is_number, top)):
        return True if len(rows) == 1 or (is_alone and all(top[1:])) else None
    numbers = [[number(cell.replace(",", "."), ".") for cell in own] for own in columns if is_number(own[0])]
    is_odd = len(words) > len(texts) or (counts and len(top) > 2) or _are_unlike(np.array(numbers).T)
    return None if is_alone or is_odd else False


def _are_unlike(rows: np.ndarray) -> bool:
    """Whether the first row goes in even steps, or lies far from the others, as years and wavelengths do."""
    if len(rows) < 2:
        return False
    steps, low, high = np.diff(rows), np.fmin.reduce(rows[1:]), np.fmax.reduce(rows[1:])
    is_even = np.isclose(steps, steps[:, :1]).all(axis=1) & steps.all(axis=1) & (steps.shape[1] > 1)
    is_far = (abs(rows[0] - (low + high) / 2) > 1.5 * (high - low)) & (len(rows) > 5)
    return bool((is_even[0] and is_even.mean() < 0.8) or is_far.sum() > max(1, len(is_far) / 2))
