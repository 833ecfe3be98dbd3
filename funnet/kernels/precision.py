"""The one rule of precision: long sums are at least float32."""

from typing import Any

import jax.numpy as jnp


def wide(dtype: Any) -> Any:
    """The dtype for a long sum: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)
