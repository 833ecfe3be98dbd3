"""What a table's first rows show: its separator, its header, and the line on which its data starts."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Set
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from funnet.datasets.numerals import is_number, is_word, number, tidy

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "species", "outcome"}
_SAMPLE_CELLS = 50_000


class Layout(NamedTuple):
    """The separator, the columns' names, the first rows by their lines, and the titles' lines."""

    separator: str
    names: list[str]
    sample: dict[int, list[str]]
    titles: list[int]


def records(text: bytes, separator: str, first: int = 1) -> Iterator[tuple[int, list[str]]]:
    """The number of the line on which each row starts, from the `first` line on, and the row's cells."""
    lines = (line.decode(errors="replace") for line in itertools.islice(io.BytesIO(text), first - 1, None))
    lines = (line.replace("\t", " ").strip() + "\n" for line in lines) if separator == " " else lines
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), first
    for cells in reader:
        yield start, cells
        start = reader.line_num + first


def find_layout(
    path: Path, text: bytes, separator: str | None, header: bool | None, names: Set[str]
) -> Layout:
    """The layout of a table that is expected to have columns of these `names`, in lower case."""
    stated = re.match(r'"?sep=([\t -~])', text[:6].decode("latin-1"))  # Excel obeys such a line.
    separator = separator or (stated[1] if stated else _separator(text[: csv.field_size_limit()]))
    if not (sample := _sample(text, separator)):
        raise ValueError(f"{path} is empty")
    filled = mode(sum(map(bool, row)) for row in reversed(sample.values()))

    def is_title(line: int) -> bool:
        is_comment = sample[line][0].startswith("# ") and len(sample[line]) != filled
        is_short = is_word(sample[line][0]) and 2 * sum(map(bool, sample[line])) <= filled
        return is_comment or (is_short and {cell.casefold() for cell in sample[line]} != names)

    titles = list(itertools.takewhile(is_title, list(sample)[:-1]))
    (line, top), *below = list(sample.items())[len(titles) :]
    if header is None and (header := _is_header(top, [row for _, row in below], names)) is None:
        raise ValueError(
            f"{path}, line {line}, could be a header or a row of data; "
            "say which (header=True or header=False, --header or --no-header)"
        )
    if not header:  # With no header to follow it, a row of the full length is data with missing values.
        titles = list(itertools.takewhile(lambda line: len(sample[line]) != len(top), titles))
        return Layout(separator, [""] * len(top), dict(list(sample.items())[len(titles) :]), titles)
    if not below:
        raise ValueError(f"{path} has no rows of data, unless line {line} is one (header=False, --no-header)")
    while not top[-1] and not any(any(row[len(top) - 1 :]) for _, row in below):
        top.pop()  # Each line ends with a separator.
    first = below[0][1]
    is_from_r = len(first) - 1 == len(top) > 1 and first[-1] and "." not in first[0]  # It names no row names.
    named = [""] * bool(is_from_r) + [name.removeprefix("# ") for name in top]
    return Layout(separator, named, dict(below), titles)


def _sample(text: bytes, separator: str, most: int = 300) -> dict[int, list[str]]:
    """The first rows that are not blank, by their lines."""
    sample: dict[int, list[str]] = {}
    for line, row in records(text, separator):
        if len(sample) >= min(most, 10 + _SAMPLE_CELLS // (len(row) + 1)):
            break
        if any(row := list(map(tidy, row))):
            sample[line] = [" ".join(row[:2]), *row[2:]] if row[0] == "#" and separator == " " else row
    return sample


def _separator(start: bytes) -> str:
    """The mark that parts most rows and gives the most numbers, unless spaces still part those numbers."""
    rows = {mark: list(_sample(start, mark, 50).values()) for mark in "\t;|,"}
    marks = [mark for mark in rows if 2 * sum(len(row) > 1 for row in rows[mark]) >= len(rows[mark])]
    if not marks:
        return " "
    best = max(marks, key=lambda mark: sum(map(is_number, itertools.chain(*rows[mark]))))
    first = rows[best][-1][0] if rows[best] else ""
    return " " if is_word(first) and re.match(r"[-+.\d]+ [-+.\d]+( |$)", first) else best


def _is_header(top: list[str], below: list[list[str]], names: Set[str]) -> bool | None:
    """Whether the `top` row names the columns, or `None` if the rows leave that open."""
    columns = list(itertools.zip_longest(top, *below, fillvalue=""))
    numeric = [own for own in columns if sum(map(is_number, own[1:])) >= max(1, sum(map(is_word, own[1:])))]
    words = [own for own in columns if is_word(own[0])]
    lower = {cell.casefold() for cell in top}

    is_named = any(is_word(cell) and cell in names | LABEL_NAMES for cell in lower)
    is_heading = any(is_word(own[0]) for own in numeric) and not any(is_number(own[0]) for own in numeric)
    is_alone = any(own[0] not in own[1:] and 0 < len(set(own[1:])) < 0.7 * len(below) for own in words)
    others = [row for row in below if row != top or not is_heading]  # A header may be repeated.
    if any(is_word(cell) and cell in row[at : at + 1] for at, cell in enumerate(top) for row in others):
        # A word that comes again is a value, though it may be a name too.
        return (is_named or None) if is_alone else None if is_heading else False
    if is_heading or is_named or (len(names) > 2 and names <= lower):
        return True
    if len(top) > 2 and top == list(map(str, range(len(top)))):  # pandas names columns so.
        return len(top) > 4 or not all(map(str.isdecimal, itertools.chain(*below))) or None
    if all(map(is_word, top)) and names != {""}:
        return is_alone or (not below and len(names) < 2) or None
    is_odd = is_alone or (bool(names) and names <= lower) or _stands_out(columns)
    return None if any(is_word(own[0]) for own in numeric) or (is_odd and names != {""}) else False


def _stands_out(columns: list[tuple[str, ...]]) -> bool:
    """Whether the first row's numbers are unlike the others, as years and wavelengths are."""
    columns = [own for own in columns if is_number(own[0])]
    rows = np.array([[number(cell.replace(",", "."), ".") for cell in own] for own in columns]).T
    if len(rows) < 2:
        return False
    steps, low, high = np.diff(rows), np.fmin.reduce(rows[1:]), np.fmax.reduce(rows[1:])
    is_even = np.isclose(steps, steps[:, :1]).all(axis=1) & steps.all(axis=1)
    is_series = is_even | ((steps > 0).all(axis=1) & (rows % 1 == 0).all(axis=1))
    is_far = abs(rows[0] - (low + high) / 2) > 1.5 * (high - low)
    is_bare = np.array([own[0].isdecimal() and not any(map(str.isdecimal, own[1:])) for own in columns])
    is_only_series = len(columns) > 2 and is_series[0] and is_series.mean() < 0.8
    return bool(is_only_series or (len(rows) > 4 and (is_far | is_bare).mean() > 0.5))
