"""Attention's mixing: on the kernels of `csrc/attention*.cc` where they suit, or else blockwise on XLA.

Arrays are `(batch, time, heads, width)`, but the kernels' are `(batch, time, heads × width)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.state import Static
from funnet.ops import xla_attention
from funnet.ops.native import kernel, runs_on_kernels
from funnet.ops.products import product_of
from funnet.ops.xla_attention import Attended, AttentionMask, DroppedScores, Heads, threshold_of
from funnet.utils.origins import noted, origin_of


class _Split(NamedTuple):
    source: jax.Array


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """Give each head its own block of the features."""
    return noted(x.reshape(*x.shape[:2], heads, x.shape[-1] // heads), _Split(x))


def merge_heads(x: jax.Array) -> jax.Array:
    """Undo `split_heads`. If it gives back the very array, a cache that has both keeps only one."""
    if isinstance(origin := origin_of(x), _Split):
        return origin.source
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


class Projected(NamedTuple):
    """Query i sees key j if `numbers[n, j] <= limits[n, i]`. The seeds are `(batch, heads, queries)`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    limits: jax.Array
    numbers: jax.Array
    seeds: jax.Array


class _MixCache(NamedTuple):
    given: Projected
    mixed: Attended
    keep: Static[float]


def mix(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask | None, dropped: DroppedScores | None
) -> tuple[jax.Array, Any]:
    """Each query's mean of the values, weighted by the softmax of its scores, and a cache for `mix_back`."""
    if not runs_on_kernels(q, k, v):
        return xla_attention.mix(q, k, v, mask, dropped)
    batch, time, heads, _ = q.shape
    mask = mask or AttentionMask(jnp.zeros((batch, time), "int32"), jnp.zeros(k.shape[:2], "int32"), False)
    dropped = dropped or DroppedScores(jnp.zeros((batch, heads, time, 1), "uint32"), keep=1)
    numbers = mask.limits.astype("int32"), mask.keys.astype("int32"), dropped.seeds[..., 0].view("int32")
    given = Projected(
        merge_heads(q), merge_heads(k), merge_heads(v if dropped.keep == 1 else v / dropped.keep), *numbers
    )
    mixed = _attention(given, heads=heads, threshold=threshold_of(dropped.keep))
    return split_heads(mixed.out, heads), _MixCache(given, mixed, Static(dropped.keep))


def mix_back(cache: Any, dout: jax.Array) -> tuple[jax.Array, ...]:
    """The gradients of `q`, `k` and `v`."""
    if not isinstance(cache, _MixCache):
        return xla_attention.mix_back(cache, dout)
    heads, keep = dout.shape[2], cache.keep.value
    dq, dk, dv = _attention_back(*cache[:2], merge_heads(dout), heads=heads, threshold=threshold_of(keep))
    return tuple(split_heads(each, heads) for each in (dq, dk, dv / keep))


@kernel("attention")
def _attention(given: Projected, *, heads: int, threshold: int) -> Attended:
    out, cache = xla_attention.mix(*_by_head(given, heads, threshold))
    return Attended(merge_heads(out), cache.top[..., 0], cache.total[..., 0])


@kernel("attention_gradients")
def _attention_back(given: Projected, mixed: Attended, dout: jax.Array, *, heads: int, threshold: int) -> Any:
    cache = Heads.of(*_by_head(given, heads, threshold)), mixed.top[..., None], mixed.total[..., None]
    dq, dk, dv = xla_attention.mix_back(cache, split_heads(dout, heads))
    return merge_heads(dq), merge_heads(dk), merge_heads(dv * (threshold / 2**24))


def _by_head(given: Projected, heads: int, threshold: int) -> tuple[Any, ...]:
    """The arguments of `mix` that `given` was made from."""
    dropped = DroppedScores(given.seeds[..., None].view("uint32"), threshold / 2**24)
    q, k, v = (split_heads(each, heads) for each in (given.q, given.k, given.v * dropped.keep))
    return q, k, v, AttentionMask(given.limits, given.numbers, ordered=False), dropped


@kernel("attention_step")
def attention_step(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first: jax.Array,
    stop: jax.Array,
) -> jax.Array:
    """What `q (batch, heads, width)` reads from its own step's `k` and `v`, and from those before it.

    Those are `keys` and `values`, each `(batch, kv_heads, columns, width)`, in the columns from
    each example's `first` up to `stop`. All the others must be finite.
    """
    batch, kv_heads, width = k.shape
    grouped, columns = (
        q.reshape(batch, kv_heads, q.shape[1] // kv_heads, width) * width**-0.5,
        jnp.arange(keys.shape[-2]),
    )
    is_seen = (columns[None] >= first[:, None]) & (columns < stop)[None]
    scores = jnp.where(is_seen[:, None, None], product_of("nghw,ngkw->nghk", grouped, keys), -jnp.inf)
    own_score = product_of("nghw,ngw->ngh", grouped, k)
    p = jax.nn.softmax(jnp.concatenate([scores, own_score[..., None]], axis=-1))
    mixed = product_of("nghk,ngkw->nghw", p[..., :-1].astype(v.dtype), values) + p[..., -1:] * v[:, :, None]
    return mixed.reshape(q.shape).astype(q.dtype)
