"""Multi-head attention."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core.arguments import require_flag, whole_number
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, require_key
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.attention import Attended, AttentionMask, attend, attend_at_once, attend_back
from funnet.layers.dense import dense
from funnet.layers.shared import affine
from funnet.layers.shared.checks import require_weights
from funnet.layers.shared.masks import (
    SEQUENCE,
    Mask,
    float_values_of,
    padded,
    step_numbers,
    unpadded,
    unpadded_gradient,
    zeroed,
)


def attention(
    heads: int,
    causal: bool = False,
    bias: bool = True,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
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
    affine.require_options("attention", bias, kernel_init=kernel_init, bias_init=bias_init)

    def sources(x: Any, memory: Any) -> tuple[Layer, dict[str, Any]]:
        """The layer that all four projections are, and what each is applied to, or is shaped like it."""
        if x.shape[-1] % heads:
            raise LayerError(f"heads ({heads}) must divide the features of the input, of shape {x.shape}")
        if x.shape[0] != memory.shape[0]:
            raise LayerError(f"x and memory must have one batch size, but are {describe((x, memory))}")
        project = dense(x.shape[-1], bias, kernel_init=kernel_init, bias_init=bias_init)
        return project, {"query": x, "key": memory, "value": memory, "out": x}

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        project, inputs = sources(*(float_values_of(side, SEQUENCE) for side in _sides(x)))
        keys = jax.random.split(key, len(inputs))
        return {at: project.init(key, x) for (at, x), key in zip(inputs.items(), keys, strict=True)}

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], heads, x.shape[-1] // heads).swapaxes(1, 2)

    def run(weights: Weights, given: Tree, mix: Callable[..., Attended]) -> tuple[Tree, Cache]:
        (x, mask), (memory, visible) = (unpadded(side, SEQUENCE) for side in _sides(given))
        project, inputs = sources(x, memory.astype(x.dtype))
        needed = {f"{at}/kernel": (source.shape[-1], x.shape[-1]) for at, source in inputs.items()}
        require_weights(weights, needed | {f"{at}/bias": x.shape[-1:] for at in inputs if bias}, x)
        caches, qkv = {}, []
        for at in "query", "key", "value":
            projected, caches[at] = project.forward(weights[at], inputs[at], INFERENCE)
            qkv.append(split(projected))
        qkv[0] *= (x.shape[-1] // heads) ** -0.5
        sight = _sight(x, mask, memory, visible, causal, across=isinstance(given, tuple | list))
        attended = mix(*qkv, sight)
        y, caches["out"] = project.forward(weights["out"], _joined(attended.out.astype(x.dtype)), INFERENCE)
        reads = None if visible is None else visible.any(axis=1)
        return padded(zeroed(y, reads), mask), (
            caches,
            qkv,
            sight,
            attended[1:],
            mask,
            reads,
            ShapeTree.of(given),
        )

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        caches, qkv, sight, (top, total), mask, reads, given = cache
        x = given.leaves[0]
        project, grads, dinputs = dense(x.shape[-1], bias), {}, []
        dy = zeroed(unpadded_gradient(dy, mask, x.shape), reads)
        dmixed, grads["out"] = project.backward(weights["out"], caches["out"], dy)
        dq, dk, dv = attend_back(qkv[0], qkv[1], qkv[2], sight, top, total, split(dmixed))
        for at, d in ("query", dq * (x.shape[-1] // heads) ** -0.5), ("key", dk), ("value", dv):
            dinput, grads[at] = project.backward(weights[at], caches[at], _joined(d))
            dinputs.append(dinput)
        dx, dmemory = dinputs[0], dinputs[1] + dinputs[2]
        across = isinstance(given.tree, tuple | list)
        return given.gradient([dx, dmemory] if across else [dx + dmemory]), grads

    return Layer(
        init,
        lambda weights, x, mode: run(weights, x, attend),
        backward,
        name="attention",
        plain=lambda weights, x, mode: run(weights, x, attend_at_once)[0],
    )


def _sides(x: Tree) -> tuple[Tree, Tree]:
    if isinstance(x, tuple | list) and len(x) != 2:
        raise LayerError(f"the input must be x, or the pair (x, memory), not {describe(x)}")
    return (x[0], x[1]) if isinstance(x, tuple | list) else (x, x)


def _joined(x: jax.Array) -> jax.Array:
    batch, heads, time, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * width)


def _sight(
    x: jax.Array, mask: Mask, memory: jax.Array, visible: Mask, causal: bool, across: bool
) -> AttentionMask | None:
    """Steps go by their numbers in their sequence alone. A key on padding gets one past every limit."""
    if visible is None and not causal:
        return None

    def numbers(values: jax.Array, real: Mask) -> jax.Array:
        return (
            jax.lax.broadcasted_iota(jnp.int32, values.shape[:2], 1) if real is None else step_numbers(real)
        )

    most = x.shape[1] + memory.shape[1]
    limits = numbers(x, mask) if causal else jnp.full(x.shape[:2], most, jnp.int32)
    ordered = causal and (visible is None or not across)
    return AttentionMask(limits, zeroed(numbers(memory, visible), visible, most + 1), ordered)
