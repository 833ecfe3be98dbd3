"""From a text table, as people and spreadsheets save one, to its header and a grid of cells."""

import array
import collections
import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from funnet.datasets.binary import MOST_BYTES, unzipped
from funnet.datasets.numerals import is_missing, is_number

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "species", "outcome"}
_SEPARATORS = "\t;|, "  # Of two that read a file equally well, the earlier is taken.
_SAMPLE = 60  # Rows that decide the layout.
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Cells:
    """The rows below the header. Each distinct cell is kept once: `texts[codes[row, column]]`.

    Attributes:
        names: The header's name for each column, or empty strings.
        lines: The line of the file on which each row starts.
    """

    path: Path
    separator: str
    names: list[str]
    lines: np.ndarray
    texts: list[str]
    codes: np.ndarray

    def column(self, column: int) -> str:
        """A column, as a message names it."""
        name = self.names[column]
        return f"column {column + 1} ({name})" if name else f"column {column + 1}"

    def place(self, row: int, column: int) -> str:
        """A cell, as a message names it."""
        return f"{self.path}, line {self.lines[row]}, {self.column(column)}"

    def text(self, row: int, column: int) -> str:
        return self.texts[self.codes[row, column]]


def read_cells(path: Path, names: Sequence[str] = ()) -> Cells:
    """Titles, notes and blank rows are left out. A first row with one of `names` in it is a header."""
    text = _text(path)
    separator = _separator(text, path)
    rows = _rows(text, separator, path)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample:
        raise ValueError(f"{path} is empty")
    start, header = _top(sample, {name.strip().casefold() for name in names})
    body = sample[start:]
    lengths = collections.Counter(_length(row) for _, row in body if not _is_note(row))
    if not lengths:
        raise ValueError(f"{path} has no rows of numbers")
    width = max(lengths.most_common(1)[0][0], _length(header))

    numbering: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    codes, lines = array.array("i"), []
    for line, row in itertools.chain(body, rows):
        if row == header or _is_note(row):  # Files joined end to end repeat their header.
            continue
        if len(row) < width or _length(row) > width:
            raise ValueError(
                f"{path}, line {line}, has {_length(row)} of the table's {width} cells"
                + ("; is the file cut short?" if len(row) < width else "")
            )
        codes.extend(map(numbering.__getitem__, row[:width]))
        lines.append(line)
    # R writes no name for its column of row names.
    titles = [""] * max(width - len(header), 0) + [
        name.strip().lstrip("#").strip() for name in header[:width]
    ]
    if len(header) not in (0, width - 1) and len(header) < width:
        raise ValueError(
            f"{path} has {len(header)} names in its header, but {width} cells in line {lines[0]}"
        )
    texts = [" ".join(cell.split()) for cell in numbering]
    return Cells(
        path, separator, titles, np.array(lines), texts, np.frombuffer(codes, np.intc).reshape(-1, width)
    )


def _text(path: Path) -> str:
    from charset_normalizer import from_bytes  # Loaded only when there is a table to read.

    with unzipped(path) as file:
        content = bytearray()
        while len(content) <= MOST_BYTES and (piece := file.read(2**20)):
            content += piece
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is too large: the limit is {MOST_BYTES:,} bytes")
    if content.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook or an archive; save its table as CSV")
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    found = from_bytes(content, threshold=1, cp_isolation=encodings, preemptive_behaviour=False).best()
    if found is None or "\0" in (text := str(found).rstrip("\0\x1a")):
        raise ValueError(f"{path} is not a text table: it starts with {bytes(content[:8])!r}")
    return text.replace("\ufeff", "")


def _separator(text: str, path: Path) -> str:
    """The one that Excel's `sep=` line states, or else the one with which most cells are numbers."""
    if stated := re.match(r'"?sep=(.)', text):
        return stated[1]

    def share(separator: str) -> float:
        try:
            sample = [row for _, row in itertools.islice(_rows(text[: 2**20], separator, path), _SAMPLE // 3)]
        except ValueError:
            return 0
        cells = [cell for row in sample if len(row) > 1 for cell in row[:50] if cell.strip()]
        return sum(map(is_number, cells)) / (len(cells) + sum(len(row) == 1 for row in sample) or 1)

    best = max(_SEPARATORS, key=share)
    return best if share(best) else ","


def _rows(text: str, separator: str, path: Path) -> Iterator[_Row]:
    """Each row that is not blank, with its line."""
    lines: Iterator[str] = io.StringIO(text, newline=None)
    if separator == " ":
        lines = (line.strip() for line in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if reader.line_num > line and any(map(is_number, row)):  # Only a header's cell may span lines.
                raise csv.Error(f"a cell runs on to line {reader.line_num}")
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}, cannot be read; is a quote left open? ({error})") from error


def _top(sample: list[_Row], names: set[str]) -> tuple[int, list[str]]:
    """The number of rows above the data, and the header among them, or an empty list."""
    rows = [[cell.strip() for cell in row if cell.strip()] for _, row in sample]
    widths = [len(cells) for cells in rows if any(map(is_number, cells))] or [max(map(len, rows))]
    least, names = max(2, 0.6 * statistics.mode(widths)), names | LABEL_NAMES - {"y"}
    first = next((at for at, cells in enumerate(rows) if len(cells) >= least), len(rows))
    data = (cells for cells in rows[first + 1 :] if any(map(is_number, cells)))
    labels = {cell for cells in data for cell in cells if not is_number(cell)}
    is_text = [_is_words(cells) and not labels.issuperset(cells) for cells in rows]
    start = first
    while start < len(rows) and (is_text[start] or (start == first and _is_header(rows[first:], names))):
        start += 1
    if start == first:
        # With no header to follow it, a short row that is not text is data with cells missing.
        return next((at for at in range(first) if not is_text[at]), first), []

    def likeness(at: int) -> tuple[bool, int, int]:
        """A title may have commas in it, and units may follow the names."""
        return any(cell.casefold() in names for cell in rows[at]), len(set(rows[at])), at

    return start, sample[max(range(first, start), key=likeness)][1]


def _is_words(cells: list[str]) -> bool:
    return not any(map(is_number, cells)) and sum(map(is_missing, cells)) < len(cells) / 2


def _is_header(rows: list[list[str]], names: set[str]) -> bool:
    """Whether a first row with numbers in it is a header: it counts as pandas does, or has a known name."""
    numbers = [cell for cell in rows[0] if is_number(cell)]
    if len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]:
        return True
    named = [cell for cell in rows[0] if cell.casefold() in names and cell not in numbers]
    return any(all(cell not in row for row in rows if row != rows[0]) for cell in named)


def _is_note(row: list[str]) -> bool:
    """A comment, a fence of Markdown, or a sentence alone on its row."""
    first = row[0].strip()
    if first.startswith(("# ", "```")):
        return not any(map(is_number, row[1:]))
    return _length(row) == 1 and " " in first and not first[0].isdigit()


def _length(row: list[str]) -> int:
    """The number of cells, up to the last that has something in it."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length
