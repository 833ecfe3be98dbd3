"""`softmax(q kᵀ) v` and its gradients, a block of queries at a time, so that no `(time, time)` array exists.

`mix` and `mix_back` take `(batch, time, heads, width)`, and the functions under them put the heads before
time. Which keys a query sees is told by `AttentionMask`. A query that sees none gets zeros. On the CPU, long
sequences go one head at a time, so that a block's scores stay in the cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from funnet.ops.backend import choose
from funnet.utils.gradients import wide

_BLOCK = 256  # Queries at a time, at most, on the CPU.
_GPU_BLOCK = 2048  # There, each block is several launches.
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
        return _undropped(p, self) / self.keep


def threshold_of(keep: float) -> int:
    """An entry is kept if the top 24 bits of its hash are below this."""
    return round(keep * 2**24)


def _undropped(values: jax.Array, dropped: DroppedScores | None) -> jax.Array:
    """`values (..., queries, keys)`, with zeros where they are dropped."""
    if dropped is None:
        return values
    return jnp.where(_kept(dropped.seeds, values, threshold_of(dropped.keep)), values, 0)


def _kept(seeds: jax.Array, like: jax.Array, threshold: int) -> jax.Array:
    """The mask for scores `like` these. The mixing steps are those with which MurmurHash3 ends."""
    h = seeds + jax.lax.broadcasted_iota(jnp.uint32, like.shape, like.ndim - 1) * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return (h ^ (h >> 16)) >> 8 < threshold


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMask:
    """Query i sees key j if `keys[n, j] <= limits[n, i]`. If `ordered`, it sees none with j > i."""

    limits: jax.Array
    keys: jax.Array
    ordered: bool = field(metadata={"static": True})


class Attended(NamedTuple):
    """The output and, for each query, its top score and the sum of `exp(score − top)`."""

    out: jax.Array
    top: jax.Array
    total: jax.Array


class Heads(NamedTuple):
    """The queries, divided by √width, the keys, and the values, divided by the share that dropout keeps."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    mask: AttentionMask | None
    dropped: DroppedScores | None

    @classmethod
    def of(cls, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, dropped: DroppedScores | None) -> Self:
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
        return cls(q * q.shape[-1] ** -0.5, k, v if dropped is None else v / dropped.keep, mask, dropped)


class _MixCache(NamedTuple):
    heads: Heads
    top: jax.Array
    total: jax.Array


def mix(*given: Any) -> tuple[jax.Array, _MixCache]:
    """Of `q, k, v, mask, dropped`: each query's mean of the values, weighted by its scores' softmax."""
    heads = Heads.of(*given)
    out, top, total = _attend_in_blocks(heads)
    return out.swapaxes(1, 2), _MixCache(heads, top, total)


def mix_back(cache: tuple[Heads, jax.Array, jax.Array], dout: jax.Array) -> tuple[jax.Array, ...]:
    """The gradients of `q`, `k` and `v`."""
    (dq, dk, dv), dropped = _attend_back(*cache, dout.swapaxes(1, 2)), cache[0].dropped
    gradients = dq * dq.shape[-1] ** -0.5, dk, dv if dropped is None else dv / dropped.keep
    return tuple(each.swapaxes(1, 2) for each in gradients)


@jax.jit
def _attend_in_blocks(heads: Heads) -> Attended:
    def head(most: int, rows: Any, k: jax.Array, v: jax.Array, mask: AttentionMask | None) -> Attended:
        return _in_blocks(most, lambda *block: (_attend(*block), ()), rows, k, v, mask, ())[0]

    return _head_by_head(head, (heads.q, heads.dropped), heads.k, heads.v, heads.mask)


@jax.jit
def _attend_back(heads: Heads, top: jax.Array, total: jax.Array, dout: jax.Array) -> tuple[jax.Array, ...]:
    """Each block's probabilities are computed again."""
    q, k, v, mask, dropped = heads

    def block(rows: Any, k: jax.Array, v: jax.Array, mask: AttentionMask | None) -> Any:
        q, dout, top, share, dropped = rows
        p, dp = (
            jnp.exp(_scores(q, k, mask) - top) * share,
            _undropped(_product("qw,kw->qk", dout, v), dropped),
        )
        dscores = p * (dp - jnp.einsum("qk,qk->q", p, dp, precision="highest")[:, None])
        # The sums over queries come out as (width, keys), so that only the narrow factor is transposed.
        sums = (
            _product("wq,qk->wk", q.T, dscores.astype(q.dtype)),
            _product("wq,qk->wk", dout.T, _undropped(p, dropped).astype(q.dtype)),
        )
        return _product("qk,kw->qw", dscores, k), sums

    def head(most: int, rows: Any, k: jax.Array, v: jax.Array, mask: AttentionMask | None) -> Any:
        return _in_blocks(most, block, rows, k, v, mask, (jnp.zeros(k.T.shape, top.dtype),) * 2)

    dq, (dk, dv) = _head_by_head(head, (q, dout.astype(q.dtype), top, 1 / total, dropped), k, v, mask)
    return dq.astype(q.dtype), dk.mT.astype(k.dtype), dv.mT.astype(v.dtype)


def _attend(rows: Any, k: jax.Array, v: jax.Array, mask: AttentionMask | None) -> Attended:
    """One head, on `(time, width)` arrays."""
    q, dropped = rows
    scores = _scores(q, k, mask)
    top = lax.stop_gradient(jnp.max(scores, axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    powers = jnp.exp(scores - top)
    total = jnp.sum(powers, axis=-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return Attended(
        (_product("qk,kw->qw", _undropped(powers, dropped), v) / total).astype(v.dtype), top, total
    )


def _scores(q: jax.Array, k: jax.Array, mask: AttentionMask | None) -> jax.Array:
    scores = _product("qw,kw->qk", q, k)
    return scores if mask is None else jnp.where(mask.keys[None] <= mask.limits[:, None], scores, -jnp.inf)


def _every_head(
    f: Callable[..., Any], rows: Any, k: jax.Array, v: jax.Array, mask: AttentionMask | None
) -> Any:
    return jax.vmap(jax.vmap(f, (0, 0, 0, None)))(rows, k, v, mask)


def _head_by_head(
    f: Callable[..., Any], rows: Any, k: jax.Array, v: jax.Array, mask: AttentionMask | None
) -> Any:
    def in_turn(*args: Any) -> Any:
        return lax.map(lambda example: lax.map(lambda head: f(_BLOCK, *head, example[3]), example[:3]), args)

    def shard_by_shard(*args: Any) -> Any:
        """A loop over a sharded axis would gather it. So each possible shard has a loop of its own."""
        batch, devices = k.shape[0], range(1, _cpu_count() + 1)
        shards = math.gcd(batch, math.lcm(*devices)) if isinstance(batch, int) and batch else 1
        if shards == 1:
            return in_turn(*args)
        split = jax.tree.map(lambda a: a.reshape(shards, -1, *a.shape[1:]), args)
        return jax.tree.map(lambda a: a.reshape(batch, *a.shape[2:]), jax.vmap(in_turn)(*split))

    is_small = jax.tree.leaves(rows)[0].shape[2] * k.shape[2] <= 128 * 128
    return choose(
        rows,
        k,
        v,
        mask,
        cpu=shard_by_shard,
        gpu=partial(_every_head, partial(f, _GPU_BLOCK)),
        is_small=is_small,
    )


def _cpu_count() -> int:
    """`jax.device_count()` would count the GPUs, where there are any."""
    try:
        return jax.device_count("cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return 1


def _in_blocks(
    most: int, f: Callable[..., Any], rows: Any, k: Any, v: Any, mask: AttentionMask | None, sums: Any
) -> Any:
    """Run `f(rows, k, v, mask) -> (rows, terms)` on equal blocks of `rows`, and add the terms to `sums`.

    Zeros fill the last block. Blocks go in a few bands, each with only the keys that it may see.
    """
    time = len(jax.tree.leaves(rows)[0])
    if time <= most:
        return f(rows, k, v, mask)
    count = -(-time // most)
    size, ordered, results = -(-time // count), mask is not None and mask.ordered, []

    def cut(array: jax.Array) -> jax.Array:
        filled = jnp.pad(array, [(0, count * size - time)] + [(0, 0)] * (array.ndim - 1))
        return filled.reshape(count, size, *array.shape[1:])

    def step(seen: int, sums: Any, block: Any) -> Any:
        own = None if mask is None else AttentionMask(block[1], mask.keys[:seen], ordered)
        out, terms = f(block[0], k[:seen], v[:seen], own)
        terms = jax.tree.map(lambda term: jnp.pad(term, ((0, 0), (0, len(k) - seen))), terms)
        return jax.tree.map(jnp.add, sums, terms), out

    blocks = jax.tree.map(cut, (rows, None if mask is None else mask.limits))
    for band in np.array_split(np.arange(count), min(count, _BANDS) if ordered else 1):
        start, stop = int(band[0]), int(band[-1]) + 1
        seen = min(stop * size, len(k)) if ordered else len(k)
        own = jax.tree.map(partial(lax.slice_in_dim, start_index=start, limit_index=stop), blocks)
        sums, out = lax.scan(partial(step, seen), sums, own)
        results.append(out)
    joined = jax.tree.map(lambda *bands: jnp.concatenate(bands).reshape(count * size, -1)[:time], *results)
    return joined, sums


def _product(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product in the dtype of `right`, summed in float32 or wider."""
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=wide(right.dtype))
