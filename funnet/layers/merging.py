"""Layers that merge a tuple of inputs into one. `Padded` ones give a result as long as the shortest."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Layer, LayerError, Mode, Tree, Weights, describe
from funnet.core.builtin import builtin
from funnet.core.state import Static
from funnet.guards.guarded import guarded, no_weights
from funnet.guards.inputs import floats, tuple_of
from funnet.padding import rules
from funnet.padding.padded import values_of


@builtin
def add() -> Layer:
    """Add a tuple of arrays that have the same shape. The gradient of each array is `dy`."""

    def forward(weights: Weights, terms: Tree, mode: Mode) -> tuple[jax.Array, Static[int]]:
        return reduce(jnp.add, terms), Static(len(terms))

    def backward(weights: Weights, count: Static[int], dy: jax.Array) -> tuple[Tree, Weights]:
        return [dy] * count.value, ()

    bare = Layer(no_weights, forward, backward, name="add")
    return guarded(bare, takes=_equal_shapes, padding=rules.merged(), precision="given")


@builtin
def concat() -> Layer:
    """Concatenate a tuple of arrays along the last axis. The gradient of each is its own slice of `dy`."""

    def forward(weights: Weights, pieces: Tree, mode: Mode) -> tuple[jax.Array, Static[Any]]:
        return jnp.concatenate(pieces, axis=-1), Static(tuple(piece.shape[-1] for piece in pieces))

    def backward(weights: Weights, widths: Static[Any], dy: jax.Array) -> tuple[Tree, Weights]:
        return jax.lax.split(dy, widths.value, axis=dy.ndim - 1), ()

    bare = Layer(no_weights, forward, backward, name="concat")
    return guarded(bare, takes=_equal_but_for_width, padding=rules.merged(), precision="given")


def _equal_shapes(x: Tree) -> None:
    tuple_of(floats("..."))(x)
    if len({values_of(term).shape for term in x}) > 1:
        raise LayerError(f"the terms must have one shape, since nothing is broadcast, but are {describe(x)}")


def _equal_but_for_width(x: Tree) -> None:
    tuple_of(floats("batch", "...", "features"))(x)
    if len({values_of(piece).shape[:-1] for piece in x}) > 1:
        raise LayerError(f"the pieces must agree on every axis but the last, but are {describe(x)}")
