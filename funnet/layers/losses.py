"""Losses: layers without weights, from `(prediction, target)` to one value an example.

Each loss is a sum of terms over an example's elements, so each is defined by its terms and their
slopes. Below, `t` is the target with the prediction's shape: a label is a one-hot row. If the
prediction or the target is `Padded`, only the steps that are real in both count.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Static
from funnet.core.tracers import known
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.checks import checked_dy, floats, weightless
from funnet.layers.shared.masks import Mask, mask_of, values_of, zeroed
from funnet.layers.shared.targets import as_values, real_targets

_AXES = ("batch", "...")

Terms = Callable[[jax.Array, jax.Array], jax.Array]
Slopes = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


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

    return _loss("softmax_cross_entropy", terms, slopes, probabilities=True, classes=True)


def sigmoid_cross_entropy() -> Layer:
    """`−Σ [t ln σ(z) + (1 − t) ln σ(−z)]` for logits `z`, each its own yes-or-no question.

    The slope of ln σ(z) is σ(−z) = 1 − σ(z), so the slope in `z` is `σ(z) − t`.
    """

    def terms(z: jax.Array, t: jax.Array) -> jax.Array:
        return -t * jax.nn.log_sigmoid(z) - (1 - t) * jax.nn.log_sigmoid(-z)

    def slopes(z: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.sigmoid(z) - t, -z

    return _loss("sigmoid_cross_entropy", terms, slopes, probabilities=True)


def categorical_cross_entropy() -> Layer:
    """`−Σ t ln p` for probabilities `p`, with classes on the last axis. The slope in `p` is `−t / p`.

    A probability below 1e-30 counts as 1e-30 and has no slope, so a zero stays finite. Logits with
    `softmax_cross_entropy` have no such floor. A negative `p` is refused or, under `jit`, gives NaN.
    """
    floor = 1e-30

    def floored(p: jax.Array) -> jax.Array:
        return jnp.where(p < floor, jnp.where(p < 0, jnp.nan, floor), p)

    def terms(p: jax.Array, t: jax.Array) -> jax.Array:
        if (values := known(p)) is not None and (values < 0).any():
            raise LayerError(
                f"the prediction must be probabilities, but holds {np.nanmin(values):.3g}; "
                "for logits use softmax_cross_entropy"
            )
        return -t * jnp.log(floored(p))

    def slopes(p: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return -t * jnp.where(p < floor, 0.0, 1.0) / floored(p), -jnp.log(floored(p))

    return _loss("categorical_cross_entropy", terms, slopes, probabilities=True, classes=True)


def sum_of_squares() -> Layer:
    """`½ Σ (y − t)²`. The slope in `y` is `y − t`."""

    def terms(y: jax.Array, t: jax.Array) -> jax.Array:
        return (y - t) ** 2 / 2

    def slopes(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        return y - t, t - y

    return _loss("sum_of_squares", terms, slopes, probabilities=False)


def _loss(name: str, terms: Terms, slopes: Slopes, probabilities: bool, classes: bool = False) -> Layer:
    """The layer that sums `terms` over each example, in float32 or wider.

    `slopes` gives that sum's derivatives by the prediction and by the target. The backward pass
    multiplies them by the example's `dy`.
    """

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        if not (isinstance(x, tuple | list) and len(x) == 2):
            raise LayerError(f"a loss takes the pair (prediction, target), not {describe(x)}")
        prediction, target = floats(values_of(x[0], _AXES), _AXES), values_of(x[1])
        target, mask = real_targets(target, prediction.shape, [mask_of(side) for side in x])
        prediction = zeroed(prediction, mask)
        t = as_values(target, prediction.shape, wide(prediction.dtype), probabilities)
        if classes:
            _require_classes(prediction, mask)
        losses = jnp.sum(zeroed(terms(prediction.astype(t.dtype), t), mask), axis=range(1, t.ndim))
        return losses, (prediction, t, mask, Static(target.shape), ShapeTree.of(tuple(x)))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        prediction, t, mask, target_shape, x = cache
        dy = jnp.expand_dims(checked_dy(dy, t.shape[:1], t.dtype), tuple(range(1, t.ndim)))
        by_prediction, by_target = (
            zeroed(dy * slope, mask) for slope in slopes(prediction.astype(t.dtype), t)
        )
        if math.prod(target_shape.value) == t.size:  # Otherwise it holds labels, which have no gradient.
            by_target = by_target.reshape(target_shape.value)
        return x.gradient([by_prediction, by_target]), ()

    return weightless(forward, backward, name)


def _require_classes(prediction: jax.Array, mask: Mask) -> None:
    if prediction.ndim <= (1 if mask is None else mask.ndim) or prediction.shape[-1] < 2:
        raise LayerError(
            f"the prediction must have two or more classes on its last axis, after the batch and any "
            f"steps, but has shape {prediction.shape}; for a single logit use sigmoid_cross_entropy"
        )
