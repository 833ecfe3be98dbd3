"""The forms that a target may take, and how each lines up with a prediction."""

import numbers
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import LayerError, Tree, describe
from funnet.utils.foreign import in_class_order
from funnet.utils.gradients import is_float
from funnet.utils.jit import known
from funnet.utils.padded import Mask, common_mask, is_padded, values_of
from funnet.validation.inputs import Takes, floats, is_array, is_pair, real_values, require_range

Prediction: TypeAlias = Literal["values", "yes or no", "classes", "probabilities"]
"""What a prediction holds. For all but plain values, a target of its shape must be from 0 to 1."""

ROUNDING = 1e-3
"""How far rounding, or a finite difference, may take a probability out of its range."""


def prediction_and_target(kind: Prediction, classes: int | None = None, ignore: int | None = None) -> Takes:
    """What a loss takes. Values are refused only where they are known, which is outside `jit`.

    `classes` is the number of the loss's class weights, and `ignore` a label that may be out of range.
    """

    def takes(x: Tree) -> None:
        if not is_pair(x):
            raise LayerError(f"a loss takes the pair (prediction, target), not {describe(x)}")
        floats("batch", "...")(x[0])
        prediction, target, mask = values_of(x[0]), values_of(x[1]), counted_steps(*x)
        require_ignorable(target, prediction.shape, ignore)
        if holds_labels(target, prediction.shape):
            labels = real_values(target, mask)
            if labels is not None and ignore is not None:
                labels = labels[labels != ignore]
            require_range(labels, prediction.shape[-1])
        elif kind != "values" and not is_float(target):
            require_range(real_values(target, mask), 2)
        elif kind != "values" and (t := real_values(target, mask)) is not None and _are_out_of_range(t).any():
            raise LayerError(
                f"a cross-entropy's targets must be from 0 to 1, but one is {t[_are_out_of_range(t)][0]!s}; "
                "map two labels to 0 and 1, as with target == target.max(), or divide counts by their sum"
            )
        has_classes = prediction.ndim > (1 if mask is None else mask.ndim) and prediction.shape[-1] > 1
        if kind in ("classes", "probabilities") and not has_classes:
            raise LayerError(
                f"the prediction must have two or more classes on its last axis, after the batch and any "
                f"steps, but has shape {prediction.shape}; for a single logit use sigmoid_cross_entropy"
            )
        if classes is not None and classes != prediction.shape[-1]:
            raise LayerError(
                f"class_weights has {classes} weights, but the prediction has {prediction.shape[-1]} classes "
                f"on the last axis of its shape {prediction.shape}"
            )
        p = real_values(prediction, mask) if kind == "probabilities" else None
        if p is not None and (wrong := p[(p < 0) | (p > 1 + ROUNDING)]).size:
            raise LayerError(
                f"the prediction must be probabilities, but holds {float(wrong.min()):.3g}; "
                "for logits use softmax_cross_entropy"
            )

    return takes


def _are_out_of_range(probabilities: Any) -> Any:
    return (probabilities < -ROUNDING) | (probabilities > 1 + ROUNDING)


def counted_steps(prediction: Tree, target: Tree) -> Mask:
    """The steps that are real on both sides. NumPy's masks give NumPy's, whose values stay known."""
    shape, values = values_of(prediction).shape, values_of(target)
    if target is None:
        raise LayerError(
            "the target is None; a loss that needs none is made with fn.loss(lambda y, _: ...), and "
            "validation data does not go through augment"
        )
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


def has_each_value(target: Any, shape: tuple[int, ...]) -> bool:
    """Whether `target` has this shape, or differs from it only by a last axis of size 1."""
    return shape in (target.shape, (*target.shape, 1)) or target.shape == (*shape, 1)


def holds_labels(target: Any, shape: tuple[int, ...]) -> bool:
    """Whether `target` has a class label for each row of a prediction of this shape.

    Otherwise it has a value for each element. Anything else is refused, so that nothing broadcasts.
    """
    if has_each_value(target, shape):
        return False
    if target.shape == shape[:-1] and len(shape) > 1 and not is_float(target):
        return True
    labels = f", or be integer labels of shape {shape[:-1]}" if len(shape) > 1 and shape[-1] > 1 else ""
    raise LayerError(
        f"the target is {describe(target)}, but it must have the prediction's shape {shape}{labels}"
    )


def counted_labels(target: Any, shape: tuple[int, ...], ignore: int | None) -> Mask:
    """Which rows of a prediction of this shape have a label other than `ignore`."""
    if ignore is None or not holds_labels(target, shape):
        return None
    return target.astype(int) != ignore  # In bytes, −1 would wrap around to 255.


def require_ignorable(target: Any, shape: tuple[int, ...], ignore: int | None) -> None:
    """Refuse to ignore a class in a target that has no labels, since the class would still be counted."""
    if ignore is not None and not holds_labels(target, shape) and 0 <= ignore < shape[-1]:
        raise LayerError(
            f"ignore={ignore} needs integer labels of shape {shape[:-1]}, "
            f"but the target is {describe(target)}"
        )


def as_values(target: jax.Array, like: jax.Array, kind: Prediction) -> jax.Array:
    """`target` in the shape and dtype of `like`, with labels turned into one-hot rows.

    A label or a probability out of range, which under `jit` cannot be refused, becomes NaN.
    """
    labels = holds_labels(target, like.shape)
    if not labels and (is_float(target) or kind == "values"):
        values = target.astype(like.dtype).reshape(like.shape)
        return values if kind == "values" else jnp.where(_are_out_of_range(values), jnp.nan, values)
    classes, index = like.shape[-1] if labels else 2, target.astype(int)
    index = index[..., None] if labels else index.reshape(like.shape)
    values = index == jnp.arange(classes) if labels else index
    return jnp.where((index >= 0) & (index < classes), values.astype(like.dtype), jnp.nan)


def checked_ignore(ignore: Any) -> int | None:
    """The label to ignore as an int, or `None` if there is none."""
    if ignore is None:
        return None
    if isinstance(ignore, bool) or not isinstance(ignore, numbers.Integral) or abs(int(ignore)) >= 2**31:
        raise ValueError(f"ignore must be one whole number that fits int32, such as -100, not {ignore!r}")
    return int(ignore)


def checked_class_weights(class_weights: Any) -> Any:
    """A copy of the weights as an array, or `None` if there are none. Traced ones stay as they are."""
    if class_weights is None:
        return None
    values = known(in_class_order(class_weights, "class_weights"))
    factors = jnp.asarray(class_weights) if values is None else values.copy()
    if factors.ndim != 1 or factors.dtype.kind in "OSUc":
        raise ValueError(
            f"class_weights must have one number for each class, in order, not {class_weights!r}"
        )
    if values is not None and not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(f"class_weights must be finite, and 0 or more, not {class_weights!r}")
    return factors
