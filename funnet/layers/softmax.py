"""From scores to probabilities, along the last axis."""

import jax
import jax.numpy as jnp

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.checks import checked_dy, floats, weightless
from funnet.layers.shared.masks import stepwise

_AXES = ("...", "features")


def softmax() -> Layer:
    """`yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ)` along the last axis.

    Every input moves every output: ∂yᵢ/∂xⱼ = yᵢ (δᵢⱼ − yⱼ). Summing that against `dy` gives

        dx = y × (dy − Σᵢ dyᵢ yᵢ)
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = floats(x, _AXES)
        y = jax.nn.softmax(x.astype(wide(x.dtype))).astype(x.dtype)
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dy = checked_dy(dy, y.shape, wide(y.dtype))
        return (y * (dy - jnp.sum(dy * y, axis=-1, keepdims=True))).astype(y.dtype), ()

    return stepwise(weightless(forward, backward, "softmax"), _AXES)


def log_softmax() -> Layer:
    """`yᵢ = xᵢ − ln Σⱼ exp(xⱼ)` along the last axis.

    The logarithm's slope in xⱼ is softmax(x)ⱼ, and it is taken from every output, so

        dx = dy − softmax(x) × Σᵢ dyᵢ
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = floats(x, _AXES)
        return jax.nn.log_softmax(x.astype(wide(x.dtype))).astype(x.dtype), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dy = checked_dy(dy, x.shape, wide(x.dtype))
        powers = jnp.exp(x.astype(dy.dtype) - jnp.max(x, axis=-1, keepdims=True))
        dx = dy - powers * (jnp.sum(dy, axis=-1, keepdims=True) / jnp.sum(powers, axis=-1, keepdims=True))
        return dx.astype(x.dtype), ()

    return stepwise(weightless(forward, backward, "log_softmax"), _AXES)
