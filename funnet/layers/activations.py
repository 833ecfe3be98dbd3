"""Activations: layers without weights that keep their input's shape."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from funnet.core import Layer, LayerError, Mode, Tree, Weights, builtin, describe, formula, no_weights
from funnet.core.state import Exact
from funnet.ops.backend import barrier
from funnet.ops.native import as_vector, kernel, runs_on_kernels
from funnet.utils.arguments import real_number, require_flag
from funnet.utils.gradients import zero_gradient
from funnet.validation.guarded import guarded, weightless
from funnet.validation.inputs import floats
from funnet.validation.padding import stepwise

Elementwise = Callable[[jax.Array], jax.Array]


@builtin
@formula("y = x", "dx = dy")
def identity() -> Layer:
    """Return the input unchanged, so `dx = dy`. The input may be any pytree."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, tuple[()]]:
        return x, ()

    def backward(weights: Weights, cache: tuple[()], dy: Tree) -> tuple[Tree, Weights]:
        return dy, ()

    return weightless(forward, backward, "identity", independent="steps", takes_padded=True)


@builtin
@formula("y = x", "dx = 0 * dy")
def stop_gradient() -> Layer:
    """Return the input unchanged, but let no gradient back: `dx = 0`. The input may be any pytree."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, tuple[()]]:
        return jax.lax.stop_gradient(x), ()

    def backward(weights: Weights, cache: tuple[()], dy: Tree) -> tuple[Tree, Weights]:
        return zero_gradient(dy), ()

    return weightless(forward, backward, "stop_gradient", independent="steps", takes_padded=True)


@builtin
@formula("y = maximum(x, 0)", "dx = dy * (x > 0)")
def relu() -> Layer:
    """The rectified linear unit, `y = max(x, 0)`. The derivative is 1 where `x > 0`, and 0 where `x ≤ 0`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = barrier(jax.nn.relu(x))
        # Behind the kernels' barrier, `y` is the very array that the next layer keeps, so it costs nothing.
        return y, y if runs_on_kernels(y) else x > 0

    def backward(weights: Weights, active: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return jnp.where(active > 0, dy, 0), ()

    return guarded(
        Layer(no_weights, forward, backward, name="relu"), precision="fastest", independent="steps"
    )


@builtin
@formula("y = 1 / (1 + exp(-x))", "dx = dy * y * (1 - y)")
def sigmoid() -> Layer:
    """`y = 1 / (1 + e⁻ˣ)`. The derivative is e⁻ˣ / (1 + e⁻ˣ)², so `dx = dy × y × (1 − y)`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jax.nn.sigmoid(x)
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy * y * (1 - y), ()

    return guarded(Layer(no_weights, forward, backward, name="sigmoid"), independent="steps")


@builtin
@formula("y = tanh(x)", "dx = dy * (1 - y**2)")
def tanh() -> Layer:
    """`y = tanh(x)`. The derivative is 1 − tanh²(x), so `dx = dy × (1 − y) × (1 + y)`."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jnp.tanh(x)
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy * (1 - y) * (1 + y), ()

    return guarded(Layer(no_weights, forward, backward, name="tanh"), independent="steps")


@builtin
@formula("y = where(x > 0, x, slope * x)", "dx = dy * where(x > 0, 1, slope)")
def leaky_relu(slope: float = 0.01) -> Layer:
    """`y = x` where `x > 0`, and `y = slope × x` elsewhere. At exactly zero, the gradient uses `slope`."""
    slope = real_number(slope, "leaky_relu's slope")
    bare = _of("leaky_relu", lambda x: jnp.where(x > 0, x, slope * x), lambda x: jnp.where(x > 0, 1, slope))
    return guarded(bare, precision="wide", independent="steps")


@builtin
@formula("y = where(x > 0, x, alpha * (exp(x) - 1))", "dx = dy * where(x > 0, 1, alpha * exp(x))")
def elu(alpha: float = 1.0) -> Layer:
    """The exponential linear unit: `y = x` where `x > 0`, and `y = alpha (eˣ − 1)` elsewhere.

    The derivative is 1 where `x > 0`, and `alpha eˣ` elsewhere.
    """
    alpha = real_number(alpha, "elu's alpha")
    bare = _of("elu", lambda x: jax.nn.elu(x, alpha), lambda x: jnp.where(x > 0, 1, alpha * jnp.exp(x)))
    return guarded(bare, precision="wide", independent="steps")


@builtin
@formula("y = log(1 + exp(x))", "dx = dy * sigmoid(x)")
def softplus() -> Layer:
    """A smooth ReLU, `y = ln(1 + eˣ)`. The derivative is eˣ / (1 + eˣ), which is the sigmoid of `x`."""
    return guarded(_of("softplus", jax.nn.softplus, jax.nn.sigmoid), precision="wide", independent="steps")


@builtin
@formula("y = x * sigmoid(x)", "dx = dy * sigmoid(x) * (1 + x * (1 - sigmoid(x)))")
def silu() -> Layer:
    """The sigmoid linear unit, also called swish: `y = x σ(x)`, where σ is the sigmoid.

    By the product rule, the derivative is `σ(x) (1 + x (1 − σ(x)))`.
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return _gated(x, gelu=False), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return _gated_back(x, dy, gelu=False), ()

    return guarded(Layer(no_weights, forward, backward, name="silu"), precision="wide", independent="steps")


def silu_derivative(x: jax.Array) -> jax.Array:
    """The derivative of `x σ(x)`."""
    sigma = jax.nn.sigmoid(x)
    return sigma * (1 + jnp.clip(x, -100, 100) * (1 - sigma))  # It is flat by then, even at an infinity.


@builtin
@formula(
    "y = x * normal_cdf(x)  # Or its approximation with tanh.",
    "dx = dy * (normal_cdf(x) + x * normal_pdf(x))",
)
def gelu(approximate: bool = True) -> Layer:
    """The Gaussian error linear unit: `y = x Φ(x)`, where Φ is the standard normal distribution function.

    By the product rule, the derivative is `Φ(x) + x Φ'(x)`.

    Args:
        approximate: If true, Φ(x) is ½ (1 + tanh u) with u = √(2/π) (x + 0.044715 x³), as in GPT-2.
    """
    require_flag(approximate, "gelu's approximate")

    def exact_derivative(x: jax.Array) -> jax.Array:
        return jax.lax.erfc(-x / math.sqrt(2)) / 2 + x * jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return _gated(x, gelu=True) if approximate else jax.nn.gelu(x, approximate=False), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return _gated_back(x, dy, gelu=True) if approximate else dy * exact_derivative(x), ()

    return guarded(Layer(no_weights, forward, backward, name="gelu"), precision="wide", independent="steps")


@kernel("gated", as_vector)
def _gated(x: jax.Array, *, gelu: bool) -> jax.Array:
    """The approximate GELU, or else SiLU. Each is `x` times a gate, so they share a kernel."""
    return jax.nn.gelu(x, approximate=True) if gelu else jax.nn.silu(x)


@kernel("gated_gradient", as_vector)
def _gated_back(x: jax.Array, dy: jax.Array, *, gelu: bool) -> jax.Array:
    return dy * (_approximate_gelu_derivative(x) if gelu else silu_derivative(x))


def _approximate_gelu_derivative(x: jax.Array) -> jax.Array:
    """The derivative of `x (1 + tanh u) / 2`."""
    root, cubic = math.sqrt(2 / math.pi), 0.044715
    t = jnp.tanh(root * (x + cubic * x**3))  # As in the forward pass, so that XLA computes it once.
    x = jnp.clip(x, -20, 20)  # The derivative is flat by then, and x² would overflow further out.
    return (1 + t) / 2 * (1 + x * (1 - t) * root * (1 + 3 * cubic * x**2))


@builtin
@formula("y = exp(x) / sum(exp(x))  # The sum is along each row.", "dx = y * (dy - sum(dy * y))")
def softmax() -> Layer:
    """Turn scores into probabilities along the last axis: `yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ)`.

    Every output depends on every input: ∂yᵢ/∂xⱼ = yᵢ (δᵢⱼ − yⱼ). Multiplying by `dyᵢ` and summing over i
    gives

        dx = y × (dy − Σᵢ dyᵢ yᵢ)
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = jax.nn.softmax(x)
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return y * (dy - jnp.sum(dy * y, axis=-1, keepdims=True)), ()

    bare = Layer(no_weights, forward, backward, name="softmax")
    return guarded(bare, takes=floats("...", "features"), precision="wide", independent="steps")


@builtin
@formula("y = x - log(sum(exp(x)))  # The sum is along each row.", "dx = dy - exp(y) * sum(dy)")
def log_softmax() -> Layer:
    """The logarithm of the softmax along the last axis: `yᵢ = xᵢ − ln Σⱼ exp(xⱼ)`.

    The second term is subtracted from every output, and its derivative with respect to xⱼ is softmax(x)ⱼ. So

        dx = dy − softmax(x) × Σᵢ dyᵢ
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Exact]:
        return jax.nn.log_softmax(x), Exact(x)  # Scores may be masked with −∞.

    def backward(weights: Weights, x: Exact, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy - jax.nn.softmax(x.value) * jnp.sum(dy, axis=-1, keepdims=True), ()

    bare = Layer(no_weights, forward, backward, name="log_softmax")
    return guarded(bare, takes=floats("...", "features"), precision="wide", independent="steps")


@builtin
@formula("y = f(x)", "dx = dy * df(x)")
def activation(f: Elementwise, df: Elementwise, *, name: str = "activation") -> Layer:
    """Make an activation layer from a function and its derivative: `y = f(x)` and `dx = dy × df(x)`.

    Args:
        f: The activation. It must work on each element of `x` separately.
        df: The derivative of `f`, also as a function of `x`.
        name: The kind of layer, as errors and reports show it.

    Examples:
        >>> square = activation(lambda x: x**2, lambda x: 2 * x)
        >>> square((), jnp.array([3.0]))
        Array([9.], dtype=float32)
    """
    if not (callable(f) and callable(df)):
        raise TypeError("activation takes two functions of x: the activation and its derivative")

    def checked_f(x: jax.Array) -> jax.Array:
        if jnp.shape(y := f(x)) != x.shape:
            raise LayerError(f"f must be elementwise, but turned shape {x.shape} into {describe(y)}")
        return y

    def checked_df(x: jax.Array) -> jax.Array:
        if (derivative := df(x)) is None:
            raise LayerError("the derivative df returned None; is its return statement missing?")
        if (derivative := jnp.asarray(derivative, x.dtype)).shape not in (x.shape, ()):
            raise LayerError(f"df must be elementwise, but turned shape {x.shape} into {derivative.shape}")
        return derivative

    return guarded(_of(name, checked_f, checked_df), padding=stepwise)


def _of(name: str, f: Elementwise, df: Elementwise) -> Layer:
    """The bare layer of a function and its derivative."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return f(x), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy * df(x), ()

    return Layer(no_weights, forward, backward, name=name)
