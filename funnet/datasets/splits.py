"""Labelled examples, and their division into a training and a test set."""

import hashlib
import math
import operator
from collections.abc import Sized
from typing import TypeAlias

import jax
import numpy as np

from funnet.core import Tree
from funnet.utils.arguments import real_number, require_flag, whole_number
from funnet.utils.foreign import as_arrays

Split: TypeAlias = tuple[np.ndarray, np.ndarray]


def hold_out(
    data: tuple[Tree, Tree], share: float = 0.2, *, seed: int = 0, stratify: bool | None = None
) -> tuple[tuple[Tree, Tree], tuple[Tree, Tree]]:
    """Split `(x, labels)` at random into a training set and a held-out set, and return the two pairs.

    Either part may be an array, a `Padded`, or any other pytree of arrays with a row for each example. The
    labels may be `None`.
    The split depends on the contents of the rows and on the seed, but not on the order of the rows.

    Floats look like a regression's targets if they have over ten different values, or over half as many as
    there are rows, and either some are fractions or most occur only once or twice.

    Args:
        share: The fraction of the rows to hold out.
        seed: An integer that decides which rows are held out.
        stratify: Whether to hold out that share of each class, keeping at least one row of each for training.
            That is done by default, if the labels are one array, unless they are floats that look like
            a regression's targets.
    """
    share, salt = real_number(share, "share", 0, 1), str(whole_number(seed, "seed", 0)).encode()
    x, labels = _as_trees(data)
    inputs, targets = jax.tree.leaves(x), jax.tree.leaves(labels)
    is_plain = isinstance(labels, np.ndarray)
    if stratify is None:
        stratify = is_plain and not (labels.dtype.kind == "f" and _are_quantities(labels))
    require_flag(stratify, "stratify")
    sizes = {leaf.shape[:1] for leaf in inputs + targets}
    is_paired = bool(inputs and (targets or labels is None)) and len(sizes) == 1 and sizes != {()}
    if not is_paired or (stratify and not (is_plain and labels.ndim == 1)):
        hint = "; for several targets a row, pass stratify=False" if is_paired else ""
        x_shape, shape = (", ".join(str(leaf.shape) for leaf in own) for own in (inputs, targets))
        raise ValueError(
            f"hold_out needs one label a row, but x has shape {x_shape} and the labels {shape}{hint}"
        )
    # Adding 0 turns −0 into 0.
    rows = (b"".join((part + 0).tobytes() for part in row) for row in zip(*inputs, strict=True))
    draws = [hashlib.blake2b(salt + row, digest_size=8).digest() for row in rows]
    columns = [own for leaf in targets for own in leaf.reshape(len(leaf), math.prod(leaf.shape[1:])).T]
    order, held = np.lexsort((*columns, np.array(draws))), np.zeros(len(draws), bool)
    groups = labels[order] if stratify else np.zeros(len(draws))
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        held[own[: min(round(share * len(own)), len(own) - 1)]] = True
    if not held.any():
        raise ValueError(
            f"{len(draws)} rows are too few to hold out {share:.0%} of {'any class' if stratify else 'them'}"
        )
    train, test = (jax.tree.map(operator.itemgetter(order[own]), (x, labels)) for own in (~held, held))
    return train, test


def _as_trees(data: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
    """The pair as two trees of NumPy arrays. A list or tuple with an item for each example is one array."""
    x, labels = data

    def stacked(part: Tree, other: Tree) -> Tree:
        if not isinstance(part, list | tuple):
            return part
        has_rows = isinstance(other, Sized) and len(part) == len(other) > 4  # Fewer are a tree's branches.
        return (
            np.asarray(as_arrays(part)) if has_rows or not any(map(np.ndim, jax.tree.leaves(part))) else part
        )

    if hasattr(labels, "iloc") and np.asarray(labels).dtype.kind == "O":  # Labels may be text, here alone.
        as_arrays((x, labels.isna()))  # This compares the two indexes.
        labels = np.asarray(labels)
    return jax.tree.map(np.asarray, as_arrays((stacked(x, labels), stacked(labels, x))))


def _are_quantities(labels: np.ndarray) -> bool:
    """Whether numbers look like amounts and not classes: there are many, with fractions or mostly rare."""
    values, counts = np.unique(labels[np.isfinite(labels)], return_counts=True)
    are_many = len(values) > min(10, labels.size / 2)
    return are_many and bool((values % 1).any() or np.median(counts) < 3)
