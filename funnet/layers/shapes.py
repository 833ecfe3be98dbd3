"""Layers that rearrange each example. Their backward puts `dy` back in the input's shape."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from funnet.core.arguments import whole_number
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Static
from funnet.core.types import Cache, Weights
from funnet.layers.shared.checks import checked_dy, require_array, weightless
from funnet.layers.shared.masks import stepwise


def flatten() -> Layer:
    """Make each example one row: `(batch, ...)` to `(batch, features)`."""
    return reshape(-1).replace(name="flatten")


def reshape(shape: int | Sequence[int]) -> Layer:
    """Give each example this shape, which leaves out the batch axis. One size may be -1, for the rest."""
    given = shape if isinstance(shape, tuple | list) else (shape,)
    sizes = tuple(
        -1 if n == -1 else whole_number(n, "each of reshape's sizes, other than -1,") for n in given
    )
    if sizes.count(-1) > 1:
        raise ValueError(f"only one of reshape's sizes may be -1, but they are {sizes}")

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        require_array(x, ("batch", "..."))
        elements = math.prod(x.shape[1:])
        example = tuple(elements // -math.prod(sizes) if n == -1 else n for n in sizes)
        if math.prod(example) != elements:
            raise LayerError(
                f"an input of shape {x.shape} has {elements} values an example, which cannot take the "
                f"shape {sizes}; give the shape of one example, without the batch axis"
            )
        y = jnp.reshape(x, (len(x), *example))
        return y, Static((x.shape, y.shape))

    def backward(weights: Weights, cache: Cache, dy: jax.Array | None) -> tuple[jax.Array | None, Weights]:
        x_shape, y_shape = cache.value
        return None if dy is None else checked_dy(dy, y_shape).reshape(x_shape), ()

    return stepwise(weightless(forward, backward, "reshape"), rows_only=True)
