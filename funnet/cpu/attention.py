"""`attention` on the kernels of `native/attention.cc`, whose arrays are `(batch, time, heads × width)`.

For `generate`, `native/attention_step.cc` has a kernel that takes one new step.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.layer import Layer
from funnet.core.state import Static
from funnet.cpu import dense
from funnet.cpu.barrier import barrier
from funnet.cpu.kernel import kernel
from funnet.kernels.attention import Attended, AttentionMask, DroppedScores, kept, threshold_of
from funnet.kernels.per_example import product_of
from funnet.layers.attention import products_of
from funnet.layers.heads import merge_heads, split_heads


class Projected(NamedTuple):
    """Query i sees key j if `numbers[n, j] <= limits[n, i]`. The seeds are `(batch, heads, queries)`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    limits: jax.Array
    numbers: jax.Array
    seeds: jax.Array


@kernel
def attention(given: Projected, *, heads: int, threshold: int) -> Attended:
    scores = _scores(given, heads)
    top = jax.lax.stop_gradient(jnp.max(scores, axis=-1, initial=np.finfo(scores.dtype).min))
    powers = jnp.exp(scores - top[..., None])
    total = jnp.where(powers.sum(axis=-1) == 0, 1, powers.sum(axis=-1))
    p = _undropped(powers / total[..., None], given, threshold)
    return Attended(_by_step(p @ _by_head(given.v, heads)), top, total)


@kernel
def attention_gradients(
    given: Projected, mixed: Attended, dout: jax.Array, *, heads: int, threshold: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v, out, dout = (_by_head(each, heads) for each in (*given[:3], mixed.out, dout))
    p = jnp.exp(_scores(given, heads) - mixed.top[..., None]) / mixed.total[..., None]
    dp = _undropped(dout @ v.mT, given, threshold)
    dscores = p * (dp - (dout * out).sum(axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
    return (
        _by_step(dscores @ k),
        _by_step(dscores.mT @ q),
        _by_step(_undropped(p, given, threshold).mT @ dout),
    )


class _MixCache(NamedTuple):
    given: Projected
    mixed: Attended
    keep: Static[float]


def mix(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask | None, dropped: DroppedScores | None
) -> tuple[jax.Array, _MixCache]:
    """As `mix` in `kernels/attention.py`."""
    batch, time, heads, _ = q.shape
    mask = mask or AttentionMask(jnp.zeros((batch, time), "int32"), jnp.zeros(k.shape[:2], "int32"), False)
    dropped = dropped or DroppedScores(jnp.zeros((batch, heads, time, 1), "uint32"), keep=1)
    numbers = mask.limits.astype("int32"), mask.keys.astype("int32"), dropped.seeds[..., 0].view("int32")
    given = Projected(merge_heads(q), merge_heads(k), merge_heads(v / dropped.keep), *numbers)
    mixed = attention(given, heads=heads, threshold=threshold_of(dropped.keep))
    return split_heads(mixed.out, heads), _MixCache(given, mixed, Static(dropped.keep))


def mix_back(cache: _MixCache, dout: jax.Array) -> tuple[jax.Array, ...]:
    """The gradients of `q`, `k` and `v`."""
    heads, keep = dout.shape[2], cache.keep.value
    dq, dk, dv = attention_gradients(*cache[:2], merge_heads(dout), heads=heads, threshold=threshold_of(keep))
    return tuple(split_heads(each, heads) for each in (dq, dk, dv / keep))


def formula(bare: Layer) -> Layer:
    """`attention`, with other kernels for its projections and its mixing."""
    forward: Any = bare.forward
    backward: Any = bare.backward
    return bare.replace(
        forward=partial(forward, mix=mix, dense_forward=dense.forward, once=barrier),
        backward=partial(backward, mix_back=mix_back, dense_back=dense.backward),
        products=products_of(partial(backward, mix_back=mix_back, dense_back=dense.products)),
    )


def _scores(given: Projected, heads: int) -> jax.Array:
    q, k = _by_head(given.q, heads), _by_head(given.k, heads)
    is_seen = given.numbers[:, None, None] <= given.limits[:, None, :, None]
    return jnp.where(is_seen, q * q.shape[-1] ** -0.5 @ k.mT, -jnp.inf)


def _undropped(values: jax.Array, given: Projected, threshold: int) -> jax.Array:
    return jnp.where(kept(given.seeds[..., None].view("uint32"), values, threshold), values, 0)


def _by_head(x: jax.Array, heads: int) -> jax.Array:
    return split_heads(x, heads).swapaxes(1, 2)


def _by_step(x: jax.Array) -> jax.Array:
    return merge_heads(x.swapaxes(1, 2))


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
