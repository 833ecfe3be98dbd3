"""A stack whose blocks can be undone, so that its memory does not grow with its depth."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.combinators.stacks import decode_blocks, same_as_input, stack_of, stacked_init
from funnet.core import Cursor, Layer, LayerError, Mode, Part, Tree, Weights, builtin, formula
from funnet.core.channels import Note, notes_in, with_notes
from funnet.core.combinator import Parts, Rebuild, combinator
from funnet.core.mode import stacked
from funnet.core.part import PartCache
from funnet.core.state import Kept, find_next_values
from funnet.utils.arguments import whole_number
from funnet.utils.gradients import wide
from funnet.utils.jit import scan
from funnet.utils.padded import values_of
from funnet.validation.guarded import guarded
from funnet.validation.inputs import floats

_HALVES = "f and g each read and write half of the features"


class _ReversibleCache(NamedTuple):
    """The halves of the input and of the unrounded output, and the fingerprints of each block's input."""

    first: list[jax.Array]
    last: list[jax.Array]
    fingerprints: list[jax.Array]
    mode: Mode
    notes: dict[str, list[Note]]


@builtin
@formula(
    "a += f(b)  # In each block, on the two halves of the features.; b += g(a)",
    "b -= g(a); da += g.backward(db); a -= f(b); db += f.backward(da)",
)
def reversible(f: Layer, g: Layer, times: int) -> Layer:
    """A stack of reversible residual blocks, which keeps only its input and output for the backward pass.

    The features are split into two halves, `a` and `b`. The backward pass recovers each block's input from
    its output, so the memory for activations does not grow with the depth:

        forward:  a += f(b)    b += g(a)            back:  b −= g(a)    a −= f(b)

    Undoing a step runs its layer again, which also makes the cache for that layer's backward. The layer's
    `dx` is added to the gradient of the half that it read. The halves are held in float32 or wider.

    Rounding errors can grow from block to block. So a small fingerprint of each half is kept, and a recovered
    half that misses its fingerprint is computed again from the stack's input.

    The weights are a dict of `f` and `g`, each stacked along a new first axis, as in `repeat`.

    Args:
        f: The layer that reads `b`. Its output must have the shape of one half.
        g: The layer that reads `a`. Its output must have that shape too.
        times: The number of blocks.
    """
    times = whole_number(times, "reversible's times")
    parts = Parts(reversible, (), {"f": f, "g": g})

    def init(key: jax.Array, x: Tree) -> Weights:
        half = jax.ShapeDtypeStruct((*x.shape[:-1], x.shape[-1] // 2), x.dtype)
        each = zip(parts, jax.random.split(key), strict=True)
        return {at: stacked_init(parts[at], times, part_key, half, _HALVES) for at, part_key in each}

    def run(f: _Half, g: _Half, halves: Tree, weights: Weights, mode: Mode) -> tuple[Tree, Tree]:
        """One block's output, and the caches of its two layers."""
        (a, b), (f_mode, g_mode) = halves, mode.split(2)
        by_f, f_cache = f.forward(weights["f"], b, f_mode)
        a += by_f
        by_g, g_cache = g.forward(weights["g"], a, g_mode)
        return [a, b + by_g], {"f": f_cache, "g": g_cache}

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Kept]:
        f, g = (_Half(parts[at], x.dtype) for at in "fg")

        def block(halves: Tree, each: Tree) -> tuple[Tree, Tree]:
            weights, mode = each
            output, caches = run(f, g, halves, weights, mode)
            notes: Tree = {at: notes_in(caches[at]) for at in "fg"}
            return output, (find_next_values(weights, caches), notes, list(map(_fingerprint, halves)))

        first = list(jnp.split(x.astype(wide(x.dtype)), 2, axis=-1))
        last, (next_values, notes, fingerprints) = scan(block, first, (weights, stacked(mode, times)), times)
        y = jnp.concatenate(last, axis=-1).astype(x.dtype)
        return y, Kept(next_values, _ReversibleCache(first, last, fingerprints, mode, notes))

    def backward(weights: Weights, kept: Kept, dy: jax.Array) -> tuple[jax.Array, Weights]:
        cache = kept.rest
        f, g = (_Half(parts[at], dy.dtype) for at in "fg")
        blocks, numbers = (weights, stacked(cache.mode, times)), jnp.arange(times)

        @jax.checkpoint  # A second derivative would otherwise keep every block of every such run.
        def input_of(number: jax.Array) -> Tree:
            def block(halves: Tree, at: jax.Array) -> Tree:
                return run(f, g, halves, *jax.tree.map(lambda stack: stack[at], blocks))[0]

            def if_earlier(halves: Tree, at: jax.Array) -> tuple[Tree, None]:
                return jax.lax.cond(at < number, block, lambda halves, at: halves, halves, at), None

            with jax.disable_jit(False):  # `probe` unrolls loops, and would trace this one for every block.
                return jax.lax.scan(if_earlier, cache.first, numbers)[0]

        def checked(half: jax.Array, side: int, number: jax.Array) -> jax.Array:
            has_drifted = _misses(half, cache.fingerprints[side][number], dy.dtype)
            return jax.lax.cond(has_drifted, lambda: input_of(number)[side], lambda: half)

        def block(halves: Tree, each: Tree) -> tuple[Tree, Weights]:
            (a, b, da, db), ((weights, mode), number, notes) = halves, each
            f_mode, g_mode = mode.split(2)
            by_g, g_cache = g.forward(weights["g"], a, g_mode)
            through_g, g_grads = g.backward(weights["g"], with_notes(g_cache, notes["g"]), db)
            b, da = checked(b - by_g, 1, number), da + through_g
            by_f, f_cache = f.forward(weights["f"], b, f_mode)
            through_f, f_grads = f.backward(weights["f"], with_notes(f_cache, notes["f"]), da)
            return (checked(a - by_f, 0, number), b, da, db + through_f), {"f": f_grads, "g": g_grads}

        last = *cache.last, *jnp.split(dy.astype(wide(dy.dtype)), 2, axis=-1)
        (_, _, da, db), grads = scan(block, last, (blocks, numbers, cache.notes), reverse=True)
        return jnp.concatenate([da, db], axis=-1), grads

    def decode_block(weights: Weights, halves: jax.Array, state: Tree, at: Cursor, dtype: Any) -> Tree:
        (a, b), (f_state, g_state) = jnp.split(halves, 2, axis=-1), state or (None, None)
        by_f, f_state = parts["f"].decode(weights["f"], b.astype(dtype), f_state, at)
        by_g, g_state = parts["g"].decode(weights["g"], (a + by_f).astype(dtype), g_state, at)
        return jnp.concatenate([a + by_f, b + by_g], axis=-1), (f_state, g_state)

    def decode(weights: Weights, x: jax.Array, states: Tree, at: Cursor) -> tuple[jax.Array, Tree]:
        block = partial(decode_block, dtype=x.dtype)
        y, states = decode_blocks(block, times, weights, x.astype(wide(x.dtype)), states, at)
        return y.astype(x.dtype), states

    def needs(weights: Weights, mode: Mode) -> None:
        parts.require_weights(weights)
        stack_of(times, weights)

    rebuild = Rebuild(partial(reversible, times=times), by_name=True)
    bare = Layer(
        init,
        forward,
        backward,
        name="reversible",
        parts=parts.layers,
        rebuild=rebuild,
        decode=decode,
        independent="steps",
        routing="stacked",
    )
    return combinator(guarded(bare, takes=_even_features, needs=needs))


class _Half(NamedTuple):
    """A part as a function of one half. The part itself gets the input's dtype."""

    part: Part
    dtype: Any

    def forward(self, weights: Weights, half: jax.Array, mode: Mode) -> tuple[jax.Array, PartCache]:
        y, cache = self.part.forward(weights, x := half.astype(self.dtype), mode)
        return same_as_input(x, y, _HALVES).astype(half.dtype), cache

    def backward(self, weights: Weights, cache: PartCache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return self.part.backward(weights, cache, dy.astype(self.dtype))


def _fingerprint(half: jax.Array) -> jax.Array:
    """Two weighted sums. They move about as much as a typical entry does, relative to its row's largest."""
    rows = jax.lax.collapse(jax.lax.stop_gradient(half), 0, -1)
    sizes = abs(rows).max(axis=1, keepdims=True, initial=0)
    sizes = jnp.where(sizes == 0, 1, sizes)

    def waves(count: int) -> jax.Array:
        angles = jnp.arange(count, dtype=rows.dtype) + 1
        pairs = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
        return pairs / jnp.sqrt(jnp.sum(pairs**2))

    by_row = jnp.matmul(rows / sizes + jnp.log(sizes), waves(rows.shape[1]), precision="highest")
    return (by_row * waves(rows.shape[0])).sum(axis=0)


def _misses(half: jax.Array, fingerprint: jax.Array, dtype: Any) -> jax.Array:
    """By more than the rounding of its own dtype, or of the one that the parts compute in."""
    tolerance = max(64 * jnp.finfo(half.dtype).eps, jnp.finfo(dtype).eps / 8)  # type: ignore[no-untyped-call]
    is_close = abs(_fingerprint(half) - fingerprint) <= float(tolerance)
    return _in_any_copy(jnp.any(jnp.isfinite(fingerprint) & ~is_close))


# Under `vmap`, a `cond` takes both of its branches, unless all the copies share one condition.
_in_any_copy: Any = jax.custom_batching.custom_vmap(lambda flag: flag)
_in_any_copy.def_vmap(lambda size, is_batched, flags: (_in_any_copy(flags.any()), False))


def _even_features(x: Tree) -> None:
    floats("batch", "...", "features")(x)
    if (shape := values_of(x).shape)[-1] % 2:
        raise LayerError(
            f"the features are cut in half, so they must be even, but the input has shape {shape}"
        )
