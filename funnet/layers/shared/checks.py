"""Checks of what a layer is given: its input, its weights and its `dy`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.layer import Backward, Forward, Layer, Plain
from funnet.core.mode import Mode
from funnet.core.padded import Padded
from funnet.core.paths import differences, shapes_by_path
from funnet.core.types import Cache, Tree, Weights


def weightless(forward: Forward, backward: Backward, name: str, plain: Plain | None = None) -> Layer:
    """A layer whose weights are `()`. It refuses others, which must belong to another network."""

    def checked(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if jax.tree.leaves(weights):
            raise LayerError(
                f"this layer has no weights, but was given {describe(weights)}; "
                "pass the weights that this network's init made"
            )
        return forward(weights, x, mode)

    return Layer(lambda key, x: (), checked, backward, name=name, plain=plain)


def require_array(x: Any, axes: Sequence[str] = ("...",)) -> None:
    """Refuse anything but an array with these axes, where `...` stands for any number of them."""
    if isinstance(x, Padded):
        raise LayerError(
            "this layer cannot take Padded sequences; put last_step(), global_avg_pool() or "
            "global_max_pool() before it, or give it .values if the padding may count as data"
        )
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise LayerError(f"the input must be one array, but is a {type(x).__name__}: {describe(x)}")
    least = sum(axis != "..." for axis in axes)
    if len(x.shape) < least or (len(x.shape) > least and "..." not in axes):
        are_ids = "time" in axes and len(x.shape) == 2 and jnp.issubdtype(x.dtype, jnp.integer)
        raise LayerError(
            f"the input must have the axes ({', '.join(axes)}), but has shape {x.shape}; "
            + "if these are ids, put an embedding first; otherwise " * are_ids
            + "reshape it, and keep an axis of size 1 for a single example or channel"
        )


def require_floats(x: Any, axes: Sequence[str] = ("...",)) -> None:
    """Refuse anything but a float array with these axes."""
    require_array(x, axes)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise LayerError(f"the input must be floats, but is {describe(x)}; convert it with astype('float32')")


def floats(x: Any, axes: Sequence[str] = ("...",)) -> jax.Array:
    """`x` as a JAX array, once `require_floats` has passed it."""
    require_floats(x, axes)
    return jnp.asarray(x)


def require_weights(weights: Weights, needed: Mapping[str, tuple[int, ...]], x: jax.Array) -> None:
    """Refuse weights whose names or shapes are not the `needed` ones."""
    if faults := differences(shapes_by_path(weights), needed):
        raise LayerError(
            f"the weights do not fit an input of shape {x.shape}: {faults}; "
            "pass the weights that this network's init made for inputs like this one"
        )


def checked_dy(dy: Any, shape: tuple[int, ...], dtype: Any = None) -> jax.Array:
    """`dy` as a JAX array. One that is not shaped like the output is refused, not broadcast."""
    if getattr(dy, "shape", None) != shape:
        raise LayerError(f"dy must have the output's shape {shape}, but is {describe(dy)}")
    return jnp.asarray(dy, None if dtype is None else jax.dtypes.canonicalize_dtype(dtype))
