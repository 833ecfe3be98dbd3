"""Rows of a table by index, and its gradient. No index wraps around: one out of range reads NaN."""

import jax
import jax.numpy as jnp

from funnet.ops.native import as_rows, kernel
from funnet.utils.gradients import wide
from funnet.utils.origins import Scattered, noted


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`."""
    return table.at[ids.astype(int)].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def add_to_rows(shape: tuple[int, ...], ids: jax.Array, rows: jax.Array) -> jax.Array:
    """A table of zeros, with each of `rows` added at its id, in float32 or wider."""
    table = _add_to_rows(ids.astype(int)[..., None], rows.astype(wide(rows.dtype)), shape=shape)
    return noted(table, Scattered(rows))


@kernel("add_to_rows", as_rows, gains=lambda ids, rows, shape: ids.dtype == "int32" and rows.ndim > 1)
def _add_to_rows(ids: jax.Array, rows: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape, rows.dtype).at[ids[..., 0]].add(rows, mode="drop", wrap_negative_indices=False)
