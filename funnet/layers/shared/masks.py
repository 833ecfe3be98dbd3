"""How layers treat `Padded` input: the padding is zeroed on the way in and out, forward and back.

Zeroing is a selection and not a product, so NaN in the padding is harmless. Below, a mask of `None`
stands for an input that is not padded.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.padded import Padded
from funnet.core.types import Cache, Tree, Weights
from funnet.layers.shared.checks import checked_dy, floats, require_array, require_floats

Mask: TypeAlias = jax.Array | None

SEQUENCE = ("batch", "time", "features")


def values_of(x: Any, axes: Sequence[str] = ("...",)) -> Any:
    """The array in `x`, untouched. A mask that does not fit it, or that covers its features, is refused."""
    if not isinstance(x, Padded):
        return x
    require_array(x.values, axes)
    shape, given = x.values.shape, getattr(x.mask, "shape", ())
    fits = given == shape[:2] or (given == shape[:1] and "time" not in axes)  # A cell gets one step's rows.
    if not (given and fits and x.mask.dtype == bool):
        raise LayerError(
            f"the mask must be booleans of shape (batch, time) = {shape[:2]}, but is {describe(x.mask)}; "
            "make it as ids != 0 or np.arange(time) < lengths[:, None], or use Padded.stack"
        )
    if axes[-1] in ("features", "channels") and len(shape) == len(given):
        raise LayerError(
            f"the padded values need an axis of {axes[-1]} after those of the mask, but have shape {shape}"
        )
    return x.values


def float_values_of(x: Any, axes: Sequence[str]) -> Any:
    """`values_of`, which must be floats with these axes. It is what `init` needs of its example."""
    require_floats(values := values_of(x, axes), axes)
    return values


def array_values_of(x: Any, axes: Sequence[str]) -> Any:
    """As `float_values_of`, for integers too."""
    require_array(values := values_of(x, axes), axes)
    return values


def mask_of(x: Any) -> Mask:
    return jnp.asarray(x.mask) if isinstance(x, Padded) else None


def unpadded(x: Any, axes: Sequence[str] = ("...",)) -> tuple[jax.Array, Mask]:
    """The floats in `x` with zeros for its padding, and its mask."""
    return zeroed(floats(values_of(x, axes), axes), mask := mask_of(x)), mask


def padded(y: jax.Array, mask: Mask) -> Any:
    """An output with this mask."""
    return y if mask is None else Padded(zeroed(y, mask), mask)


def unpadded_gradient(dy: Any, mask: Mask, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Any:
    """The array in the gradient of an output with this mask, with zeros for its padding."""
    if mask is not None:
        if not (isinstance(dy, Padded) and getattr(dy.values, "shape", ())[: mask.ndim] == mask.shape):
            raise LayerError(
                f"the output is Padded with a mask of shape {mask.shape}, so dy must be Padded(d, None) "
                f"with d like its values, but is {describe(dy)}"
            )
        dy = zeroed(dy.values, mask)
    return dy if shape is None else checked_dy(dy, shape, dtype)


def padded_gradient(dx: jax.Array | None, mask: Mask) -> Any:
    """The gradient of an input with this mask."""
    return dx if mask is None else Padded(None if dx is None else zeroed(dx, mask), None)


def zeroed(values: Any, mask: Mask, fill: Any = 0) -> Any:
    """`values`, with `fill` wherever `mask`, which covers their first axes, is false."""
    if mask is None:
        return values
    return jnp.where(spread(mask, values.ndim), values, jnp.asarray(fill, jnp.result_type(values)))


def spread(mask: Any, rank: int) -> Any:
    """`mask`, with axes of size 1 after its own."""
    return mask.reshape(mask.shape + (1,) * (rank - mask.ndim))


def common_mask(masks: Sequence[Mask]) -> Mask:
    """The steps that are real in all of several inputs."""
    given = [mask for mask in masks if mask is not None]
    if len({mask.shape for mask in given}) > 1:
        raise LayerError(f"the masks must have one shape, but are {describe(given)}")
    return reduce(jnp.logical_and, given) if given else None


def step_numbers(mask: jax.Array) -> jax.Array:
    """The number, from 0, that each real step has in its sequence alone."""
    return jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1


def real_first(mask: jax.Array) -> jax.Array:
    """For each sequence, the times of its real steps in order, and then those of its padding."""
    return jnp.argsort(~mask, axis=1, stable=True)


def take_steps(values: jax.Array, times: jax.Array) -> jax.Array:
    """`values[n, times[n, t]]`."""
    return jnp.take_along_axis(values, spread(times, values.ndim), axis=1, mode="promise_in_bounds")


def stepwise(layer: Layer, axes: Sequence[str] = ("...",), rows_only: bool = False) -> Layer:
    """`layer`, which treats each step on its own, made to take `Padded` input as well as arrays.

    One that mixes an example's axes takes `rows_only`: the single steps that a recurrence gives its cell.
    """

    def init(key: jax.Array, x: Tree) -> Weights:
        return layer.init(key, values_of(x, axes))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if not isinstance(x, Padded) or (rows_only and jnp.ndim(x.mask) != 1):
            return layer.forward(weights, x, mode)
        y, cache = layer.forward(weights, zeroed(values_of(x, axes), mask := mask_of(x)), mode)
        return padded(y, mask), Padded(cache, mask)

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        if not isinstance(cache, Padded):
            return layer.backward(weights, cache, dy)
        dx, grads = layer.backward(weights, cache.values, unpadded_gradient(dy, cache.mask))
        return padded_gradient(dx, cache.mask), grads

    return Layer(init, forward, backward, name=layer.name)
