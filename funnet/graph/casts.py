"""`astype`, the one operator whose output has a dtype of its own."""

from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights
from funnet.graph.operator import Arrays, Operator, gradient_like, listed
from funnet.guards.guarded import checked_dy, weightless


def astype(x: Any, dtype: Any) -> Any:
    """`x` in another dtype. To a float its slope is 1. To integers or booleans it is a step, of slope 0."""
    named = jnp.dtype(dtype)
    if not any(jnp.issubdtype(named, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"a graph node holds floats, integers or booleans, so it cannot become {named}")
    has_slope = jnp.issubdtype(named, jnp.floating)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        [operand] = listed(x)
        y = jnp.asarray(operand).astype(jax.dtypes.canonicalize_dtype(named))
        return y, (x, y)

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        x, y = cache
        return gradient_like(x, [checked_dy(dy, y) if has_slope else None]), ()

    def push(operands: Arrays, y: jax.Array, changes: Any) -> jax.Array | None:
        return changes[0].astype(y.dtype) if has_slope else None

    functions = weightless(forward, backward, "astype")
    return Operator(
        *functions, name="astype", symbol=named.name, push=push, first_mixed=lambda ranks, at: ranks[at]
    )(x)
