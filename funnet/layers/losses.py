"""Losses: layers without weights, from `(prediction, target)` to one value an example.

Each loss is a sum of terms over an example's elements, so each is defined by its terms and their
slopes. Below, `t` is the target with the prediction's shape: a label is a one-hot row. If the
prediction or the target is `Padded`, only the steps that are real in both count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.builtin import builtin
from funnet.core.gradients import is_float
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights
from funnet.guards.guarded import guarded, no_weights
from funnet.guards.targets import (
    as_values,
    holds_labels,
    prediction_and_target,
    require_classes,
    require_probabilities,
)
from funnet.kernels.cross_entropy import MANY_CLASSES, loss_and_softmax
from funnet.kernels.precision import wide
from funnet.padding import rules
from funnet.padding.masks import Mask, masked

Formula = Callable[..., Any]
"""A function of the prediction and `t`, both in float32 or wider."""


class _LossCache(NamedTuple):
    prediction: jax.Array
    target: jax.Array


@builtin
def softmax_cross_entropy() -> Layer:
    """`−Σ t ln softmax(z)` for logits `z`, with classes on the last axis.

    Since ln softmax(z)ᵢ = zᵢ − ln Σⱼ exp(zⱼ), the slope in `z` is `softmax(z) Σt − t`, which is
    `softmax(z) − t` for a target that sums to 1.
    """

    def terms(z: jax.Array, t: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(z)
        return -t * jnp.where((t == 0) & jnp.isneginf(log_p), 0, log_p)  # A masked class costs nothing.

    def slopes(z: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_p = jax.nn.log_softmax(z)
        dz = jnp.exp(log_p) * jnp.sum(t, axis=-1, keepdims=True) - t
        return dz, -jnp.where((t == 0) & jnp.isneginf(log_p), 0, log_p)

    def tuned(z: jax.Array, t: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, softmax = loss_and_softmax(z, labels)
        return loss, softmax - t

    return _loss("softmax_cross_entropy", terms, slopes, require_classes, for_many_classes=tuned)


@builtin
def sigmoid_cross_entropy() -> Layer:
    """`−Σ [t ln σ(z) + (1 − t) ln σ(−z)]` for logits `z`, each its own yes-or-no question.

    The slope of ln σ(z) is σ(−z) = 1 − σ(z), so the slope in `z` is `σ(z) − t`.
    """

    def terms(z: jax.Array, t: jax.Array) -> jax.Array:
        return -t * jax.nn.log_sigmoid(z) - (1 - t) * jax.nn.log_sigmoid(-z)

    def slopes(z: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.sigmoid(z) - t, -z

    return _loss("sigmoid_cross_entropy", terms, slopes)


@builtin
def categorical_cross_entropy() -> Layer:
    """`−Σ t ln p` for probabilities `p`, with classes on the last axis. The slope in `p` is `−t / p`.

    A probability below 1e-30 counts as 1e-30 and has no slope, so a zero stays finite. Logits with
    `softmax_cross_entropy` have no such floor. A negative `p` is refused or, under `jit`, gives NaN.
    """
    floor = 1e-30

    def floored(p: jax.Array) -> jax.Array:
        return jnp.where(p < floor, jnp.where(p < 0, jnp.nan, floor), p)

    def terms(p: jax.Array, t: jax.Array) -> jax.Array:
        return -t * jnp.log(floored(p))

    def slopes(p: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return -t * jnp.where(p < floor, 0.0, 1.0) / floored(p), -jnp.log(floored(p))

    return _loss("categorical_cross_entropy", terms, slopes, require_classes, require_probabilities)


@builtin
def sum_of_squares() -> Layer:
    """`½ Σ (y − t)²`. The slope in `y` is `y − t`."""

    def terms(y: jax.Array, t: jax.Array) -> jax.Array:
        return (y - t) ** 2 / 2

    def slopes(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return y - t, t - y

    return _loss("sum_of_squares", terms, slopes, probabilities=False)


def _loss(
    name: str,
    terms: Formula,
    slopes: Formula,
    *checks: Any,
    probabilities: bool = True,
    for_many_classes: Formula | None = None,
) -> Layer:
    """The layer that sums `terms` over each example.

    `slopes` gives that sum's derivatives by the prediction and by the target. The backward pass
    multiplies them by the example's `dy`. `for_many_classes` is given the labels too, and returns the
    terms and the first slope in less memory.
    """

    def operands(prediction: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        prediction = prediction.astype(wide(prediction.dtype))
        return prediction, as_values(target, prediction, probabilities)

    def tuned(prediction: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        if (
            for_many_classes
            and prediction.shape[-1] >= MANY_CLASSES
            and holds_labels(target, prediction.shape)
        ):
            return for_many_classes(*operands(prediction, target), target)
        return None

    def forward(weights: Weights, x: Tree, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        each = found[0] if (found := tuned(*x)) else terms(*operands(*x))
        return jnp.sum(masked(each, mask), axis=range(1, each.ndim)), _LossCache(*x)

    def backward(weights: Weights, cache: _LossCache, dy: jax.Array) -> tuple[Tree, Weights]:
        dy = jnp.expand_dims(dy, range(1, cache.prediction.ndim))
        if found := tuned(*cache):
            return (dy * found[1], None), ()
        by_prediction, by_target = slopes(*operands(*cache))
        dtarget = (dy * by_target).reshape(cache.target.shape) if is_float(cache.target) else None
        return (dy * by_prediction, dtarget), ()

    bare, takes = (
        Layer(no_weights, forward, backward, name=name),
        prediction_and_target(probabilities, *checks),
    )
    return guarded(bare, takes=takes, padding=rules.real_in_both, precision="given")
