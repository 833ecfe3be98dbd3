"""Layers that reduce a whole sequence or image to one row. A sequence with no real step gives zeros."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Cache, Layer, Mode, Weights
from funnet.core.builtin import builtin
from funnet.core.state import Static
from funnet.guards.guarded import guarded, no_weights
from funnet.guards.inputs import arrays, floats
from funnet.padding import rules
from funnet.padding.padded import Mask, count_real

_PLACES = floats("batch", "time", "...", "features")


class _MeanCache(NamedTuple):
    places: jax.Array
    x_shape: Static[Any]


class _MaxCache(NamedTuple):
    winner: jax.Array
    x_shape: Static[Any]


@builtin
def global_avg_pool() -> Layer:
    """Take the mean over all the steps or pixels, from `(batch, ..., features)` to `(batch, features)`.

    Padding is left out. Each step or pixel that was counted gets the gradient `dy / count`.
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        count = jnp.maximum(count_real(x.shape, range(1, x.ndim - 1), mask), 1)
        return _as_places(x).sum(axis=1) / count.reshape(-1, 1), _MeanCache(count, Static(x.shape))

    def backward(weights: Weights, cache: _MeanCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        share = jnp.expand_dims(dy, range(1, cache.places.ndim - 1)) / cache.places
        return jnp.broadcast_to(share, cache.x_shape.value), ()

    bare = Layer(no_weights, forward, backward, name="global_avg_pool")
    return guarded(bare, takes=_PLACES, padding=rules.averaged, precision="wide")


@builtin
def global_max_pool() -> Layer:
    """Take the maximum over all the steps or pixels, from `(batch, ..., features)` to `(batch, features)`.

    Each output is a copy of one input, which gets its `dy`. If several inputs tie, the first is taken.
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        winner = jnp.argmax(_as_places(x), axis=1, keepdims=True)
        return jnp.take_along_axis(_as_places(x), winner, axis=1)[:, 0], _MaxCache(winner, Static(x.shape))

    def backward(weights: Weights, cache: _MaxCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        places = jnp.arange(math.prod(cache.x_shape.value[1:-1]))[:, None]
        return jnp.where(places == cache.winner, dy[:, None], 0).reshape(cache.x_shape.value), ()

    bare = Layer(no_weights, forward, backward, name="global_max_pool")
    return guarded(bare, takes=_PLACES, padding=rules.maximized)


@builtin
def last_step() -> Layer:
    """Take the last step of each sequence, from `(batch, time, ...)` to `(batch, ...)`.

    In a `Padded` sequence, that is the last real step. It gets `dy`, and the other steps get zero.
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Static[int]]:
        return x[:, -1], Static(x.shape[1])

    def backward(weights: Weights, steps: Static[int], dy: jax.Array) -> tuple[jax.Array, Weights]:
        earlier = jnp.zeros((dy.shape[0], steps.value - 1, *dy.shape[1:]), dy.dtype)
        return jnp.concatenate([earlier, dy[:, None]], axis=1), ()

    bare = Layer(no_weights, forward, backward, name="last_step")
    takes = arrays("batch", "time", "...")
    return guarded(bare, takes=takes, padding=rules.to_the_last_step, precision="given")


def _as_places(x: jax.Array) -> jax.Array:
    """`x` as `(batch, places, features)`."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
