"""A stack whose blocks can be undone, so that its memory does not grow with its depth."""

from typing import Any

import jax
import jax.numpy as jnp

from funnet.combinators.stacks import require_same, require_stacked, stacked_init
from funnet.core.arguments import whole_number
from funnet.core.calls import checked_backward, input_like, run_forward
from funnet.core.errors import LayerError
from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer
from funnet.core.locate import locating
from funnet.core.mode import Mode, require_key, stacked
from funnet.core.padded import Padded
from funnet.core.parts import Parts
from funnet.core.state import Kept, offered
from funnet.core.types import Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.aligning import realigned
from funnet.layers.shared.masks import (
    Mask,
    float_values_of,
    padded,
    padded_gradient,
    unpadded,
    unpadded_gradient,
)

_AXES = ("batch", "...", "features")
_HALVES = "f and g each read and write half of the features"


def reversible(f: Layer, g: Layer, times: int) -> Layer:
    """A stack of `times` blocks that keeps no activations but its output.

    Weights: `f` and `g`, each stacked as in `repeat`. The features are cut into halves `a` and `b`,
    whose shape both layers must keep. Each block can be undone:

        forward:  a += f(b)    b += g(a)            back:  b −= g(a)    a −= f(b)

    Undoing a line runs its layer again, which makes the cache for that layer's backward. Its `dx`
    is added to the gradient of the half that it read. The halves are float32 or wider in between,
    and are rebuilt up to that rounding.
    """
    times = whole_number(times, "reversible's times")
    parts = Parts.of("reversible", (), {"f": f, "g": g})

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        values = float_values_of(x := input_like(x), _AXES)
        half: Tree = jax.ShapeDtypeStruct((*values.shape[:-1], _half(values)), values.dtype)
        half = Padded(half, x.mask) if isinstance(x, Padded) else half
        keys = zip(parts.layers.items(), jax.random.split(key), strict=True)
        return {at: stacked_init(layer, times, key, half, _HALVES) for (at, layer), key in keys}

    def change(at: str, weights: Weights, half: jax.Array, mask: Mask, dtype: Any, mode: Mode) -> Tree:
        """What one layer adds to the other half, its cache, and its output's shape and mask."""
        x = padded(half.astype(dtype), mask)
        y, cache = run_forward(parts.layers[at], weights[at], x, mode.split(2)[at == "g"])
        require_same(x, y, _HALVES)
        y, own = unpadded(y)
        return realigned(y, own, mask).astype(half.dtype), cache, (ShapeTree.of(x), own)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        parts.require_weights(weights)
        require_stacked(weights, times, mode)
        x, mask = unpadded(x, _AXES)

        def block(halves: Tree, each: Tree) -> tuple[Tree, Tree]:
            (a, b), (weights, mode), caches = halves, each, {}
            by_f, caches["f"], _ = change("f", weights, b, mask, x.dtype, mode)
            by_g, caches["g"], _ = change("g", weights, a := a + by_f, mask, x.dtype, mode)
            return [a, b + by_g], offered(weights, caches)

        halves = jnp.split(x.astype(wide(x.dtype)), [_half(x)], axis=-1)
        halves, offers = jax.lax.scan(block, list(halves), (weights, stacked(mode, times)), times)
        y = jnp.concatenate(halves, axis=-1).astype(x.dtype)
        return padded(y, mask), Kept(offers, (halves, mask, mode, ShapeTree.of(x)))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        halves, mask, mode, like = kept.rest
        x = like.tree

        def undo(at: str, weights: Weights, mode: Mode, read: Tree, written: Tree) -> Tree:
            """Take back `written += layer(read)`. Each half comes and goes as (value, gradient)."""
            y, cache, (half, own) = change(at, weights, read[0], mask, x.dtype, mode)
            dy = half.gradient([realigned(written[1], mask, own)])
            dx, grads = checked_backward(parts.layers[at], weights[at], cache, dy, half, at)
            return (read[0], read[1] + unpadded_gradient(dx, mask)), (written[0] - y, written[1]), grads

        def block(halves: Tree, each: Tree) -> tuple[Tree, Weights]:
            (a, b), (weights, mode), grads = halves, each, {}
            a, b, grads["g"] = undo("g", weights, mode, a, b)
            b, a, grads["f"] = undo("f", weights, mode, b, a)
            return (a, b), grads

        dhalves = jnp.split(unpadded_gradient(dy, mask, x.shape, wide(x.dtype)), 2, axis=-1)
        last, each = tuple(zip(halves, dhalves, strict=True)), (weights, stacked(mode, times))
        ((_, da), (_, db)), grads = jax.lax.scan(block, last, each, times, reverse=True)
        return padded_gradient(jnp.concatenate([da, db], axis=-1).astype(x.dtype), mask), grads

    rebuild = parts.rebuilder(lambda f, g: reversible(f, g, times))
    return locating(Layer(init, forward, backward, name="reversible", parts=parts.layers, rebuild=rebuild))


def _half(x: Any) -> int:
    if x.shape[-1] % 2:
        raise LayerError(
            f"the features are cut in half, so they must be even, but the input has shape {x.shape}"
        )
    return x.shape[-1] // 2
