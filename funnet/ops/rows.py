"""Rows of a table by index, and its gradient. No index wraps around: one out of range reads NaN."""

import jax
import jax.numpy as jnp

from funnet.utils.gradients import wide


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`."""
    return table.at[ids.astype(int)].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def add_to_rows(shape: tuple[int, ...], ids: jax.Array, rows: jax.Array) -> jax.Array:
    """A table of zeros, with each of `rows` added at its id, in float32 or wider."""
    zeros = jnp.zeros(shape, wide(rows.dtype))
    return zeros.at[ids.astype(int)].add(rows.astype(zeros.dtype), mode="drop", wrap_negative_indices=False)
