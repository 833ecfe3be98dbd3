"""From `--data` to a training set and a test set."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import funnet as fn
from funnet.datasets.digits import are_digits, digits_of, is_text
from funnet.datasets.numerals import is_number
from funnet.datasets.splits import Split, are_quantities
from funnet.datasets.tables import Table
from funnet.display.table import printable
from funnet.guards.inputs import require_range
from funnet.models import REGRESSOR, TABLE

_DIGITS = 10


class Source(NamedTuple):
    """The data, the label of each class, and what a saved model records. Regression has no classes."""

    train: Split
    test: Split
    classes: list[Any]
    facts: dict[str, Any]

    @property
    def is_table(self) -> bool:
        return "columns" in self.facts

    @property
    def is_regression(self) -> bool:
        return not self.classes


def read(name: str, label: str | None, decimal: str | None, model: str | None) -> Source:
    """Read the data, and say what it is. A table of MNIST's layout is images, unless `model` takes rows."""
    path = Path(name).expanduser()
    if name in ("sample", "mnist") or not is_text(path):
        if label is not None or decimal is not None:
            raise ValueError(f"--label and --decimal are for a table, and --data {name} is not one")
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
    rows = fn.datasets.table(path, label=label, decimal=decimal, regression=model == REGRESSOR)
    if model == REGRESSOR:
        return _regression(name, rows)
    if model != TABLE:
        if are_digits(rows):
            return _digits(name, *fn.datasets.hold_out(digits_of(rows, path)), " (a fifth of each digit)")
        _require_classes(name, rows)
    train, test = fn.datasets.hold_out((rows.x, rows.labels))
    classes = ", ".join(rows.classes[:12]) + (", ..." if len(rows.classes) > 12 else "")
    _describe(
        name, rows, len(test[1]), "a fifth of each class", f"Labels, from {rows.label_column}: {classes}"
    )
    return Source(train, test, list(rows.classes), {"columns": rows.columns, "label_at": rows.label_at})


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
    facts = {"columns": rows.columns, "label_at": rows.label_at, "target": rows.label_column}
    return Source(train, test, [], facts)


def _require_classes(name: str, rows: Table) -> None:
    """Many different numbers may be amounts. That is a warning or, if most are rare, an error."""
    if len(rows.classes) <= max(10, len(rows.x) ** 0.5) or not all(map(is_number, rows.classes)):
        return
    doubt = (
        f"in {name}, {rows.label_column} has {len(rows.classes):,} different numbers in "
        f"{len(rows.x):,} rows; to predict its value add --regression, "
        f"or to take each as a class add --model {TABLE}"
    )
    if are_quantities(rows.labels):
        raise ValueError(doubt)
    warnings.warn(doubt, stacklevel=2)


def _describe(name: str, rows: Table, tested: int, share: str, labels: str) -> None:
    sizes = f"{len(rows.x) - tested:,} training and {tested:,} test rows ({share})"
    print(printable(f"Data: {name}; {sizes} of {rows.x.shape[1]:,} numbers"))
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
