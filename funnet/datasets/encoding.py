"""From a table's features, with their texts and missing values, to a network's inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from funnet.datasets.tables import Table
from funnet.utils.foreign import as_arrays


@dataclass(frozen=True)
class Encoding:
    """The encoding that `fit_encoding` learned. Call it on rows of the table's `x` to get a network's inputs.

    Attributes:
        metadata: The encoding as plain data. Store it with `fn.save`, so that `read_features` can later
            encode new rows in the same way.
    """

    metadata: dict[str, Any]
    _categories: tuple[tuple[str, ...], ...]  # The table's, which the numbers in its `x` refer to.

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """Encode rows of the table's `x`. The result is float32 of shape `(rows, inputs)`, with no NaN."""
        return encode(_rows(x, len(self._categories)), self._categories, self.metadata["encoding"])


def fit_encoding(table: Table, x: ArrayLike) -> Encoding:
    """Learn how to one-hot encode a table's text and fill in its missing values, and return an `Encoding`.

    - A text feature becomes one input for each category in `x`. That input is 1 in the rows that have the
      category, and 0 in the others.
    - A missing number is replaced by that feature's median in `x`.
    - A feature that has missing values in `x` gets one more input, which is 1 where the value is missing.

    Args:
        table: The result of `fn.datasets.table`.
        x: The rows of `table.x` that you will train on. Leave out the test rows, so that nothing is learned
            from them.
    """
    rules: list[dict[str, Any]] = []
    columns = _rows(x, len(table.columns)).T
    for at, (column, categories) in enumerate(zip(columns, table.categories, strict=True)):
        known = column[~np.isnan(column)]
        if not len(known):
            raise ValueError(
                f"the feature {table.columns[at] or at + 1} has no value in any training row; "
                "leave its column out (--ignore)"
            )
        if categories:
            rule: dict[str, Any] = {"categories": [categories[int(code)] for code in np.unique(known)]}
        else:
            rule = {"fill": float(np.median(known))}
        rules.append(rule | {"marks_gaps": len(known) < len(column)})
    return Encoding(layout_of(table) | {"encoding": rules}, table.categories)


def layout_of(table: Table) -> dict[str, Any]:
    """What a model has to record of its table, for the same columns to be found in another."""
    ignored = {"ignored_at": list(table._ignored_at)} if table._ignored_at else {}
    first = table.x[:, 0][np.isfinite(table.x[:, 0])]  # By this, a first column of ids is told from it.
    span = [float(first.min()), float(first.max())] if first.size and not (first % 1).any() else None
    return {"columns": list(table.columns), "label_at": table.label_at, "whole_range": span, **ignored}


def encode(x: np.ndarray, categories: tuple[tuple[str, ...], ...], rules: list[dict[str, Any]]) -> np.ndarray:
    """The inputs that `rules` give for `x`, in which a text is its index into `categories`."""
    inputs = []
    for column, own, rule in zip(x.T, categories, rules, strict=True):
        if "categories" in rule:
            codes = {text: code for code, text in enumerate(own)}
            inputs += [column == codes[text] for text in rule["categories"]]
        else:
            inputs.append(np.where(np.isnan(column), rule["fill"], column))
        if rule["marks_gaps"]:
            inputs.append(np.isnan(column))
    return np.stack(inputs, axis=1, dtype=np.float32)


def _rows(x: ArrayLike, width: int) -> np.ndarray:
    rows = np.asarray(as_arrays(x), np.float32)
    if rows.shape[1:] != (width,):
        raise ValueError(f"x must be rows of the table's x, with the shape (rows, {width}), not {rows.shape}")
    return rows
