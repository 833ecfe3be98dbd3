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
from funnet.guards.targets import Prediction, as_values, holds_labels, prediction_and_target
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

    def terms(z: jax.Array, t: jax.Array, labels: jax.Array | None = None) -> jax.Array:
        if labels is not None:
            return loss_and_softmax(z, labels)[0]
        log_p = jax.nn.log_softmax(z)
        return -t * jnp.where((t == 0) & jnp.isneginf(log_p), 0, log_p)  # A masked class costs nothing.

    def slopes(z: jax.Array, t: jax.Array, labels: jax.Array | None = None) -> tuple[jax.Array, Any]:
        if labels is not None:
            return loss_and_softmax(z, labels)[1] - t, None
        log_p = jax.nn.log_softmax(z)
        dz = jnp.exp(log_p) * jnp.sum(t, axis=-1, keepdims=True) - t
        return dz, -jnp.where((t == 0) & jnp.isneginf(log_p), 0, log_p)

    return _loss("softmax_cross_entropy", terms, slopes, "classes", takes_labels=True)


@builtin
def sigmoid_cross_entropy() -> Layer:
    """`−Σ [t ln σ(z) + (1 − t) ln σ(−z)]` for logits `z`, each its own yes-or-no question.

    The slope of ln σ(z) is σ(−z) = 1 − σ(z), so the slope in `z` is `σ(z) − t`.
    """

    def terms(z: jax.Array, t: jax.Array) -> jax.Array:
        return -t * jax.nn.log_sigmoid(z) - (1 - t) * jax.nn.log_sigmoid(-z)

    def slopes(z: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.sigmoid(z) - t, -z

    return _loss("sigmoid_cross_entropy", terms, slopes, "yes or no")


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

    return _loss("categorical_cross_entropy", terms, slopes, "probabilities")


@builtin
def sum_of_squares() -> Layer:
    """`½ Σ (y − t)²`. The slope in `y` is `y − t`."""

    def terms(y: jax.Array, t: jax.Array) -> jax.Array:
        return (y - t) ** 2 / 2

    def slopes(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return y - t, t - y

    return _loss("sum_of_squares", terms, slopes, "values")


def _loss(name: str, terms: Formula, slopes: Formula, kind: Prediction, takes_labels: bool = False) -> Layer:
    """The layer that sums `terms` over each example.

    `slopes` gives that sum's derivatives by the prediction and by the target. The backward pass
    multiplies them by the example's `dy`. Formulas that take labels are given them where there are so
    many classes that memory counts.
    """

    def operands(prediction: jax.Array, target: jax.Array) -> tuple[jax.Array, ...]:
        z = prediction.astype(wide(prediction.dtype))
        t = as_values(target, z, kind)
        is_large = takes_labels and z.shape[-1] >= MANY_CLASSES and holds_labels(target, z.shape)
        return (z, t, target) if is_large else (z, t)

    def forward(weights: Weights, x: Tree, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        each = masked(terms(*operands(*x)), mask)
        return jnp.sum(each, axis=range(1, each.ndim)), _LossCache(*x)

    def backward(weights: Weights, cache: _LossCache, dy: jax.Array) -> tuple[Tree, Weights]:
        dy = jnp.expand_dims(dy, range(1, cache.prediction.ndim))
        by_prediction, by_target = slopes(*operands(*cache))
        dtarget = (dy * by_target).reshape(cache.target.shape) if is_float(cache.target) else None
        return (dy * by_prediction, dtarget), ()

    bare = Layer(no_weights, forward, backward, name=name)
    return guarded(bare, takes=prediction_and_target(kind), padding=rules.real_in_both, precision="given")
