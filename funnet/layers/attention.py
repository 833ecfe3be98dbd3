"""Multi-head attention, in three stages: projection, mixing and output. `kernels/attention.py` mixes."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core.arguments import require_flag, whole_number
from funnet.core.builtin import builtin
from funnet.core.errors import LayerError, describe
from funnet.core.functions import Backward
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode
from funnet.core.types import Cache, Tree, Weights
from funnet.guards.guarded import Shapes, guarded
from funnet.guards.inputs import floats, is_pair
from funnet.kernels.attention import Attended, AttentionMask, attend, attend_at_once, attend_back
from funnet.layers import dense
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS, draw_each, kernel_and_bias, require_options
from funnet.padding import rules
from funnet.padding.masks import Mask, masked, step_numbers


class _AttentionCache(NamedTuple):
    x: jax.Array
    memory: jax.Array | None
    """`None` if `x` reads from itself."""
    q: jax.Array
    k: jax.Array
    v: jax.Array
    visible: AttentionMask | None
    mixed: Attended


@builtin
def attention(
    heads: int,
    causal: bool = False,
    bias: bool = True,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """Let each step of `x (batch, time, features)` read from the others, or from `memory` in `(x, memory)`.

    Weights: `query`, `key`, `value` and `out`, each a `dense` to `features`. Each head takes its own
    block of w = features / heads columns. If `causal`, step t reads only from steps up to t. A step
    with nothing to read gives zeros.

        q, k, v = query(x) / √w, key(memory), value(memory)      p = softmax(q kᵀ)      y = out(p v)

    With `d` for the gradient of `p v`, the rules of a product and of softmax give

        dv = pᵀ d      dp = d vᵀ      ds = p × (dp − Σ p × dp)      dq = ds k      dk = dsᵀ q

    `p` is not kept. It is computed again, a block of queries at a time, so memory is linear in time.
    """
    heads = whole_number(heads, "attention's heads")
    require_flag(causal, "attention's causal")
    require_options("attention", bias, kernel_init=kernel_init, bias_init=bias_init)

    def projections(given: Tree) -> dict[str, Shapes]:
        x, memory = given if is_pair(given) else (given, given)
        if x.shape[-1] % heads:
            raise LayerError(f"heads ({heads}) must divide the features of the input, of shape {x.shape}")
        if x.shape[0] != memory.shape[0]:
            raise LayerError(f"x and memory must have one batch size, but are {describe((x, memory))}")
        sources = {"query": x, "key": memory, "value": memory, "out": x}
        return {at: kernel_and_bias((source.shape[-1], x.shape[-1]), bias) for at, source in sources.items()}

    def shapes(given: Tree) -> Shapes:
        return {f"{at}/{name}": own[name] for at, own in projections(given).items() for name in own}

    def init(key: jax.Array, given: Tree) -> Weights:
        x, memory = given if is_pair(given) else (given, given)
        each = zip(projections(given).items(), jax.random.split(key, 4), (x, memory, memory, x), strict=True)
        return {
            at: draw_each(key, own, source.dtype, kernel_init, bias_init) for (at, own), key, source in each
        }

    def forward(
        weights: Weights, given: Tree, mode: Mode, mix: Any = attend, **masks: Mask
    ) -> tuple[jax.Array, Cache]:
        x, memory = given if is_pair(given) else (given, None)
        q, k, v = _project(weights, x, x if memory is None else memory, heads)
        visible = visible_keys(x, memory, causal, **masks)
        mixed = mix(q, k, v, visible)
        return _output(weights, mixed.out), _AttentionCache(x, memory, q, k, v, visible, mixed)

    def plain(weights: Weights, given: Tree, mode: Mode, **masks: Mask) -> jax.Array:
        return forward(weights, given, mode, attend_at_once, **masks)[0]

    def backward(
        weights: Weights, cache: _AttentionCache, dy: jax.Array, dense_back: Backward = dense.backward
    ) -> tuple[Tree, Weights]:
        x, mixed = cache.x, cache.mixed
        memory = x if cache.memory is None else cache.memory
        dmixed, out_grads = _output_back(dense_back, weights, mixed.out, dy)
        dq, dk, dv = attend_back(cache.q, cache.k, cache.v, cache.visible, mixed.top, mixed.total, dmixed)
        dx, dmemory, grads = _project_back(dense_back, weights, x, memory, (dq, dk, dv))
        return dx + dmemory if cache.memory is None else (dx, dmemory), out_grads | grads

    products = products_of(partial(backward, dense_back=dense.products))
    bare = Layer(init, forward, backward, name="attention", plain=plain, products=products)
    return guarded(bare, takes=_sequence_and_memory, shapes=shapes, padding=rules.attending)


def _project(weights: Weights, x: jax.Array, memory: jax.Array, heads: int) -> tuple[jax.Array, ...]:
    """The queries, keys and values of every head."""
    q = split_heads(dense.forward(weights["query"], x, INFERENCE)[0], heads)
    k = split_heads(dense.forward(weights["key"], memory, INFERENCE)[0], heads)
    v = split_heads(dense.forward(weights["value"], memory, INFERENCE)[0], heads)
    return q * q.shape[-1] ** -0.5, k, v


def _project_back(
    dense_back: Backward, weights: Weights, x: jax.Array, memory: jax.Array, dqkv: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array, Weights]:
    """The gradients of `x`, of `memory`, which made both the keys and the values, and of the weights."""
    (dq, dk, dv), grads = dqkv, {}
    dx, grads["query"] = dense_back(weights["query"], x, merge_heads(dq * dq.shape[-1] ** -0.5))
    by_keys, grads["key"] = dense_back(weights["key"], memory, merge_heads(dk))
    by_values, grads["value"] = dense_back(weights["value"], memory, merge_heads(dv))
    return dx, by_keys + by_values, grads


def _output(weights: Weights, mixed: jax.Array) -> jax.Array:
    """What all the heads read, as one vector a step."""
    return dense.forward(weights["out"], merge_heads(mixed), INFERENCE)[0]


def _output_back(
    dense_back: Backward, weights: Weights, mixed: jax.Array, dy: jax.Array
) -> tuple[jax.Array, Weights]:
    dmerged, grads = dense_back(weights["out"], merge_heads(mixed), dy)
    return split_heads(dmerged, mixed.shape[1]), {"out": grads}


def products_of(backward: Backward) -> Backward:
    """A `backward` whose projections give their products, with those that read the memory marked so."""

    def products(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Tree]:
        dx, found = backward(weights, cache, dy)
        for at in "key", "value":
            found[at]["kernel"] = replace(found[at]["kernel"], along_memory=True)
        return dx, found

    return products


def split_heads(x: jax.Array, heads: int) -> jax.Array:
    """From `(batch, time, features)` to `(batch, heads, time, width)`."""
    return x.reshape(*x.shape[:2], heads, x.shape[-1] // heads).swapaxes(1, 2)


def merge_heads(x: jax.Array) -> jax.Array:
    batch, heads, time, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * width)


def visible_keys(
    x: jax.Array, memory: jax.Array | None, causal: bool, mask: Mask = None, memory_mask: Mask = None
) -> AttentionMask | None:
    """Steps go by their numbers in their sequence alone. A key on padding gets one past every limit."""
    if memory_mask is None and not causal:
        return None

    def numbers(values: jax.Array, real: Mask) -> jax.Array:
        return (
            jax.lax.broadcasted_iota(jnp.int32, values.shape[:2], 1) if real is None else step_numbers(real)
        )

    ordered = causal and (memory is None or memory_mask is None)
    memory = x if memory is None else memory
    most = x.shape[1] + memory.shape[1]
    limits = numbers(x, mask) if causal else jnp.full(x.shape[:2], most, jnp.int32)
    return AttentionMask(limits, masked(numbers(memory, memory_mask), memory_mask, most + 1), ordered)


def _sequence_and_memory(x: Tree) -> None:
    if isinstance(x, tuple | list) and len(x) != 2:
        raise LayerError(f"the input must be x, or the pair (x, memory), not {describe(x)}")
    for side in x if is_pair(x) else [x]:
        floats("batch", "time", "features")(side)
