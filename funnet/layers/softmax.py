"""From scores to probabilities, along the last axis."""

import jax
import jax.numpy as jnp

from funnet.core.builtin import builtin
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Weights
from funnet.guards.guarded import guarded, no_weights
from funnet.guards.inputs import floats


@builtin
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
    return guarded(bare, takes=floats("...", "features"), precision="wide")


@builtin
def log_softmax() -> Layer:
    """The logarithm of the softmax along the last axis: `yᵢ = xᵢ − ln Σⱼ exp(xⱼ)`.

    The second term is subtracted from every output, and its slope in xⱼ is softmax(x)ⱼ. So

        dx = dy − softmax(x) × Σᵢ dyᵢ
    """

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return jax.nn.log_softmax(x), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy - jax.nn.softmax(x) * jnp.sum(dy, axis=-1, keepdims=True), ()

    bare = Layer(no_weights, forward, backward, name="log_softmax")
    return guarded(bare, takes=floats("...", "features"), precision="wide")
