"""Layers that reduce a whole sequence or image to one row. A sequence with no real step gives zeros."""

import math

import jax
import jax.numpy as jnp

from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.checks import checked_dy, weightless
from funnet.layers.shared.masks import (
    Mask,
    array_values_of,
    mask_of,
    spread,
    take_steps,
    unpadded,
    values_of,
    zeroed,
)

_AXES = ("batch", "time", "...", "features")


def global_avg_pool() -> Layer:
    """The mean over every axis between the batch and the features. Each real place gets `dy / count`."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        places, mask = _places(x)
        count = places.shape[1] if mask is None else jnp.maximum(mask.sum(1, keepdims=True), 1)
        return (places.sum(1, wide(places.dtype)) / count).astype(places.dtype), (mask, ShapeTree.of(x))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        mask, x = cache
        batch, *space, features = (like := values_of(x.tree)).shape
        count = math.prod(space) if mask is None else jnp.maximum(mask.sum(1, keepdims=True), 1)
        share = checked_dy(dy, (batch, features), wide(like.dtype)) / count
        dx = zeroed(jnp.broadcast_to(share[:, None], (batch, math.prod(space), features)), mask)
        return x.gradient([dx.reshape(like.shape)]), ()

    return weightless(forward, backward, "global_avg_pool")


def global_max_pool() -> Layer:
    """The largest value over every axis between the batch and the features.

    Each output is a copy of one input, which gets its `dy`. Of equal values the first wins.
    """

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        places, mask = _places(x)
        winner = jnp.argmax(zeroed(places, mask, -jnp.inf), axis=1, keepdims=True)
        return jnp.take_along_axis(places, winner, axis=1)[:, 0], (winner, mask, ShapeTree.of(x))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        winner, mask, x = cache
        batch, *space, features = (like := values_of(x.tree)).shape
        won = winner == jnp.arange(math.prod(space))[None, :, None]
        dx = zeroed(jnp.where(won, checked_dy(dy, (batch, features))[:, None], 0), mask)
        return x.gradient([dx.reshape(like.shape)]), ()

    return weightless(forward, backward, "global_max_pool")


def last_step() -> Layer:
    """Each sequence's last real step: `(batch, time, ...)` to `(batch, ...)`. That step alone gets `dy`."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        values, mask = jnp.asarray(array_values_of(x, ("batch", "time", "..."))), mask_of(x)
        times = jnp.broadcast_to(jnp.arange(values.shape[1]), values.shape[:2])
        last = jnp.max(zeroed(times, mask), axis=1, keepdims=True)
        return take_steps(zeroed(values, mask), last)[:, 0], (zeroed(times == last, mask), ShapeTree.of(x))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        is_last, x = cache
        batch, _, *step = values_of(x.tree).shape
        dy = checked_dy(dy, (batch, *step))[:, None]
        return x.gradient([jnp.where(spread(is_last, dy.ndim), dy, 0)]), ()

    return weightless(forward, backward, "last_step")


def _places(x: Tree) -> tuple[jax.Array, Mask]:
    """`x` as `(batch, places, features)`, and the mask of those places."""
    values, mask = unpadded(x, _AXES)
    batch, *space, features = values.shape
    places = values.reshape(batch, math.prod(space), features)
    return places, None if mask is None else jnp.repeat(mask, math.prod(space[1:]), axis=1)
