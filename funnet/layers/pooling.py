"""Pooling over a window that slides."""

import jax
import jax.numpy as jnp

from funnet.core.layer import Backward, Forward, Layer, Plain
from funnet.core.mode import Mode
from funnet.core.state import Static
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.pooling import add_up, max_and_winner, route_to_winner, share_out, window_max, window_sum
from funnet.kernels.precision import wide
from funnet.kernels.window import Window
from funnet.layers.shared.checks import checked_dy, require_floats, weightless
from funnet.layers.shared.masks import Mask, zeroed
from funnet.layers.shared.sliding import Padding, Size, Sliding, sliding
from funnet.layers.shared.windowed import windowed


def max_pool1d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """As `max_pool2d`, over `(batch, time, channels)`."""
    return _max_pool("max_pool1d", 1, window, stride, padding)


def max_pool2d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Keep the largest element of each window of `(batch, height, width, channels)`.

    The stride defaults to the window. Padding is not data, so it counts as −∞.

    Each output is a copy of one input, its window's winner, so `dy` goes to the winner and the
    others get zero. Of equal elements the first wins. Where windows overlap, gradients add up.
    """
    return _max_pool("max_pool2d", 2, window, stride, padding)


def avg_pool1d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """As `avg_pool2d`, over `(batch, time, channels)`."""
    return _avg_pool("avg_pool1d", 1, window, stride, padding)


def avg_pool2d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Take the mean of each window of `(batch, height, width, channels)`.

    The stride defaults to the window. Padding is not data, so it is left out of the count.

    Each input enters its window's mean with the factor 1 / count, so it gets `dy / count` from
    every window that holds it.
    """
    return _avg_pool("avg_pool2d", 2, window, stride, padding)


def _max_pool(name: str, rank: int, window: Size, stride: Size | None, padding: Padding) -> Layer:
    place = sliding(name, rank, window, window if stride is None else stride, padding, pooled=True)

    def plain(weights: Weights, x: Tree, mode: Mode) -> jax.Array:
        x = zeroed(*place.split(x), fill=-jnp.inf)
        return window_max(x, place(x.shape))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        x = zeroed(*place.split(x), fill=-jnp.inf)
        placed = place(x.shape)
        y, winner = max_and_winner(x, placed)
        return y, (winner, Static(placed))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        winner, placed = cache
        return route_to_winner(winner, checked_dy(dy, winner.shape), placed.value), ()

    return _pool(name, place, forward, backward, plain)


def _avg_pool(name: str, rank: int, window: Size, stride: Size | None, padding: Padding) -> Layer:
    place = sliding(name, rank, window, window if stride is None else stride, padding, pooled=True)

    def plain(weights: Weights, x: Tree, mode: Mode) -> jax.Array:
        x, mask = place.split(x)
        sums = window_sum(x.astype(wide(x.dtype)), placed := place(x.shape))
        return (sums / _counts(placed, mask)).astype(x.dtype)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        x, mask = place.split(x)
        sums = add_up(x.astype(wide(x.dtype)), placed := place(x.shape))
        return (sums / _counts(placed, mask)).astype(x.dtype), (mask, Static((placed, sums.shape, x.dtype)))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        mask, (placed, shape, dtype) = cache[0], cache[1].value
        return share_out(checked_dy(dy, shape, wide(dtype)) / _counts(placed, mask), placed).astype(dtype), ()

    return _pool(name, place, forward, backward, plain)


def _counts(window: Window, mask: Mask) -> jax.Array | int:
    """How many elements of each window are data, or 1 for a window that lies wholly in the padding."""
    if mask is None and window.padded == window.space:
        return window.area
    real = jnp.ones((1, *window.space, 1), jnp.int32) if mask is None else mask[..., None].astype(jnp.int32)
    return jnp.maximum(add_up(real, window), 1)


def _pool(name: str, place: Sliding, forward: Forward, backward: Backward, plain: Plain) -> Layer:
    def init(key: jax.Array, x: jax.ShapeDtypeStruct) -> Weights:
        require_floats(x, place.axes)
        place(x.shape)
        return ()

    return windowed(weightless(forward, backward, name, plain).replace(init=init), place)
