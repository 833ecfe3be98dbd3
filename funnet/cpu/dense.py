"""`dense` on the kernels of `native/dense.cc`."""

import jax
import jax.numpy as jnp

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import record
from funnet.core.types import Tree, Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_rows, bias_of, like_rows_of
from funnet.kernels.origins import Block, LowRank, as_block, origin_of
from funnet.kernels.per_example import Each, Outer, scaled


@kernel
def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ kernel + bias[None]


@kernel
def dense_of_parts(
    x: jax.Array, kernel: Block, bias: jax.Array, left: jax.Array, right: jax.Array
) -> jax.Array:
    return x @ kernel.stack[kernel.number] + bias[None] + left @ right


@kernel
def dense_input_gradient(dy: jax.Array, kernel: jax.Array) -> jax.Array:
    return dy @ kernel.T


@kernel
def dense_input_gradient_of_parts(
    dy: jax.Array, kernel: Block, left: jax.Array, right: jax.Array
) -> jax.Array:
    return dy @ kernel.stack[kernel.number].T + left @ right


@kernel
def dense_weight_gradients(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.T @ dy, dy.sum(axis=0)


@kernel
def dense_example_gradients(x: jax.Array, dy: jax.Array) -> jax.Array:
    return x.mT @ dy


@record
class _Outer(Outer):
    """`Outer`, on the kernels."""

    def each(self) -> jax.Array:
        return dense_example_gradients(self.left, self.right)

    def total(self, scales: jax.Array | None = None) -> jax.Array:
        return dense_weight_gradients(as_rows(self.left), as_rows(scaled(self.right, scales)))[0]


def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
    """A dense layer's output and cache."""
    bias = bias_of(weights, weights["kernel"].shape[-1])
    if origin_of(weights["kernel"]) is None:
        y = dense(as_rows(x), weights["kernel"], bias)
    else:
        base, down, up = _parts_of(weights["kernel"])
        narrow = dense(as_rows(x), down, jnp.zeros(len(up), x.dtype)) if len(up) else as_rows(x)[:, :0]
        y = dense_of_parts(as_rows(x), base, bias, narrow, up)
    return like_rows_of(x, y), x


def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
    """A dense layer's gradients."""
    dkernel, dbias = dense_weight_gradients(as_rows(x), as_rows(dy))
    if origin_of(weights["kernel"]) is None:
        dx = dense_input_gradient(as_rows(dy), weights["kernel"])
    else:
        base, down, up = _parts_of(weights["kernel"])
        narrow = dense_input_gradient(as_rows(dy), up) if len(up) else as_rows(dy)[:, :0]
        dx = dense_input_gradient_of_parts(as_rows(dy), base, narrow, down.T)
    return like_rows_of(x, dx), {"kernel": dkernel, "bias": dbias}


def products(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Tree]:
    """`backward`, with the sums over the examples left undone."""
    return backward(weights, x, dy)[0], {"kernel": _Outer.of(x, dy), "bias": Each.summing(dy)}


def _parts_of(kernel: jax.Array) -> tuple[Block, jax.Array, jax.Array]:
    """`kernel` as `base + down @ up`. Without an adapter, the rank is 0."""
    if isinstance(origin := origin_of(kernel), LowRank):
        return as_block(origin.base), origin.down, origin.up
    inputs, outputs = kernel.shape
    return as_block(kernel), jnp.zeros((inputs, 0), kernel.dtype), jnp.zeros((0, outputs), kernel.dtype)


def formula(bare: Layer) -> Layer:
    """`dense`."""
    return bare.replace(forward=forward, backward=backward, products=products)
