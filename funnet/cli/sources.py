"""From `--data` to a training set and a test set."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import funnet as fn
from funnet.cli.options import table_format
from funnet.datasets.digits import are_digits, digits_of, is_text
from funnet.datasets.encoding import layout_of
from funnet.datasets.numerals import is_number
from funnet.datasets.splits import Split
from funnet.datasets.tables import Table
from funnet.models import REGRESSOR, TABLE
from funnet.utils.display import counted, printable
from funnet.validation.inputs import require_range

_DIGITS = 10


class Source(NamedTuple):
    """The data, the label of each class, and what a saved model records. Regression has no classes.

    Attributes:
        shown: For a table, the first features of a test row, before they were encoded.
    """

    train: Split
    test: Split
    classes: list[Any]
    facts: dict[str, Any]
    shown: Callable[[int], list[str]] = lambda row: []

    @property
    def is_table(self) -> bool:
        return "columns" in self.facts

    @property
    def is_regression(self) -> bool:
        return not self.classes


def read(options: argparse.Namespace, model: str | None) -> Source:
    """Read the data, and say what it is. A table of MNIST's layout is images, unless `model` takes rows."""
    name, path = options.data, Path(options.data).expanduser()
    if name in ("sample", "mnist") or not is_text(path):
        given = [flag for flag in ("label", "ignore", "keep", "text", "gaps") if getattr(options, flag)]
        if given := given + list(table_format(options)):
            raise ValueError(f"options such as --{given[0]} are for a table, and --data {name} is not one")
        if model == REGRESSOR:
            raise ValueError(f"regression is for a table, and --data {name} is not one")
        if name == "sample":
            return _digits(
                "the built-in sample of MNIST",
                *fn.datasets.mnist_sample(),
                " (--data mnist has the full set)",
            )
        return (
            _digits("MNIST", *fn.datasets.mnist())
            if name == "mnist"
            else _digits(name, *fn.datasets.mnist(name))
        )
    rows = fn.datasets.table(
        path,
        label=options.label,
        regression=model == REGRESSOR,
        ignore=options.ignore,
        keep=options.keep,
        text=options.text,
        gaps={None: "refuse", "drop": "drop", "fill": "keep"}[options.gaps],
        **table_format(options),
    )
    is_encoded = bool(options.text or options.gaps)
    if model not in (TABLE, REGRESSOR) and are_digits(rows) and not _needs_encoding(rows):
        source = _digits(name, *fn.datasets.hold_out(digits_of(rows, path)), " (a fifth of each digit)")
    else:
        source = _regression(name, rows) if model == REGRESSOR else _classification(name, rows, model)
        source = _encoded(source, rows) if is_encoded else source
    for note in rows.notes:
        print(printable(f"Note: {note}"))
    return source


def _classification(name: str, rows: Table, model: str | None) -> Source:
    if model != TABLE:
        _require_classes(name, rows)
    train, test = fn.datasets.hold_out((rows.x, rows.labels))
    labels = f"Labels, from {rows.label_column}: {_some(rows.classes)}"
    _describe(name, rows, len(test[1]), "a fifth of each class", labels)
    return Source(train, test, list(rows.classes), layout_of(rows), partial(_shown, rows, test[0]))


def _regression(name: str, rows: Table) -> Source:
    train, test = fn.datasets.hold_out((rows.x, rows.labels), stratify=False)
    for what, (_, targets) in ("training", train), ("test", test):
        if targets.min() == targets.max():
            raise ValueError(
                f"in {name}, {rows.label_column} is {targets[0]:.7g} in every {what} row "
                f"({len(targets):,} of {len(rows.x):,}); "
                "regression needs enough rows, and a target that varies"
            )
    span = f"from {rows.labels.min():.7g} to {rows.labels.max():.7g}"
    _describe(name, rows, len(test[1]), "a fifth", f"Target, in {rows.label_column}: {span}")
    return Source(train, test, [], layout_of(rows) | {"target": rows.label_column})


def _needs_encoding(rows: Table) -> bool:
    return any(rows.categories) or bool(np.isnan(rows.x).any())


def _encoded(source: Source, rows: Table) -> Source:
    """Encode both parts by what the training part holds, and say how."""
    encoding = fn.datasets.fit_encoding(rows, source.train[0])
    for at, rule in enumerate(encoding.metadata["encoding"]):
        name, gaps = rows.columns[at] or f"feature {at + 1}", int(np.isnan(rows.x[:, at]).sum())
        if "categories" in rule:
            marked = f"; {counted(gaps, 'gap')}" if gaps else ""
            print(printable(f"Text, in {name}: {_some(rule['categories'])}{marked}"))
        elif gaps:
            print(
                printable(f"Gaps, in {name}: {gaps:,}, filled with the training median, {rule['fill']:.7g}")
            )
    train, test = ((encoding(x), labels) for x, labels in (source.train, source.test))
    return source._replace(train=train, test=test, facts=source.facts | encoding.metadata)


def _shown(rows: Table, x: np.ndarray, row: int) -> list[str]:
    cells = zip(x[row, :6], rows.categories, strict=False)
    return [
        "?" if np.isnan(value) else texts[int(value)] if texts else f"{value:g}" for value, texts in cells
    ]


def _some(texts: Sequence[str]) -> str:
    return ", ".join(texts[:12]) + (", ..." if len(texts) > 12 else "")


def _require_classes(name: str, rows: Table) -> None:
    """Many different numbers may be amounts, so the user must say which they are."""
    if len(rows.classes) <= max(10, len(rows.x) ** 0.5) or not all(map(is_number, rows.classes)):
        return
    raise ValueError(
        f"in {name}, {rows.label_column} has {len(rows.classes):,} different numbers in "
        f"{len(rows.x):,} rows; to predict its value add --regression, "
        f"or to take each as a class add --model {TABLE}"
    )


def _describe(name: str, rows: Table, tested: int, share: str, labels: str) -> None:
    sizes = f"{len(rows.x) - tested:,} training and {tested:,} test rows ({share})"
    features = "features" if any(rows.categories) else "numbers"
    print(printable(f"Data: {name}; {sizes} of {rows.x.shape[1]:,} {features}"))
    ignored = "".join(f"; {column} numbers the rows, and is left out" for column in rows.ignored)
    print(printable(f"{labels}{ignored}"))


def _digits(title: str, train: Split, test: Split, remark: str = "") -> Source:
    for what, (_, labels) in ("training", train), ("test", test):
        try:
            require_range(labels, _DIGITS)
        except ValueError as error:
            raise ValueError(f"in the {what} labels of {title}, {error}") from None
    print(printable(f"Data: {title}; {len(train[1]):,} training and {len(test[1]):,} test images{remark}"))
    return Source(train, test, list(range(_DIGITS)), {"input_range": (0, 1)})
