"""From a table's features, with their texts and gaps, to a network's inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from funnet.datasets.tables import Table


@dataclass(frozen=True)
class Encoding:
    """What `fit_encoding` learned. Call it on rows of the table's `x` to get a network's inputs.

    Attributes:
        metadata: All of it as plain data. Give it to `fn.save`, and `read_features` can do the same later.
    """

    metadata: dict[str, Any]
    _categories: tuple[tuple[str, ...], ...]  # The table's, which the numbers in its `x` refer to.

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """Float32 `(rows, inputs)`, with no NaN."""
        return encode(_rows(x, len(self._categories)), self._categories, self.metadata["encoding"])


def fit_encoding(table: Table, x: ArrayLike) -> Encoding:
    """Learn, from the training rows `x` of a table alone, how to encode its text and fill its gaps.

    A text feature becomes an input for each category that `x` has: 1 for the row's own, and 0 for the others.
    A gap in a feature of numbers becomes the median of `x`. If a feature has gaps in `x`, it gets one more
    input, which is 1 at a gap.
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
    return {"columns": list(table.columns), "label_at": table.label_at, **ignored}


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
    rows = np.asarray(x, np.float32)
    if rows.shape[1:] != (width,):
        raise ValueError(f"x must be rows of the table's x, with the shape (rows, {width}), not {rows.shape}")
    return rows
