"""Activations: layers without weights that keep their input's shape."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from funnet.core.arguments import real_number, require_flag
from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.checks import checked_dy, floats, weightless
from funnet.layers.shared.masks import stepwise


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
        return jnp.where(active, checked_dy(dy, active.shape), 0), ()

    return stepwise(weightless(forward, backward, "relu"))


def sigmoid() -> Layer:
    """`y = 1 / (1 + e⁻ˣ)`. The slope is e⁻ˣ / (1 + e⁻ˣ)², so `dx = dy × y × (1 − y)`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jax.nn.sigmoid(floats(x))
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return checked_dy(dy, y.shape, y.dtype) * y * (1 - y), ()

    return stepwise(weightless(forward, backward, "sigmoid"))


def tanh() -> Layer:
    """`y = tanh(x)`. The slope is 1 − tanh²(x), so `dx = dy × (1 − y) × (1 + y)`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jnp.tanh(floats(x))
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return checked_dy(dy, y.shape, y.dtype) * (1 - y) * (1 + y), ()

    return stepwise(weightless(forward, backward, "tanh"))


def leaky_relu(slope: float = 0.01) -> Layer:
    """`y = x` where `x > 0`, and `slope × x` elsewhere. As with ReLU, zero has the slope of the left side."""
    slope = real_number(slope, "leaky_relu's slope")
    return _widely(
        "leaky_relu", lambda x: jnp.where(x > 0, x, slope * x), lambda x: jnp.where(x > 0, 1, slope)
    )


def elu(alpha: float = 1.0) -> Layer:
    """`y = x` where `x > 0`, and `alpha (eˣ − 1)` elsewhere, where the slope is `alpha eˣ`."""
    alpha = real_number(alpha, "elu's alpha")
    return _widely("elu", lambda x: jax.nn.elu(x, alpha), lambda x: jnp.where(x > 0, 1, alpha * jnp.exp(x)))


def softplus() -> Layer:
    """`y = ln(1 + eˣ)`. The slope is eˣ / (1 + eˣ), which is σ(x)."""
    return _widely("softplus", jax.nn.softplus, jax.nn.sigmoid)


def silu() -> Layer:
    """`y = x σ(x)`. By the product rule, the slope is `σ(x) (1 + x (1 − σ(x)))`."""
    return _widely("silu", jax.nn.silu, lambda x: (s := jax.nn.sigmoid(x)) * (1 + x * (1 - s)))


def gelu(approximate: bool = True) -> Layer:
    """`y = x Φ(x)`, for the normal distribution's Φ. By the product rule, the slope is `Φ(x) + x Φ'(x)`.

    If `approximate`, Φ(x) is ½ (1 + tanh u) with u = √(2/π) (x + 0.044715 x³), as in GPT-2.
    """
    require_flag(approximate, "gelu's approximate")
    root, cubic = math.sqrt(2 / math.pi), 0.044715

    def exact_slope(x: jax.Array) -> jax.Array:
        return jax.lax.erfc(-x / math.sqrt(2)) / 2 + x * jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    def approximate_slope(x: jax.Array) -> jax.Array:
        t = jnp.tanh(root * (x + cubic * x**3))  # As in the forward pass, so that XLA computes it once.
        x = jnp.clip(x, -20, 20)  # The slope is flat by then, and x² would overflow further out.
        return (1 + t) / 2 * (1 + x * (1 - t) * root * (1 + 3 * cubic * x**2))

    slope = approximate_slope if approximate else exact_slope
    return _widely("gelu", lambda x: jax.nn.gelu(x, approximate), slope)


def activation(
    f: Callable[[jax.Array], jax.Array], df: Callable[[jax.Array], jax.Array], *, name: str = "activation"
) -> Layer:
    """`y = f(x)` and `dx = dy × df(x)`, for an elementwise function and its derivative.

    Examples:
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
        return checked_dy(dy, x.shape, x.dtype) * slope, ()

    return stepwise(weightless(forward, backward, name))


def _widely(name: str, f: Callable[[jax.Array], jax.Array], df: Callable[[jax.Array], jax.Array]) -> Layer:
    """An `activation` whose several steps are rounded to a narrow dtype only once, at the end."""
    return activation(lambda x: f(x.astype(wide(x.dtype))), lambda x: df(x.astype(wide(x.dtype))), name=name)
