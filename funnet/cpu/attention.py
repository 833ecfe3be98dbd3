"""`attention` on the kernels of `native/attention.cc`. Arrays are `(batch, time, heads × width)`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.functions import Backward
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights
from funnet.cpu import dense
from funnet.cpu.kernel import kernel
from funnet.guards.inputs import is_pair
from funnet.kernels.attention import Attended, AttentionMask, attend_at_once
from funnet.layers.attention import merge_heads, products_of, split_heads, visible_keys
from funnet.padding.masks import Mask


class Projected(NamedTuple):
    """Query i sees key j if `numbers[n, j] <= limits[n, i]`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    limits: jax.Array
    numbers: jax.Array


@kernel
def attention(given: Projected, *, heads: int) -> Attended:
    q, k, v = (split_heads(each, heads) for each in given[:3])
    mask = AttentionMask(given.limits, given.numbers, ordered=False)
    out, top, total = attend_at_once(q * q.shape[-1] ** -0.5, k, v, mask)
    return Attended(merge_heads(out), top[..., 0], total[..., 0])


@kernel
def attention_gradients(
    given: Projected, mixed: Attended, dout: jax.Array, *, heads: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v, out, dout = (split_heads(each, heads) for each in (*given[:3], mixed.out, dout))
    scale, is_seen = q.shape[-1] ** -0.5, given.numbers[:, None, None] <= given.limits[:, None, :, None]
    scores = jnp.where(is_seen, scale * q @ k.mT, -jnp.inf)
    p = jnp.exp(scores - mixed.top[..., None]) / mixed.total[..., None]
    dscores = scale * p * (dout @ v.mT - (dout * out).sum(axis=-1, keepdims=True))
    return merge_heads(dscores @ k), merge_heads(dscores.mT @ q), merge_heads(p.mT @ dout)


class _Cache(NamedTuple):
    x: jax.Array
    memory: jax.Array | None
    projected: Projected
    mixed: Attended


def formula(bare: Layer) -> Layer:
    """`attention`."""
    heads, causal = int(bare.settings["heads"]), bare.settings["causal"]

    def forward(weights: Weights, given: Tree, mode: Mode, **masks: Mask) -> tuple[jax.Array, Cache]:
        x, memory = given if is_pair(given) else (given, None)
        source = x if memory is None else memory
        q = dense.forward(weights["query"], x)
        k, v = dense.forward(weights["key"], source), dense.forward(weights["value"], source)
        everything = AttentionMask(jnp.zeros(q.shape[:2], "int32"), jnp.zeros(k.shape[:2], "int32"), False)
        mask = visible_keys(x, memory, causal, **masks) or everything
        projected = Projected(q, k, v, mask.limits.astype("int32"), mask.keys.astype("int32"))
        mixed = attention(projected, heads=heads)
        return dense.forward(weights["out"], mixed.out), _Cache(x, memory, projected, mixed)

    def backward(
        weights: Weights, cache: _Cache, dy: jax.Array, dense_back: Backward = dense.backward
    ) -> tuple[Tree, Weights]:
        source, grads = cache.x if cache.memory is None else cache.memory, {}
        dout, grads["out"] = dense_back(weights["out"], cache.mixed.out, dy)
        dq, dk, dv = attention_gradients(cache.projected, cache.mixed, dout, heads=heads)
        dx, grads["query"] = dense_back(weights["query"], cache.x, dq)
        by_keys, grads["key"] = dense_back(weights["key"], source, dk)
        by_values, grads["value"] = dense_back(weights["value"], source, dv)
        return dx + by_keys + by_values if cache.memory is None else (dx, by_keys + by_values), grads

    products = products_of(partial(backward, dense_back=dense.products))
    return bare.replace(forward=forward, backward=backward, products=products)
