"""`softmax(q kᵀ) v` and its gradients, a block of queries at a time, so that no `(time, time)` array exists.

Arrays are `(batch, heads, time, width)`. Which keys a query sees is told by `Sight`. A query that
sees none gets zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_BLOCK = 128  # Queries at a time.


class Sight(NamedTuple):
    """Query i sees key j if `keys[n, j] <= limits[n, i]`. Either may have a batch of 1."""

    limits: jax.Array
    keys: jax.Array


def attend_at_once(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight | None) -> jax.Array:
    """Each query's mean of the values, weighted by the softmax of its scores: the plain definition."""
    return _product("nhqk,nhkw->nhqw", _probabilities(q, k, sight), v).astype(v.dtype)


@jax.jit
def attend(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight | None) -> jax.Array:
    """`attend_at_once`, in blocks."""
    return _in_blocks(lambda _, sight, q: (None, attend_at_once(q, k, v, sight)), None, sight, q)[1]


@jax.jit
def attend_back(
    q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight | None, dout: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `q`, `k` and `v`. Each block's probabilities are computed again."""

    def block(sums: Any, sight: Sight | None, q: jax.Array, dout: jax.Array) -> tuple[Any, jax.Array]:
        p = _probabilities(q, k, sight)
        dp = _product("nhqw,nhkw->nhqk", dout, v)
        dscores = p * (dp - jnp.sum(p * dp, axis=-1, keepdims=True))
        dk, dv = _product("nhqk,nhqw->nhkw", dscores, q), _product("nhqk,nhqw->nhkw", p, dout)
        return (sums[0] + dk, sums[1] + dv), _product("nhqk,nhkw->nhqw", dscores, k)

    zeros = jnp.zeros(k.shape, jnp.promote_types(k.dtype, jnp.float32))
    (dk, dv), dq = _in_blocks(block, (zeros, zeros), sight, q, dout)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype)


def _probabilities(q: jax.Array, k: jax.Array, sight: Sight | None) -> jax.Array:
    seen = None if sight is None else sight.keys[:, None, None, :] <= sight.limits[:, None, :, None]
    scores = _product("nhqw,nhkw->nhqk", q, k)
    scores = scores if seen is None else jnp.where(seen, scores, -jnp.inf)
    top = lax.stop_gradient(jnp.max(scores, axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    powers = jnp.exp(scores - top)
    total = jnp.sum(powers, axis=-1, keepdims=True)
    return powers / jnp.where(total == 0, 1, total)


def _in_blocks(f: Callable[..., Any], carry: Any, sight: Sight | None, *rows: jax.Array) -> tuple[Any, Any]:
    """Scan `f(carry, sight, *rows)` over equal blocks of queries. Rows of zeros fill the last."""
    time = rows[0].shape[2]
    if time <= _BLOCK:
        return f(carry, sight, *rows)
    blocks = -(-time // _BLOCK)
    size = -(-time // blocks)

    def cut(array: jax.Array, axis: int) -> jax.Array:
        filled = jnp.pad(array, [(0, (blocks * size - time) * (at == axis)) for at in range(array.ndim)])
        return jnp.moveaxis(
            filled.reshape(*array.shape[:axis], blocks, size, *array.shape[axis + 1 :]), axis, 0
        )

    def step(carry: Any, block: Any) -> Any:
        return f(carry, sight and sight._replace(limits=block[0]), *block[1])

    carry, out = lax.scan(step, carry, (sight and cut(sight.limits, 1), [cut(array, 2) for array in rows]))
    return carry, jnp.moveaxis(out, 0, 2).reshape(*out.shape[1:3], blocks * size, out.shape[-1])[:, :, :time]


def _product(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product in the dtype of `right`, summed in float32 or wider."""
    wide = jnp.promote_types(right.dtype, jnp.float32)
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=wide)
