"""What attention does to its heads before it mixes them. Arrays are `(batch, time, heads, width)`."""

import jax
import jax.numpy as jnp
import numpy as np

from funnet.kernels.precision import wide


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """Give each head its own block of the features."""
    return x.reshape(*x.shape[:2], heads, x.shape[-1] // heads)


def merge_heads(x: jax.Array) -> jax.Array:
    """Undo `split_heads`."""
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def rotated(x: jax.Array, positions: jax.Array, base: float | None) -> jax.Array:
    """Turn features i and i + width / 2, as a point in a plane, by the angle `position / base^(2i / width)`.

    A rotation's transpose is its inverse, so the gradient is `dy`, rotated by the negative positions.
    """
    if base is None:
        return x
    half = x.shape[-1] // 2
    speeds = jnp.asarray(base ** (-np.arange(half) / half), wide(x.dtype))
    angles = positions[:, :, None, None].astype(speeds.dtype) * speeds[None, None, None]
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))  # Once, for all the heads.
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def shared(x: jax.Array, heads: int) -> jax.Array:
    """Keys or values, with each head copied for all the neighbouring query heads that read it."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def shared_back(dy: jax.Array, kv_heads: int) -> jax.Array:
    """The gradient of `shared`: each head gets the sum over its copies."""
    batch, time, heads, width = dy.shape
    return (
        dy if heads == kv_heads else dy.reshape(batch, time, kv_heads, heads // kv_heads, width).sum(axis=3)
    )
