"""Which of a table's lines are its header and its rows, and what separates their cells."""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from funnet.datasets.numerals import is_missing, is_number, is_word
from funnet.datasets.text import Lines

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "species", "outcome"}
_SEPARATORS = "\t;|, "  # Of two that read a file equally well, the earlier is taken.
_SAMPLE = 60  # Rows that decide the layout.


@dataclass(frozen=True)
class Layout:
    """A table's rows, still as text.

    Attributes:
        names: The header's name for each column, or empty strings.
        lines: The line of the file that each row is on.
        skipped: The lines that are neither blank, nor a row, nor the header.
    """

    path: Path
    separator: str
    names: list[str]
    text: Lines
    lines: np.ndarray
    skipped: list[int]

    def cells(self, row: int) -> list[str]:
        """A row's cells. A row of another length than the table's is refused."""
        cells, width = _split(self.text[self.lines[row] - 1], self.separator), len(self.names)
        where = f"{self.path}, line {self.lines[row]},"
        if cells[-1].endswith("\n"):
            raise ValueError(f"{where} cannot be read; is a quote left open? Keep each row on one line")
        if len(cells) < width or _length(cells) > width:
            cut = "; is the file cut short?" if len(cells) < width else ""
            raise ValueError(f"{where} has {_length(cells)} of the table's {width} cells{cut}")
        return [" ".join(cell.split()) for cell in cells[:width]]

    def column(self, column: int) -> str:
        """A column, as a message names it."""
        return f"column {column + 1} ({self.names[column]})" if self.names[column] else f"column {column + 1}"

    def place(self, row: int, column: int) -> str:
        """A cell and its content, as a message names them."""
        text = self.cells(row)[column]
        content = f"has {text!r}" if text else "is empty"
        return f"{self.path}, line {self.lines[row]}, {self.column(column)} {content}"


def find_layout(path: Path, lines: Lines, known: Sequence[str]) -> Layout:
    """A first row with one of the `known` names in it is a header, even if it has numbers."""
    separator = _separator(lines)
    sample = _sample(lines, separator, _SAMPLE)
    if not sample:
        raise ValueError(f"{path} is empty")
    spans, top = list(sample), list(sample.values())
    start, named = _top(top, {name.strip().casefold() for name in known} | LABEL_NAMES - {"y"})
    header = [] if named is None else top[named]
    body = [row for row in top[start:] if _length(row) > 1 and not _is_comment(row)] or top[start:]
    if not body:
        raise ValueError(f"{path} has no rows of numbers")
    usual = statistics.mode(map(len, body))
    lengths = [_length(row) for row in body if len(row) == usual]
    width = max(statistics.mode(lengths), _length(header)) if header else max(lengths)
    if 0 < len(header) < width - 1:  # R writes no name for its column of row names.
        line = spans[start].start + 1
        raise ValueError(f"{path} has {len(header)} names in its header, but {width} cells in line {line}")
    names = [" ".join(name.lstrip("#").split()) for name in header[:width]]
    kept, notes = _rows(lines, spans[start].start, separator, "" if named is None else lines[spans[named][0]])
    skipped = [span.start + 1 for at, span in enumerate(spans[:start]) if at != named] + notes
    if not kept.any():
        raise ValueError(f"{path} has no rows of numbers")
    return Layout(path, separator, [""] * (width - len(names)) + names, lines, kept.nonzero()[0] + 1, skipped)


def _separator(lines: Lines) -> str:
    """The one that Excel's `sep=` line states, or else the one with which most cells are numbers."""
    if stated := re.match(r'"?sep=([\t -~])', lines[0] if lines else ""):
        return stated[1]

    def merit(separator: str) -> tuple[float, int]:
        rows = _sample(lines, separator, _SAMPLE // 3).values()
        cells = [cell for row in rows if len(row) > 1 for cell in row[:50] if cell]
        if separator == " " and sum(map(_holds_cells, cells)) > len(rows) / 2:
            return 0, 0
        share = sum(map(is_number, cells)) / (len(cells) + sum(len(row) == 1 for row in rows) or 1)
        return share, 0 if share else sum(len(row) > 1 for row in rows)

    return max(_SEPARATORS, key=merit)


def _sample(lines: Lines, separator: str, count: int) -> dict[range, list[str]]:
    """The first rows that are not blank, by the lines that they span. Only a header may span several."""
    sample: dict[range, list[str]] = {}
    at = 0
    while at < len(lines) and len(sample) < count:
        following = (lines[line] for line in range(at, min(at + 50, len(lines))))
        reader = csv.reader(following, delimiter=separator, skipinitialspace=True)
        row, span = next(reader), range(at, at + reader.line_num)
        if len(span) > 1 and (any(map(is_number, row)) or row[-1].endswith("\n")):
            row, span = _split(lines[at][:-1], separator), range(at, at + 1)
        if any(row := [cell.strip() for cell in row]):
            sample[span] = row
        at = span.stop
    return sample


def _top(rows: list[list[str]], known: set[str]) -> tuple[int, int | None]:
    """The number of rows above the data, and which of them is the header."""
    filled = [[cell for cell in row if cell] for row in rows]
    numeric = [at for at, row in enumerate(rows) if any(map(is_number, row))]
    least = max(2, 0.6 * statistics.mode(len(filled[at]) for at in numeric or range(len(rows))))
    first = next((at for at, cells in enumerate(filled) if len(cells) >= least), len(rows))
    data = [rows[at] for at in numeric if at > first]
    columns = itertools.zip_longest(*data, fillvalue="")
    has_numbers = [sum(map(is_number, cells)) > sum(map(is_word, cells)) for cells in columns]

    def is_heading(at: int) -> bool:
        """Names and units put words, and no numbers, above the numbers."""
        others = {cell for row in rows[at + 1 :] if row != rows[at] for cell in row}
        if at in numeric:
            numbers = list(filter(is_number, rows[at]))
            counts = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]  # As pandas does.
            named = {cell for cell in filled[at] if cell.casefold() in known and cell not in numbers}
            return at == first and (counts or bool(named - others))
        if at <= first and not any(map(is_missing, filled[at])) and others.isdisjoint(filled[at]):
            return True
        return any(map(is_word, itertools.compress(rows[at], has_numbers)))

    start = next((at for at in range(first, len(rows)) if not is_heading(at)), len(rows))
    if start == first:  # With no header to follow it, a short row that is no title is data with gaps.
        return next((at for at in range(first) if not is_heading(at)), first), None

    def likeness(at: int) -> tuple[bool, int, int]:
        """A title may have commas in it, and units may follow the names."""
        names = {cell.casefold() for cell in filled[at]}
        return not names.isdisjoint(known), len(names - {"-"}), at

    return start, max(range(first, start), key=likeness)


def _rows(lines: Lines, start: int, separator: str, header: str) -> tuple[np.ndarray, list[int]]:
    """Which lines are rows, and the line numbers of the notes among and below them."""
    mark = re.escape(separator)
    first_cell = rf'(?!#|```|{re.escape(header or "#")})(?:"[^"\n]*"|[^"\s{mark}][^"\n{mark}]*)'
    is_plain = re.compile(rf'{first_cell}{mark}[ "]*[^\s"{mark}]| +[-\d]'.encode()).match
    firsts = np.frombuffer(lines.content, np.uint8)[lines.starts[:-1]]
    is_row = np.isin(firsts, [byte for byte in b"-0123456789" if byte not in header.encode()[:1]])
    kept, notes, sentences = np.arange(len(lines)) >= start, [], {}
    unsure = np.flatnonzero(kept & ~is_row)
    for at, offset in zip(unsure.tolist(), lines.starts[unsure].tolist(), strict=True):
        if is_plain(lines.content, offset):
            continue
        row = _split(lines[at], separator)
        kept[at] = _length(row) > 0
        if lines[at] == header or (kept[at] and _is_comment(row)):  # Joined files repeat their header.
            notes.append(at)
        elif _length(row) == 1 and " " in row[0].strip():
            sentences[at] = row
    kept[[*notes, *sentences]] = False
    last = max(kept.nonzero()[0][-1:], default=0)
    for at, row in sentences.items():
        # It is a row with gaps if it stands among the rows with all their cells, or if it begins one of them.
        begins_a_row = re.compile(rf'\n"?{re.escape(row[0])}"?{mark}[^\n]*\d'.encode()).search
        kept[at] = (len(row) > 1 and at < last) or (len(sentences) < 20 and bool(begins_a_row(lines.content)))
    return kept, [at + 1 for at in sorted([*notes, *sentences]) if not kept[at]]


def _holds_cells(text: str) -> bool:
    """Whether `text` is several cells, as `kg,1.5,cat` is in the row `20 kg,1.5,cat`."""
    return bool(re.search(r"\d[\t;|,]|[\t;|,]-?\d", text)) and not is_number(text)


def _is_comment(row: list[str]) -> bool:
    return row[0].lstrip().startswith(("# ", "```")) and not any(map(is_number, row[1:]))


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _length(row: list[str]) -> int:
    """The number of cells, up to the last that has something in it."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)
