"""Layers that only rearrange or merge their inputs. Merged `Padded` ones are as long as the shortest."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Layer, LayerError, Mode, Tree, Weights, builtin, describe, formula, no_weights
from funnet.core.state import Static
from funnet.utils.arguments import whole_number
from funnet.utils.origins import added
from funnet.utils.padded import values_of
from funnet.validation.guarded import guarded
from funnet.validation.inputs import floats, tuple_of, whole_examples
from funnet.validation.padding import merged, stepwise


@builtin
@formula("y = x.reshape(len(x), -1)", "dx = dy.reshape(x.shape)")
def flatten() -> Layer:
    """Turn each example into a vector, from `(batch, ...)` to `(batch, features)`."""
    return reshape(-1).replace(name="flatten")


@builtin
@formula("y = x.reshape(len(x), *shape)", "dx = dy.reshape(x.shape)")
def reshape(shape: int | Sequence[int]) -> Layer:
    """Give each example a new shape.

    Args:
        shape: The shape of one example, without the batch axis. One size may be -1, and is then inferred.
    """
    given = shape if isinstance(shape, tuple | list) else (shape,)
    sizes = tuple(
        -1 if n == -1 else whole_number(n, "each of reshape's sizes, other than -1,") for n in given
    )
    if sizes.count(-1) > 1:
        raise ValueError(f"only one of reshape's sizes may be -1, but they are {sizes}")

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Static[Any]]:
        return x.reshape(x.shape[0], *_example_shape(x.shape, sizes)), Static(x.shape)

    def backward(weights: Weights, x_shape: Static[Any], dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy.reshape(x_shape.value), ()

    bare = Layer(no_weights, forward, backward, name="reshape")
    return guarded(bare, takes=whole_examples, precision="given", padding=stepwise, independent="examples")


def _example_shape(shape: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[int, ...]:
    """`sizes`, with -1 worked out for a batch of this shape."""
    elements = math.prod(shape[1:])
    example = tuple(elements // -math.prod(sizes) if n == -1 else n for n in sizes)
    if math.prod(example) != elements:
        raise LayerError(
            f"an input of shape {shape} has {elements} values an example, which cannot take the "
            f"shape {sizes}; give the shape of one example, without the batch axis"
        )
    return example


@builtin
@formula("y = x[0] + x[1] + ...", "dx[i] = dy  # For each input i.")
def add() -> Layer:
    """Add a tuple of arrays that have the same shape. The gradient of each array is `dy`."""

    def forward(weights: Weights, terms: Tree, mode: Mode) -> tuple[jax.Array, Static[int]]:
        return reduce(added, terms), Static(len(terms))

    def backward(weights: Weights, count: Static[int], dy: jax.Array) -> tuple[Tree, Weights]:
        return [dy] * count.value, ()

    bare = Layer(no_weights, forward, backward, name="add")
    return guarded(bare, takes=_equal_shapes, padding=merged(), precision="given", independent="steps")


@builtin
@formula("y = concatenate(x, axis=-1)", "dx[i] = dy[..., columns_of[i]]  # For each input i.")
def concat() -> Layer:
    """Concatenate a tuple of arrays along the last axis. The gradient of each is its own slice of `dy`."""

    def forward(weights: Weights, pieces: Tree, mode: Mode) -> tuple[jax.Array, Static[Any]]:
        return jnp.concatenate(pieces, axis=-1), Static(tuple(piece.shape[-1] for piece in pieces))

    def backward(weights: Weights, widths: Static[Any], dy: jax.Array) -> tuple[Tree, Weights]:
        return jax.lax.split(dy, widths.value, axis=dy.ndim - 1), ()

    bare = Layer(no_weights, forward, backward, name="concat")
    return guarded(bare, takes=_equal_but_for_width, padding=merged(), precision="given", independent="steps")


def _equal_shapes(x: Tree) -> None:
    tuple_of(floats("..."))(x)
    if len({values_of(term).shape for term in x}) > 1:
        raise LayerError(f"the terms must have one shape, since nothing is broadcast, but are {describe(x)}")


def _equal_but_for_width(x: Tree) -> None:
    tuple_of(floats("batch", "...", "features"))(x)
    if len({values_of(piece).shape[:-1] for piece in x}) > 1:
        raise LayerError(f"the pieces must agree on every axis but the last, but are {describe(x)}")
