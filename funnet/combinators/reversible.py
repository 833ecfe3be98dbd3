"""A stack whose blocks can be undone, so that its memory does not grow with its depth."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.combinators.stacks import same_as_input, stack_of, stacked_init
from funnet.core.arguments import whole_number
from funnet.core.builtin import builtin
from funnet.core.calls import Part
from funnet.core.combinator import Parts, Rebuild, combinator
from funnet.core.control import scan
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode, stacked
from funnet.core.notes import Note, notes_in, with_notes
from funnet.core.state import Kept, Wrapped, find_next_values, record
from funnet.core.types import Tree, Weights
from funnet.guards.guarded import guarded
from funnet.guards.inputs import floats
from funnet.kernels.precision import wide
from funnet.padding import rules
from funnet.padding.masks import Mask, masked, moved
from funnet.padding.padded import is_padded, mask_of, values_of, with_padding

_HALVES = "f and g each read and write half of the features"


class _ReversibleCache(NamedTuple):
    """The two halves of the output, before they were rounded to the input's dtype."""

    a: jax.Array
    b: jax.Array
    mask: Mask
    mode: Mode
    notes: dict[str, list[Note]]


@builtin
def reversible(f: Layer, g: Layer, times: int) -> Layer:
    """A stack of reversible residual blocks, which keeps only its output for the backward pass.

    The features are split into two halves, `a` and `b`. The backward pass recovers each block's input from
    its output, so the memory for activations does not grow with the depth:

        forward:  a += f(b)    b += g(a)            back:  b −= g(a)    a −= f(b)

    Undoing a step runs its layer again, which also makes the cache for that layer's backward. The layer's
    `dx` is added to the gradient of the half that it read. The halves are held in float32 or wider, and are
    recovered only up to rounding.

    The weights are a dict of `f` and `g`, each stacked along a new first axis, as in `repeat`.

    Args:
        f: The layer that reads `b`. Its output must have the shape of one half.
        g: The layer that reads `a`. Its output must have that shape too.
        times: The number of blocks.
    """
    times = whole_number(times, "reversible's times")
    parts = Parts(reversible, (), {"f": f, "g": g})

    def init(key: jax.Array, x: Tree) -> Weights:
        values = values_of(x)
        half = jax.ShapeDtypeStruct((*values.shape[:-1], values.shape[-1] // 2), values.dtype)
        half = with_padding(half, x.mask) if is_padded(x) else half
        each = zip(parts, jax.random.split(key), strict=True)
        return {at: stacked_init(parts[at], times, part_key, half, _HALVES) for at, part_key in each}

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Kept]:
        f, g = (_Half(parts[at], mask, x.dtype) for at in "fg")

        def block(halves: Tree, each: Tree) -> tuple[Tree, Tree]:
            (a, b), (weights, mode) = halves, each
            f_mode, g_mode = mode.split(2)
            by_f, f_cache = f.forward(weights["f"], b, f_mode)
            a += by_f
            by_g, g_cache = g.forward(weights["g"], a, g_mode)
            caches = {"f": f_cache, "g": g_cache}
            return [a, b + by_g], (
                find_next_values(weights, caches),
                {at: notes_in(caches[at]) for at in "fg"},
            )

        halves = list(jnp.split(x.astype(wide(x.dtype)), 2, axis=-1))
        (a, b), (next_values, notes) = scan(block, halves, (weights, stacked(mode, times)), times)
        y = jnp.concatenate([a, b], axis=-1).astype(x.dtype)
        return y, Kept(next_values, _ReversibleCache(a, b, mask, mode, notes))

    def backward(weights: Weights, kept: Kept, dy: jax.Array) -> tuple[jax.Array, Weights]:
        cache = kept.rest
        f, g = (_Half(parts[at], cache.mask, dy.dtype) for at in "fg")

        def block(halves: Tree, each: Tree) -> tuple[Tree, Weights]:
            (a, b, da, db), (weights, mode, notes) = halves, each
            f_mode, g_mode = mode.split(2)
            by_g, g_cache = g.forward(weights["g"], a, g_mode)
            through_g, g_grads = g.backward(weights["g"], with_notes(g_cache, notes["g"]), db)
            b, da = b - by_g, da + through_g
            by_f, f_cache = f.forward(weights["f"], b, f_mode)
            through_f, f_grads = f.backward(weights["f"], with_notes(f_cache, notes["f"]), da)
            return (a - by_f, b, da, db + through_f), {"f": f_grads, "g": g_grads}

        last = cache.a, cache.b, *jnp.split(dy.astype(cache.a.dtype), 2, axis=-1)
        each = weights, stacked(cache.mode, times), cache.notes
        (_, _, da, db), grads = scan(block, last, each, times, reverse=True)
        return jnp.concatenate([da, db], axis=-1), grads

    def needs(weights: Weights, mode: Mode) -> None:
        parts.require_weights(weights)
        stack_of(times, weights)

    rebuild = Rebuild(partial(reversible, times=times), by_name=True)
    bare = Layer(init, forward, backward, name="reversible", parts=parts.layers, rebuild=rebuild)
    return combinator(guarded(bare, takes=_even_features, padding=rules.with_mask, needs=needs))


@record
class _HalfCache(Wrapped):
    y_mask: Mask


class _Half(NamedTuple):
    """A part as a function of one half. The part itself gets the input's dtype, and its padding."""

    part: Part
    mask: Mask
    dtype: Any

    def forward(self, weights: Weights, half: jax.Array, mode: Mode) -> tuple[jax.Array, _HalfCache]:
        x = with_padding(masked(half.astype(self.dtype), self.mask), self.mask)
        y, cache = self.part.forward(weights, x, mode)
        values, y_mask = values_of(same_as_input(x, y, _HALVES)), mask_of(y)
        return moved(masked(values, y_mask), y_mask, self.mask).astype(half.dtype), _HalfCache(cache, y_mask)

    def backward(self, weights: Weights, cache: _HalfCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dy = cache.inner.x.gradient([moved(dy, self.mask, cache.y_mask)])
        dx, grads = self.part.backward(weights, cache.inner, dy)
        return masked(jax.tree.leaves(dx)[0], self.mask), grads


def _even_features(x: Tree) -> None:
    floats("batch", "...", "features")(x)
    if (shape := values_of(x).shape)[-1] % 2:
        raise LayerError(
            f"the features are cut in half, so they must be even, but the input has shape {shape}"
        )
