"""Attention for one new step, on the kernel of `native/attention_step.cc`."""

import jax
import jax.numpy as jnp

from funnet.cpu.kernel import kernel
from funnet.kernels.per_example import product_of


@kernel
def attention_step(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    block: jax.Array,
    first: jax.Array,
    stop: jax.Array,
) -> jax.Array:
    """What `q (batch, heads, width)` reads from its own step's `k` and `v`, and from those before it.

    Those are `keys[block]` and `values[block]`, each `(batch, kv_heads, columns, width)`, in the columns from
    each example's `first` up to `stop`. All the others must be finite.
    """
    batch, kv_heads, width = k.shape
    grouped, columns = (
        q.reshape(batch, kv_heads, q.shape[1] // kv_heads, width) * width**-0.5,
        jnp.arange(keys.shape[-2]),
    )
    is_seen = (columns[None] >= first[:, None]) & (columns < stop)[None]
    scores = jnp.where(is_seen[:, None, None], product_of("nghw,ngkw->nghk", grouped, keys[block]), -jnp.inf)
    own_score = product_of("nghw,ngw->ngh", grouped, k)
    p = jax.nn.softmax(jnp.concatenate([scores, own_score[..., None]], axis=-1))
    mixed = (
        product_of("nghk,ngkw->nghw", p[..., :-1].astype(v.dtype), values[block])
        + p[..., -1:] * v[:, :, None]
    )
    return mixed.reshape(q.shape).astype(q.dtype)
