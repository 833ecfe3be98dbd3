"""Rotary position embeddings (RoPE), for arrays of the shape `(batch, time, heads, width)`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import LayerError
from funnet.ops.backend import computed_once
from funnet.utils.gradients import wide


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


def rotated_plainly(x: jax.Array, positions: jax.Array, base: float | None) -> jax.Array:
    """The definition: each pair is a complex number, which is multiplied by `exp(i × angle)`."""
    if base is None:
        return x
    a, b = jnp.split(x, 2, axis=-1)
    angles = positions[..., None, None] * jnp.asarray(
        base ** -(np.arange(a.shape[-1]) / a.shape[-1]), x.dtype
    )
    z = jax.lax.complex(a, b) * jnp.exp(1j * angles)
    return jnp.concatenate([z.real, z.imag], axis=-1)


def require_pairs(width: int, rotary: float | None) -> None:
    """Refuse a width that cannot be rotated."""
    if rotary is not None and width % 2:
        raise LayerError(
            f"rotary positions turn a head's features in pairs, so its width must be even, not {width}; "
            "change heads or head_features"
        )
