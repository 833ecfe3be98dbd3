"""Matrix products in the order that the CPU runs fastest."""

import math

import jax
import jax.numpy as jnp
from jax import lax


def times_transposed(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows @ matrixᵀ`, summed in float32 or wider.

    The CPU copies a product's right factor into another layout first. With few rows that copy costs more
    than the product, so it is computed as `(matrix @ rowsᵀ)ᵀ`. The barrier stops XLA from undoing that.
    """
    wide = jnp.promote_types(matrix.dtype, jnp.float32)
    if rows.ndim == 2 and 4 * len(rows) <= len(matrix):
        return lax.optimization_barrier(jnp.einsum("io,no->in", matrix, rows, preferred_element_type=wide)).T
    return jnp.einsum("...o,io->...i", rows, matrix, preferred_element_type=wide)


def summed_outer(left: jax.Array, right: jax.Array) -> jax.Array:
    """`leftᵀ @ right` over all axes but the last, in float32 or wider.

    As matrices, since with more axes XLA copies both factors into another order first.
    """
    matrices = (factor.reshape(math.prod(factor.shape[:-1]), factor.shape[-1]) for factor in (left, right))
    return jnp.einsum(
        "ni,no->io", *matrices, preferred_element_type=jnp.promote_types(left.dtype, jnp.float32)
    )
