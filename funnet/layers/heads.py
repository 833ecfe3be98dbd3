"""What attention does to its heads before it mixes them. Arrays are `(batch, time, heads, width)`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.gradients import wide
from funnet.ops.ordering import computed_once


class Turns(NamedTuple):
    """The cosines and sines of rotary positions, as `(batch, time, 1, width / 2)`."""

    cos: jax.Array
    sin: jax.Array


def turns_at(positions: jax.Array, like: jax.Array, base: float | None) -> Turns | None:
    """Pair i turns by the angle `position / base^(2i / width)`.

    Without a barrier, XLA would compute the sines again for every head.
    """
    if base is None:
        return None
    half = like.shape[-1] // 2
    speeds = jnp.asarray(base ** (-np.arange(half) / half), wide(like.dtype))
    angles = positions[:, :, None, None].astype(speeds.dtype) * speeds[None, None, None]
    return Turns(computed_once(jnp.cos(angles)), computed_once(jnp.sin(angles)))


def rotated(x: jax.Array, turns: Turns | None) -> jax.Array:
    """Turn features i and i + width / 2 of each head, as a point in a plane."""
    if turns is None:
        return x
    (a, b), (cos, sin) = jnp.split(x, 2, axis=-1), turns
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def rotated_back(dy: jax.Array, turns: Turns | None) -> jax.Array:
    """The gradient of `rotated`. A rotation's transpose is its inverse."""
    return dy if turns is None else rotated(dy, Turns(turns.cos, -turns.sin))


def shared(x: jax.Array, heads: int) -> jax.Array:
    """Keys or values, with each head copied for all the neighbouring query heads that read it."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def shared_back(dy: jax.Array, kv_heads: int) -> jax.Array:
    """The gradient of `shared`: each head gets the sum over its copies."""
    batch, time, heads, width = dy.shape
    return (
        dy if heads == kv_heads else dy.reshape(batch, time, kv_heads, heads // kv_heads, width).sum(axis=3)
    )
