"""Tables with a column of labels."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from funnet.core.arguments import require_flag
from funnet.datasets.cells import Cells, read_cells
from funnet.datasets.columns import data_columns, evident_label, has_classes, is_text, named_column
from funnet.datasets.features import categories_of, coded, complete_rows, numbers, text_features
from funnet.datasets.labels import read_classes, require_meant, require_no_totals, spelled_twice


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
        notes: Sentences that say what the reader left out, merged or chose.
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
) -> Table:
    """Read a table of features and labels from a file, and return it as a `Table`.

    Args:
        path: A CSV or ARFF file, or a text file with tabs, semicolons, bars or spaces between its cells.
        label: The column of labels, by its name or by its number, counting from 1. You need it only if the
            file does not make clear which column that is.
        decimal: The decimal mark, `"."` or `","`. You need it only if the file could be read either way.
        regression: If true, the labels are numbers to predict, and not classes. You must then give `label`.
        ignore: Columns to leave out, by name or by number, counting from 1.
        text: Whether features may be text. Use `fit_encoding` to turn them into a network's inputs.
        gaps: What to do with a row that has a missing value. `"refuse"` raises an error, `"drop"` leaves the
            row out, and `"keep"` keeps it for `fit_encoding` to fill in. Even `"keep"` drops a row that has
            no label, or that has only a label.
    """
    require_flag(regression, "regression")
    require_flag(text, "text")
    if gaps not in ("refuse", "drop", "keep"):
        raise ValueError(f"gaps must be 'refuse', 'drop' or 'keep', not {gaps!r}")
    if regression and label is None:
        raise ValueError(
            f"for regression on {path}, give the name or number of the column to predict (--label)"
        )
    ignore = [ignore] if isinstance(ignore, str | int) else ignore
    known = [name for name in (label, *ignore) if isinstance(name, str)]
    cells = read_cells(Path(path).expanduser(), known, decimal)
    (used, index), unwanted = data_columns(cells), {named_column(cells, column) for column in ignore}
    wanted = [column for column in used if column not in unwanted]
    at = evident_label(cells, wanted, text) if label is None else named_column(cells, label)
    features, index = ([column for column in own if column != at] for own in (wanted, index))
    if at in unwanted:
        raise ValueError(f"in {path}, {cells.column(at)} has the labels, so it cannot be left out")
    if not features:
        raise ValueError(f"{path} has labels, but no column of numbers beside them")

    classes: tuple[str, ...] = ()
    notes: list[str] = []
    if regression:
        labels = numbers(cells, [at], {}, "regression takes only numbers")[:, 0]
        has_label = ~np.isnan(labels)
    else:
        classes, labels, notes = read_classes(cells, at)
        require_meant(cells, at, classes, labels)
        has_label = labels >= 0
    require_no_totals(cells, [*index, *unwanted, *(features if text else ())], [*index, *unwanted])
    texts = text_features(cells, features) if text else {}
    categories = {column: categories_of(own) for column, own in texts.items()}
    x = numbers(cells, features, {column: coded(texts[column], categories[column]) for column in texts})
    kept = complete_rows(cells, x, features, has_label, at, gaps, not regression)
    dropped = cells.lines[~kept].tolist()
    if dropped:
        x, labels = x[kept], labels[kept]
    if not regression:
        is_left = np.bincount(labels, minlength=len(classes)) > 0
        notes += [f"no row of the class {classes[gone]!r} is left" for gone in np.flatnonzero(~is_left)]
        classes = tuple(classes[own] for own in np.flatnonzero(is_left))
        labels = (np.cumsum(is_left, dtype=np.int32) - 1)[labels]
        if len(classes) < 2:
            raise ValueError(
                f"in {path}, every label in {cells.column(at)} is {classes[0]!r}; two classes are needed"
            )
        _warn_of_a_leak(cells, features, labels)

    notes = notes_on(cells) + _left_out(dropped, "for gaps") + notes
    for column, own in texts.items():
        if slip := spelled_twice(own):
            notes.append(
                f"{cells.place(slip[0], column)}, and other rows {slip[1]!r}; they are two categories"
            )
    if label is None and is_text(cells, at) and at < features[-1] and has_classes(cells, features[-1]):
        notes.append(
            f"{cells.column(at)} is taken for the labels, as it is the only text; if it is a feature and "
            f"{cells.column(features[-1])} has the labels, say so (--label {features[-1] + 1} --text)"
        )
    return Table(
        x,
        labels,
        classes,
        columns=tuple(cells.names[column] for column in features),
        label_column=cells.column(at),
        label_at=sum(column < at for column in features),
        ignored=tuple(map(cells.column, index)),
        categories=tuple(categories.get(column, ()) for column in features),
        skipped=tuple(sorted(cells.skipped + dropped)),
        notes=tuple(notes),
        _ignored_at=tuple(place for place, column in enumerate(sorted({*used, at})) if column in unwanted),
    )


def notes_on(cells: Cells) -> list[str]:
    """What a user should know of any table that was read."""
    notes = _left_out(cells.skipped, "as titles, units, notes or repeated headers")
    if cells.encoding == "Windows-1252":
        notes.append("the file is read as Windows-1252; if its text looks garbled, save it as UTF-8")
    return notes


def listed(lines: Sequence[int]) -> str:
    """Lines in words: `line 4`, or `2 lines (4, 9)`."""
    some = ", ".join(map(str, lines[:12])) + (", ..." if len(lines) > 12 else "")
    return f"line {some}" if len(lines) == 1 else f"{len(lines):,} lines ({some})"


def _left_out(lines: list[int], why: str) -> list[str]:
    return [f"left out {why}: {listed(lines)}"] if lines else []


def _warn_of_a_leak(cells: Cells, features: list[int], labels: np.ndarray) -> None:
    """If the rows are sorted by class, a feature that counts them gives the class away."""
    if len(labels) < 10 or np.count_nonzero(np.diff(labels)) > max(2 * labels.max(), len(labels) / 20):
        return
    for column in features:
        own = cells.values[:, column]
        if own[0] in (0, 1) and own[1] == own[0] + 1 and (np.diff(own) == 1).all():
            warnings.warn(
                f"in {cells.path}, {cells.column(column)} counts the rows, which are sorted by class, so it "
                f"gives the labels away; leave it out (--ignore {column + 1})",
                stacklevel=3,
            )
