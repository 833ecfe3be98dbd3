"""A dense layer's products and long sums, in the order that the CPU runs fastest."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from funnet.core import Weights
from funnet.ops.backend import choose, expected_size
from funnet.ops.cross_entropy import MANY_CLASSES
from funnet.ops.native import as_rows, kernel, runs_on_kernels
from funnet.utils.gradients import wide
from funnet.utils.origins import LowRank, Masked, is_same, noted, origin_of, original


class Affine(NamedTuple):
    """The origin of `x @ matrix + bias`."""

    x: jax.Array
    matrix: jax.Array
    bias: jax.Array


class Answered(NamedTuple):
    """The origin of a `dy` for which the gradients of `of` are known already. It is zero outside `mask`."""

    of: Affine
    mask: jax.Array | None
    dx: jax.Array
    grads: tuple[jax.Array, jax.Array]


def _answer_for(dy: jax.Array) -> Answered | None:
    origin = origin_of(original(dy))
    if isinstance(origin, Masked):
        return known if (known := _answer_for(origin.source)) and known.mask is origin.mask else None
    return origin if isinstance(origin, Answered) else None


def bias_of(weights: Weights, features: int, like: jax.Array) -> jax.Array:
    """A layer's bias, or zeros if it has none."""
    return weights["bias"] if "bias" in weights else jnp.zeros(features, like.dtype)


def affine(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
    """`x @ matrix + bias`, in the dtype of the bias."""
    if not (parts := _parts_of(matrix, x)):
        y = _affine(x, matrix, bias)
        return noted(y, Affine(x, matrix, bias)) if y.shape[-1] >= MANY_CLASSES else y
    base, down, up = parts
    return _affine_of_parts(x, base, bias, _affine(x, down, jnp.zeros(len(up), x.dtype)), up)


def times_transposed(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows @ matrixᵀ`, summed in float32 or wider."""
    if (known := _answer_for(rows)) and is_same(known.of.matrix, matrix):
        return known.dx
    if not (parts := _parts_of(matrix, rows)):
        return _times_transposed(rows, matrix)
    return _times_transposed_parts(rows, parts.base, _times_transposed(rows, parts.up), parts.down.T)


def weight_gradients(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`xᵀ @ dy` and `Σ dy`, over all axes but the last, in float32 or wider."""
    return known.grads if (known := _answer_for(dy)) and is_same(known.of.x, x) else _weight_gradients(x, dy)


def _has_columns(first: jax.Array, second: jax.Array, *others: jax.Array) -> bool:
    """A single output would leave the kernel's vectors nearly empty."""
    return second.shape[-1] > 1


@kernel("dense", as_rows, _has_columns)
def _affine(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
    return jnp.matmul(x, matrix, preferred_element_type=bias.dtype) + bias


@kernel("dense_input_gradient", as_rows, _has_columns)
def _times_transposed(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """The CPU copies a product's right factor into another layout first.

    With few rows that copy costs more than the product, so it is computed as `(matrix @ rowsᵀ)ᵀ`. The barrier
    stops XLA from undoing that. Narrower floats take the plain order: in a scan of one step, JAX 0.10 cannot
    run the other in bfloat16.
    """
    dtype = wide(matrix.dtype)

    def plainly(rows: jax.Array, matrix: jax.Array) -> jax.Array:
        return jnp.einsum("...o,io->...i", rows, matrix, preferred_element_type=dtype)

    def turned(rows: jax.Array, matrix: jax.Array) -> jax.Array:
        return lax.optimization_barrier(jnp.einsum("io,no->in", matrix, rows, preferred_element_type=dtype)).T

    if matrix.dtype == dtype and rows.ndim == 2 and 4 * expected_size(rows.shape[0]) <= len(matrix):
        return choose(rows, matrix, cpu=turned, gpu=plainly)
    return plainly(rows, matrix)


@kernel("dense_weight_gradients", as_rows, _has_columns)
def _weight_gradients(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    return summed_outer(x, dy.astype(x.dtype)), summed_rows(dy)


@kernel("dense_add_weight_gradients", in_place=lambda: 1)
def add_weight_gradients(so_far: jax.Array, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`weight_gradients`, with the kernel's added to what it is `so_far`."""
    dkernel, dbias = _weight_gradients(x, dy)
    return so_far + dkernel, dbias


@kernel("dense_of_parts", as_rows)
def _affine_of_parts(
    x: jax.Array, base: jax.Array, bias: jax.Array, left: jax.Array, right: jax.Array
) -> Any:
    return _affine(x, base, bias) + left @ right


@kernel("dense_input_gradient_of_parts", as_rows)
def _times_transposed_parts(rows: jax.Array, base: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    return rows @ base.T + left @ right


def _parts_of(matrix: jax.Array, rows: jax.Array) -> LowRank | None:
    """What an adapted `matrix` is the sum of, if the kernels can multiply these rows by that."""
    origin = origin_of(matrix)
    is_fit = isinstance(origin, LowRank) and runs_on_kernels(rows, matrix) and _has_columns(rows, matrix)
    return origin if is_fit else None


def summed_outer(left: jax.Array, right: jax.Array) -> jax.Array:
    """`leftᵀ @ right` over all axes but the last, in float32 or wider.

    As matrices, since with more axes XLA copies both factors into another order first.
    """
    matrices = (factor.reshape(math.prod(factor.shape[:-1]), factor.shape[-1]) for factor in (left, right))
    return jnp.einsum("ni,no->io", *matrices, preferred_element_type=wide(left.dtype))


def product(left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    """`left @ right` of factors in `dtype`, summed in float32 or wider."""
    return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=wide(dtype))


def summed_rows(rows: jax.Array, kept_axes: int = 1) -> jax.Array:
    """The sum over all axes but the last, or the last few, in float32 or wider."""
    return jnp.sum(rows, axis=range(rows.ndim - kept_axes), dtype=wide(rows.dtype))


def weighted_mean(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """The mean of `rows × weights` along the last axis, which is kept. As a product it is faster."""
    return jnp.matmul(rows, weights, precision="highest")[..., None] / len(weights)
