"""The approximate `gelu` on the kernels of `native/gelu.cc`, which take flat arrays."""

import jax

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Weights
from funnet.cpu.kernel import kernel
from funnet.layers.activations import approximate_gelu_slope


@kernel
def gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=True)


@kernel
def gelu_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    return dy * approximate_gelu_slope(x)


def formula(bare: Layer) -> Layer:
    """`gelu`, which keeps only its input."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return gelu(x.ravel()).reshape(x.shape), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return gelu_gradient(x.ravel(), dy.ravel()).reshape(x.shape), ()

    return bare.replace(forward=forward, backward=backward)
