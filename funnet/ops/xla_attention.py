"""`softmax(q kᵀ + bias) v` and its gradients, a block of queries at a time, with no `(time, time)` scores.

`mix` and `mix_back` take `(batch, time, heads, width)`, and the functions under them put the heads before
time. Which keys a query sees is told by `AttentionMask`. A query that sees none gets zeros. On the CPU, long
sequences go one head at a time, so that a block's scores stay in the cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from funnet.core.state import Exact
from funnet.ops.backend import choose
from funnet.ops.hashing import hashed
from funnet.utils.gradients import unbroadcast, wide

_BLOCK = 256  # Queries at a time, at most, on the CPU.
_GPU_BLOCK = 2048  # There, each block is several launches.
# No score is above its query's top one, unless `compress` has rounded q and k. Then exp must not run away.
_MOST_ABOVE_THE_TOP = 1 / 16
_BANDS = 4  # Each is compiled apart. With four, causal attention computes 5/8 of the scores.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DroppedScores:
    """The `seeds (batch, heads, queries, 1)`, and the share of the probabilities to `keep`.

    Dropout needs no mask of `(time, time)`. Whether a query keeps key j is a hash of its seed and j, so any
    block of the mask can be made again, going back or in `csrc/attention.cc`, and comes out the same.
    """

    seeds: jax.Array
    keep: float = field(metadata={"static": True})

    @classmethod
    def drawn(cls, key: Any, shape: tuple[int, ...], keep: float) -> Self:
        """For queries of the shape `(batch, time, heads, width)`."""
        batch, time, heads, _ = shape
        return cls(jax.random.bits(key, (batch, heads, time, 1), jnp.uint32), keep)

    def applied(self, p: jax.Array) -> jax.Array:
        """Dropout of all the probabilities `p (batch, heads, queries, keys)` at once."""
        return _undropped(p, self, jnp.arange(p.shape[-1])) / self.keep


def threshold_of(keep: float) -> int:
    """An entry is kept if its hash is below this."""
    return round(keep * 2**24)


def _undropped(values: jax.Array, dropped: DroppedScores | None, columns: jax.Array) -> jax.Array:
    """`values (..., queries, keys)` for the keys in these columns, with zeros where they are dropped."""
    if dropped is None:
        return values
    bits = hashed(dropped.seeds, jnp.expand_dims(columns, range(values.ndim - 1)))
    return jnp.where(bits < threshold_of(dropped.keep), values, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMask:
    """Query i sees key j if `keys[n, j] <= limits[n, i]`, and by less than any `span`.

    If `ordered`, it sees none with j > i. With a span, each limit is the one before it or one more, and no
    two keys that can be seen have the same number.
    """

    limits: jax.Array
    keys: jax.Array
    ordered: bool = field(metadata={"static": True})
    span: int | None = field(default=None, metadata={"static": True})

    def is_seen(self) -> jax.Array:
        """The whole mask, with the queries and the keys on its last two axes."""
        gaps = self.limits[..., :, None] - self.keys[..., None, :]
        return gaps >= 0 if self.span is None else (gaps >= 0) & (gaps < self.span)


class Attended(NamedTuple):
    """The output and, for each query, its top score and the sum of `exp(score − top)`."""

    out: jax.Array
    top: jax.Array
    total: jax.Array


class Heads(NamedTuple):
    """The queries, divided by √width, the keys, and the values, divided by the share that dropout keeps.

    The bias is `(batch, heads, queries, keys)`, and any of its first three sizes may be 1.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: Exact | None
    mask: AttentionMask | None
    dropped: DroppedScores | None

    @classmethod
    def of(cls, q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, mask: Any, dropped: Any) -> Self:
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
        v, bias = v if dropped is None else v / dropped.keep, None if bias is None else Exact(bias)
        return cls(q * q.shape[-1] ** -0.5, k, v, bias, mask, dropped)


class _Seen(NamedTuple):
    """What some queries of one head may read, and the columns of the sequence that it comes from."""

    k: jax.Array
    v: jax.Array
    bias: jax.Array | None
    mask: AttentionMask | None
    columns: jax.Array


class _MixCache(NamedTuple):
    heads: Heads
    top: jax.Array
    total: jax.Array


def mix(*given: Any) -> tuple[jax.Array, _MixCache]:
    """Of the fields of `Heads`: each query's mean of the values, weighted by its scores' softmax."""
    heads = Heads.of(*given)
    out, top, total = _attend_in_blocks(heads)
    return out.swapaxes(1, 2), _MixCache(heads, top, total)


def mix_back(cache: tuple[Heads, jax.Array, jax.Array], dout: jax.Array) -> tuple[Any, ...]:
    """The gradients of `q`, `k`, `v` and any bias. The last is not yet summed over the batch or the heads."""
    (dq, dk, dv, dbias), dropped = _attend_back(*cache, dout.swapaxes(1, 2)), cache[0].dropped
    gradients = dq * dq.shape[-1] ** -0.5, dk, dv if dropped is None else dv / dropped.keep
    return *(each.swapaxes(1, 2) for each in gradients), dbias


@jax.jit
def _attend_in_blocks(heads: Heads) -> Attended:
    def head(most: int, rows: Any, seen: _Seen) -> Attended:
        return _in_blocks(most, lambda *block: (_attend(*block), (), None), rows, seen, ())[0]

    return _head_by_head(head, (heads.q, heads.dropped), heads)


@jax.jit
def _attend_back(heads: Heads, top: jax.Array, total: jax.Array, dout: jax.Array) -> tuple[Any, ...]:
    """Each block's probabilities are computed again."""

    def block(rows: Any, seen: _Seen) -> Any:
        q, dout, top, share, dropped = rows
        p = jnp.exp(jnp.minimum(_scores(q, seen) - top, _MOST_ABOVE_THE_TOP)) * share
        dp = _undropped(_product("qw,kw->qk", dout, seen.v), dropped, seen.columns)
        dscores = p * (dp - jnp.einsum("qk,qk->q", p, dp, precision="highest")[:, None])
        # The sums over queries come out as (width, keys), so that only the narrow factor is transposed.
        sums = (
            _product("wq,qk->wk", q.T, dscores.astype(q.dtype)),
            _product("wq,qk->wk", dout.T, _undropped(p, dropped, seen.columns).astype(q.dtype)),
        )
        dbias = None if seen.bias is None else unbroadcast(dscores, seen.bias.shape)
        return _product("qk,kw->qw", dscores, seen.k), sums, dbias

    def head(most: int, rows: Any, seen: _Seen) -> Any:
        return _in_blocks(most, block, rows, seen, (jnp.zeros(seen.k.T.shape, top.dtype),) * 2)

    dtype = heads.q.dtype
    dq, (dk, dv), dbias = _head_by_head(
        head, (heads.q, dout.astype(dtype), top, 1 / total, heads.dropped), heads
    )
    return dq.astype(dtype), dk.mT.astype(dtype), dv.mT.astype(dtype), dbias


def _attend(rows: Any, seen: _Seen) -> Attended:
    """One head, on `(time, width)` arrays."""
    q, dropped = rows
    scores = _scores(q, seen)
    top = lax.stop_gradient(jnp.max(scores, axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    powers = jnp.exp(scores - top)
    total = jnp.sum(powers, axis=-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    out = _product("qk,kw->qw", _undropped(powers, dropped, seen.columns), seen.v) / total
    return Attended(out.astype(seen.v.dtype), top, total)


def _scores(q: jax.Array, seen: _Seen) -> jax.Array:
    scores = _product("qw,kw->qk", q, seen.k)
    scores = scores if seen.bias is None else scores + seen.bias
    return scores if seen.mask is None else jnp.where(seen.mask.is_seen(), scores, -jnp.inf)


def _head_by_head(f: Callable[[int, Any, _Seen], Any], rows: Any, heads: Heads) -> Any:
    """The stacked results of `f(size of a block, rows, seen)` for each head of each example."""
    q, k, v, given, mask, _ = heads
    bias = given and jnp.broadcast_to(given.value, q.shape[:2] + given.value.shape[2:])

    def one(most: int, own: Any, mask: AttentionMask | None) -> Any:
        rows, k, v, bias = own
        return f(most, rows, _Seen(k, v, bias, mask, jnp.arange(len(k))))

    def in_turn(*args: Any) -> Any:
        return lax.map(lambda example: lax.map(lambda own: one(_BLOCK, own, example[1]), example[0]), args)

    def shard_by_shard(*args: Any) -> Any:
        """A loop over a sharded axis would gather it. So each possible shard has a loop of its own."""
        batch, devices = k.shape[0], range(1, _cpu_count() + 1)
        shards = math.gcd(batch, math.lcm(*devices)) if isinstance(batch, int) and batch else 1
        if shards == 1:
            return in_turn(*args)
        split = jax.tree.map(lambda a: a.reshape(shards, -1, *a.shape[1:]), args)
        return jax.tree.map(lambda a: a.reshape(batch, *a.shape[2:]), jax.vmap(in_turn)(*split))

    at_once, is_small = (
        jax.vmap(jax.vmap(partial(one, _GPU_BLOCK), (0, None))),
        q.shape[2] * k.shape[2] <= 128**2,
    )
    return choose((rows, k, v, bias), mask, cpu=shard_by_shard, gpu=at_once, is_small=is_small)


def _cpu_count() -> int:
    """`jax.device_count()` would count the GPUs, where there are any."""
    try:
        return jax.device_count("cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return 1


def _in_blocks(most: int, f: Callable[[Any, _Seen], Any], rows: Any, seen: _Seen, sums: Any) -> Any:
    """Run `f(rows, seen) -> (rows, terms, dbias)` on equal blocks of `rows`, and add the terms to `sums`.

    Zeros fill the last block. A block gets only the keys in its window or, if the mask is ordered, only those
    up to the end of its band, which is one of a few runs of blocks.
    """
    (k, v, bias, mask, every_column), time = seen, len(jax.tree.leaves(rows)[0])
    if time <= most:
        return f(rows, seen)
    count = -(-time // most)
    size = -(-time // count)
    reach = len(k) if mask is None or mask.span is None else min(size + mask.span - 1, len(k))
    by_number = jnp.argsort(mask.keys) if mask is not None and reach < len(k) else None
    is_banded, results = mask is not None and mask.ordered and by_number is None, []

    def cut(array: jax.Array) -> jax.Array:
        if len(array) == 1:  # A bias that all the queries share.
            return jnp.broadcast_to(array, (count, *array.shape))
        filled = jnp.pad(array, [(0, count * size - time)] + [(0, 0)] * (array.ndim - 1))
        return filled.reshape(count, size, *array.shape[1:])

    def step(columns: Any, sums: Any, block: Any) -> Any:
        rows, limits, bias = block
        if by_number is not None:
            first = jnp.sum(mask.keys <= limits[0] - mask.span)  # type: ignore[union-attr]
            columns = lax.dynamic_slice_in_dim(by_number, first, reach)
        own_mask = mask and replace(mask, limits=limits, keys=mask.keys[columns])
        own_bias = None if bias is None else bias[:, columns]
        out, terms, dbias = f(rows, _Seen(k[columns], v[columns], own_bias, own_mask, every_column[columns]))
        dbias = None if dbias is None else _added_at(columns, jnp.zeros(bias.shape, dbias.dtype), dbias)
        return jax.tree.map(partial(_added_at, columns), sums, terms), (out, dbias)

    blocks = jax.tree.map(cut, (rows, None if mask is None else mask.limits, bias))
    for band in np.array_split(np.arange(count), min(count, _BANDS) if is_banded else 1):
        start, stop = int(band[0]), int(band[-1]) + 1
        own = jax.tree.map(partial(lax.slice_in_dim, start_index=start, limit_index=stop), blocks)
        sums, out = lax.scan(partial(step, slice(stop * size if is_banded else None)), sums, own)
        results.append(out)
    out, dbias = jax.tree.map(lambda *bands: lax.collapse(jnp.concatenate(bands), 0, 2)[:time], *results)
    return out, sums, None if bias is None or dbias is None else unbroadcast(dbias, bias.shape)


def _added_at(columns: slice | jax.Array, total: jax.Array, term: jax.Array) -> jax.Array:
    """`total`, with `term` added to these columns. A slice starts at the first."""
    if isinstance(columns, slice):
        return total + jnp.pad(term, ((0, 0), (0, total.shape[1] - term.shape[1])))
    return total.at[:, columns].add(term, unique_indices=True)


def _product(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product in the dtype of `right`, summed in float32 or wider."""
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=wide(right.dtype))
