"""Pooling over a window that slides."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Cache, Layer, Mode, Weights
from funnet.core.builtin import builtin
from funnet.core.state import Static
from funnet.guards.guarded import guarded, no_weights
from funnet.guards.sliding import Padding, Size, sliding
from funnet.ops.pooling import add_up, max_and_winner, route_to_winner, share_out, window_max, window_sum
from funnet.ops.window import Window
from funnet.padding import rules
from funnet.padding.padded import Mask


class _MaxCache(NamedTuple):
    winner: jax.Array
    window: Static[Window]


class _MeanCache(NamedTuple):
    mask: Mask
    window: Static[Window]


@builtin
def max_pool1d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Max pooling over sequences of shape `(batch, time, channels)`. It works like `max_pool2d`."""
    return _max_pool("max_pool1d", 1, window, stride, padding)


@builtin
def max_pool2d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Max pooling: keep the largest element of each window of `(batch, height, width, channels)`.

    Each output is a copy of one input, so that input gets the output's `dy` and the others get zero. If
    several inputs tie, the first of them is taken. Where windows overlap, the gradients add up.

    Args:
        window: The size of a window, as one integer or as `(height, width)`.
        stride: How far the window moves. By default it moves by its own size, so windows do not overlap.
        padding: Any of the forms that `conv2d` takes. The padding counts as −∞.
    """
    return _max_pool("max_pool2d", 2, window, stride, padding)


@builtin
def avg_pool1d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Average pooling over sequences of shape `(batch, time, channels)`. It works like `avg_pool2d`."""
    return _avg_pool("avg_pool1d", 1, window, stride, padding)


@builtin
def avg_pool2d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Average pooling: take the mean of each window of `(batch, height, width, channels)`.

    Each input enters its window's mean with the factor 1 / count, so it gets `dy / count` from every window
    that holds it.

    Args:
        window: The size of a window, as one integer or as `(height, width)`.
        stride: How far the window moves. By default it moves by its own size, so windows do not overlap.
        padding: Any of the forms that `conv2d` takes. The padding is left out of the mean and its count.
    """
    return _avg_pool("avg_pool2d", 2, window, stride, padding)


def _max_pool(name: str, rank: int, window: Size, stride: Size | None, padding: Padding) -> Layer:
    place = sliding(name, rank, window, window if stride is None else stride, padding, pooled=True)

    def plain(weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        return window_max(x, place(x.shape))

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        y, winner = max_and_winner(x, window=place(x.shape))
        return y, _MaxCache(winner, Static(place(x.shape)))

    def backward(weights: Weights, cache: _MaxCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return route_to_winner(cache.winner, dy, window=cache.window.value), ()

    bare = Layer(no_weights, forward, backward, name=name, plain=plain)
    rule = rules.windowed(place, fill=-jnp.inf)
    return guarded(bare, takes=place.takes, shapes=place.no_weights, padding=rule)


def _avg_pool(name: str, rank: int, window: Size, stride: Size | None, padding: Padding) -> Layer:
    place = sliding(name, rank, window, window if stride is None else stride, padding, pooled=True)

    def plain(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> jax.Array:
        return window_sum(x, place(x.shape)) / _counts(place(x.shape), mask)

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        window = place(x.shape)
        return add_up(x, window=window) / _counts(window, mask), _MeanCache(mask, Static(window))

    def backward(weights: Weights, cache: _MeanCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        window = cache.window.value
        return share_out(dy / _counts(window, cache.mask), window=window), ()

    bare = Layer(no_weights, forward, backward, name=name, plain=plain)
    rule = rules.windowed(place, takes_mask=True)
    return guarded(bare, takes=place.takes, shapes=place.no_weights, padding=rule, precision="wide")


def _counts(window: Window, mask: Mask) -> jax.Array | int:
    """How many elements of each window are data, or 1 for a window that lies wholly in the padding."""
    if mask is None and window.padded == window.space:
        return window.area
    real = jnp.ones((1, *window.space, 1), jnp.int32) if mask is None else mask[..., None].astype(jnp.int32)
    return jnp.maximum(add_up(real, window=window), 1)
