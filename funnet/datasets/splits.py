"""Labelled examples, and their division into a training and a test set."""

import hashlib
from typing import TypeAlias

import numpy as np

from funnet.core.arguments import real_number, whole_number

Split: TypeAlias = tuple[np.ndarray, np.ndarray]


def hold_out(data: Split, share: float = 0.2, *, seed: int = 0) -> tuple[Split, Split]:
    """Split `(x, labels)` into a training part and a held-out one, which has `share` of each class.

    The parts depend on the rows and the seed, and not on the order in which the rows come. Each class
    keeps a row for training.
    """
    share, salt = real_number(share, "share", 0, 1), str(whole_number(seed, "seed", 0)).encode()
    x, labels = map(np.asarray, data)
    if labels.shape != x.shape[:1]:
        raise ValueError(
            f"hold_out needs one label a row, but x has shape {x.shape} and the labels {labels.shape}"
        )
    # Adding 0 turns −0 into 0.
    draws = [hashlib.blake2b(salt + (row + 0).tobytes(), digest_size=8).digest() for row in x]
    order, held = np.lexsort((labels, np.array(draws))), np.zeros(len(x), bool)
    for label in np.unique(labels):
        own = np.flatnonzero(labels[order] == label)
        held[own[: min(round(share * len(own)), len(own) - 1)]] = True
    if not held.any():
        raise ValueError(f"{len(x)} rows are too few to hold out {share:.0%} of any class")
    return (x[order[~held]], labels[order[~held]]), (x[order[held]], labels[order[held]])
