"""Layers that rearrange each example. Their backward puts `dy` back in the input's shape."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from funnet.core import Layer, LayerError, Mode, Weights
from funnet.core.arguments import whole_number
from funnet.core.builtin import builtin
from funnet.core.state import Static
from funnet.guards.guarded import guarded, no_weights
from funnet.guards.inputs import whole_examples


@builtin
def flatten() -> Layer:
    """Turn each example into a vector, from `(batch, ...)` to `(batch, features)`."""
    return reshape(-1).replace(name="flatten")


@builtin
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
    return guarded(bare, takes=whole_examples, precision="given")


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
