"""Whether arrays have values yet, and how to bring them to NumPy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.types import Tree


def known(array: Any) -> np.ndarray | None:
    """The values of `array`, or `None` under `jit`, where there are none yet."""
    try:  # A tracer is not asked, since JAX searches the whole program to word its refusal.
        return None if isinstance(array, jax.core.Tracer) else np.asarray(array)
    except jax.errors.TracerArrayConversionError:
        return None


def is_traced(tree: Tree) -> bool:
    """Whether any leaf is a tracer or, as under `jit`, whatever is computed here would be one."""
    return any(known(unwrap_key(leaf)) is None for leaf in (jnp.negative(0), *jax.tree.leaves(tree)))


def unwrap_key(leaf: Any) -> Any:
    """`leaf` as something that NumPy can hold, which a typed random key is not."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
