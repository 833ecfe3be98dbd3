"""The forms that a target may take, and how each lines up with a prediction."""

from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.calls import is_float
from funnet.core.errors import LayerError, describe
from funnet.core.tracers import known


def holds_labels(target: Any, shape: tuple[int, ...]) -> bool:
    """Whether `target` has a class label for each row of a prediction of this shape.

    Otherwise it has a value for each element: it has the same shape, or lacks only a last axis of
    size 1. Anything else is refused, so that nothing broadcasts.
    """
    if not (hasattr(target, "shape") and hasattr(target, "dtype")):
        raise LayerError(
            f"the target must be one array, but is a {type(target).__name__}: {describe(target)}"
        )
    if shape in (target.shape, (*target.shape, 1)) or target.shape == (*shape, 1):
        return False
    if target.shape == shape[:-1] and len(shape) > 1 and not is_float(target):
        return True
    labels = f", or be integer labels of shape {shape[:-1]}" if len(shape) > 1 and shape[-1] > 1 else ""
    raise LayerError(
        f"the target is {describe(target)}, but it must have the prediction's shape {shape}{labels}"
    )


def require_range(labels: Any, classes: int) -> None:
    """Refuse a label outside `range(classes)`, if the values are known."""
    values = known(labels)
    if values is not None and values.size and (int(values.min()) < 0 or int(values.max()) >= classes):
        wrong = values.min() if values.min() < 0 else values.max()
        raise LayerError(
            f"the label {int(wrong)} is out of range: "
            f"with {classes} classes, labels run from 0 to {classes - 1}"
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
