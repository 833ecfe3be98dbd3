"""From a table's rows to numbers and texts. pandas parses them, a block of rows at a time."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from funnet.core.arguments import require_flag
from funnet.datasets.layout import Layout, find_layout, records
from funnet.datasets.numerals import MISSING, number, tidy
from funnet.datasets.text import read_lines

_BLOCK = 8192  # Rows that are parsed at once.
_GAPS = sorted({"NaN", *MISSING, *map(str.upper, MISSING), *map(str.title, MISSING)})


class Texts(NamedTuple):
    """A column as it is written. Each distinct text is kept once: a row has `texts[codes[row]]`."""

    texts: list[str]
    codes: np.ndarray


class Cells:
    """A table's rows, parsed.

    Attributes:
        mark: The decimal mark.
        values: The number in each cell as float64, or NaN.
        is_word: Which cells are neither a number nor a gap.
        has_money: The columns with a currency's sign in them.
    """

    def __init__(self, path: Path, layout: Layout, decimal: str | None):
        self.path, self.has_money, self._texts = path, set[int](), dict[int, Texts]()
        self.separator, self.names, self.rows, lines, self.skipped = layout
        self.lines = np.array(lines)
        self.mark = decimal or self._decimal_mark()
        self.values = np.empty((len(self.rows), len(self.names)), order="F")
        self.is_word = np.zeros_like(self.values, bool)
        # A column of a few different values is likely the labels. Keeping its texts saves a second pass.
        start = list(zip(*map(self.cells, range(min(40, len(self.rows)))), strict=True))
        few = {at for at in (0, len(start) - 1) if len(set(start[at])) < 20}
        self._keep_texts(few, self._each_block(partial(self._read_block, few)))

    def cells(self, row: int) -> list[str]:
        """A row's cells."""
        return next(records([self.rows[row]], self.separator))[1]

    def column(self, column: int) -> str:
        """A column, as a message names it."""
        return f"column {column + 1} ({self.names[column]})" if self.names[column] else f"column {column + 1}"

    def place(self, row: int, column: int) -> str:
        """A cell and its content, as a message names them."""
        content = f"has {text!r}" if (text := self.cells(row)[column]) else "is empty"
        return f"{self.path}, line {self.lines[row]}, {self.column(column)} {content}"

    def place_of(self, text: str, column: int) -> str:
        """The first of a column's cells that has this text."""
        texts, codes = self.texts(column)
        return self.place(int(np.argmax(codes == texts.index(text))), column)

    def is_text(self, column: int) -> bool:
        """Whether a column has more words than numbers."""
        words = np.count_nonzero(self.is_word[:, column])
        return bool(words and words > np.count_nonzero(~np.isnan(self.values[:, column])))

    def texts(self, column: int) -> Texts:
        """A column as it is written. The columns with words are read along with it, to save passes."""
        if column not in self._texts:
            wanted = {column, *np.flatnonzero(self.is_word.any(axis=0)).tolist()} - self._texts.keys()
            parse = partial(self._parse, usecols=wanted, dtype=object, na_filter=False)
            self._keep_texts(wanted, self._each_block(parse))
        return self._texts[column]

    def _keep_texts(self, columns: set[int], frames: list[Any]) -> None:
        self._texts |= {at: _texts(np.concatenate([frame[at] for frame in frames])) for at in columns}

    def _decimal_mark(self) -> str:
        """The mark of most of the first numbers that only one mark can read."""
        comma, votes, doubts = '"' if self.separator == "," else ",", {".": 0, ",": 0}, dict[str, Any]()
        marked = (at for at, row in enumerate(self.rows) if "." in row or comma in row)
        for row in itertools.islice(marked, 1 + 5000 // len(self.names)):
            for column, text in enumerate(self.cells(row)):
                marks = [mark for mark in ".," if not math.isnan(number(text, mark))]
                if len(marks) == 1:
                    votes[marks[0]] += 1
                elif marks and ("," in text or ("." in text and self.separator == ";")):
                    doubts.setdefault("," if "," in text else ".", (row, column))
        expects_comma = self.separator == ";" and "," in doubts  # Semicolons go with decimal commas.
        if doubts and (votes["."] == votes[","] or (expects_comma and votes["."] > votes[","])):
            raise ValueError(
                f"{self.place(*doubts[min(doubts)])}, which could be a fraction or thousands; "
                "give the decimal mark (decimal=, --decimal)"
            )
        return max(votes, key=votes.__getitem__)

    def _each_block(self, work: Callable[[slice], Any]) -> list[Any]:
        """pandas lets other threads run while it parses."""
        blocks = [slice(at, at + _BLOCK) for at in range(0, len(self.rows), _BLOCK)]
        with ThreadPoolExecutor(4) as pool:
            return list((pool.map if blocks[1:] else map)(work, blocks))

    def _parse(self, rows: slice, **options: Any) -> Any:
        import pandas  # Loaded only when there is a table to read.

        block = "".join(self.rows[rows]).encode()
        # Before 3.1, pandas' fast parser keeps 17 digits, and it counts a number's leading zeros among them.
        is_old = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
        if is_old and "decimal" in options and re.search(rb"0000[\d.,]\d{12}", block):
            options["float_precision"] = "round_trip"
        options |= dict(header=None, skipinitialspace=True, skip_blank_lines=False, low_memory=False)
        return pandas.read_csv(io.BytesIO(block), sep=self.separator, **options)

    def _read_block(self, spelled: set[int], rows: slice) -> Any:
        """Fill in these rows, and return the `spelled` columns as they are written."""
        gaps = {at: _GAPS for at in range(len(self.names)) if at not in spelled}
        options = dict(dtype=dict.fromkeys(spelled, object), na_values=gaps, keep_default_na=False)
        frame = self._parse(rows, decimal=self.mark, **options)
        if frame.shape != self.values[rows].shape:
            raise csv.Error(f"below line {self.lines[rows][0]}")
        is_plain = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
        self.values[rows, is_plain] = frame.loc[:, is_plain].to_numpy(float)
        for column in np.flatnonzero(~is_plain).tolist():  # Words, or numbers such as `5%` and `1,234.5`.
            texts, codes = _texts(frame[column].to_numpy(object, na_value=""))
            numbers = np.array([number(text, self.mark) for text in texts])
            self.values[rows, column] = numbers[codes]
            is_given = [text.casefold() not in MISSING for text in texts]
            self.is_word[rows, column] = (np.isnan(numbers) & is_given)[codes]
            if re.search("[$€£]", "".join(texts)):
                self.has_money.add(column)
        return {at: frame[at].to_numpy(copy=True) for at in spelled}


def read_cells(path: Path, names: Iterable[str] = (), data: Iterable[str] = (), **form: Any) -> Cells:
    """Read a table that is likely to have these `names` and `data`. `form` has `table`'s arguments for it."""
    decimal, header, separator, encoding = map(form.get, ("decimal", "header", "separator", "encoding"))
    separator = "\t" if separator in ("tab", r"\t") else separator
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if separator is not None and not re.fullmatch(r'(?![\w"])[\t -~]', str(separator)):
        raise ValueError(f"the separator must be 'tab', a space or one punctuation mark, not {separator!r}")
    if header is not None:
        require_flag(header, "header")
    expected = {tidy(name).casefold() for name in names}, set(map(tidy, data))
    try:
        layout = find_layout(path, read_lines(path, encoding), separator, header, *expected)
        return Cells(path, layout, decimal)
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read; is a quote left open? ({error})") from error
    except MemoryError:
        raise ValueError(f"{path} is too large for the memory that is free; give train a stream") from None


def _texts(column: np.ndarray) -> Texts:
    tidied = {text: tidy(str(text)) for text in set(column)}
    index = {text: at for at, text in enumerate(sorted(set(tidied.values())))}
    codes = {text: index[own] for text, own in tidied.items()}
    return Texts(list(index), np.fromiter(map(codes.__getitem__, column), int, len(column)))
