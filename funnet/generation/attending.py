"""Causal attention with a cache of keys and values, which are kept as `(batch, kv_heads, columns, width)`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.types import Weights
from funnet.cpu import attention as on_kernels
from funnet.cpu.barrier import barrier
from funnet.cpu.library import choice
from funnet.cpu.next_step import attention_step
from funnet.cpu.rewrite import native
from funnet.cpu.swapping import suit_the_kernels
from funnet.generation.past import Appended, Past
from funnet.kernels.attention import AttentionMask, mix
from funnet.kernels.origins import as_block
from funnet.layers.dense import dense
from funnet.layers.heads import merge_heads, rotated, shared, split_heads, turns_at
from funnet.padding.masks import masked


def attend(settings: Mapping[str, Any], past: Past, weights: Weights, x: jax.Array) -> jax.Array:
    """The output of an `attention` with these settings."""
    heads, base, positions = settings["heads"], settings["rotary"], past.positions(x.shape[1])
    kv_heads = settings["kv_heads"] or heads
    x = masked(x, positions >= 0)
    q = split_heads(_projected(weights["query"], x), heads)
    k = split_heads(_projected(weights["key"], x), kv_heads)
    v = split_heads(_projected(weights["value"], x), kv_heads)
    earlier, is_native = past.recall(), suit_the_kernels((), q) and choice().instruction_set is not None
    turns = turns_at(positions, q, base, barrier if is_native else jax.lax.optimization_barrier)
    q, k = rotated(q, turns), rotated(k, turns)
    if past.is_prompt:
        visible = AttentionMask(positions, jnp.where(positions >= 0, positions, x.shape[1]), ordered=True)
        mixed, _ = (on_kernels.mix if is_native else mix)(
            q, shared(k, heads), shared(v, heads), visible, None
        )
    else:
        keys, values = (as_block(each.values) for each in earlier)
        step = attention_step if is_native else attention_step.__wrapped__  # type: ignore[attr-defined]
        where = keys.number, past.first, jnp.int32(past.start)
        mixed = step(q[:, 0], k[:, 0], v[:, 0], keys.stack, values.stack, *where)[:, None]
    past.remember((Appended(k.swapaxes(1, 2)), Appended(v.swapaxes(1, 2))))
    return _projected(weights["out"], merge_heads(mixed))


def _projected(weights: Weights, x: jax.Array) -> jax.Array:
    return native(dense(weights["kernel"].shape[-1], bias="bias" in weights))(weights, x)
