"""Many copies of a block, scanned over stacked weights, so that the block is compiled once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from funnet.combinators.wrappers import wrapper
from funnet.core import (
    Backward,
    Cache,
    Cursor,
    Decode,
    Layer,
    LayerError,
    Mode,
    Part,
    Tree,
    Weights,
    builtin,
    describe,
    formula,
)
from funnet.core.channels import Note
from funnet.core.combinator import ONLY_ROUTES, combinator, conforming
from funnet.core.mode import stacked
from funnet.core.part import output_like
from funnet.core.state import State, Wrapped, record
from funnet.ops.stacking import scan
from funnet.utils.arguments import require_flag, whole_number
from funnet.utils.gradients import ShapeTree, add_gradients, wide, zero_gradient
from funnet.utils.jaxprs import follow
from funnet.utils.origins import noting_blocks
from funnet.utils.trees import by_place, shapes_by_path, with_leaves
from funnet.validation.inputs import is_pair

_WIDTH = "change the width before the stack, or pass side=True if the blocks share an input"


@record
class _StackCache(Wrapped):
    """The blocks' caches, without what they all share."""

    shared: dict[str, jax.Array]
    x: ShapeTree


@builtin
@formula(
    "h[0] = x; h[i + 1] = blocks[i](h[i]); y = h[-1]",
    "dh[-1] = dy; dh[i] = blocks[i].backward(dh[i + 1]); dx = dh[0]",
)
def repeat(layer: Layer, times: int, *, side: bool = False) -> Layer:
    """Chain `times` copies of a layer, each with its own weights, and compile the layer only once.

    The weights are those of `layer`, stacked along a new first axis. The layer's output must have the shape
    and dtype of its input. The backward pass is that of a chain, run as a `jax.lax.scan` in reverse.

    Args:
        side: If true, the input is the pair `(x, side)`. Every block gets that same `side` beside its own
            `x`, and returns only the next `x`. The side input may be any pytree, such as an encoder's output.
            It is kept once, and its gradient is the sum of the blocks'.
    """
    require_flag(side, "repeat's side")
    return stack(layer, whole_number(times, "repeat's times"), side, _back_through)


def _back_through(
    backward: Backward, times: int, weights: Weights, caches: Cache, dy: Tree
) -> tuple[Tree, Weights]:
    def step(dy: Tree, each: Tree) -> tuple[Tree, Weights]:
        own, number, cache = each
        with noting_blocks((own, cache), (weights, caches), number):
            return backward(own, cache, dy)

    return scan(step, dy, (weights, jnp.arange(times, dtype=jnp.int32), caches), reverse=True)


def stack(
    layer: Layer, times: int, has_side: bool, back_through: Callable[..., tuple[Tree, Weights]]
) -> Layer:
    """`repeat`, with this loop as its backward."""
    part, advice = Part(layer), "with side=True, a block returns only the next x" if has_side else _WIDTH

    def init(key: jax.Array, x: Tree) -> Weights:
        return stacked_init(part, times, key, x, advice, _parted(x, has_side)[0])

    def forward(weights: Weights, given: Tree, mode: Mode) -> tuple[Tree, Cache]:
        x, side = _parted(given, has_side)

        def block(side: Tree, x: Tree, own: Weights, number: jax.Array, mode: Mode) -> tuple[Tree, Cache]:
            with noting_blocks(own, weights, number):
                y, cache = part.forward(own, (x, side) if has_side else x, mode)
            return same_as_input(x, y, advice), cache

        each = stack_of(times, weights), jnp.arange(times, dtype=jnp.int32), stacked(mode, times)
        if not has_side:
            y, caches = scan(lambda x, own: block(None, x, *own), x, each)
            return y, _StackCache(caches, {}, ShapeTree.of(x))
        run, room = _with_room_for_shared(block, side, x, each)

        def step(carried: Tree, own: Tree) -> tuple[Tree, Cache]:
            y, cache = run(side, carried[0], *own)
            shared = {at: leaf for at, leaf in by_place(cache).items() if at in room}
            return (y, shared), with_leaves(cache, dict.fromkeys(shared))

        (y, shared), caches = scan(step, (x, room), each)
        return y, _StackCache(caches, shared, ShapeTree.of(given))

    def backward(weights: Weights, cache: _StackCache, dy: Tree) -> tuple[Tree, Weights]:
        if not has_side:
            return back_through(part.backward, times, weights, cache.inner, dy)

        def block(own: Weights, own_cache: Cache, carried: Tree) -> tuple[Tree, Weights]:
            (dx, dside), grads = part.backward(own, with_leaves(own_cache, cache.shared), carried[0])
            return (dx, add_gradients(carried[1], dside)), grads

        zeros = jax.tree.map(lambda zero: zero.astype(wide(zero.dtype)), zero_gradient(cache.x.tree[1]))
        return back_through(block, times, weights, cache.inner, (dy, zeros))

    def decode(weights: Weights, given: Tree, states: Tree, at: Cursor) -> tuple[Tree, Tree]:
        x, side = _parted(given, has_side)

        def block(own: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
            return part.decode(own, (x, side) if has_side else x, state, at)

        return decode_blocks(block, times, weights, x, states, at)

    fields = ONLY_ROUTES | {"routing": "stacked", "decode": decode}
    again = partial(repeat, times=times, side=has_side)
    return combinator(conforming(wrapper("repeat", layer, again, init, forward, backward, **fields)))


def _parted(given: Tree, has_side: bool) -> Tree:
    if has_side and not is_pair(given):
        raise LayerError(f"with side=True, the input must be the pair (x, side), not {describe(given)}")
    return given if has_side else (given, None)


def _with_room_for_shared(block: Any, side: Tree, x: Tree, each: Tree) -> tuple[Any, dict[str, jax.Array]]:
    """`block`, traced, and zeros for each array of its cache that comes from the side input alone."""

    def sources(operation: Any, operands: list[set[str]]) -> list[set[str]]:
        return [set[str]().union(*operands)] * len(operation.outvars)

    def run(*given: Tree) -> Tree:
        results = jaxpr_as_fun(program)(*jax.tree.leaves(given))
        return jax.tree.unflatten(jax.tree.structure(like), results)

    others = x, *jax.tree.map(lambda stack: stack[0], each)
    program, like = jax.make_jaxpr(block, return_shape=True)(side, *others)
    first = [{"side"} for _ in jax.tree.leaves(side)] + [{"block"} for _ in jax.tree.leaves(others)]
    _, found = jax.tree.unflatten(
        jax.tree.structure(like), follow(program.jaxpr, first, sources, lambda _: set())
    )
    # The code around the stack looks for notes and state, and expects one for each block.
    found = by_place(found, is_leaf=lambda node: isinstance(node, Note | State))
    return run, {at: jnp.zeros_like(a) for at, a in by_place(like[1]).items() if found.get(at) == {"side"}}


def decode_blocks(
    block: Decode, times: int, weights: Weights, x: Tree, states: Tree, at: Cursor
) -> tuple[Tree, Tree]:
    """Decode by each block in turn. Their states are stacked as their weights are."""

    def step(x: Tree, each: Tree) -> tuple[Tree, Tree]:
        own, state, number = each
        with noting_blocks((own, state), (weights, states), number):
            return block(own, x, state, at)

    return scan(step, x, (weights, states, jnp.arange(times, dtype=jnp.int32)))


def stacked_init(part: Part, times: int, key: jax.Array, x: Tree, advice: str, y: Tree = None) -> Weights:
    """`times` sets of the part's weights, on a new first axis. Its output must be like `y`, or else `x`."""

    def one(key: jax.Array) -> Weights:
        weights = part.init(key, x)
        same_as_input(x if y is None else y, output_like(part.layer, weights, x), advice)
        return weights

    return jax.vmap(one)(jax.random.split(key, times))


def stack_of(times: int, weights: Weights) -> Weights:
    """`weights`, unless they are not a stack of `times`."""
    for path, shape in shapes_by_path(weights).items():
        if shape[:1] != (times,):
            raise LayerError(
                f"every weight must be a stack of {times} on its first axis, but {path} has shape {shape}; "
                "pass the weights that this network's init made"
            )
    return weights


def same_as_input(x: Tree, y: Tree, advice: str) -> Tree:
    """`y`, unless the next block could not take it as its input."""
    if ShapeTree.of(x) != ShapeTree.of(y):
        raise LayerError(
            f"a layer in a stack must keep its input's shape and dtype, but turns {describe(x)} into "
            f"{describe(y)}; {advice}"
        )
    return y
