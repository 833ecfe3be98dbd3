"""Dropout among attention's probabilities, with no mask of `(time, time)` to keep.

Each query draws one random seed. Whether it keeps key j is a hash of that seed and j, so any block of the
mask can be made again, going back or in `native/attention.cc`, and comes out the same.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DroppedScores:
    """The `seeds (batch, heads, queries, 1)`, and the share of the probabilities to `keep`."""

    seeds: jax.Array
    keep: float = field(metadata={"static": True})

    @classmethod
    def drawn(cls, key: Any, shape: tuple[int, ...], keep: float) -> Self:
        """For queries of the shape `(batch, time, heads, width)`."""
        batch, time, heads, _ = shape
        return cls(jax.random.bits(key, (batch, heads, time, 1), jnp.uint32), keep)


def threshold_of(keep: float) -> int:
    """An entry is kept if the top 24 bits of its hash are below this."""
    return round(keep * 2**24)


def undropped(values: jax.Array, dropped: DroppedScores | None) -> jax.Array:
    """`values (..., queries, keys)`, with zeros where they are dropped."""
    if dropped is None:
        return values
    return jnp.where(kept(dropped.seeds, values, threshold_of(dropped.keep)), values, 0)


def kept(seeds: jax.Array, like: jax.Array, threshold: int) -> jax.Array:
    """The mask for scores `like` these. The mixing steps are those with which MurmurHash3 ends."""
    h = seeds + jax.lax.broadcasted_iota(jnp.uint32, like.shape, like.ndim - 1) * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return (h ^ (h >> 16)) >> 8 < threshold
