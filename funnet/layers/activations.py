"""Activations: layers without weights that keep their input's shape."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights
from funnet.layers.common import floats, gradient, weightless, wide


def identity() -> Layer:
    """`y = x`, for any pytree, so `dx = dy`."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, tuple[()]]:
        return x, ()

    def backward(weights: Weights, cache: tuple[()], dy: Tree) -> tuple[Tree, Weights]:
        return dy, ()

    return weightless(forward, backward, "identity")


def relu() -> Layer:
    """`y = max(x, 0)`. The slope is 1 where `x > 0`, and 0 elsewhere, at zero too."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = floats(x)
        return jax.nn.relu(x), x > 0

    def backward(weights: Weights, active: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return jnp.where(active, gradient(dy, active.shape), 0), ()

    return weightless(forward, backward, "relu")


def sigmoid() -> Layer:
    """`y = 1 / (1 + e⁻ˣ)`. The slope is e⁻ˣ / (1 + e⁻ˣ)², so `dx = dy × y × (1 − y)`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jax.nn.sigmoid(floats(x))
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return gradient(dy, y.shape, y.dtype) * y * (1 - y), ()

    return weightless(forward, backward, "sigmoid")


def tanh() -> Layer:
    """`y = tanh(x)`. The slope is 1 − tanh²(x), so `dx = dy × (1 − y) × (1 + y)`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jnp.tanh(floats(x))
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return gradient(dy, y.shape, y.dtype) * (1 - y) * (1 + y), ()

    return weightless(forward, backward, "tanh")


def softmax() -> Layer:
    """`yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ)` along the last axis.

    Every input moves every output: ∂yᵢ/∂xⱼ = yᵢ (δᵢⱼ − yⱼ). Summing that against `dy` gives

        dx = y × (dy − Σᵢ dyᵢ yᵢ)
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = floats(x, ("...", "features"))
        y = jax.nn.softmax(x.astype(wide(x.dtype))).astype(x.dtype)
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dy = gradient(dy, y.shape, wide(y.dtype))
        return (y * (dy - jnp.sum(dy * y, axis=-1, keepdims=True))).astype(y.dtype), ()

    return weightless(forward, backward, "softmax")


def activation(
    f: Callable[[jax.Array], jax.Array], df: Callable[[jax.Array], jax.Array], *, name: str = "activation"
) -> Layer:
    """`y = f(x)` and `dx = dy × df(x)`, for an elementwise function and its derivative.

    >>> square = activation(lambda x: x**2, lambda x: 2 * x)
    >>> square((), jnp.array([3.0]))
    Array([9.], dtype=float32)
    """
    if not (callable(f) and callable(df)):
        raise TypeError("activation takes two functions of x: the activation and its derivative")

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = floats(x)
        y = f(x)
        if jnp.shape(y) != x.shape:
            raise LayerError(f"f must be elementwise, but turned shape {x.shape} into {describe(y)}")
        return y.astype(x.dtype), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        slope = jnp.asarray(df(x), x.dtype)
        if slope.shape not in (x.shape, ()):
            raise LayerError(f"df must be elementwise, but turned shape {x.shape} into {slope.shape}")
        return gradient(dy, x.shape, x.dtype) * slope, ()

    return weightless(forward, backward, name)
