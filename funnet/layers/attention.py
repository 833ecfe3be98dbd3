"""Multi-head attention, in three stages: projection, mixing and output. `ops/attention.py` mixes."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer

from funnet.core import (
    INFERENCE,
    Backward,
    Cache,
    Cursor,
    Layer,
    LayerError,
    Mode,
    Tree,
    Weights,
    builtin,
    describe,
)
from funnet.core.decoding import Appended
from funnet.layers import dense
from funnet.layers.dropout import needs_a_key, share_kept
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS, draw_each, kernel_and_bias, require_options
from funnet.ops.attention import attention_step, merge_heads, mix, mix_back, split_heads
from funnet.ops.backend import computed_once
from funnet.ops.xla_attention import AttentionMask, DroppedScores
from funnet.utils.arguments import positive_number, require_flag, whole_number
from funnet.utils.gradients import wide
from funnet.utils.padded import Mask, masked, step_numbers
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.inputs import floats, is_pair
from funnet.validation.padding import attending


class Turns(NamedTuple):
    """The cosines and sines of rotary positions, as `(batch, time, 1, width / 2)`."""

    cos: jax.Array
    sin: jax.Array


class _AttentionCache(NamedTuple):
    x: jax.Array
    memory: jax.Array | None
    """`None` if `x` reads from itself."""
    query_turns: Turns | None
    key_turns: Turns | None
    mixing: Cache
    mixed: jax.Array


@builtin
def attention(
    heads: int,
    causal: bool = False,
    bias: bool = True,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
    kv_heads: int | None = None,
    head_features: int | None = None,
    rotary: float | None = None,
    dropout: float = 0.0,
) -> Layer:
    """Multi-head attention over sequences of shape `(batch, time, features)`.

    Given one sequence `x`, it is self-attention. Given the pair `(x, memory)`, it is cross-attention, with
    the keys and values taken from `memory`. The output has the shape of `x`. A step that has nothing to
    attend to gives zeros.

    The weights are four `dense` layers: `query`, `key`, `value` and `out`. Each head uses its own block of w
    columns of the first three, and `out` maps the heads back to `features`:

        q, k, v = query(x) / √w, key(memory), value(memory)      p = softmax(q kᵀ)      y = out(p v)

    With `d` for the gradient of `p v`, the rules of a product and of softmax give

        dv = pᵀ d      dp = d vᵀ      ds = p × (dp − Σ p × dp)      dq = ds k      dk = dsᵀ q

    The backward pass computes `p` again, for one block of queries at a time, rather than keeping it. So
    memory grows only linearly with the length of the sequence.

    Args:
        heads: The number of heads.
        causal: If true, step t attends only to the steps up to and including t.
        bias: Whether the four dense layers have biases.
        kv_heads: A smaller number of heads for the keys and values, as in grouped-query attention. It must
            divide `heads`. Query head h uses key and value head `h // (heads / kv_heads)`.
        head_features: The width w of a head. By default it is `features / heads`.
        rotary: Turns on rotary position embeddings (RoPE) with this base, such as 10000.0. Feature i of a
            head is rotated together with feature `i + w / 2`.
        dropout: The share of the attention weights `p` that are dropped in training.
    """
    heads = whole_number(heads, "attention's heads")
    kv_heads = heads if kv_heads is None else whole_number(kv_heads, "attention's kv_heads")
    if heads % kv_heads:
        raise ValueError(f"attention's kv_heads ({kv_heads}) must divide its heads ({heads})")
    if rotary is not None:
        rotary = positive_number(rotary, "attention's rotary, which is a base such as 10000.0,")
    if head_features is not None:
        head_features = whole_number(head_features, "attention's head_features")
        _require_pairs(head_features, rotary)
    keep = share_kept(dropout, "attention's dropout")
    require_flag(causal, "attention's causal")
    require_options("attention", bias, kernel_init=kernel_init, bias_init=bias_init)

    def projections(given: Tree) -> dict[str, Shapes]:
        x, memory = given if is_pair(given) else (given, given)
        if head_features is None and x.shape[-1] % heads:
            raise LayerError(f"heads ({heads}) must divide the features of the input, of shape {x.shape}")
        if x.shape[0] != memory.shape[0]:
            raise LayerError(f"x and memory must have one batch size, but are {describe((x, memory))}")
        width = head_features or x.shape[-1] // heads
        _require_pairs(width, rotary)
        kernels = {
            "query": (x.shape[-1], heads * width),
            "key": (memory.shape[-1], kv_heads * width),
            "value": (memory.shape[-1], kv_heads * width),
            "out": (heads * width, x.shape[-1]),
        }
        return {at: kernel_and_bias(kernel, bias) for at, kernel in kernels.items()}

    def shapes(given: Tree) -> Shapes:
        return {f"{at}/{name}": own[name] for at, own in projections(given).items() for name in own}

    def init(key: jax.Array, given: Tree) -> Weights:
        x, memory = given if is_pair(given) else (given, given)
        each = zip(projections(given).items(), jax.random.split(key, 4), (x, memory, memory, x), strict=True)
        return {
            at: draw_each(key, own, source.dtype, kernel_init, bias_init) for (at, own), key, source in each
        }

    def forward(
        weights: Weights,
        given: Tree,
        mode: Mode,
        mask: Mask = None,
        memory_mask: Mask = None,
    ) -> tuple[jax.Array, Cache]:
        x, memory = given if is_pair(given) else (given, None)
        source = x if memory is None else memory
        positions = _positions(x, mask), _positions(source, memory_mask)
        q = split_heads(_project(weights["query"], x), heads)
        k, v = (split_heads(_project(weights[name], source), kv_heads) for name in ("key", "value"))
        query_turns = turns_at(positions[0], q, rotary)
        key_turns = query_turns if memory is None else turns_at(positions[1], k, rotary)
        q, k = rotated(q, query_turns), rotated(k, key_turns)
        visible = _visible_keys(*positions, causal, memory is None, memory_mask)
        dropped = DroppedScores.drawn(mode.key, q.shape, keep) if keep < 1 and mode.training else None
        mixed, mixing = mix(q, shared(k, heads), shared(v, heads), visible, dropped)
        mixed = merge_heads(mixed)
        return _project(weights["out"], mixed), _AttentionCache(
            x, memory, query_turns, key_turns, mixing, mixed
        )

    def plain(weights: Weights, given: Tree, mode: Mode, **masks: Any) -> jax.Array:
        return _attention_plainly(weights, given, mode, heads, kv_heads, causal, rotary, keep, **masks)

    def backward(
        weights: Weights, cache: _AttentionCache, dy: jax.Array, dense_back: Backward = dense.backward
    ) -> tuple[Tree, Weights]:
        source, grads = cache.x if cache.memory is None else cache.memory, {}
        dmixed, grads["out"] = dense_back(weights["out"], cache.mixed, dy)
        dq, dk, dv = mix_back(cache.mixing, split_heads(dmixed, heads))
        dq = rotated_back(dq, cache.query_turns)
        dk = rotated_back(shared_back(dk, kv_heads), cache.key_turns)
        dv = shared_back(dv, kv_heads)
        dx, grads["query"] = dense_back(weights["query"], cache.x, merge_heads(dq))
        by_keys, grads["key"] = dense_back(weights["key"], source, merge_heads(dk))
        by_values, grads["value"] = dense_back(weights["value"], source, merge_heads(dv))
        dsource = by_keys + by_values
        return dx + dsource if cache.memory is None else (dx, dsource), grads

    def products(weights: Weights, cache: _AttentionCache, dy: jax.Array) -> tuple[Tree, Tree]:
        dx, found = backward(weights, cache, dy, dense.products)
        for at in "key", "value":
            found[at]["kernel"] = replace(found[at]["kernel"], along_memory=True)
        return dx, found

    def decode(weights: Weights, x: Tree, kv_cache: Tree, at: Cursor) -> tuple[jax.Array, Tree]:
        """The KV cache has the keys and the values, each as `(batch, kv_heads, columns, width)`."""
        if not causal:
            raise LayerError("each step reads from later ones too; use causal=True")
        if is_pair(x):
            raise LayerError("it reads from a memory, and not from itself")
        x = masked(x, at.mask)
        q = split_heads(_project(weights["query"], x), heads)
        k, v = (split_heads(_project(weights[name], x), kv_heads) for name in ("key", "value"))
        turns = turns_at(at.positions, q, rotary)
        q, k = rotated(q, turns), rotated(k, turns)
        if kv_cache is None:
            visible = AttentionMask(at.positions, masked(at.positions, at.mask, x.shape[1]), ordered=True)
            mixed, _ = mix(q, shared(k, heads), shared(v, heads), visible, None)
        else:
            keys, values = (each.values for each in kv_cache)
            where = jnp.int32(at.column - at.positions[:, 0]), jnp.int32(at.column)
            mixed = attention_step(q[:, 0], k[:, 0], v[:, 0], keys, values, *where)[:, None]
        new = Appended(k.swapaxes(1, 2)), Appended(v.swapaxes(1, 2))
        return _project(weights["out"], merge_heads(mixed)), new

    bare = Layer(init, forward, backward, name="attention", plain=plain, products=products, decode=decode)
    needs = partial(needs_a_key, keep) if keep < 1 else lambda weights, mode: None
    return guarded(
        bare,
        takes=_sequence_and_memory,
        shapes=shapes,
        padding=attending,
        precision="fastest",
        needs=needs,
        independent="examples",
    )


def _project(weights: Weights, x: jax.Array) -> jax.Array:
    return dense.forward(weights, x, INFERENCE)[0]


def _positions(x: jax.Array, mask: Mask) -> jax.Array:
    """The number that each step has in its sequence alone."""
    return jax.lax.broadcasted_iota(jnp.int32, x.shape[:2], 1) if mask is None else step_numbers(mask)


def _visible_keys(
    queries: jax.Array, keys: jax.Array, causal: bool, reads_itself: bool, real_keys: Mask
) -> AttentionMask | None:
    """From the positions of the queries and of the keys. A key on padding gets one past every limit."""
    if real_keys is None and not causal:
        return None
    most = queries.shape[1] + keys.shape[1]
    limits = queries if causal else jnp.full_like(queries, most)
    ordered = causal and (reads_itself or real_keys is None)
    return AttentionMask(limits, masked(keys, real_keys, most + 1), ordered)


def _require_pairs(width: int, rotary: float | None) -> None:
    if rotary is not None and width % 2:
        raise LayerError(
            f"rotary positions turn a head's features in pairs, so its width must be even, not {width}; "
            "change heads or head_features"
        )


def _sequence_and_memory(x: Tree) -> None:
    if isinstance(x, tuple | list) and len(x) != 2:
        raise LayerError(f"the input must be x, or the pair (x, memory), not {describe(x)}")
    for side in x if is_pair(x) else [x]:
        floats("batch", "time", "features")(side)


def _attention_plainly(
    weights: Weights,
    given: Tree,
    mode: Mode,
    heads: int,
    kv_heads: int,
    causal: bool,
    rotary: float | None,
    keep: float,
    mask: Mask = None,
    memory_mask: Mask = None,
) -> jax.Array:
    """The definition, with the whole `(time, time)` array. Only the draw of the dropout is the forward's."""
    x, memory = given if is_pair(given) else (given, given)
    x_steps, memory_steps = (
        jnp.arange(each.shape[1])[None] if real is None else real.cumsum(axis=1) - 1
        for each, real in ((x, mask), (memory, memory_mask))
    )
    dtype = wide(x.dtype)

    def heads_of(name: str, source: jax.Array, count: int) -> jax.Array:
        y = source @ weights[name]["kernel"] + weights[name].get("bias", 0)
        return (
            y.reshape(*y.shape[:2], count, y.shape[-1] // count).astype(dtype).repeat(heads // count, axis=2)
        )

    def turned(each: jax.Array, steps: jax.Array) -> jax.Array:
        if rotary is None:
            return each
        a, b = jnp.split(each, 2, axis=-1)
        angles = steps[..., None, None] * jnp.asarray(
            rotary ** -(np.arange(a.shape[-1]) / a.shape[-1]), dtype
        )
        z = jax.lax.complex(a, b) * jnp.exp(1j * angles)
        return jnp.concatenate([z.real, z.imag], axis=-1)

    q, k = (
        turned(heads_of("query", x, heads), x_steps),
        turned(heads_of("key", memory, kv_heads), memory_steps),
    )
    is_seen = jnp.ones((1, 1, 1), bool) if memory_mask is None else memory_mask[:, None]
    if causal:
        is_seen &= memory_steps[:, None] <= x_steps[:, :, None]
    scores = jnp.einsum("nqhw,nkhw->nhqk", q, k) * q.shape[-1] ** -0.5
    p = jax.nn.softmax(jnp.where(is_seen[:, None], scores, -1e30)) * is_seen[:, None].any(-1, keepdims=True)
    if keep < 1 and mode.training:
        p = DroppedScores.drawn(mode.key, q.shape, keep).applied(p)
    mixed = jnp.einsum("nhqk,nkhw->nqhw", p, heads_of("value", memory, kv_heads)).astype(x.dtype)
    return jax.lax.collapse(mixed, 2) @ weights["out"]["kernel"] + weights["out"].get("bias", 0)


# What attention does to its heads before it mixes them. Arrays are `(batch, time, heads, width)`.


def turns_at(positions: jax.Array, like: jax.Array, base: float | None) -> Turns | None:
    """Pair i turns by the angle `position / base^(2i / width)`.

    Without a barrier, XLA would compute the sines again for every head.
    """
    if base is None:
        return None
    half = like.shape[-1] // 2
    speeds = jnp.asarray(base ** (-np.arange(half) / half), wide(like.dtype))
    angles = positions[:, :, None, None].astype(speeds.dtype) * speeds[None, None, None]
    return Turns(computed_once(jnp.cos(angles)), computed_once(jnp.sin(angles)))


def rotated(x: jax.Array, turns: Turns | None) -> jax.Array:
    """Turn features i and i + width / 2 of each head, as a point in a plane."""
    if turns is None:
        return x
    (a, b), (cos, sin) = jnp.split(x, 2, axis=-1), turns
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def rotated_back(dy: jax.Array, turns: Turns | None) -> jax.Array:
    """The gradient of `rotated`. A rotation's transpose is its inverse."""
    return dy if turns is None else rotated(dy, Turns(turns.cos, -turns.sin))


def shared(x: jax.Array, heads: int) -> jax.Array:
    """Keys or values, with each head copied for all the neighbouring query heads that read it."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def shared_back(dy: jax.Array, kv_heads: int) -> jax.Array:
    """The gradient of `shared`: each head gets the sum over its copies."""
    batch, time, heads, width = dy.shape
    return (
        dy if heads == kv_heads else dy.reshape(batch, time, kv_heads, heads // kv_heads, width).sum(axis=3)
    )
