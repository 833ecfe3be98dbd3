"""`dense` on the kernels of `native/dense.cc`."""

import jax

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_rows, bias_of, like_rows_of


@kernel
def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ kernel + bias[None]


@kernel
def dense_input_gradient(dy: jax.Array, kernel: jax.Array) -> jax.Array:
    return dy @ kernel.T


@kernel
def dense_weight_gradients(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.T @ dy, dy.sum(axis=0)


def forward(weights: Weights, x: jax.Array) -> jax.Array:
    """A dense layer's output."""
    bias = bias_of(weights, weights["kernel"].shape[-1])
    return like_rows_of(x, dense(as_rows(x), weights["kernel"], bias))


def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
    """A dense layer's gradients."""
    dkernel, dbias = dense_weight_gradients(as_rows(x), as_rows(dy))
    dx = dense_input_gradient(as_rows(dy), weights["kernel"])
    return like_rows_of(x, dx), {"kernel": dkernel, "bias": dbias}


def formula(bare: Layer) -> Layer:
    """`dense`."""

    def keeping_x(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return forward(weights, x), x

    return bare.replace(forward=keeping_x, backward=backward)
