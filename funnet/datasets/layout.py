"""Which of a table's lines are its header and its rows, and what separates their cells."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import NamedTuple

from funnet.datasets.header import is_header, is_heading
from funnet.datasets.numerals import is_number, is_word, tidy


class Layout(NamedTuple):
    """The columns' names, each row as one line of text, its line's number, and the lines left out."""

    separator: str
    names: list[str]
    rows: list[str]
    lines: list[int]
    skipped: list[int]


def records(lines: Iterable[str], separator: str) -> Iterator[tuple[range, list[str]]]:
    """Each record's lines and its cells. A quoted cell may span lines."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for cells in reader:
        yield range(start, start := reader.line_num), list(map(tidy, cells))


def find_layout(
    path: Path, lines: list[str], separator: str | None, header: bool | None, names: Set[str], data: Set[str]
) -> Layout:
    """Find the rows of a table whose header is likely to have these `names`, and its rows these `data`."""
    if stated := re.match(r'"?sep=([\t -~])', "".join(lines[:1])):  # Excel obeys such a line.
        lines = ["\n", *lines[1:]]
    separator = separator or (stated[1] if stated else _separator(lines))
    lines = list(map(_spaced, lines)) if separator == " " else lines
    if not (sample := _sample(lines, separator)):
        raise ValueError(f"{path} is empty")
    spans, rows = list(sample), list(sample.values())
    filled = [sum(map(bool, row)) for row in rows]
    least = min(max(filled), max(2, 0.6 * statistics.mode(reversed(filled))))
    # A title has fewer cells, unless it is the header of the one column that is wanted.
    first = next(at for at, row in enumerate(rows) if filled[at] >= least or {*row} == names)
    top = rows[first]
    below = [row for row in rows[first + 1 :] if row != top or any(map(is_number, top))]  # Not headers again.
    columns = itertools.zip_longest(*below, fillvalue="")
    numeric = [sum(map(is_number, own)) >= max(1, sum(map(is_word, own))) for own in columns]

    header = is_header([top, *below], numeric, names, data) if header is None else header
    if header is None:
        raise ValueError(
            f"{path}, line {spans[first].start + 1}, could be a header or a row of data; "
            "say which (header=True or header=False, --header or --no-header)"
        )
    if header:  # Of several headings, the others are titles with commas, groups of columns, or units.
        headings = [top, *itertools.takewhile(lambda row: is_heading(row, numeric), rows[first + 1 :])]
        fitting = [row for row in headings if len(row) <= statistics.mode(map(len, rows[::-1]))] or headings
        heading = max(fitting, key=lambda row: (len({*row, "", "-"}), " " not in "".join(row)))
        named, start = spans[rows.index(heading)], rows.index(heading) + 1
        units = itertools.compress(headings[-1], [not own for own in numeric])
        start += start == first + len(headings) - 1 and set(units) <= {"", "-"}
    else:  # With no header to follow it, a row that is no title is data with gaps.
        is_wide = [len(row) >= len(top) and not is_heading(row, numeric) for row in rows[:first]]
        is_data = [wide or is_number(row[0]) for wide, row in zip(is_wide, rows, strict=False)]
        heading, named, start = [], range(0), [*is_data, True].index(True)
    if start == len(rows):
        raise ValueError(f"{path} has no rows of numbers")

    width = max(statistics.mode(map(_length, rows[start:])), _length(heading)) if header else len(top)
    if 1 < len(heading) == width - 1 and "." not in rows[start][0]:  # R does not name its row names.
        heading = ["", *heading]
    above = records(lines[: spans[start].start], separator)
    titles = [span.start + 1 for span, row in above if any(row) and span != named]
    layout = Layout(separator, heading[:width] or [""] * width, [], [], titles)
    _add_rows(layout, path, lines, spans[start].start, has_numbers_first=numeric[:1] == [True])
    return layout


def _sample(lines: list[str], separator: str) -> dict[range, list[str]]:
    """The first rows, by their lines. A comment is among them only if it may be the header."""
    count = min(100, 10 + 200_000 // max([1, *map(len, lines[:100])]))  # Fewer, if they are wide.
    spaced = map(_spaced, lines) if separator == " " else lines
    rows = dict(itertools.islice((own for own in records(spaced, separator) if any(own[1])), count))
    width = statistics.mode([len(row) for row in rows.values() if not _is_comment(row)][::-1] or [0])
    sample: dict[range, list[str]] = {}
    for span, row in rows.items():
        bare = row[1:] if row[0] == "#" and separator == " " else [row[0].lstrip("# "), *row[1:]]
        if not _is_comment(row) or (len(bare) == width and not sample):
            sample[span] = bare if _is_comment(row) else row
    return sample


def _separator(lines: list[str]) -> str:
    """The one that gives rows of one length with the most numbers. Spaces are the last resort."""
    splits: dict[str, list[list[str]]] = {}
    for mark in "\t;|, ":
        try:
            rows = list(_sample(lines, mark).values())
        except csv.Error:  # With the wrong separator, a wide row is too long for a cell.
            rows = []
        width = statistics.mode([len(row) for row in rows][::-1] or [0])
        splits[mark] = [row[:50] for row in rows if len(row) == width > 1]

    def mostly(mark: str, pattern: str) -> bool:
        found = [any(is_word(cell) and re.search(pattern, cell) for cell in row) for row in splits[mark]]
        return 2 * sum(found) > len(found)

    numbers = {mark: sum(is_number(cell) for row in own for cell in row) for mark, own in splits.items()}
    best = max("\t;|,", key=lambda mark: (numbers[mark], len(splits[mark])))
    has_runs = not splits[best] or mostly(best, r"(?<!\S)[-+]?[\d.]+ [-+]?[\d.]+(?!\S)")
    return " " if has_runs and splits[" "] and not mostly(" ", r"\d[;|,]|[;|,]-?\d") else best


def _add_rows(layout: Layout, path: Path, lines: list[str], start: int, has_numbers_first: bool) -> None:
    """Sort the lines from `start` on into rows and notes. A row that is not plainly one is written anew."""
    separator, width, header = layout.separator, len(layout.names), list(filter(None, layout.names))
    name = max(filter(is_word, header), key=len, default="\0")
    first = r"[-+.\d]" if has_numbers_first else rf'[^\s"#`{re.escape(separator)}]'
    is_usual, end = re.compile(f'[ "]*{first}').match, start
    needed = width if header else _length(next(records(lines[start:], separator))[1])
    for at, line in enumerate(itertools.islice(lines, start, None), start):
        bare = "x".join(line.split('"')[::2]) if '"' in line and not line.count('"') % 2 else line
        count = len(bare.split()) if separator == " " else bare.count(separator) + 1
        if at < end:
            continue
        if count != width or '"' in bare or name in line or not is_usual(line):
            span, row = next(records(map(lines.__getitem__, range(at, len(lines))), separator))
            end, where = at + len(span), f"{path}, line {at + 1},"
            if not any(row):
                continue
            is_apart = has_numbers_first or not lines[at - 1].strip(f" \n{separator}")
            is_note = is_apart and _length(row) == 1 and " " in row[0] and is_word(row[0])
            if is_note or _is_comment(row) or (name in line and list(filter(None, row)) == header):
                layout.skipped.append(at + 1)
                continue
            inner = records((text.replace('"', "") for text in lines[at:end]), separator)
            if end > at + 1 and sum(len(own) >= width and any(map(is_number, own)) for _, own in inner) > 1:
                raise ValueError(f"{where} cannot be read; is a quote left open?")
            if len(row) < needed or _length(row) > width:
                raise ValueError(
                    f"{where} has {_length(row)} of the table's {width} cells; correct or remove it, "
                    f"or if {separator!r} is not the separator, give that (separator=, --separator)"
                )
            cells = ('"' + cell.replace('"', '""') + '"' for cell in (row + [""] * width)[:width])
            line = separator.join(cells) + "\n"
        layout.rows.append(line)
        layout.lines.append(at + 1)


def _is_comment(row: list[str]) -> bool:
    numbers = sum(map(is_number, row[1:]))
    if row[0] == "#":  # Spaces part this comment's words.
        return 2 * numbers < len(row) - 1 or not numbers
    return not numbers and row[0].startswith(("# " if row[1:] else "#", "```"))


def _spaced(line: str) -> str:
    return line.replace("\t", " ").strip() + "\n"


def _length(row: list[str]) -> int:
    """The number of cells, up to the last that has something in it."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1]), 0)
