"""Tables with a column of labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from funnet.datasets import columns, features
from funnet.datasets.cells import Cells, read_cells
from funnet.utils.arguments import require_flag


@dataclass(frozen=True)
class Table:
    """The data that `table` read, with its rows in the order of the file.

    Attributes:
        x: The features, as float32 of shape `(rows, columns)`. A text value is stored as its index in
            `categories`, and a missing value as NaN.
        labels: Each row's class, as an int32 index into `classes`. For regression, its target as float32.
        classes: The different labels as the file spells them, sorted. If all are numbers, they are sorted as
            numbers. For regression, this is empty.
        columns: The name of each feature in the header. Without a header, these are empty strings.
        label_column: A description of the column of labels, such as `"column 5 (species)"`.
        label_at: The number of features that come before the column of labels.
        ignored: The columns that were left out because they only number or identify the rows.
        categories: For each feature, its different text values, sorted. A numeric feature has none.
        skipped: The line numbers of the lines that were left out, apart from the header and blank lines.
        notes: Sentences that say what the reader left out.
    """

    x: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    classes: tuple[str, ...]
    columns: tuple[str, ...]
    label_column: str
    label_at: int
    ignored: tuple[str, ...]
    categories: tuple[tuple[str, ...], ...] = field(repr=False)
    skipped: tuple[int, ...] = field(repr=False)
    notes: tuple[str, ...]
    _ignored_at: tuple[int, ...] = field(repr=False)  # Where the columns of `ignore` were among the others.


def table(
    path: str | os.PathLike[str],
    *,
    label: str | int | None = None,
    decimal: str | None = None,
    regression: bool = False,
    ignore: Sequence[str | int] = (),
    text: bool = False,
    gaps: str = "refuse",
    keep: Sequence[str | int] = (),
    header: bool | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a table of features and labels from a file, and return it as a `Table`.

    You need `label`, `decimal`, `keep`, `header`, `separator` and `encoding` only if the file leaves them
    open. An error then says which to give.

    A feature counts as text if it has more words than numbers, or at most ten values of which several cells
    are words, as with `0`, `1`, `2` and `3+`.

    Args:
        path: A CSV or ARFF file, or a text file with tabs, semicolons, bars or spaces between its cells.
        label: The column of labels, by its name or by its number, counting from 1.
        decimal: The decimal mark, `"."` or `","`.
        regression: If true, the labels are numbers to predict, and not classes. You must then give `label`.
        ignore: Columns to leave out, by name or by number, counting from 1.
        text: Whether features may be text. Use `fit_encoding` to turn them into a network's inputs.
        gaps: What to do with a row that has a missing value. `"refuse"` raises an error, `"drop"` leaves the
            row out, and `"keep"` keeps it for `fit_encoding` to fill in. Even `"keep"` drops a row that has
            no label, or that has only a label.
        keep: Columns to take as they are, although they look like ids or counters, have more digits than
            float32 keeps, or have categories that are spelled nearly alike.
            Among labels, `NA` is then a class.
        header: Whether the first row, after any titles, names the columns.
        separator: The character between cells. A space stands for any run of spaces and tabs.
        encoding: The name of the file's encoding, such as `"gbk"`.
    """
    require_flag(regression, "regression")
    require_flag(text, "text")
    if gaps not in ("refuse", "drop", "keep"):
        raise ValueError(f"gaps must be 'refuse', 'drop' or 'keep', not {gaps!r}")
    if regression and label is None:
        raise ValueError(f"for regression on {path}, name or number the column to predict (label=, --label)")
    ignore, keep = ([own] if isinstance(own, str | int) else own for own in (ignore, keep))
    names = [name for name in (label, *ignore, *keep) if isinstance(name, str) and not name.isdecimal()]
    form = dict(decimal=decimal, header=header, separator=separator, encoding=encoding)
    cells = read_cells(Path(path).expanduser(), names, **form)

    unwanted, trusted = ({columns.named_column(cells, column) for column in own} for own in (ignore, keep))
    filled = columns.filled_columns(cells)
    ids = [column for column in columns.id_columns(cells, filled) if column not in trusted - unwanted]
    wanted = sorted(set(filled) - set(ids) - unwanted)
    at = columns.evident_label(cells, wanted, text) if label is None else columns.named_column(cells, label)
    used, ids = ([column for column in own if column != at] for own in (wanted, ids))
    if at in unwanted:
        raise ValueError(f"in {path}, {cells.column(at)} has the labels, so it cannot be left out")
    if not used:
        raise ValueError(f"{path} has labels, but no column of numbers beside them")
    doubted = [column for column in used + [at] * regression if column not in trusted]
    features.require_no_totals(cells, doubted)

    classes: list[str] = []
    if regression:
        labels = features.numbers(cells, [at], {}, "regression takes only numbers")[:, 0]
    else:
        classes, labels = features.read_classes(cells, at, has_gaps=at not in trusted)
    categories = {column: features.categories_of(cells, column) if text else () for column in used}
    codes = {column: features.coded(cells, column, own) for column, own in categories.items() if own}
    x = features.numbers(cells, used, codes)
    kept = _complete_rows(cells, x, used, ~np.isnan(labels) if regression else labels >= 0, at, gaps)
    dropped = cells.lines[~kept].tolist()
    notes = left_out(cells.skipped) + left_out(dropped, "for gaps")
    if dropped:
        x, labels = x[kept], labels[kept]
    if not regression:
        is_left = np.bincount(labels, minlength=len(classes)) > 0
        notes += [f"no row of the class {classes[gone]!r} is left" for gone in np.flatnonzero(~is_left)]
        classes = [classes[own] for own in np.flatnonzero(is_left)]
        labels = (np.cumsum(is_left, dtype=np.int32) - 1)[labels]
        if len(classes) < 2:
            raise ValueError(
                f"in {path}, every label in {cells.column(at)} is {classes[0]!r}; two classes are needed"
            )

    if len(used) > 1 or not regression:  # A curve may be fitted to one feature that counts.
        columns.require_no_leak(cells, sorted({*doubted} - {*codes, at}), kept, labels)
    for column in doubted:
        if column in codes:
            remedy = f"spell a category one way, or {columns.either_way(cells, column)}"
            features.require_one_spelling(cells, column, categories[column], remedy)
        else:
            features.require_sharp(cells, column)
    return Table(
        x,
        labels,
        tuple(classes),
        columns=tuple(cells.names[column] for column in used),
        label_column=cells.column(at),
        label_at=sum(column < at for column in used),
        ignored=tuple(map(cells.column, ids)),
        categories=tuple(categories.values()),
        skipped=tuple(sorted(cells.skipped + dropped)),
        notes=tuple(notes),
        _ignored_at=tuple(n for n, own in enumerate(sorted({*filled, at} - set(ids))) if own in unwanted),
    )


def _complete_rows(
    cells: Cells, x: np.ndarray, used: list[int], has_label: np.ndarray, at: int, gaps: str
) -> np.ndarray:
    """Which rows have enough to be kept."""
    is_missing = np.isnan(x)
    kept = has_label & ~(is_missing.all(axis=1) if gaps == "keep" else is_missing.any(axis=1))
    if not kept.all() and (gaps == "refuse" or not kept.any()):
        row = int(kept.argmin())
        fault = f"{cells.place(row, used[is_missing[row].argmax()])}, so the row has a gap"
        if not has_label[row]:
            fault = f"{cells.place(row, at)}, so the row has no label"
            if cells.texts(at).iloc[row] and cells.is_text(at):
                fault += f", unless you take that for a class (keep=[{at + 1}], --keep {at + 1})"
        remedy = (
            "drop such rows (gaps='drop', --gaps drop), fill their gaps (gaps='keep', --gaps fill), "
            "or leave out a column (ignore=, --ignore)"
        )
        raise ValueError(f"{fault}; {remedy if gaps == 'refuse' else 'every row has a gap'}")
    return kept


def listed(lines: Sequence[int]) -> str:
    """Lines in words: `line 4`, or `2 lines (4, 9)`."""
    some = ", ".join(map(str, lines[:12])) + (", ..." if len(lines) > 12 else "")
    return f"line {some}" if len(lines) == 1 else f"{len(lines):,} lines ({some})"


def left_out(lines: list[int], why: str = "as titles, units, notes or repeated headers") -> list[str]:
    """A note on these lines, if there are any."""
    return [f"left out {why}: {listed(lines)}"] if lines else []
