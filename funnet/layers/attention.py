"""Multi-head attention, in three stages: projection, mixing and output. `mixing.py` has the second."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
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
    formula,
)
from funnet.layers import dense
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS, draw_each, kernel_and_bias, require_options
from funnet.layers.mixing import Inputs, Mixing, positions
from funnet.layers.rotary import Turns, require_pairs, rotated, rotated_back, rotated_plainly, turns_at
from funnet.ops.attention import merge_heads, split_heads
from funnet.utils.arguments import positive_number, whole_number
from funnet.utils.gradients import wide
from funnet.utils.padded import Mask, mask_of, masked, values_of
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.inputs import floats, is_pair
from funnet.validation.padding import attending


class _AttentionCache(NamedTuple):
    x: jax.Array
    memory: jax.Array | None
    """`None` if `x` reads from itself."""
    query_turns: Turns | None
    key_turns: Turns | None
    mixing: Cache
    mixed: jax.Array


@builtin
@formula(
    "q, k, v = query(x), key(x), value(x)  # Dense layers, whose outputs are split into heads.; "
    "p = softmax(scale * q @ k.T); y = out(p @ v)",
    "du = out.backward(dy); dp = du @ v.T; ds = p * (dp - sum(dp * p)); "
    "dq, dk, dv = scale * ds @ k, scale * ds.T @ q, p.T @ du; "
    "dx = query.backward(dq) + key.backward(dk) + value.backward(dv)",
)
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
    window: int | None = None,
    scale: float | None = None,
) -> Layer:
    """Multi-head attention over sequences of shape `(batch, time, features)`.

    Given one sequence `x`, it is self-attention. Given the pair `(x, memory)`, it is cross-attention, with
    the keys and values taken from `memory`. The output has the shape of `x`. A step that has nothing to
    attend to gives zeros.

    The weights are four `dense` layers: `query`, `key`, `value` and `out`. Each head uses its own block of w
    columns of the first three, and `out` maps the heads back to `features`:

        y = out(dot_product_attention(query(x), key(memory), value(memory)))

    The backward pass goes back through those in turn. It keeps no `(time, time)` array, so memory grows only
    linearly with the length of the sequence.

    The kernels' shapes are `(features, heads × w)` for `query`, `(the memory's features, kv_heads × w)` for
    `key` and `value`, and `(heads × w, features)` for `out`. Padding does not count as distance, and a memory
    counts its own positions from 0.

    Args:
        heads: The number of heads.
        causal: If true, step t attends only to the steps up to and including t.
        bias: Whether the four dense layers have biases.
        kv_heads: A smaller number of heads for the keys and values, as in grouped-query attention. It must
            divide `heads`. Query head h uses key and value head `h // (heads / kv_heads)`.
        head_features: The width w of a head. By default it is `features / heads`.
        rotary: Turns on rotary position embeddings (RoPE) with this base, such as 10000.0. Feature i of a
            head is rotated together with feature `i + w / 2`.
        dropout: The share of the attention weights that are dropped in training.
        window: A sliding window: a step attends only to those that are fewer than this many steps away. With
            `causal`, those are itself and the `window - 1` before it, and the KV cache keeps no more.
        scale: The factor of the scores. By default it is `1 / √w`.
    """
    heads = whole_number(heads, "attention's heads")
    kv_heads = heads if kv_heads is None else whole_number(kv_heads, "attention's kv_heads")
    if heads % kv_heads:
        raise ValueError(f"attention's kv_heads ({kv_heads}) must divide its heads ({heads})")
    if rotary is not None:
        rotary = positive_number(rotary, "attention's rotary, which is a base such as 10000.0,")
    if head_features is not None:
        head_features = whole_number(head_features, "attention's head_features")
        require_pairs(head_features, rotary)
    mixing = Mixing.checked("attention", causal, window, scale, dropout)
    require_options("attention", bias, kernel_init=kernel_init, bias_init=bias_init)

    def projections(given: Tree) -> dict[str, Shapes]:
        x, memory = given if is_pair(given) else (given, given)
        if head_features is None and x.shape[-1] % heads:
            raise LayerError(f"heads ({heads}) must divide the features of the input, of shape {x.shape}")
        if x.shape[0] != memory.shape[0]:
            raise LayerError(f"x and memory must have one batch size, but are {describe((x, memory))}")
        width = head_features or x.shape[-1] // heads
        require_pairs(width, rotary)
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

    def queries(weights: Weights, x: jax.Array, at: jax.Array) -> tuple[jax.Array, Turns | None]:
        q = split_heads(_project(weights["query"], x), heads)
        return rotated(q, turns := turns_at(at, q, rotary)), turns

    def keys(weights: Weights, source: jax.Array, turns: Turns | None) -> tuple[jax.Array, jax.Array]:
        k, v = (split_heads(_project(weights[name], source), kv_heads) for name in ("key", "value"))
        return rotated(k, turns), v

    def forward(
        weights: Weights, given: Tree, mode: Mode, mask: Mask = None, memory_mask: Mask = None
    ) -> tuple[jax.Array, Cache]:
        x, memory = given if is_pair(given) else (given, None)
        q, query_turns = queries(weights, x, positions(x, mask))
        key_turns = query_turns if memory is None else turns_at(positions(memory, memory_mask), q, rotary)
        k, v = keys(weights, x if memory is None else memory, key_turns)
        mixed, own = mixing.forward(Inputs(q, k, v), mode, mask, memory_mask)
        mixed = merge_heads(mixed)
        return _project(weights["out"], mixed), _AttentionCache(x, memory, query_turns, key_turns, own, mixed)

    def plain(
        weights: Weights, given: Tree, mode: Mode, mask: Mask = None, memory_mask: Mask = None
    ) -> jax.Array:
        x, memory = given if is_pair(given) else (given, given)

        def heads_of(name: str, source: jax.Array, count: int) -> jax.Array:
            y = source @ weights[name]["kernel"] + weights[name].get("bias", 0)
            return y.reshape(*y.shape[:2], count, y.shape[-1] // count).astype(wide(x.dtype))

        q = rotated_plainly(heads_of("query", x, heads), positions(x, mask), rotary)
        k = rotated_plainly(heads_of("key", memory, kv_heads), positions(memory, memory_mask), rotary)
        mixed = mixing.plain(Inputs(q, k, heads_of("value", memory, kv_heads)), mode, mask, memory_mask)
        mixed = jax.lax.collapse(mixed.astype(x.dtype), 2)
        return mixed @ weights["out"]["kernel"] + weights["out"].get("bias", 0)

    def backward(
        weights: Weights, cache: _AttentionCache, dy: jax.Array, dense_back: Backward = dense.backward
    ) -> tuple[Tree, Weights]:
        source, grads = cache.x if cache.memory is None else cache.memory, {}
        dmixed, grads["out"] = dense_back(weights["out"], cache.mixed, dy)
        dq, dk, dv, _ = mixing.backward(cache.mixing, split_heads(dmixed, heads))
        dq, dk = rotated_back(dq, cache.query_turns), rotated_back(dk, cache.key_turns)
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

    def decode(weights: Weights, given: Tree, state: Tree, at: Cursor) -> tuple[jax.Array, Tree]:
        x, memory = given if is_pair(given) else (given, None)
        if memory is not None and at.from_context != (False, True):
            raise LayerError("it reads from a memory that does not come from context= by way of layers alone")
        q, turns = queries(weights, x, at.positions[:, :1] + jnp.arange(x.shape[1]))
        if memory is None:
            mixed, state = mixing.decode(Inputs(q, *keys(weights, x, turns)), state, at)
        elif state is None:
            values, real = values_of(memory), mask_of(memory)
            k, v = keys(weights, values, turns_at(positions(values, real), q, rotary))
            mixed, state = mixing.read(Inputs(q, k, v), real, at)
        else:
            mixed = mixing.read_again(q, None, state, at)
        y = _project(weights["out"], merge_heads(mixed))
        return y if (real := mask_of(memory)) is None else masked(y, real.any(axis=1)), state

    bare = Layer(init, forward, backward, name="attention", plain=plain, products=products, decode=decode)
    return guarded(
        bare,
        takes=_sequence_and_memory,
        shapes=shapes,
        padding=attending,
        precision="fastest",
        needs=mixing.needs,
        independent="examples",
    )


def _project(weights: Weights, x: jax.Array) -> jax.Array:
    return dense.forward(weights, x, INFERENCE)[0]


def _sequence_and_memory(x: Tree) -> None:
    if isinstance(x, tuple | list) and len(x) != 2:
        raise LayerError(f"the input must be x, or the pair (x, memory), not {describe(x)}")
    for side in x if is_pair(x) else [x]:
        floats("batch", "time", "features")(side)
