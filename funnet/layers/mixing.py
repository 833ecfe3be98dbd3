"""The formula that both attention layers share, on arrays of the shape `(batch, time, heads, width)`."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Cache, Cursor, LayerError, Mode, Tree, Weights
from funnet.core.decoding import Appended, Held
from funnet.core.state import Static
from funnet.layers.dropout import needs_a_key, share_kept
from funnet.ops.attention import attention_step, mix, mix_back
from funnet.ops.xla_attention import AttentionMask, DroppedScores
from funnet.utils.arguments import positive_number, require_flag, whole_number
from funnet.utils.gradients import unbroadcast, wide
from funnet.utils.padded import Mask, masked, step_numbers

_FAR = 2**29  # No sequence is this long.


class Inputs(NamedTuple):
    """The keys and values may have fewer heads than the queries. A bias broadcasts to the scores."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None = None


class _MixingCache(NamedTuple):
    inner: Cache
    kv_heads: Static[int]
    bias_shape: Static[Any]


@dataclass(frozen=True)
class Mixing:
    """`softmax(scale × q kᵀ + bias) v`, over the keys that a query sees. Dropout leaves the share `keep`."""

    causal: bool
    window: int | None
    scale: float | None
    keep: float

    @classmethod
    def checked(cls, layer: str, causal: bool, window: Any, scale: Any, dropout: float) -> Self:
        """From a layer's arguments."""
        require_flag(causal, f"{layer}'s causal")
        window = None if window is None else min(whole_number(window, f"{layer}'s window"), _FAR // 2)
        scale = None if scale is None else positive_number(scale, f"{layer}'s scale")
        return cls(causal, window, scale, share_kept(dropout, f"{layer}'s dropout"))

    def needs(self, weights: Weights, mode: Mode) -> None:
        """Refuse a mode that dropout cannot draw from."""
        if self.keep < 1:
            needs_a_key(self.keep, weights, mode)

    def forward(self, x: Inputs, mode: Mode, mask: Mask, key_mask: Mask) -> tuple[jax.Array, _MixingCache]:
        (q, k, v, bias), heads = x, x.q.shape[2]
        is_ordered = self.causal and (key_mask is None or key_mask is mask)
        is_masked = self.causal or self.window or key_mask is not None
        visible = self._visible(positions(q, mask), _numbers(k, key_mask), is_ordered) if is_masked else None
        dropped = (
            DroppedScores.drawn(mode.key, q.shape, self.keep) if self.keep < 1 and mode.training else None
        )
        spread = None if bias is None else _with_four_axes(bias, keys=k.shape[1])
        y, cache = mix(self._scaled(q), shared(k, heads), shared(v, heads), spread, visible, dropped)
        return y, _MixingCache(cache, Static(k.shape[2]), Static(None if bias is None else bias.shape))

    def backward(self, cache: _MixingCache, dy: jax.Array) -> Inputs:
        (dq, dk, dv, dbias), kv_heads = mix_back(cache.inner, dy), cache.kv_heads.value
        dbias = None if dbias is None else unbroadcast(dbias, cache.bias_shape.value)
        return Inputs(self._scaled(dq), shared_back(dk, kv_heads), shared_back(dv, kv_heads), dbias)

    def plain(self, x: Inputs, mode: Mode, mask: Mask, key_mask: Mask) -> jax.Array:
        """The definition, with the whole `(time, time)` array. Only the dropout's draw is the forward's."""
        q, k, v = (each.astype(wide(each.dtype)).repeat(x.q.shape[2] // each.shape[2], 2) for each in x[:3])
        scores = jnp.einsum("nqhw,nkhw->nhqk", q, k) * (self.scale or q.shape[-1] ** -0.5)
        scores = scores if x.bias is None else scores + x.bias
        distances = positions(q, mask)[:, None, :, None] - positions(k, key_mask)[:, None, None]
        is_seen = ~jnp.isneginf(scores) & (True if key_mask is None else key_mask[:, None, None])
        is_seen &= (distances >= 0) | (not self.causal)
        is_seen &= abs(distances) < (self.window or _FAR)
        p = jax.nn.softmax(jnp.where(is_seen, scores, np.finfo(scores.dtype).min)) * is_seen
        if self.keep < 1 and mode.training:
            p = DroppedScores.drawn(mode.key, q.shape, self.keep).applied(p)
        return jnp.einsum("nhqk,nkhw->nqhw", p, v)

    def decode(self, x: Inputs, kv_cache: Tree, at: Cursor) -> tuple[jax.Array, Tree]:
        """Self-attention. The KV cache has the keys and the values, as `(batch, kv_heads, rows, width)`."""
        if not self.causal:
            raise LayerError("each step reads from later ones too; use causal=True")
        if not x.q.shape[1] == x.k.shape[1] == at.positions.shape[1]:
            raise LayerError(
                "its queries and keys are not one for each of the ids. A context cannot be joined to the ids "
                "along time, and cross-attention must get it by way of layers"
            )
        q, k, v = (masked(each, at.mask) for each in x[:3])
        new = tuple(Appended(each.swapaxes(1, 2), self.window) for each in (k, v))
        if kv_cache is None:
            return self.forward(Inputs(q, k, v, x.bias), INFERENCE, real := at.mask, real)[0], new
        (keys, values), first = (each.values for each in kv_cache), at.column - at.positions[:, 0]
        rows, bias = keys.shape[2], None
        if x.bias is not None or self.window is not None:
            # The column that each row of the cache now holds, and then the step's own.
            columns = jnp.append(at.column - 1 - (at.column - 1 - jnp.arange(rows)) % rows, at.column)
            is_seen = (columns >= first[:, None]) & (at.column - columns < (self.window or _FAR))
            own = 0 if x.bias is None else _for_every_column(x.bias, at)[:, :, 0, columns]
            bias = jnp.where(is_seen[:, None], own, -jnp.inf)
        in_use = jnp.where(at.column <= rows, first, 0), jnp.minimum(at.column, rows)
        return self._step(q, k[:, 0], v[:, 0], keys, values, *in_use, bias), new

    def read(self, x: Inputs, key_mask: Mask, at: Cursor) -> tuple[jax.Array, Held]:
        """The prompt's pass of cross-attention, and the memory for `read_again`."""
        q, k, v = masked(x.q, at.mask), masked(x.k, key_mask), masked(x.v, key_mask)
        y, _ = self.forward(Inputs(q, k, v, x.bias), INFERENCE, at.mask, key_mask)
        return y, Held((k.swapaxes(1, 2), v.swapaxes(1, 2), _numbers(k, key_mask)))

    def read_again(self, q: jax.Array, bias: jax.Array | None, memory: Held, at: Cursor) -> jax.Array:
        """One later step of cross-attention. It has no key of its own, so the bias hides a blank one."""
        keys, values, numbers = memory.values
        is_seen = self._visible(at.positions, numbers, is_ordered=False).is_seen()
        bias = jnp.where(is_seen, 0 if bias is None else _with_four_axes(bias)[:, :, 0], -jnp.inf)
        bias = jnp.pad(bias, ((0, 0), (0, 0), (0, 1)), constant_values=-jnp.inf)
        blank = jnp.zeros((*keys.shape[:2], keys.shape[3]), keys.dtype)
        return self._step(q, blank, blank, keys, values, jnp.zeros(len(q), int), keys.shape[2], bias)

    def _step(self, q: jax.Array, *others: Any) -> jax.Array:
        *arrays, first, stop, bias = others
        if bias is not None:
            bias = jnp.broadcast_to(bias, (len(q), q.shape[2], bias.shape[2])).astype(wide(q.dtype))
        arguments = self._scaled(q)[:, 0], *arrays, jnp.int32(first), jnp.int32(stop), bias
        return attention_step(*arguments, biased=bias is not None)[:, None]

    def _scaled(self, q: jax.Array) -> jax.Array:
        """The operations divide by √width themselves."""
        return q if self.scale is None else q * (self.scale * q.shape[-1] ** 0.5)

    def _visible(self, queries: jax.Array, keys: jax.Array, is_ordered: bool) -> AttentionMask:
        """From the positions of the queries, and the numbers of the keys."""
        ahead = 0 if self.causal else _FAR if self.window is None else self.window - 1
        return AttentionMask(queries + ahead, keys, is_ordered, self.window and self.window + ahead)


def positions(x: jax.Array, mask: Mask) -> jax.Array:
    """The number that each step has in its sequence alone."""
    return jax.lax.broadcasted_iota(jnp.int32, x.shape[:2], 1) if mask is None else step_numbers(mask)


def _numbers(k: jax.Array, mask: Mask) -> jax.Array:
    """The positions of the keys. One on padding is put beyond every query's reach."""
    return masked(positions(k, mask), mask, 2 * _FAR)


def _with_four_axes(bias: jax.Array, keys: int = 1) -> jax.Array:
    """`bias` with all the scores' axes, and with at least this many keys on the last."""
    return jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, (1, 1, 1, keys)))


def _for_every_column(bias: jax.Array, at: Cursor) -> jax.Array:
    bias = _with_four_axes(bias)
    if bias.shape[3] != at.key_positions.shape[1]:
        raise LayerError(
            "its bias must have a value for each of the earlier steps too; give the layer that makes it a "
            "decode, which computes it from at.positions and at.key_positions"
        )
    return bias


def shared(x: jax.Array, heads: int) -> jax.Array:
    """Keys or values, with each head copied for all the neighbouring query heads that read it."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def shared_back(dy: jax.Array, kv_heads: int) -> jax.Array:
    """The gradient of `shared`: each head gets the sum over its copies."""
    batch, time, heads, width = dy.shape
    return (
        dy if heads == kv_heads else dy.reshape(batch, time, kv_heads, heads // kv_heads, width).sum(axis=3)
    )
