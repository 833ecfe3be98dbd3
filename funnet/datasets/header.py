"""Whether a table's first row is its header."""

import itertools
from collections.abc import Set

import numpy as np

from funnet.datasets.numerals import is_number, is_word, number

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "species", "outcome"}


def is_heading(row: list[str], numeric: list[bool]) -> bool:
    """Whether a row has words and no numbers in the `numeric` columns, or only dashes, as units may."""
    above = list(itertools.compress(row, numeric))
    return (any(map(is_word, above)) and not any(map(is_number, above))) or set(row) == {"", "-"}


def is_header(rows: list[list[str]], numeric: list[bool], names: Set[str], data: Set[str]) -> bool | None:
    """Whether the first row is a header, or None if the rows leave that open.

    Args:
        names: The names that are expected, in lower case. They are empty if a model's table had no header.
        data: Words that are known to be values.
    """
    top, columns = rows[0], list(itertools.zip_longest(*rows, fillvalue=""))
    words = [own[0] for own in columns if is_word(own[0])]
    texts = [own for own, has in itertools.zip_longest(columns, numeric) if is_word(own[0]) and not has]
    heading, has_names = is_heading(top, numeric), any(names) and names <= set(map(str.casefold, top))
    if (heading and len(set(words)) > len(texts) + 1) or (has_names and (len(names) > 2 or words)):
        return True
    if any(own[0] in data or own[0] in own[1:] for own in texts):  # A word that comes again is a value.
        return None if heading else False
    counts = list(filter(None, top)) == [str(n) for n in range(sum(map(bool, top)))]  # As pandas names them.
    is_numbered = counts and (len(top) > 4 or (len(top) > 2 and any(map(is_word, rows[-1]))))
    if heading or is_numbered or not (names | LABEL_NAMES).isdisjoint(map(str.casefold, words)):
        return True
    is_alone = any(0 < len(set(own[1:])) < 0.7 * len(own[1:]) for own in texts)  # Above a few other words.
    if words and not any(map(is_number, top)):
        return True if all(map(is_word, top[1:])) and (is_alone or len(rows) == 1) else None
    numbers = [[number(cell.replace(",", "."), ".") for cell in own] for own in columns if is_number(own[0])]
    is_odd = is_alone or has_names or (counts and len(top) > 2) or _are_unlike(np.array(numbers).T)
    return None if len(words) > len(texts) or (is_odd and names != {""}) else False


def _are_unlike(rows: np.ndarray) -> bool:
    """Whether the first row is a series, as years and wavelengths are, or lies far from the other rows."""
    if len(rows) < 2 or rows.shape[1] < 2:
        return False
    steps, low, high = np.diff(rows), np.fmin.reduce(rows[1:]), np.fmax.reduce(rows[1:])
    is_even = np.isclose(steps, steps[:, :1]).all(axis=1) & steps.all(axis=1) & (rows.shape[1] > 2)
    is_rising = (steps > 0).all(axis=1) & (rows == rows.round()).all(axis=1)
    is_series = is_even | (is_rising & ((rows[:, -1] < 1.25 * rows[:, 0]) | (rows.shape[1] > 4)))
    is_far = (abs(rows[0] - (low + high) / 2) > 1.5 * (high - low)) & (len(rows) > 5)
    return bool((is_series[0] and is_series.mean() < 0.8) or is_far.mean() > 0.5)
