"""Code that may run inside `jit` or outside it: whether arrays have values yet, and loops that suit both.

Outside `jit`, `lax.scan` compiles its body anew on each call, and JAX keeps thousands of those programs. So
about a thousand plain calls of an LSTM would use up the memory maps that Linux allows a process. The code of
a jitted function goes when the function does, so there each call gets a jitted function of its own.
"""

from collections.abc import Callable
from functools import partial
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


def _leaving_no_code(control: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **named: Any) -> Any:
        is_under_jit = is_traced(())
        if is_under_jit or jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return control(*args, **named)
        program, like = jax.make_jaxpr(lambda: control(*args, **named), return_shape=True)()
        # The arrays that it reads go in as arguments. Otherwise they would be compiled into the code.
        results = jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))(program.consts)
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return run


scan = _leaving_no_code(jax.lax.scan)
map_in_turn = _leaving_no_code(jax.lax.map)
cond = _leaving_no_code(jax.lax.cond)
