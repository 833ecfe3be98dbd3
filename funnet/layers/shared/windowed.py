"""A window that slides over `Padded` sequences, and gives each what it would get alone."""

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.padded import Padded
from funnet.core.types import Cache, Tree, Weights
from funnet.layers.shared.masks import (
    Mask,
    padded,
    padded_gradient,
    real_first,
    take_steps,
    unpadded,
    unpadded_gradient,
    values_of,
)
from funnet.layers.shared.sliding import Sliding


def windowed(layer: Layer, place: Sliding) -> Layer:
    """`layer`, which takes `Padded` but returns bare arrays, with the mask of its output worked out.

    The real steps are first moved to the front, so that padding before or among them does not count.
    An output is real where the sequence alone would have one. If the window keeps every sequence's
    length, the steps go back to where they were, so that the output lines up with the input.
    """
    if place.rank != 1:
        return layer

    def checked(x: Tree) -> Tree:
        if isinstance(x, Padded) and place.pads is None and place.stride != (1,):
            raise LayerError(
                "padding='same' with a stride depends on each sequence's length, so it cannot take Padded; "
                "give the padding as numbers, or use 'valid'"
            )
        return values_of(x, place.axes)

    def enter(x: Tree) -> tuple[Padded, jax.Array, jax.Array, Mask]:
        """The packed input, the output's mask, and the orders that pack the input and unpack the output."""
        checked(x)
        values, mask = unpadded(x, place.axes)
        assert mask is not None
        window, order = place(values.shape), real_first(mask)
        packed = Padded(take_steps(values, order), take_steps(mask, order))
        if window.stride == (1,) and window.output == window.space:
            return packed, mask, order, jnp.argsort(order)
        lengths = jnp.sum(mask, axis=1, keepdims=True)
        ends = jnp.arange(window.output[0])[None] * window.stride[0] + window.span[0] - sum(window.padding[0])
        return packed, (ends <= lengths) & (lengths > 0), order, None

    def plain(weights: Weights, x: Tree, mode: Mode) -> Tree:
        assert layer.plain is not None
        if not isinstance(x, Padded):
            return layer.plain(weights, x, mode)
        packed, real, _, back = enter(x)
        return padded(_ordered(layer.plain(weights, packed, mode), back), real)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if not isinstance(x, Padded):
            return layer.forward(weights, x, mode)
        packed, real, order, back = enter(x)
        y, cache = layer.forward(weights, packed, mode)
        return padded(_ordered(y, back), real), Padded((cache, real, order, back), jnp.asarray(x.mask))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        if not isinstance(cache, Padded):
            return layer.backward(weights, cache, dy)
        inner, real, order, back = cache.values
        dy = _ordered(unpadded_gradient(dy, real), None if back is None else order)
        dx, grads = layer.backward(weights, inner, dy)
        return padded_gradient(take_steps(dx, jnp.argsort(order)), cache.mask), grads

    return Layer(lambda key, x: layer.init(key, checked(x)), forward, backward, name=layer.name, plain=plain)


def _ordered(values: jax.Array, order: jax.Array | None) -> jax.Array:
    return values if order is None else take_steps(values, order)
