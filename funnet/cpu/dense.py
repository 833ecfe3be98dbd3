"""`dense` on the kernels of `native/dense.cc`."""

from dataclasses import dataclass

import jax

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_rows, bias_of, like_rows_of
from funnet.kernels.per_example import Each, Outer, scaled
from funnet.kernels.stacked import place_of


@kernel
def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ kernel + bias[None]


@kernel
def dense_of_block(x: jax.Array, kernels: jax.Array, block: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ kernels[block] + bias[None]


@kernel
def dense_input_gradient(dy: jax.Array, kernel: jax.Array) -> jax.Array:
    return dy @ kernel.T


@kernel
def dense_input_gradient_of_block(dy: jax.Array, kernels: jax.Array, block: jax.Array) -> jax.Array:
    return dy @ kernels[block].T


@kernel
def dense_weight_gradients(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.T @ dy, dy.sum(axis=0)


@kernel
def dense_example_gradients(x: jax.Array, dy: jax.Array) -> jax.Array:
    return x.mT @ dy


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Outer(Outer):
    """`Outer`, on the kernels."""

    def each(self) -> jax.Array:
        return dense_example_gradients(self.left, self.right)

    def total(self, scales: jax.Array | None = None) -> jax.Array:
        return dense_weight_gradients(as_rows(self.left), as_rows(scaled(self.right, scales)))[0]


def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
    """A dense layer's output and cache."""
    bias = bias_of(weights, weights["kernel"].shape[-1])
    rows, place = as_rows(x), place_of(weights["kernel"])
    y = dense(rows, weights["kernel"], bias) if place is None else dense_of_block(rows, *place, bias)
    return like_rows_of(x, y), x


def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
    """A dense layer's gradients."""
    dkernel, dbias = dense_weight_gradients(as_rows(x), as_rows(dy))
    if (place := place_of(weights["kernel"])) is None:
        dx = dense_input_gradient(as_rows(dy), weights["kernel"])
    else:
        dx = dense_input_gradient_of_block(as_rows(dy), *place)
    return like_rows_of(x, dx), {"kernel": dkernel, "bias": dbias}


def products(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Tree]:
    """`backward`, with the sums over the examples left undone."""
    return backward(weights, x, dy)[0], {"kernel": _Outer.of(x, dy), "bias": Each.summing(dy)}


def formula(bare: Layer) -> Layer:
    """`dense`."""
    return bare.replace(forward=forward, backward=backward, products=products)
