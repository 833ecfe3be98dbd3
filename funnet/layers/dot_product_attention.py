"""Attention without its projections, as a part from which to build other kinds."""

from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import (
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
    no_weights,
)
from funnet.layers.mixing import Inputs, Mixing
from funnet.utils.padded import Mask, mask_of, without_masks
from funnet.validation.guarded import guarded
from funnet.validation.inputs import floats, is_array
from funnet.validation.padding import keys_and_values, querying


@builtin
@formula(
    "p = softmax(scale * q @ k.T + bias)  # For each head.; y = p @ v",
    "dp = dy @ v.T; ds = p * (dp - sum(dp * p)); "
    "dq, dk, dv = scale * ds @ k, scale * ds.T @ q, p.T @ dy; dbias = ds",
)
def dot_product_attention(
    *, causal: bool = False, window: int | None = None, scale: float | None = None, dropout: float = 0.0
) -> Layer:
    """Scaled dot-product attention, without weights, on `(q, k, v)` or `(q, k, v, bias)`.

    The queries, keys and values are each `(batch, time, heads, width)`, and may be `Padded`. The keys and
    values may have another length, and a number of heads that divides the queries'. The bias broadcasts to
    `(batch, heads, queries, keys)`, padding included, and −∞ in it hides a key. The output is shaped like
    `q`, and a query that sees no key gives zeros. For each head,

        p = softmax(scale × q kᵀ + bias)        y = p v

    The rules of a product and of softmax give

        dv = pᵀ dy        dp = dy vᵀ        dbias = ds = p × (dp − Σ p × dp)
        dq = scale × ds k        dk = scale × dsᵀ q

    The backward pass computes `p` again, a block of queries at a time, as FlashAttention does.

    Args:
        causal: If true, step t attends only to the steps up to and including t.
        window: A sliding window: a step attends only to those that are fewer than this many steps away. With
            `causal`, those are itself and the `window - 1` before it.
        scale: The factor of the scores. By default it is `1 / √width`.
        dropout: The share of the attention weights `p` that are dropped in training.
    """
    mixing = Mixing.checked("dot_product_attention", causal, window, scale, dropout)

    def forward(
        weights: Weights, x: Tree, mode: Mode, mask: Mask = None, key_mask: Mask = None
    ) -> tuple[jax.Array, Cache]:
        return mixing.forward(Inputs(*x), mode, mask, key_mask)

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        dx = mixing.backward(cache, dy)
        return dx[:3] if dx.bias is None else tuple(dx), ()

    def plain(weights: Weights, x: Tree, mode: Mode, mask: Mask = None, key_mask: Mask = None) -> jax.Array:
        return mixing.plain(Inputs(*x), mode, mask, key_mask)

    def decode(weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[jax.Array, Tree]:
        _require_heads(x if state is None else x[:3])  # A later step's bias covers the earlier keys too.
        if not any(at.from_context[:3]):
            return mixing.decode(Inputs(*x), state, at)
        if at.from_context[:3] != (False, True, True):
            raise LayerError("its queries must come from the steps, and its keys and values from one source")
        (k_steps, v_steps), key_mask = keys_and_values(mask_of(x[1]), mask_of(x[2]))
        given = Inputs(x[0], k_steps.inward(x[1]), v_steps.inward(x[2]), *x[3:])
        if state is None:
            return mixing.read(given, key_mask, at)
        return mixing.read_again(given.q, given.bias, state, at), state

    bare = Layer(no_weights, forward, backward, name="dot_product_attention", plain=plain, decode=decode)
    options: dict[str, Any] = dict(precision="fastest", needs=mixing.needs, independent="examples")
    return guarded(bare, takes=_require_heads, padding=querying, **options)


def _require_heads(x: Tree) -> None:
    if not (isinstance(x, tuple | list) and len(x) in (3, 4)):
        raise LayerError(f"the input must be (q, k, v) or (q, k, v, bias), not {describe(x)}")
    for each in x[:3]:
        floats("batch", "time", "heads", "width")(each)
    q, k, v = (each.shape for each in without_masks(x[:3]))
    if k != v or (q[0], q[3]) != (k[0], k[3]) or not k[2] or q[2] % k[2]:
        raise LayerError(
            "k and v must have one shape, with the batch size and width of q, and a number of heads that "
            f"divides q's, but q, k and v have the shapes {q}, {k} and {v}"
        )
    for bias in x[3:]:
        if not (is_array(bias) and jnp.issubdtype(bias.dtype, jnp.floating)):
            raise LayerError("the bias must be a plain array of floats; for a mask, use where(mask, 0, -inf)")
        scores = q[0], q[2], q[1], k[1]
        if len(bias.shape) > 4 or any(
            n not in (1, m) for n, m in zip(bias.shape[::-1], scores[::-1], strict=False)
        ):
            raise LayerError(
                f"the bias has the shape {bias.shape}, which does not broadcast to "
                f"(batch, heads, queries, keys) = {scores}"
            )
