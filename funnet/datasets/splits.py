"""Labelled examples, and their division into a training and a test set."""

import hashlib
import math
from typing import TypeAlias

import numpy as np

from funnet.core.arguments import real_number, require_flag, whole_number

Split: TypeAlias = tuple[np.ndarray, np.ndarray]


def hold_out(
    data: Split, share: float = 0.2, *, seed: int = 0, stratify: bool | None = None
) -> tuple[Split, Split]:
    """Split `(x, labels)` at random into a training set and a held-out set, and return the two pairs.

    The split depends on the contents of the rows and on the seed, but not on the order of the rows.

    Args:
        share: The fraction of the rows to hold out.
        seed: An integer that decides which rows are held out.
        stratify: Whether to hold out that share of each class, keeping at least one row of each for training.
            That is done by default, unless the labels are floats that look like a regression's targets.
    """
    share, salt = real_number(share, "share", 0, 1), str(whole_number(seed, "seed", 0)).encode()
    x, labels = map(np.asarray, data)
    if x.ndim == 0:
        raise ValueError(
            f"hold_out splits one array with a row for each example, not a {type(data[0]).__name__}"
        )
    if stratify is None:
        stratify = not (labels.dtype.kind == "f" and are_quantities(labels))
    require_flag(stratify, "stratify")
    if labels.shape[:1] != x.shape[:1] or (stratify and labels.ndim != 1):
        hint = "; for several targets a row, pass stratify=False" if labels.shape[:1] == x.shape[:1] else ""
        raise ValueError(
            f"hold_out needs one label a row, but x has shape {x.shape} and the labels {labels.shape}{hint}"
        )
    # Adding 0 turns −0 into 0.
    draws = [hashlib.blake2b(salt + (row + 0).tobytes(), digest_size=8).digest() for row in x]
    columns = labels.reshape(len(x), math.prod(labels.shape[1:])).T
    order, held = np.lexsort((*columns, np.array(draws))), np.zeros(len(x), bool)
    groups = labels[order] if stratify else np.zeros(len(x))
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        held[own[: min(round(share * len(own)), len(own) - 1)]] = True
    if not held.any():
        raise ValueError(
            f"{len(x)} rows are too few to hold out {share:.0%} of {'any class' if stratify else 'them'}"
        )
    return (x[order[~held]], labels[order[~held]]), (x[order[held]], labels[order[held]])


def are_quantities(labels: np.ndarray) -> bool:
    """Whether numbers look like amounts and not classes: there are many, with fractions or mostly rare."""
    values, counts = np.unique(labels[np.isfinite(labels)], return_counts=True)
    are_many = len(values) > min(10, labels.size / 2)
    return are_many and bool((values % 1).any() or np.median(counts) < 3)
