"""Losses: layers without weights, from `(prediction, target)` to one value an example.

Each loss is a sum of terms over an example's elements, so each is defined by its terms and their
derivatives. Below, `t` is the target with the prediction's shape: a label is a one-hot row. If the
prediction or the target is `Padded`, only the steps that are real in both count.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from funnet.core import Cache, Layer, Mode, Tree, Weights, builtin, formula, no_weights
from funnet.ops.cross_entropy import MANY_CLASSES, loss_and_softmax
from funnet.utils.arguments import positive_number, real_number
from funnet.utils.gradients import is_float, wide
from funnet.utils.padded import Mask, masked
from funnet.validation.guarded import guarded
from funnet.validation.padding import real_in_both
from funnet.validation.pairing import DISTRIBUTION, LOGITS
from funnet.validation.targets import (
    ROUNDING,
    Prediction,
    as_values,
    checked_class_weights,
    checked_ignore,
    counted_labels,
    holds_labels,
    prediction_and_target,
)

Formula = Callable[..., Any]
"""A function of the prediction and `t`, both in float32 or wider."""


class _LossCache(NamedTuple):
    prediction: jax.Array
    target: jax.Array


@builtin
@formula(
    "losses = -sum(t * log(softmax(z)))  # z is the logits, and t the target as rows.",
    "dz = dlosses * (softmax(z) * sum(t) - t)  # For a one-hot t, that is softmax(z) - t.",
)
def softmax_cross_entropy(
    *,
    smoothing: float = 0.0,
    class_weights: Sequence[float] | ArrayLike | None = None,
    ignore: int | None = None,
) -> Layer:
    """The usual loss for classification: `−Σ t ln softmax(z)`, for logits `z` and the target `t`.

    The classes are on the last axis. The target is integer labels, or one-hot or soft rows. This loss applies
    the softmax itself, so it refuses a network that ends with one.

    Since ln softmax(z)ᵢ = zᵢ − ln Σⱼ exp(zⱼ), the derivative ∂/∂z is `softmax(z) Σt − t`. For a target that
    sums to 1, that is `softmax(z) − t`. Smoothing and class weights only change `t`.

    With one-hot or soft targets, an `ignore` that names a real class is an error. Labels of 1,024 classes or
    more are never made one-hot, unless there is smoothing or `class_weights`.

    Args:
        smoothing: Label smoothing, from 0 to 1. This share of each target is spread evenly over the classes.
        class_weights: A number for each class, by which that class's term is multiplied. In a pandas Series,
            the index says which class.
        ignore: A label that adds no loss and no gradient, whatever its logits are. It may be out of range.
    """
    smoothing = real_number(smoothing, "softmax_cross_entropy's smoothing", 0, 1)
    factors, ignore = checked_class_weights(class_weights), checked_ignore(ignore)

    def weighted(values: jax.Array) -> jax.Array:
        return values if factors is None else values * jnp.asarray(factors, values.dtype)

    def adjusted(t: jax.Array) -> jax.Array:
        return weighted((1 - smoothing) * t + smoothing / t.shape[-1] if smoothing else t)

    def terms(z: jax.Array, t: jax.Array, labels: jax.Array | None = None) -> jax.Array:
        if labels is not None:
            return loss_and_softmax(z, labels)[0]
        t, log_p = adjusted(t), jax.nn.log_softmax(z)
        return -t * jnp.where((t == 0) & jnp.isneginf(log_p), 0, log_p)  # A masked class costs nothing.

    def derivatives(z: jax.Array, t: jax.Array, labels: jax.Array | None = None) -> tuple[jax.Array, Any]:
        if labels is not None:
            return loss_and_softmax(z, labels)[1] - t, None
        t, log_p = adjusted(t), jax.nn.log_softmax(z)
        dz = jnp.exp(log_p) * jnp.sum(t, axis=-1, keepdims=True) - t
        return dz, (smoothing - 1) * weighted(jnp.where((t == 0) & jnp.isneginf(log_p), 0, log_p))

    return _loss(
        "softmax_cross_entropy",
        terms,
        derivatives,
        "classes",
        takes_labels=not smoothing and factors is None,
        classes=None if factors is None else len(factors),
        ignore=ignore,
    )


@builtin
@formula(
    "losses = -sum(t * log(sigmoid(z)) + (1 - t) * log(sigmoid(-z)))  # z is the logits.",
    "dz = dlosses * (sigmoid(z) - t)",
)
def sigmoid_cross_entropy() -> Layer:
    """Binary cross-entropy: `−Σ [t ln σ(z) + (1 − t) ln σ(−z)]`, for logits `z` and the target `t`.

    Each logit answers a yes-or-no question of its own. This loss applies the sigmoid σ itself, so it refuses
    a network that ends with one.

    The derivative of ln σ(z) is σ(−z) = 1 − σ(z), so the loss's derivative ∂/∂z is `σ(z) − t`.
    """

    def terms(z: jax.Array, t: jax.Array) -> jax.Array:
        return -t * jax.nn.log_sigmoid(z) - (1 - t) * jax.nn.log_sigmoid(-z)

    def derivatives(z: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.sigmoid(z) - t, -z

    return _loss("sigmoid_cross_entropy", terms, derivatives, "yes or no")


@builtin
@formula("losses = -sum(t * log(p))  # p is the prediction, and t the target.", "dp = dlosses * -t / p")
def categorical_cross_entropy() -> Layer:
    """Cross-entropy for a network that outputs probabilities `p`: `−Σ t ln p`, for the target `t`.

    The classes are on the last axis. The derivative ∂/∂p is `−t / p`.

    To keep the loss finite, a probability below 1e-30 counts as 1e-30 and gets no gradient.
    `softmax_cross_entropy` needs no such floor, so prefer it. A `p` outside 0 to 1 raises an error or, under
    `jit`, gives NaN.
    """
    floor = 1e-30

    def floored(p: jax.Array) -> jax.Array:
        return jnp.where((p < 0) | (p > 1 + ROUNDING), jnp.nan, jnp.where(p < floor, floor, p))

    def terms(p: jax.Array, t: jax.Array) -> jax.Array:
        return -t * jnp.log(floored(p))

    def derivatives(p: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return -t * jnp.where(p < floor, 0.0, 1.0) / floored(p), -jnp.log(floored(p))

    return _loss("categorical_cross_entropy", terms, derivatives, "probabilities")


@builtin
@formula("losses = sum((p - t)**2) / 2  # p is the prediction, and t the target.", "dp = dlosses * (p - t)")
def sum_of_squares() -> Layer:
    """Squared error, `½ Σ (y − t)²`, of the prediction `y` and the target `t`. Its derivative is `y − t`."""

    def terms(y: jax.Array, t: jax.Array) -> jax.Array:
        return (y - t) ** 2 / 2

    def derivatives(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return y - t, t - y

    return _loss("sum_of_squares", terms, derivatives, "values")


@builtin
@formula("losses = sum(abs(p - t))  # p is the prediction, and t the target.", "dp = dlosses * sign(p - t)")
def absolute_error() -> Layer:
    """The absolute error, or L1 loss: `Σ |y − t|`, for the prediction `y` and the target `t`.

    The derivative ∂/∂y is the sign of `y − t`, which is 0 where the two are equal.
    """

    def terms(y: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.sign(y - t) * (y - t)  # Unlike `abs`, this has the derivative 0 at 0 under autodiff too.

    def derivatives(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.sign(y - t), jnp.sign(t - y)

    return _loss("absolute_error", terms, derivatives, "values")


@builtin
@formula(
    "e = abs(p - t)  # p is the prediction, and t the target.; "
    "losses = sum(where(e <= delta, e**2 / 2, delta * (e - delta / 2)))",
    "dp = dlosses * clip(p - t, -delta, delta)",
)
def huber(delta: float = 1.0) -> Layer:
    """The Huber loss, which is quadratic for small errors and linear for large ones.

    An error `e = y − t` adds `½ e²` to the loss if `|e| ≤ delta`, and `delta (|e| − ½ delta)` otherwise. The
    derivative ∂/∂y is `e` clipped to ±`delta`, so an outlier pulls no harder than an error of `delta`.
    """
    delta = positive_number(delta, "huber's delta")

    def terms(y: jax.Array, t: jax.Array) -> jax.Array:
        clipped = jnp.clip(y - t, -delta, delta)
        return clipped * (y - t - clipped / 2)

    def derivatives(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        clipped = jnp.clip(y - t, -delta, delta)
        return clipped, -clipped

    return _loss("huber", terms, derivatives, "values")


def _loss(
    name: str,
    terms: Formula,
    derivatives: Formula,
    kind: Prediction,
    *,
    takes_labels: bool = False,
    classes: int | None = None,
    ignore: int | None = None,
) -> Layer:
    """The layer that sums `terms` over each example.

    `derivatives` gives that sum's derivatives by the prediction and by the target. The backward pass
    multiplies them by the example's `dy`. Formulas that take labels are given them where there are so
    many classes that memory counts. `classes` is how many the prediction must have, and a row whose
    label is `ignore` is treated as padding is.
    """

    def operands(prediction: jax.Array, target: jax.Array) -> tuple[jax.Array, ...]:
        counted = counted_labels(target, prediction.shape, ignore)
        z, target = masked(prediction.astype(wide(prediction.dtype)), counted), masked(target, counted)
        t = as_values(target, z, kind)
        is_large = takes_labels and z.shape[-1] >= MANY_CLASSES and holds_labels(target, z.shape)
        return (z, t, target) if is_large else (z, t)

    def forward(weights: Weights, x: Tree, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        prediction, target = x
        if kind != "values":
            prediction = checkpoint_name(prediction, DISTRIBUTION if kind == "probabilities" else LOGITS)
        each = masked(terms(*operands(prediction, target)), mask)
        each = masked(each, counted_labels(target, prediction.shape, ignore))
        return jnp.sum(each, axis=range(1, each.ndim)), _LossCache(*x)

    def backward(weights: Weights, cache: _LossCache, dy: jax.Array) -> tuple[Tree, Weights]:
        dy = jnp.expand_dims(dy, range(1, cache.prediction.ndim))
        by_prediction, by_target = derivatives(*operands(*cache))
        dtarget = (dy * by_target).reshape(cache.target.shape) if is_float(cache.target) else None
        counted = counted_labels(cache.target, cache.prediction.shape, ignore)
        return (masked(dy * by_prediction, counted), dtarget), ()

    bare = Layer(no_weights, forward, backward, name=name)
    takes = prediction_and_target(kind, classes, ignore)
    return guarded(bare, takes=takes, padding=real_in_both, precision="given", independent="examples")
