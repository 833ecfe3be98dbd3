"""A network for generating: without what only training needs, and reading earlier steps from a `Past`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from funnet.adapters.lora import merged_bases, with_wide_tables
from funnet.analysis.editing import parted
from funnet.combinators.recurrence import recurrence
from funnet.combinators.wrappers import wrapper
from funnet.core import Cache, Layer, Mode, Tree, Weights
from funnet.core.builtin import marked, unedited
from funnet.core.chain import connect
from funnet.core.gradients import wide
from funnet.core.paths import replaced
from funnet.generation.past import Appended, Past
from funnet.guards.sliding import sizes
from funnet.layers.activations import identity
from funnet.layers.attention import rotated, shared, turns_at
from funnet.layers.convolution import conv1d
from funnet.layers.dense import dense
from funnet.layers.recurrent import gru, lstm, rnn
from funnet.ops.attention import attention_step, merge_heads, mix, split_heads
from funnet.ops.dense import times_transposed
from funnet.ops.origins import as_block, noting_blocks
from funnet.ops.rows import take_rows
from funnet.ops.xla_attention import AttentionMask
from funnet.padding.padded import Padded, masked


def simplified_weights(net: Layer, weights: Weights) -> Weights:
    """The weights of `simplified(net)`, in which any adapters are merged."""
    merged = {path: {"base": base} for path, base in merged_bases(net, weights).items()}
    return with_wide_tables(replaced(weights, merged)) if merged else weights


def simplified(layer: Layer) -> Layer:
    """`layer`, without its rules, taps, penalties and adapters."""
    if (inside := layer._inside) is not None:
        has_state = layer.init is not inside.layer.init  # Only a rule's state changes what `init` makes.
        return _past_rule_state(simplified(inside.layer)) if has_state else simplified(inside.layer)
    parts = {at: simplified(part) for at, part in layer.parts.items()}
    match unedited(layer):
        case "automatic":
            return simplified(layer.settings["net"])
        case "frozen" | "recompute":
            return parts[""]
        case "lora":
            return connect(base=parts["base"])
        case "penalty":
            return identity()
    return layer if layer.rebuild is None or parts == layer.parts else layer.rebuild(parts)


def _past_rule_state(layer: Layer) -> Layer:
    """`layer`, for weights that hold a rule's state too."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        return layer(parted(weights)[0], x, mode), ()

    return marked(
        wrapper(layer.name, layer, _past_rule_state, layer.init, forward, layer.backward), "rule", {}
    )


RECURRENT: dict[str | None, Callable[..., Layer]] = {
    "rnn": rnn,
    "lstm": lstm,
    "gru": gru,
    "recurrence": recurrence,
}
_CHAINS = "connect", "native connect"


def stepping(layer: Layer, past: Past, is_last: bool = False) -> Layer:
    """`layer`, for one pass. It has no backward. If it `is_last`, it need give only its last step."""
    kind, settings = unedited(layer), layer.settings

    def of(function: Callable[[Weights, Tree], Tree]) -> Layer:
        return Layer(layer.init, lambda weights, x, mode: (function(weights, x), ()), layer.backward)

    def needed(x: jax.Array) -> jax.Array:
        return x[:, -1] if is_last and x.ndim == 3 else x

    if kind in RECURRENT:
        return of(partial(_carrying, RECURRENT[kind](**settings | {"carry": True}), past))  # type: ignore[operator]
    last = [*layer.parts][-1] if is_last and kind in _CHAINS and layer.parts else None
    parts = {at: stepping(part, past, at == last) for at, part in layer.parts.items()}
    match kind:
        case "dense" if is_last:
            return of(lambda weights, x: layer(weights, needed(x)))
        case "attention":
            return of(partial(_attending, settings, past))
        case "position_embedding":
            return of(partial(_positioned, past))
        case "conv1d":
            return of(partial(_sliding, layer, past))
        case "repeat":
            return of(partial(_scanned, parts[""], settings["times"], past))
        case "reversible":
            return of(partial(_reversible, parts["f"], parts["g"], settings["times"], past))
        case "tied":
            chain = connect(embedding=parts["embedding"], body=parts["body"])
            return of(lambda weights, x: _scores(weights["embedding"]["table"], needed(chain(weights, x))))
    return layer if layer.rebuild is None or parts == layer.parts else layer.rebuild(parts)


def _carrying(layer: Layer, past: Past, weights: Weights, x: jax.Array) -> jax.Array:
    """A recurrent layer, which remembers its state."""
    given = Padded(x, past.positions(x.shape[1]) >= 0) if past.is_prompt else x
    y, state = layer(weights, (given, past.recall()))
    past.remember(state)
    return y.values if past.is_prompt else y


def _positioned(past: Past, weights: Weights, x: jax.Array) -> jax.Array:
    return x + take_rows(weights["table"], jnp.maximum(past.positions(x.shape[1]), 0)).astype(x.dtype)


def _sliding(layer: Layer, past: Past, weights: Weights, x: jax.Array) -> jax.Array:
    """A causal convolution, which remembers the inputs that its window can still reach."""
    earlier, steps = past.recall(), x.shape[1]
    if past.is_prompt:
        earlier = jnp.zeros((x.shape[0], reach_of(layer), x.shape[2]), x.dtype)
    x = jnp.concatenate([earlier, masked(x, past.positions(steps) >= 0)], axis=1)
    past.remember(x[:, steps:])
    return conv1d(**{**layer.settings, "padding": "valid"})(weights, x)


def reach_of(convolution: Layer) -> int:
    """How many steps a `conv1d`'s window spans, other than its last."""
    [size], [dilation] = (sizes(convolution.settings[name], 1, name) for name in ("window", "dilation"))
    return (size - 1) * dilation


def _scanned(block: Callable[..., Tree], times: int, past: Past, weights: Weights, x: Tree) -> Tree:
    """A stack of blocks, whose entries in the memory are stacked as their weights are."""
    stacks = weights, past.recall()

    def step(x: Tree, each: Tree) -> tuple[Tree, list[Tree]]:
        (weights, memory), number = each
        with noting_blocks((weights, memory), stacks, number):
            return past.inside(memory, lambda: block(weights, x))

    y, entries = jax.lax.scan(step, x, (stacks, jnp.arange(times, dtype=jnp.int32)))
    past.remember(entries)
    return y


def _reversible(f: Layer, g: Layer, times: int, past: Past, weights: Weights, x: jax.Array) -> jax.Array:
    def block(weights: Weights, halves: jax.Array) -> jax.Array:
        a, b = jnp.split(halves, 2, axis=-1)
        a += f(weights["f"], b.astype(x.dtype))
        return jnp.concatenate([a, b + g(weights["g"], a.astype(x.dtype))], axis=-1)

    return _scanned(block, times, past, weights, x.astype(wide(x.dtype))).astype(x.dtype)


def _scores(table: jax.Array, hidden: jax.Array) -> jax.Array:
    """`hidden @ tableᵀ`, which is also a dense layer's `dx`."""
    return times_transposed(hidden, table.astype(hidden.dtype)).astype(hidden.dtype)


def _attending(settings: Mapping[str, Any], past: Past, weights: Weights, x: jax.Array) -> jax.Array:
    """Causal attention, which remembers its keys and values as `(batch, kv_heads, columns, width)`."""
    heads, base, positions = settings["heads"], settings["rotary"], past.positions(x.shape[1])
    kv_heads = settings["kv_heads"] or heads
    x = masked(x, positions >= 0)
    q = split_heads(_projected(weights["query"], x), heads)
    k = split_heads(_projected(weights["key"], x), kv_heads)
    v = split_heads(_projected(weights["value"], x), kv_heads)
    earlier, turns = past.recall(), turns_at(positions, q, base)
    q, k = rotated(q, turns), rotated(k, turns)
    if past.is_prompt:
        visible = AttentionMask(positions, jnp.where(positions >= 0, positions, x.shape[1]), ordered=True)
        mixed, _ = mix(q, shared(k, heads), shared(v, heads), visible, None)
    else:
        keys, values = (as_block(each.values) for each in earlier)
        where = keys.number, past.first, jnp.int32(past.start)
        mixed = attention_step(q[:, 0], k[:, 0], v[:, 0], keys.stack, values.stack, *where)[:, None]
    past.remember((Appended(k.swapaxes(1, 2)), Appended(v.swapaxes(1, 2))))
    return _projected(weights["out"], merge_heads(mixed))


def _projected(weights: Weights, x: jax.Array) -> jax.Array:
    return dense(weights["kernel"].shape[-1], bias="bias" in weights)(weights, x)
