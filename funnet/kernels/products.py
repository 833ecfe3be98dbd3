"""Products and long sums, in the order that the CPU runs fastest."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from funnet.kernels.backend import expected_size
from funnet.kernels.precision import wide


def times_transposed(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows @ matrixᵀ`, summed in float32 or wider.

    The CPU copies a product's right factor into another layout first. With few rows that copy costs more
    than the product, so it is computed as `(matrix @ rowsᵀ)ᵀ`. The barrier stops XLA from undoing that.
    Narrower floats take the plain order: in a scan of one step, JAX 0.10 cannot run the other in bfloat16.
    """
    dtype = wide(matrix.dtype)
    if matrix.dtype == dtype and rows.ndim == 2 and 4 * expected_size(rows.shape[0]) <= len(matrix):
        return lax.optimization_barrier(jnp.einsum("io,no->in", matrix, rows, preferred_element_type=dtype)).T
    return jnp.einsum("...o,io->...i", rows, matrix, preferred_element_type=dtype)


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
