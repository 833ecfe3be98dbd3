"""From a table's file to its cells, as numbers and texts. pandas parses them."""

import codecs
import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from funnet.datasets.binary import read_whole
from funnet.datasets.layout import Layout, find_layout, records
from funnet.datasets.numerals import MISSING, decimal_mark, is_number, is_word, marks_of, number, tidy
from funnet.utils.arguments import require_flag

_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"ARROW1"
# Any bytes decode as Windows-1252. Only these, beside plain letters, make no sense in another code page.
_SHARED = "[àáâäåçéëíîóôöúüß]"
_WESTERN = rf"(?i)(?<=[a-z]){_SHARED}ß?|{_SHARED}(?=[a-z])|(?<=[aeiou])ñ(?=[aeiou])|(?<![^ -~\n])[€°µ]"


def read_text(path: Path, encoding: str | None) -> bytes:
    """The file's text in UTF-8, with `\\n` for each line break. ARFF is made the CSV that it nearly is."""
    content = read_whole(path)
    if content.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook, an archive or a binary table; save its table as CSV")
    remedy = "name its encoding, such as cp1252, cp1251 or gbk (encoding=, --encoding), or save it as UTF-8"
    try:
        if encoding or not content.isascii():
            content = _in_utf8(content, encoding)
    except (LookupError, UnicodeError):
        raise ValueError(f"{path} is not text in {encoding or 'UTF-8'}; {remedy}") from None
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (at := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, at) + 1
        raise ValueError(f"{path} is not a text table: line {line} has a zero byte; remove it, or {remedy}")
    is_arff = re.search(rb"(?im)^ *@attribute\s", content[: 2**16])
    return _arff_as_csv(content.decode(), path).encode() if is_arff else content


def is_saved_as(path: Path, text: bytes) -> bool:
    """Whether `read_text` left a file as it is. Any change would show in the size or at the start."""
    return path.stat().st_size == len(text) and text.startswith(np.fromfile(path, np.uint8, 2**16).tobytes())


def _in_utf8(content: bytes, encoding: str | None) -> bytes:
    if encoding or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode(encoding or "utf-16").replace("\ufeff", "").encode()
    words = b"\n".join(set(content.translate(None, b"0123456789.-").splitlines()))  # These are few.
    if re.sub(_WESTERN, "", words.decode("cp1252", "replace")).isascii():
        return content.decode("cp1252").encode()
    has_marks = "\ufeff" in words.decode()  # Decoding refuses any other encoding.
    return content.replace(codecs.BOM_UTF8, b"") if has_marks else content


def _arff_as_csv(text: str, path: Path) -> str:
    """A line for each of the file's. The header takes the place of `@data`, and the lines above are blank."""
    names, rows = [], []
    for line in text.split("\n"):
        line = re.sub(r"""(?<![^\s,])'((?:[^'"\\]|\\.)*)'""", r'"\1"', line.strip())
        if attribute := re.match(r'(?i)@attribute\s+(".*?"|[^\s{]+)', line):
            names.append(attribute[1])
        elif line.startswith("{"):
            raise ValueError(f"{path} is a sparse ARFF file; save its table as CSV")
        is_row = not line.startswith(("@", "%"))
        rows.append(line if is_row else ",".join(names) if line.lower().startswith("@data") else "")
    return "\n".join(rows)


_MISSING_CELLS = sorted({"NaN", *MISSING, *map(str.upper, MISSING), *map(str.title, MISSING)})


class Cells:
    """A table's rows, parsed.

    Attributes:
        lines: The number of the line on which each row starts.
        values: The number in each cell as float64, or NaN.
        spelled: The columns that have been read as text, which include all that are not plain numbers.
        skipped: The lines that are neither blank, nor the header, nor rows.
    """

    def __init__(self, path: Path, text: bytes, layout: Layout, decimal: str | None):
        self.path, self.names, self._separator = path, layout.names, layout.separator
        sample = list(itertools.zip_longest(*layout.sample.values(), fillvalue=""))
        self.text, self._first, self._width = text, min(layout.sample), max(len(sample), len(self.names))
        shown = decimal_mark(itertools.chain(*sample))
        self.mark = decimal or shown or "."

        # Reading the likely labels as text saves a second pass. They are words, or few values at one end.
        likely = {at for at in (0, len(sample) - 1) if len(set(sample[at])) < 30}
        likely |= {at for at, column in enumerate(sample) if any(map(is_word, column))}
        frame = self._parse(likely)
        self.values, others = np.empty(frame.shape, order="F"), set()
        for at, column in frame.items():
            if column.dtype.kind in "iuf":
                self.values[:, at] = column
            else:  # It has words, or numbers such as `5%` and `1,234.5`.
                others.add(at)
        frame = frame if others == likely else self._parse(others)
        self.spelled = {at: _tidied(frame[at]) for at in sorted(others)}
        for at in others:
            self.values[:, at] = self.each(at, partial(number, mark=self.mark))
        self.skipped = layout.titles + self._keep_only_rows()
        if decimal is None:
            self._require_one_reading(sample, shown)

    def texts(self, column: int) -> Any:
        """A column as it is written, as a categorical Series of pandas."""
        if column not in self.spelled:
            self.spelled[column] = _tidied(self._parse({column})[column][self._is_row])
        return self.spelled[column]

    def distinct(self, column: int) -> list[str]:
        """A column's different texts, sorted."""
        return sorted(self.texts(column).unique())

    def each(self, column: int, function: Callable[[str], Any]) -> np.ndarray:
        """`function` of the text in each row of a column. It is called once for each different text."""
        texts = self.texts(column).cat
        return np.array(list(map(function, texts.categories)))[texts.codes]

    def words(self, column: int) -> np.ndarray:
        """Which of a column's cells are neither a number nor a missing value."""
        is_given = column in self.spelled and self.each(column, lambda text: text.casefold() not in MISSING)
        return np.isnan(self.values[:, column]) & is_given

    def is_text(self, column: int) -> bool:
        """Whether a column has more words than numbers."""
        return column in self.spelled and self.words(column).sum() > np.isfinite(self.values[:, column]).sum()

    def column(self, column: int) -> str:
        """A column, as a message names it."""
        return f"column {column + 1} ({self.names[column]})" if self.names[column] else f"column {column + 1}"

    def place(self, row: Any, column: int) -> str:
        """A cell and its content, as a message names them. `row` may also be the cell's text."""
        row = (self.texts(column) == row).argmax() if isinstance(row, str) else row
        content = f"has {text!r}" if (text := self.texts(column).iloc[row]) else "is empty"
        return f"{self.path}, line {self.lines[row]}, {self.column(column)} {content}"

    def _parse(self, as_text: set[int]) -> Any:
        import pandas  # Loaded only when there is a table to read.

        options: dict[str, Any] = dict(names=range(self._width), index_col=False, skip_blank_lines=False)
        options |= dict(sep=r"\s+" if self._separator == " " else self._separator, skipinitialspace=True)
        options |= dict(converters=dict.fromkeys(as_text, str), decimal=self.mark, keep_default_na=False)
        options["na_values"] = dict.fromkeys(set(range(self._width)) - as_text, _MISSING_CELLS)
        # Before 3.1, pandas' fast parser keeps 17 digits, and it counts a number's leading zeros among them.
        if pandas.__version__.split(".")[:2] < ["3", "1"] and b"00000000" in self.text:
            options["float_precision"] = "round_trip"
        source: Any = io.BytesIO(self.text)
        above = b"".join(itertools.islice(source, self._first - 1))
        if b'"' not in above and is_saved_as(self.path, self.text):
            source = self.path  # pandas reads a file on several threads.
            options |= dict(skiprows=self._first - 1, compression=None)
        try:
            with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
                return pandas.read_csv(source, **options)
        except pandas.errors.ParserError as error:  # It counts rows, and not the file's lines.
            for line, row in records(self.text, self._separator, self._first):
                self._require_whole(line, row, 0)
            raise csv.Error(f"line {line}") from error

    def _keep_only_rows(self) -> list[int]:
        """Drop the blank lines, and the remarks, whose lines are returned."""
        first, width, is_filled = self._first, len(self.names), ~np.isnan(self.values)
        is_odd, is_text = ~is_filled.any(axis=1), list(map(self.is_text, range(self._width)))
        for at in self.spelled:
            is_filled[:, at] = self.each(at, bool)
        is_odd |= ~is_filled[:, width - 1] | is_filled[:, width:].any(axis=1)
        self.lines, self._is_row, remarks = first + np.arange(len(is_odd)), np.ones(len(is_odd), bool), []
        # pandas pads a short row, and does not count lines. If that may matter, the text is read again.
        if is_odd.any() or self.text.count(b"\n", 0, -1) + 1 > self.lines[-1]:
            for at, (line, row) in enumerate(records(self.text, self._separator, first)):
                self.lines[at] = line
                if is_odd[at] and _is_no_row(list(map(tidy, row)), self.names, is_text):
                    self._is_row[at] = False
                    remarks += [line] if "".join(row).strip() else []
                else:
                    self._require_whole(line, row, width)
            self.lines, self.values = self.lines[self._is_row], self.values[self._is_row]
        self.values = self.values[:, :width]
        self.spelled = {at: texts[self._is_row] for at, texts in self.spelled.items() if at < width}
        if not len(self.lines):
            raise ValueError(f"{self.path} has no rows of data")
        return remarks

    def _require_one_reading(self, sample: list[tuple[str, ...]], shown: str) -> None:
        """Refuse `1,234`, unless others have `shown` the mark. With semicolons it is seldom a point."""
        if shown == "," or (shown and self._separator != ";"):
            return
        for at, texts in [*enumerate(sample), *((at, self.distinct(at)) for at in self.spelled)]:
            is_mixed = self._separator == "\t" and any(map(str.isdecimal, texts))  # As in 850 and 1.200.
            marks = ",." if not shown and (self._separator == ";" or is_mixed) else ","
            if doubt := [own for own in texts if set(marks) & set(own) and marks_of(own) == ".,"]:
                raise ValueError(
                    f"{self.place(doubt[0], at)}, which could be a fraction or thousands; "
                    "give the decimal mark (decimal=, --decimal)"
                )

    def _require_whole(self, line: int, row: list[str], least: int) -> None:
        mark, width = self._separator, len(self.names)
        # Two stray quotes enclose the separators of whole rows.
        for cell in (cell for cell in row if "\n" in cell):
            has_numbers = any(map(is_number, cell.replace("\n", mark).split(mark)))
            if has_numbers and cell.count(mark) == cell.count("\n") * (width - 1):
                raise csv.Error(f"a cell of line {line} has other rows in it")
        if len(row) < least or "".join(row[width:]).strip():
            raise ValueError(
                f"{self.path}, line {line}, has {len(row)} of the table's {width} cells; correct or remove "
                "it, or name the right separator (separator=, --separator)"
            )


def read_cells(path: Path, names: Iterable[str] = (), **form: Any) -> Cells:
    """Read a table that is likely to have columns of these `names`. `form` has `table`'s arguments for it."""
    decimal, header, separator = map(form.get, ("decimal", "header", "separator"))
    separator = "\t" if separator in ("tab", r"\t") else separator
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if separator is not None and not re.fullmatch(r'(?![\w"])[\t -~]', str(separator)):
        raise ValueError(f"the separator must be 'tab', a space or one punctuation mark, not {separator!r}")
    if header is not None:
        require_flag(header, "header")
    try:
        text = read_text(path, form.get("encoding"))
        if decimal == "," and not re.search(rb'[";|\t ]', text):  # Then the commas cannot part cells too.
            separator = separator or ";"
        layout = find_layout(path, text, separator, header, {tidy(name).casefold() for name in names})
        return Cells(path, text, layout, decimal)
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read; is a quote left open? ({error})") from error
    except MemoryError:
        raise ValueError(f"{path} is too large for the memory that is free; give train a stream") from None


def _is_no_row(row: list[str], names: list[str], is_text: list[bool]) -> bool:
    """Whether a line is blank, a comment, the header again, or just words where numbers belong, as units."""
    if any(map(is_number, row)):
        return False
    has_words = len(names) > 1 and any(is_word(cell) or cell == "-" for cell in row)
    is_remark = has_words and set(itertools.compress(row, is_text)) <= {"", "-"}
    return not any(row) or is_remark or row[0].startswith(("# ", "```")) or row[: len(names)] == names


def _tidied(column: Any) -> Any:
    texts = column.fillna("").astype("category")
    return texts.map(tidy).astype("category")
