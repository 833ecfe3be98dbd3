"""The kernels take rows or images. These bring other arrays to those shapes, which moves no data."""

import math

import jax
import jax.numpy as jnp

from funnet.core.types import Weights
from funnet.kernels.window import Window


def as_rows(x: jax.Array) -> jax.Array:
    """`(..., features)` as `(rows, features)`."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def like_rows_of(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`rows`, with the leading axes of `x`."""
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


def as_images(x: jax.Array) -> jax.Array:
    """Sequences as images of width 1."""
    return x if x.ndim == 4 else x[:, :, None]


def like_images_of(x: jax.Array, images: jax.Array) -> jax.Array:
    """`images`, as sequences if `x` is."""
    return images if x.ndim == 4 else images[:, :, 0]


def over_images(window: Window) -> Window:
    """A window over sequences as one over images of width 1."""
    if len(window.size) == 2:
        return window
    sizes = ((*sizes, 1) for sizes in (window.space, window.size, window.stride, window.dilation))
    space, size, stride, dilation = sizes
    return Window(space, size, stride, dilation, (*window.padding, (0, 0)))


def bias_of(weights: Weights, features: int) -> jax.Array:
    """A layer's bias, or zeros if it has none."""
    return weights["bias"] if "bias" in weights else jnp.zeros(features, jnp.float32)
