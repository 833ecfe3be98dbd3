"""Attention's mixing: on the kernels of `csrc/attention*.cc` where they suit, or else blockwise on XLA.

Arrays are `(batch, time, heads, width)`, but the kernels' are `(batch, time, heads × width)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.state import Exact, Static
from funnet.ops import xla_attention
from funnet.ops.native import kernel, runs_on_kernels
from funnet.ops.products import product_of
from funnet.ops.xla_attention import Attended, AttentionMask, DroppedScores, Heads, threshold_of
from funnet.utils.gradients import unbroadcast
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
    """The limits and numbers are an `AttentionMask`'s, and the seeds are `(batch, heads, queries)`.

    The bias is transposed, to `(batch, heads, keys, queries)`. Only its keys may not be broadcast.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    limits: jax.Array
    numbers: jax.Array
    seeds: jax.Array
    bias: Exact | None


class _MixCache(NamedTuple):
    given: Projected
    mixed: Attended
    keep: Static[float]
    span: Static[int | None]


def mix(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, mask: Any, dropped: Any
) -> tuple[jax.Array, Any]:
    """Each query's mean of the values, weighted by the softmax of its scores, and a cache for `mix_back`."""
    if not runs_on_kernels(q, k, v):
        return xla_attention.mix(q, k, v, bias, mask, dropped)
    batch, time, heads, _ = q.shape
    mask = mask or AttentionMask(jnp.zeros((batch, time), "int32"), jnp.zeros(k.shape[:2], "int32"), False)
    dropped = dropped or DroppedScores(jnp.zeros((batch, heads, time, 1), "uint32"), keep=1)
    numbers = mask.limits.astype("int32"), mask.keys.astype("int32"), dropped.seeds[..., 0].view("int32")
    q, k, v = map(merge_heads, (q, k, v if dropped.keep == 1 else v / dropped.keep))
    given = Projected(q, k, v, *numbers, None if bias is None else Exact(bias.mT))
    mixed = _attention(given, **_settings(given, dropped.keep, mask.span))
    return split_heads(mixed.out, heads), _MixCache(given, mixed, Static(dropped.keep), Static(mask.span))


def mix_back(cache: Any, dout: jax.Array) -> tuple[Any, ...]:
    """The gradients of `q`, `k`, `v` and any bias. The last may still need summing over some axes."""
    if not isinstance(cache, _MixCache):
        return xla_attention.mix_back(cache, dout)
    keep = cache.keep.value
    settings = _settings(cache.given, keep, cache.span.value)
    dq, dk, dv, dbias = _attention_back(cache.given, cache.mixed, merge_heads(dout), **settings)
    return *(
        split_heads(each, dout.shape[2]) for each in (dq, dk, dv / keep)
    ), None if dbias is None else dbias.mT


def _settings(given: Projected, keep: float, span: int | None) -> dict[str, int]:
    biased = given.bias is not None
    return dict(heads=given.seeds.shape[1], threshold=threshold_of(keep), span=span or 0, biased=biased)


@kernel("attention")
def _attention(given: Projected, **settings: int) -> Attended:
    out, cache = xla_attention.mix(*_by_head(given, **settings))
    return Attended(merge_heads(out), cache.top[..., 0], cache.total[..., 0])


@kernel("attention_gradients")
def _attention_back(given: Projected, mixed: Attended, dout: jax.Array, **settings: int) -> Any:
    """The bias's gradient is transposed as the bias is, and has all the heads."""
    cache = Heads.of(*_by_head(given, **settings)), mixed.top[..., None], mixed.total[..., None]
    dq, dk, dv, dbias = xla_attention.mix_back(cache, split_heads(dout, settings["heads"]))
    if given.bias is not None:
        dbias = unbroadcast(dbias, (given.bias.value.shape[0], *dbias.shape[1:])).mT
    return merge_heads(dq), merge_heads(dk), merge_heads(dv * (settings["threshold"] / 2**24)), dbias


def _by_head(given: Projected, heads: int, threshold: int, span: int, biased: int) -> tuple[Any, ...]:
    """The arguments of `mix` that `given` was made from."""
    dropped = DroppedScores(given.seeds[..., None].view("uint32"), threshold / 2**24)
    q, k, v = (split_heads(each, heads) for each in (given.q, given.k, given.v * dropped.keep))
    mask = AttentionMask(given.limits, given.numbers, False, span or None)
    return q, k, v, given.bias and given.bias.value.mT, mask, dropped


@kernel("attention_step")
def attention_step(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first: jax.Array,
    stop: jax.Array,
    bias: jax.Array | None,
    *,
    biased: bool,
) -> jax.Array:
    """What `q (batch, heads, width)` reads from its own step's `k` and `v`, and from those before it.

    Those are `keys` and `values`, each `(batch, kv_heads, columns, width)`, in the columns from
    each example's `first` up to `stop`. All the others must be finite. If it is `biased`, the bias is
    `(batch, heads, columns + 1)`, with the step's own last.
    """
    batch, kv_heads, width = k.shape
    grouped, columns = (
        q.reshape(batch, kv_heads, q.shape[1] // kv_heads, width) * width**-0.5,
        jnp.arange(keys.shape[-2]),
    )
    is_seen = (columns[None] >= first[:, None]) & (columns < stop)[None]
    scores = jnp.where(is_seen[:, None, None], product_of("nghw,ngkw->nghk", grouped, keys), -jnp.inf)
    scores = jnp.concatenate([scores, product_of("nghw,ngw->ngh", grouped, k)[..., None]], axis=-1)
    scores = scores if bias is None else scores + bias.reshape(scores.shape)
    p = jax.nn.softmax(scores, where=~jnp.isneginf(scores))
    mixed = product_of("nghk,ngkw->nghw", p[..., :-1].astype(v.dtype), values) + p[..., -1:] * v[:, :, None]
    return mixed.reshape(q.shape).astype(q.dtype)
