"""Normalisation: `y = x̂ × scale + bias`, where `x̂ = (x − mean) / s` and `s = √(variance + epsilon)`.

The norms differ only in which values share a mean and a variance. Each x moves its own x̂, and every
other through the mean and through s. With `g = dy × scale`, and means over the same values:

    dx = (g − mean(g) − x̂ × mean(g × x̂)) / s        dscale = Σ dy × x̂        dbias = Σ dy

Statistics are at least float32, and leave padding out. The variance is the mean of (x − mean)², as
mean(x²) − mean² would cancel to nothing for values far from zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.arguments import real_number, whole_number
from funnet.core.errors import LayerError
from funnet.core.gradients import in_dtypes_of, zero_gradient
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key, require_mode
from funnet.core.state import Kept, State, is_state
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.checks import require_weights
from funnet.layers.shared.masks import (
    Mask,
    float_values_of,
    padded,
    padded_gradient,
    spread,
    unpadded,
    unpadded_gradient,
    zeroed,
)

_AXES = ("batch", "...", "features")


class _Sharing(NamedTuple):
    """Which values share statistics: those along `axes`, once the input is reshaped to `shape`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def count(self, mask: Mask) -> Any:
        """How many real values share each statistic."""
        real = jnp.ones((1,) * len(self.shape), bool) if mask is None else spread(mask, len(self.shape))
        count = jnp.sum(real, self.axes, keepdims=True)
        for axis in self.axes:
            count *= self.shape[axis] if real.shape[axis] == 1 else 1
        return count

    def mean(self, values: jax.Array, mask: Mask) -> jax.Array:
        return jnp.sum(zeroed(values, mask), self.axes, keepdims=True) / jnp.maximum(self.count(mask), 1)

    def scaled_mean(self, values: jax.Array, scale: jax.Array, mask: Mask) -> jax.Array:
        """The mean of `values × scale`, given as the input is shaped. Over features, that is a product."""
        if values.shape == self.shape:
            return jnp.matmul(values, scale, precision="highest")[..., None] / len(scale)
        return self.mean((values * _along(scale, values)).reshape(self.shape), mask)


def layer_norm(epsilon: float = 1e-5) -> Layer:
    """Normalise the features of each example, or of each of its steps. Weights: `scale` and `bias`.

    With x̂ the normalised input and `g = dy × scale`: `dx = (g − mean(g) − x̂ × mean(g × x̂)) / s`.
    """
    return _norm("layer_norm", epsilon, _features)


def rms_norm(epsilon: float = 1e-5) -> Layer:
    """`y = scale × x / s`, with `s = √(mean(x²) + epsilon)` over the features. Weights: `scale`.

    It is `layer_norm` without the mean or the bias, so `dx = (g − x̂ × mean(g × x̂)) / s`.
    """
    return _norm("rms_norm", epsilon, _features, centred=False)


def group_norm(groups: int, epsilon: float = 1e-5) -> Layer:
    """Normalise each of `groups` blocks of channels, over all of an example's pixels or steps.

    Weights: `scale` and `bias`, for each channel. The backward is `layer_norm`'s, within each block.
    """
    groups = whole_number(groups, "group_norm's groups")

    def sharing(shape: tuple[int, ...]) -> _Sharing:
        if shape[-1] % groups:
            raise LayerError(f"groups ({groups}) must divide the channels of the input, of shape {shape}")
        return _Sharing((*shape[:-1], groups, shape[-1] // groups), (*range(1, len(shape) - 1), len(shape)))

    return _norm("group_norm", epsilon, sharing)


def batch_norm(momentum: float = 0.9, epsilon: float = 1e-5) -> Layer:
    """Normalise each channel over the whole batch in training, and by running statistics at inference.

    Weights: `scale` and `bias`, and the `State`s `mean` and `var`. Each training pass moves those to
    `momentum × old + (1 − momentum) × the batch's`. A batch with one real value a channel, or none,
    has no spread to measure, so it is treated as at inference.

    In training, the backward is `layer_norm`'s with means over the batch. Those means are at hand
    in the weights' gradients, so for n values a channel:

        dx = scale × (dy − dbias / n − x̂ × dscale / n) / s

    Running statistics are constants, so with them `dx = scale × dy / s`.
    """
    momentum = real_number(momentum, "batch_norm's momentum", 0, 1)
    epsilon = _epsilon(epsilon, "batch_norm")

    def init(key: jax.Array, x: Tree) -> Weights:
        weights = _init(key, x, centred=True)
        ones = weights["scale"].astype(wide(weights["scale"].dtype))
        return weights | {"mean": State(jnp.zeros_like(ones)), "var": State(jnp.ones_like(ones))}

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        require_mode(mode)
        x, mask = unpadded(x, _AXES)
        require_weights(weights, dict.fromkeys(["scale", "bias", "mean", "var"], x.shape[-1:]), x)
        if not (is_state(weights["mean"]) and is_state(weights["var"])):
            raise LayerError(
                "mean and var must each be wrapped in fn.State, so that no optimiser trains them"
            )
        values, state = x.astype(wide(x.dtype)), {name: weights[name] for name in ("mean", "var")}
        mean, var = (_along(jax.lax.stop_gradient(old.value), values) for old in state.values())
        share = None  # 1 / n, or 0 where running statistics stand in.
        if mode.training:
            batch = _Sharing(x.shape, tuple(range(x.ndim - 1)))
            enough = (count := batch.count(mask)) > 1
            mean = jnp.where(enough, batch.mean(values, mask), mean)
            var = jnp.where(enough, batch.mean((values - mean) ** 2, mask), var)
            share = enough.astype(values.dtype) / jnp.maximum(count, 1)
            for name, new in ("mean", mean), ("var", var):
                old = state[name].value
                moved = (momentum * old + (1 - momentum) * new.ravel()).astype(old.dtype)
                state[name] = State(jnp.where(enough.ravel(), moved, old))
        inverse = jax.lax.rsqrt(var + epsilon)
        y = _scaled((values - mean) * inverse, weights).astype(x.dtype)
        return padded(y, mask), Kept(state, (x, mask, mean, inverse, share))

    def backward(weights: Weights, cache: Kept, dy: Tree) -> tuple[Tree, Weights]:
        x, mask, mean, inverse, share = cache.rest
        dy, normal = unpadded_gradient(dy, mask, x.shape, mean.dtype), (x - mean) * inverse
        sums = _sums(weights, dy, normal)
        if share is not None:
            dy = dy - share * (_along(sums["bias"], dy) + normal * _along(sums["scale"], dy))
        dx = (dy * (_along(weights["scale"], dy) * inverse)).astype(x.dtype)
        constants = zero_gradient({name: weights[name] for name in cache.next})
        return padded_gradient(dx, mask), in_dtypes_of(weights, sums) | constants

    return Layer(init, forward, backward, name="batch_norm")


def _norm(
    name: str, epsilon: float, sharing: Callable[[tuple[int, ...]], _Sharing], centred: bool = True
) -> Layer:
    """A norm whose statistics stay within one example."""
    epsilon = _epsilon(epsilon, name)

    def init(key: jax.Array, x: Tree) -> Weights:
        sharing(float_values_of(x, _AXES).shape)
        return _init(key, x, centred)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        x, mask = unpadded(x, _AXES)
        require_weights(weights, dict.fromkeys(["scale", "bias"][: 1 + centred], x.shape[-1:]), x)
        shared = sharing(x.shape)
        values = x.astype(wide(x.dtype)).reshape(shared.shape)
        mean = shared.mean(values, mask) if centred else 0.0
        inverse = jax.lax.rsqrt(shared.mean((values - mean) ** 2, mask) + epsilon)
        y = _scaled(((values - mean) * inverse).reshape(x.shape), weights).astype(x.dtype)
        return padded(y, mask), (x, mask, mean if centred else None, inverse)

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        x, mask, mean, inverse = cache
        shared, dy = sharing(x.shape), unpadded_gradient(dy, mask, x.shape, inverse.dtype)
        normal = (x.reshape(shared.shape) - (mean if centred else 0.0)) * inverse
        scale, flat = jnp.asarray(weights["scale"], dy.dtype), normal.reshape(x.shape)
        g = (dy * _along(scale, dy)).reshape(shared.shape)
        g -= shared.scaled_mean(dy, scale, mask) if centred else 0.0
        dx = (g - normal * shared.scaled_mean(dy * flat, scale, mask)) * inverse
        grads = in_dtypes_of(weights, _sums(weights, dy, flat))
        return padded_gradient(dx.reshape(x.shape).astype(x.dtype), mask), grads

    return Layer(init, forward, backward, name=name)


def _features(shape: tuple[int, ...]) -> _Sharing:
    return _Sharing(shape, (len(shape) - 1,))


def _epsilon(epsilon: float, name: str) -> float:
    if real_number(epsilon, f"{name}'s epsilon") <= 0 or epsilon >= 1:
        raise ValueError(f"{name}'s epsilon must be between 0 and 1, not {epsilon!r}; the width is inferred")
    return float(epsilon)


def _init(key: jax.Array, x: Tree, centred: bool) -> Weights:
    require_key(key)
    x = float_values_of(x, _AXES)
    ones = jnp.ones(x.shape[-1], jax.dtypes.canonicalize_dtype(x.dtype))
    return {"scale": ones, "bias": jnp.zeros_like(ones)} if centred else {"scale": ones}


def _along(weight: Any, values: jax.Array) -> jax.Array:
    """A weight for each channel, with the rank and dtype of `values`."""
    return jnp.expand_dims(jnp.asarray(weight, values.dtype), range(values.ndim - 1))


def _scaled(normal: jax.Array, weights: Weights) -> jax.Array:
    y = normal * _along(weights["scale"], normal)
    return y + _along(weights["bias"], normal) if "bias" in weights else y


def _sums(weights: Weights, dy: jax.Array, normal: jax.Array) -> Weights:
    terms = {"scale": dy * normal, "bias": dy}
    return {name: jnp.sum(term, range(dy.ndim - 1)) for name, term in terms.items() if name in weights}
