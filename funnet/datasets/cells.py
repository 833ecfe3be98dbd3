"""From a table's rows to numbers and texts. pandas parses them, a block of rows at a time."""

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from funnet.datasets.layout import Layout, find_layout
from funnet.datasets.numerals import MISSING, is_missing, is_number, number
from funnet.datasets.text import read_lines

_BLOCK = 8192  # Rows that are parsed at once.
_GAPS = sorted({"NaN", *MISSING, *map(str.upper, MISSING), *map(str.title, MISSING)})


class Texts(NamedTuple):
    """A column as it is written. Each distinct text is kept once: a row has `texts[codes[row]]`."""

    texts: list[str]
    codes: np.ndarray


@dataclass(frozen=True)
class Cells(Layout):
    """A table's rows, parsed.

    Attributes:
        values: The number in each cell as float32, or NaN.
        is_word: Which cells are neither a number nor a gap.
        spelled: The columns whose texts have been read, in blocks.
    """

    encoding: str
    mark: str
    values: np.ndarray
    is_word: np.ndarray
    spelled: dict[int, list[Texts]]

    def texts(self, column: int) -> Texts:
        """A column as it is written."""
        if column not in self.spelled:
            options = dict(usecols=[column], dtype=object, na_filter=False)
            self.spelled[column] = _each_block(
                self, lambda rows: _texts(_parse(self, rows, **options)[column])
            )
        blocks = self.spelled[column]
        index = {text: at for at, text in enumerate(sorted({text for own in blocks for text in own.texts}))}
        codes = [np.array([index[text] for text in own.texts])[own.codes] for own in blocks]
        return Texts(list(index), np.concatenate(codes))


def read_cells(path: Path, known: Sequence[str] = (), decimal: str | None = None) -> Cells:
    """Read a table, whose header may have `known` names in it."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    lines, encoding = read_lines(path)
    try:
        layout = find_layout(path, lines, known)
        mark, evidence = (decimal, "") if decimal else _decimal_mark(layout)
        shape, spelled = (len(layout.lines), len(layout.names)), _likely_labels(layout)
        values, is_word = np.empty(shape, np.float32), np.zeros(shape, bool)
        cells = Cells(
            **vars(layout), encoding=encoding, mark=mark, values=values, is_word=is_word, spelled={}
        )
        blocks = _each_block(layout, lambda rows: _read_block(cells, rows, spelled, evidence))
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read; is a quote left open? ({error})") from error
    for column in spelled:
        if not any("nan" in block[column].texts for block in blocks):  # pandas forgets how a gap was spelled.
            cells.spelled[column] = [block[column] for block in blocks]
    return cells


def _likely_labels(layout: Layout) -> list[int]:
    """Columns whose texts will be asked for. Reading them with the numbers saves a second pass."""
    if not layout.text.content.isascii() and "−".encode() in layout.text.content:  # `_parse` replaces it.
        return []
    columns = list(zip(*map(layout.cells, range(min(len(layout.lines), 40))), strict=True))
    few = [at for at, own in enumerate(columns) if len(set(own)) < 20]
    return few if len(few) < 8 else [few[0], few[-1]]


def _decimal_mark(layout: Layout) -> tuple[str, str]:
    """The mark of the first number that only one mark can read, and that number's place."""
    comma = '"' if layout.separator == "," else ","
    marked = (row for row, line in enumerate(layout.lines) if re.search(f"[.{comma}]", layout.text[line - 1]))
    if layout.separator != ";" and comma.encode() not in layout.text.content:
        return ".", ""
    doubt = ""
    for row in itertools.islice(marked, 1 + 20_000 // len(layout.names)):
        for column, text in enumerate(layout.cells(row)):
            marks = [mark for mark in ".," if not math.isnan(number(text, mark))]
            if len(marks) == 1:
                return marks[0], layout.place(row, column)
            if marks and ("," in text or ("." in text and layout.separator == ";")):
                doubt = doubt or layout.place(row, column)
    if doubt:
        raise ValueError(
            f"{doubt}, which could be a fraction or thousands; give the decimal mark (--decimal)"
        )
    return ".", f"the first rows of {layout.path} have no decimal comma"


def _each_block(layout: Layout, work: Callable[[range], Any]) -> list[Any]:
    """pandas lets other threads run while it parses."""
    rows = range(len(layout.lines))
    with ThreadPoolExecutor(min(6, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, (rows[at : at + _BLOCK] for at in rows[::_BLOCK])))


def _parse(layout: Layout, rows: range, **options: Any) -> Any:
    import pandas  # Loaded only when there is a table to read.

    block = layout.text.joined(layout.lines[rows.start : rows.stop] - 1)
    options |= dict(header=None, skipinitialspace=True, skip_blank_lines=False, low_memory=False)
    if "decimal" in options and not block.isascii():  # To pandas, a number with a typeset minus is text.
        block = block.replace("−".encode(), b"-")
    return pandas.read_csv(io.BytesIO(block), sep=layout.separator, **options)


def _texts(column: Any) -> Texts:
    codes, distinct = column.factorize(use_na_sentinel=False)
    return Texts([" ".join(str(text).split()) for text in distinct], codes)


def _read_block(cells: Cells, rows: range, spelled: list[int], evidence: str) -> dict[int, Texts]:
    """Fill in these rows of `cells`, and return the texts of the `spelled` columns."""
    width, own = len(cells.names), slice(rows.start, rows.stop)
    options = dict(
        decimal=cells.mark, dtype=dict.fromkeys(spelled, object), na_values=_GAPS, keep_default_na=False
    )
    cells.cells(rows[0])  # pandas holds the others to the first row's length.
    try:
        frame = _parse(cells, rows, **options)
    except ValueError:
        frame = ()
    if len(frame) != len(rows):  # A row is refused, or ends in more empty cells.
        for row in rows:
            cells.cells(row)
        frame = _parse(cells, rows, usecols=range(width), **options)
    # pandas gives a short row empty cells, so rows that may be short or long are looked at again.
    is_odd = [frame[width - 1].isna(), *(frame.pop(extra).notna() for extra in frame.columns[width:])]
    for row in np.flatnonzero(np.any(is_odd, axis=0)).tolist():
        cells.cells(rows[row])
    found = {at: _texts(frame[at]) for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"}
    for column, (texts, codes) in found.items():  # Words, or numbers such as `5%` and `1,234.5`.
        numbers = np.array([number(text, cells.mark) for text in texts])
        for at in np.flatnonzero(np.isnan(numbers)).tolist():
            if evidence and is_number(texts[at]):
                place = cells.place(rows[np.argmax(codes == at)], column)
                raise ValueError(f"{evidence}, but {place}; use one decimal mark, or give it (--decimal)")
        frame[column] = numbers[codes]
        cells.is_word[own, column] = (np.isnan(numbers) & [not is_missing(text) for text in texts])[codes]
    with np.errstate(over="ignore"):
        cells.values[own] = frame.to_numpy(np.float32)
    return {column: found[column] for column in spelled}
