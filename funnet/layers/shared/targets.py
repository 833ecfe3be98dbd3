"""The forms that a target may take, and how each lines up with a prediction."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import is_float
from funnet.core.tracers import known
from funnet.layers.shared.masks import Mask, common_mask, spread, zeroed


def require_target(target: Any) -> None:
    """Refuse anything but one array."""
    if not (hasattr(target, "shape") and hasattr(target, "dtype")):
        raise LayerError(
            f"the target must be one array, but is a {type(target).__name__}: {describe(target)}"
        )


def holds_labels(target: Any, shape: tuple[int, ...]) -> bool:
    """Whether `target` has a class label for each row of a prediction of this shape.

    Otherwise it has a value for each element: it has the same shape, or lacks only a last axis of
    size 1. Anything else is refused, so that nothing broadcasts.
    """
    require_target(target)
    if shape in (target.shape, (*target.shape, 1)) or target.shape == (*shape, 1):
        return False
    if target.shape == shape[:-1] and len(shape) > 1 and not is_float(target):
        return True
    labels = f", or be integer labels of shape {shape[:-1]}" if len(shape) > 1 and shape[-1] > 1 else ""
    raise LayerError(
        f"the target is {describe(target)}, but it must have the prediction's shape {shape}{labels}"
    )


def real_targets(target: Any, shape: tuple[int, ...], masks: Sequence[Mask]) -> tuple[Any, Mask]:
    """`target` with zeros on the steps that some mask leaves out, and the mask of the other steps.

    Known values stay known, so that a label out of range on a real step can still be refused.
    """
    require_target(target)
    for given in masks:
        if given is not None and not given.shape == shape[: given.ndim] == target.shape[: given.ndim]:
            raise LayerError(
                f"a mask of shape {given.shape} needs a prediction and a target for each step, but they "
                f"have the shapes {shape} and {target.shape}; for one target a sequence, end the network "
                "with last_step() or a global pool"
            )
    if (mask := common_mask(masks)) is None:
        return target, None
    if (values := known(target)) is not None and (real := known(mask)) is not None:
        return np.where(spread(real, values.ndim), values, np.zeros((), values.dtype)), mask
    return zeroed(target, mask), mask


def require_range(labels: Any, classes: int, what: str = "label", among: str = "classes") -> None:
    """Refuse a label outside `range(classes)`, if the values are known."""
    values = known(labels)
    if values is not None and values.size and (int(values.min()) < 0 or int(values.max()) >= classes):
        wrong = values.min() if values.min() < 0 else values.max()
        raise LayerError(
            f"the {what} {int(wrong)} is out of range: "
            f"with {classes} {among}, {what}s run from 0 to {classes - 1}"
        )


def as_values(target: Any, shape: tuple[int, ...], dtype: Any, probabilities: bool) -> jax.Array:
    """`target` as floats of the prediction's shape, with labels turned into one-hot rows.

    If the values are `probabilities`, an integer among them is a label too, and must be 0 or 1. A
    label out of range that cannot be refused becomes NaN, and never another class.
    """
    labels = holds_labels(target, shape)
    if not labels and (is_float(target) or not probabilities):
        return jnp.asarray(target, dtype).reshape(shape)
    classes = shape[-1] if labels else 2
    require_range(target, classes)
    index = jnp.asarray(target, int)
    index = index[..., None] if labels else index.reshape(shape)
    values = index == jax.lax.broadcasted_iota(index.dtype, shape, len(shape) - 1) if labels else index
    return jnp.where((index >= 0) & (index < classes), values.astype(dtype), jnp.nan)
