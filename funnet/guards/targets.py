"""The forms that a target may take, and how each lines up with a prediction."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import is_float
from funnet.core.types import Tree
from funnet.guards.inputs import Takes, floats, is_array, is_pair, real_values, require_range
from funnet.padding.masks import Mask, common_mask
from funnet.padding.padded import is_padded, values_of

Prediction: TypeAlias = Literal["values", "yes or no", "classes", "probabilities"]
"""What a prediction holds. For all but plain values, an integer target of its shape must be 0 or 1."""


def prediction_and_target(kind: Prediction) -> Takes:
    """What a loss takes. Values are refused only where they are known, which is outside `jit`."""

    def takes(x: Tree) -> None:
        if not is_pair(x):
            raise LayerError(f"a loss takes the pair (prediction, target), not {describe(x)}")
        floats("batch", "...")(x[0])
        prediction, target, mask = values_of(x[0]), values_of(x[1]), counted_steps(*x)
        if holds_labels(target, prediction.shape):
            require_range(real_values(target, mask), prediction.shape[-1])
        elif kind != "values" and not is_float(target):
            require_range(real_values(target, mask), 2)
        has_classes = prediction.ndim > (1 if mask is None else mask.ndim) and prediction.shape[-1] > 1
        if kind in ("classes", "probabilities") and not has_classes:
            raise LayerError(
                f"the prediction must have two or more classes on its last axis, after the batch and any "
                f"steps, but has shape {prediction.shape}; for a single logit use sigmoid_cross_entropy"
            )
        if kind == "probabilities" and (p := real_values(prediction, mask)) is not None and (p < 0).any():
            raise LayerError(
                f"the prediction must be probabilities, but holds {np.nanmin(p):.3g}; "
                "for logits use softmax_cross_entropy"
            )

    return takes


def counted_steps(prediction: Tree, target: Tree) -> Mask:
    """The steps that are real on both sides. NumPy's masks give NumPy's, whose values stay known."""
    shape, values = values_of(prediction).shape, values_of(target)
    if not is_array(values):
        raise LayerError(
            f"the target must be one array, but is a {type(values).__name__}: {describe(values)}"
        )
    masks = [side.mask for side in (prediction, target) if is_padded(side)]
    for mask in masks:
        if not mask.shape == shape[: mask.ndim] == values.shape[: mask.ndim]:
            raise LayerError(
                f"a mask of shape {mask.shape} needs a prediction and a target for each step, but they "
                f"have the shapes {shape} and {values.shape}; for one target a sequence, end the network "
                "with last_step() or a global pool"
            )
    return common_mask(masks)


def holds_labels(target: Any, shape: tuple[int, ...]) -> bool:
    """Whether `target` has a class label for each row of a prediction of this shape.

    Otherwise it has a value for each element: it has the same shape, or lacks only a last axis of
    size 1. Anything else is refused, so that nothing broadcasts.
    """
    if shape in (target.shape, (*target.shape, 1)) or target.shape == (*shape, 1):
        return False
    if target.shape == shape[:-1] and len(shape) > 1 and not is_float(target):
        return True
    labels = f", or be integer labels of shape {shape[:-1]}" if len(shape) > 1 and shape[-1] > 1 else ""
    raise LayerError(
        f"the target is {describe(target)}, but it must have the prediction's shape {shape}{labels}"
    )


def as_values(target: jax.Array, like: jax.Array, kind: Prediction) -> jax.Array:
    """`target` in the shape and dtype of `like`, with labels turned into one-hot rows.

    A label out of range, which under `jit` cannot be refused, becomes NaN and never another class.
    """
    labels = holds_labels(target, like.shape)
    if not labels and (is_float(target) or kind == "values"):
        return target.astype(like.dtype).reshape(like.shape)
    classes, index = like.shape[-1] if labels else 2, target.astype(int)
    index = index[..., None] if labels else index.reshape(like.shape)
    values = index == jnp.arange(classes) if labels else index
    return jnp.where((index >= 0) & (index < classes), values.astype(like.dtype), jnp.nan)
