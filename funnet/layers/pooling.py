"""Pooling: over a window that slides, or over a whole sequence or image. An empty sequence gives zeros."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Cache, Layer, Mode, Weights, builtin, formula, no_weights
from funnet.core.state import Static
from funnet.ops.pooling import add_up, max_and_winner, route_to_winner, share_out, window_max, window_sum
from funnet.ops.window import Window
from funnet.utils.padded import Mask, count_real
from funnet.validation.guarded import guarded
from funnet.validation.inputs import arrays, floats
from funnet.validation.padding import Rule, averaged, maximized, to_the_first_step, to_the_last_step, windowed
from funnet.validation.windows import Padding, Size, sliding


class _MaxCache(NamedTuple):
    winner: jax.Array
    window: Static[Window]


class _MeanCache(NamedTuple):
    mask: Mask
    window: Static[Window]


@builtin
@formula(
    "y = x[winner]  # The first of the largest entries in each window.",
    "dx[winner] += dy  # The other entries get 0.",
)
def max_pool1d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Max pooling over sequences of shape `(batch, time, channels)`. It works like `max_pool2d`."""
    return _max_pool("max_pool1d", 1, window, stride, padding)


@builtin
@formula(
    "y = x[winner]  # The first of the largest entries in each window.",
    "dx[winner] += dy  # The other entries get 0.",
)
def max_pool2d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Max pooling: keep the largest element of each window of `(batch, height, width, channels)`.

    Each output is a copy of one input, so that input gets the output's `dy` and the others get zero. If
    several inputs tie, the first of them is taken. Where windows overlap, the gradients add up.

    Args:
        window: The size of a window, as one integer or as `(height, width)`.
        stride: How far the window moves. By default it moves by its own size, so windows do not overlap.
        padding: Any of the forms that `conv2d` takes, if smaller than the window. It counts as −∞.
    """
    return _max_pool("max_pool2d", 2, window, stride, padding)


@builtin
@formula("y = sum(x[window]) / count", "dx[window] += dy / count")
def avg_pool1d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Average pooling over sequences of shape `(batch, time, channels)`. It works like `avg_pool2d`."""
    return _avg_pool("avg_pool1d", 1, window, stride, padding)


@builtin
@formula("y = sum(x[window]) / count", "dx[window] += dy / count")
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
    rule = windowed(place, fill=-jnp.inf)
    return guarded(bare, takes=place.takes, padding=rule, precision="fastest", independent="examples")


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
    rule = windowed(place, takes_mask=True)
    return guarded(
        bare,
        takes=place.takes,
        padding=rule,
        precision="wide",
        independent="examples",
    )


def _counts(window: Window, mask: Mask) -> jax.Array | int:
    """How many elements of each window are data, or 1 for a window that lies wholly in the padding."""
    if mask is None and window.padded == window.space:
        return window.area
    real = jnp.ones((1, *window.space, 1), jnp.int32) if mask is None else mask[..., None].astype(jnp.int32)
    return jnp.maximum(add_up(real, window=window), 1)


_PLACES = floats("batch", "time", "...", "features")


class _GlobalMeanCache(NamedTuple):
    places: jax.Array
    x_shape: Static[Any]


class _GlobalMaxCache(NamedTuple):
    winner: jax.Array
    x_shape: Static[Any]


@builtin
@formula("y = sum(x) / count  # Over all steps or pixels.", "dx = dy / count  # At every step or pixel.")
def global_avg_pool() -> Layer:
    """Take the mean over all the steps or pixels, from `(batch, ..., features)` to `(batch, features)`.

    Padding is left out. Each step or pixel that was counted gets the gradient `dy / count`.
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        count = jnp.maximum(count_real(x.shape, range(1, x.ndim - 1), mask), 1)
        return _as_places(x).sum(axis=1) / count.reshape(-1, 1), _GlobalMeanCache(count, Static(x.shape))

    def backward(weights: Weights, cache: _GlobalMeanCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        share = jnp.expand_dims(dy, range(1, cache.places.ndim - 1)) / cache.places
        return jnp.broadcast_to(share, cache.x_shape.value), ()

    bare = Layer(no_weights, forward, backward, name="global_avg_pool")
    return guarded(bare, takes=_PLACES, padding=averaged, precision="wide", independent="examples")


@builtin
@formula(
    "y = x[winner]  # The first of the largest entries of each channel.",
    "dx[winner] += dy  # The other entries get 0.",
)
def global_max_pool() -> Layer:
    """Take the maximum over all the steps or pixels, from `(batch, ..., features)` to `(batch, features)`.

    Each output is a copy of one input, which gets its `dy`. If several inputs tie, the first is taken.
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        winner = jnp.argmax(_as_places(x), axis=1, keepdims=True)
        return jnp.take_along_axis(_as_places(x), winner, axis=1)[:, 0], _GlobalMaxCache(
            winner, Static(x.shape)
        )

    def backward(weights: Weights, cache: _GlobalMaxCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        places = jnp.arange(math.prod(cache.x_shape.value[1:-1]))[:, None]
        return jnp.where(places == cache.winner, dy[:, None], 0).reshape(cache.x_shape.value), ()

    bare = Layer(no_weights, forward, backward, name="global_max_pool")
    return guarded(bare, takes=_PLACES, padding=maximized, independent="examples")


@builtin
@formula("y = x[:, 0]", "dx[:, 0] = dy  # The other steps get 0.")
def first_step() -> Layer:
    """Take the first step of each sequence, from `(batch, time, ...)` to `(batch, ...)`.

    In a `Padded` sequence, that is the first real step. It gets `dy`, and the other steps get zero.
    """
    return _one_step("first_step", 0, to_the_first_step, decode=None)


@builtin
@formula("y = x[:, -1]", "dx[:, -1] = dy  # The other steps get 0.")
def last_step() -> Layer:
    """Take the last step of each sequence, from `(batch, time, ...)` to `(batch, ...)`.

    In a `Padded` sequence, that is the last real step. It gets `dy`, and the other steps get zero.
    """
    return _one_step("last_step", -1, to_the_last_step, decode=lambda weights, x, state, at: (x[:, -1], ()))


def _one_step(name: str, step: int, padding: Rule, decode: Any) -> Layer:
    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Static[int]]:
        return x[:, step], Static(x.shape[1])

    def backward(weights: Weights, steps: Static[int], dy: jax.Array) -> tuple[jax.Array, Weights]:
        others = jnp.zeros((dy.shape[0], steps.value - 1, *dy.shape[1:]), dy.dtype)
        return jnp.concatenate([dy[:, None], others] if step == 0 else [others, dy[:, None]], axis=1), ()

    bare = Layer(no_weights, forward, backward, name=name, decode=decode)
    takes = arrays("batch", "time", "...")
    return guarded(bare, takes=takes, padding=padding, precision="given", independent="examples")


def _as_places(x: jax.Array) -> jax.Array:
    """`x` as `(batch, places, features)`."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
