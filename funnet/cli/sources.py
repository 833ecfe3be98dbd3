"""From `--data` to a training set and a test set."""

from pathlib import Path
from typing import Any, NamedTuple

import funnet as fn
from funnet.datasets.digits import are_digits, digits_of, is_text
from funnet.datasets.splits import Split
from funnet.display.table import printable
from funnet.guards.inputs import require_range

_DIGITS = 10


class Source(NamedTuple):
    """The data, the label of each class, and what a saved model records of its input."""

    train: Split
    test: Split
    classes: list[Any]
    facts: dict[str, Any]

    @property
    def is_table(self) -> bool:
        return "columns" in self.facts


def read(name: str, label: str | None, decimal: str | None, as_table: bool) -> Source:
    """Read the data, and say what it is. A table of MNIST's layout is images, unless `as_table`."""
    path = Path(name).expanduser()
    if name in ("sample", "mnist") or not is_text(path):
        if label is not None or decimal is not None:
            raise ValueError(f"--label and --decimal are for a table, and --data {name} is not one")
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
    rows = fn.datasets.table(path, label=label, decimal=decimal)
    if are_digits(rows) and not as_table:
        return _digits(name, *fn.datasets.hold_out(digits_of(rows, path)), " (a fifth of each digit)")
    train, test = fn.datasets.hold_out((rows.x, rows.labels))
    classes = ", ".join(rows.classes[:12]) + (", ..." if len(rows.classes) > 12 else "")
    sizes = f"{len(train[1]):,} training and {len(test[1]):,} test rows (a fifth of each class)"
    print(printable(f"Data: {name}; {sizes} of {rows.x.shape[1]:,} numbers"))
    ignored = "".join(f"; {column} numbers the rows, and is left out" for column in rows.ignored)
    print(printable(f"Labels, from {rows.label_column}: {classes}{ignored}"))
    return Source(train, test, list(rows.classes), {"columns": rows.columns, "label_at": rows.label_at})


def _digits(title: str, train: Split, test: Split, remark: str = "") -> Source:
    for what, (_, labels) in ("training", train), ("test", test):
        try:
            require_range(labels, _DIGITS)
        except ValueError as error:
            raise ValueError(f"in the {what} labels of {title}, {error}") from None
    print(printable(f"Data: {title}; {len(train[1]):,} training and {len(test[1]):,} test images{remark}"))
    return Source(train, test, list(range(_DIGITS)), {"input_range": (0, 1)})
