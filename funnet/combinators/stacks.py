"""Many copies of a block, scanned over stacked weights, so that the block is compiled once."""

from typing import Any

import jax
import jax.numpy as jnp

from funnet.combinators.wrappers import wrapper
from funnet.core.calls import call, checked_backward, input_like, output_like, run_forward
from funnet.core.errors import LayerError, describe, whole_number
from funnet.core.gradients import Like, as_gradient
from funnet.core.layer import Layer
from funnet.core.locate import locating
from funnet.core.mode import Mode, require_key, require_mode, stacked
from funnet.core.padded import Padded
from funnet.core.parts import Parts
from funnet.core.paths import shapes_by_path
from funnet.core.state import Kept, offered
from funnet.core.types import Cache, Tree, Weights
from funnet.layers.aligning import realigned
from funnet.layers.common import wide
from funnet.layers.padding import (
    Mask,
    float_values_of,
    padded,
    padded_gradient,
    unpadded,
    unpadded_gradient,
)

_AXES = ("batch", "...", "features")
_WIDTH, _HALVES = "change the width before the stack", "f and g each read and write half of the features"


def repeat(layer: Layer, times: int) -> Layer:
    """`layer`, `times` over, each with weights of its own. They are stacked on a new first axis.

    The layer must keep its input's shape. The backward pass is a chain's, as a scan in reverse.
    """
    times = whole_number(times, "repeat's times")

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        return _stacked_init(layer, times, key, input_like(x), _WIDTH)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        _require_stacked(weights, times, mode)

        def step(x: Tree, each: Tree) -> tuple[Tree, Cache]:
            y, cache = run_forward(layer, each[0], x, each[1])
            _require_same(x, y, _WIDTH)
            return y, cache

        y, caches = jax.lax.scan(step, x, (weights, stacked(mode, times)), times)
        return y, Kept(offered(weights, caches), (caches, Like.of(x)))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        caches, x = kept.rest

        def step(dy: Tree, each: Tree) -> tuple[Tree, Weights]:
            return checked_backward(layer, each[0], each[1], dy, x)

        return jax.lax.scan(step, as_gradient(dy, x.tree), (weights, caches), times, reverse=True)

    return wrapper("repeat", layer, forward, backward, lambda layer: repeat(layer, times), init)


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
        return {at: _stacked_init(layer, times, key, half, _HALVES) for (at, layer), key in keys}

    def change(at: str, weights: Weights, half: jax.Array, mask: Mask, dtype: Any, mode: Mode) -> Tree:
        """What one layer adds to the other half, its cache, and its output's shape and mask."""
        x = padded(half.astype(dtype), mask)
        y, cache = run_forward(parts.layers[at], weights[at], x, mode.split(2)[at == "g"])
        _require_same(x, y, _HALVES)
        y, own = unpadded(y)
        return realigned(y, own, mask).astype(half.dtype), cache, (Like.of(x), own)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        parts.require_weights(weights)
        _require_stacked(weights, times, mode)
        x, mask = unpadded(x, _AXES)

        def block(halves: Tree, each: Tree) -> tuple[Tree, Tree]:
            (a, b), (weights, mode), caches = halves, each, {}
            by_f, caches["f"], _ = change("f", weights, b, mask, x.dtype, mode)
            by_g, caches["g"], _ = change("g", weights, a := a + by_f, mask, x.dtype, mode)
            return [a, b + by_g], offered(weights, caches)

        halves = jnp.split(x.astype(wide(x.dtype)), [_half(x)], axis=-1)
        halves, offers = jax.lax.scan(block, list(halves), (weights, stacked(mode, times)), times)
        y = jnp.concatenate(halves, axis=-1).astype(x.dtype)
        return padded(y, mask), Kept(offers, (halves, mask, mode, Like.of(x)))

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


def _stacked_init(layer: Layer, times: int, key: jax.Array, x: Tree, advice: str) -> Weights:
    def one(key: jax.Array) -> Weights:
        weights = call(layer, "init", key, x)
        _require_same(x, output_like(layer, weights, x), advice)
        return weights

    return jax.vmap(one)(jax.random.split(key, times))


def _require_stacked(weights: Weights, times: int, mode: Mode) -> None:
    require_mode(mode)
    for path, shape in shapes_by_path(weights).items():
        if shape[:1] != (times,):
            raise LayerError(
                f"every weight must be a stack of {times} on its first axis, but {path} has shape {shape}; "
                "pass the weights that this network's init made"
            )


def _require_same(x: Tree, y: Tree, advice: str) -> None:
    if Like.of(x) != Like.of(y):
        raise LayerError(
            f"a layer in a stack must keep its input's shape and dtype, but turns {describe(x)} into "
            f"{describe(y)}; {advice}"
        )


def _half(x: Any) -> int:
    if x.shape[-1] % 2:
        raise LayerError(
            f"the features are cut in half, so they must be even, but the input has shape {x.shape}"
        )
    return x.shape[-1] // 2
