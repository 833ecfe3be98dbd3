"""Many copies of a block, scanned over stacked weights, so that the block is compiled once."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from funnet.combinators.wrappers import wrapper
from funnet.core import Cache, Cursor, Decode, Layer, LayerError, Mode, Part, Tree, Weights, builtin, describe
from funnet.core.combinator import ONLY_ROUTES, combinator, conforming
from funnet.core.mode import stacked
from funnet.core.part import output_like
from funnet.ops.stacking import scan
from funnet.utils.arguments import whole_number
from funnet.utils.gradients import ShapeTree
from funnet.utils.origins import noting_blocks
from funnet.utils.trees import shapes_by_path

_WIDTH = "change the width before the stack"


@builtin
def repeat(layer: Layer, times: int) -> Layer:
    """Chain `times` copies of a layer, each with its own weights, and compile the layer only once.

    The weights are those of `layer`, stacked along a new first axis. The layer's output must have the shape
    and dtype of its input. The backward pass is that of a chain, run as a `jax.lax.scan` in reverse.
    """
    return stack(layer, whole_number(times, "repeat's times"), _back_through)


def _back_through(part: Part, times: int, weights: Weights, caches: Cache, dy: Tree) -> tuple[Tree, Weights]:
    def step(dy: Tree, each: Tree) -> tuple[Tree, Weights]:
        own, number, cache = each
        with noting_blocks((own, cache), (weights, caches), number):
            return part.backward(own, cache, dy)

    return scan(step, dy, (weights, jnp.arange(times, dtype=jnp.int32), caches), reverse=True)


def stack(layer: Layer, times: int, back_through: Callable[..., tuple[Tree, Weights]]) -> Layer:
    """`repeat`, with this loop as its backward."""
    part = Part(layer)

    def init(key: jax.Array, x: Tree) -> Weights:
        return stacked_init(part, times, key, x, _WIDTH)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        def step(x: Tree, each: Tree) -> tuple[Tree, Cache]:
            own, number, mode = each
            with noting_blocks(own, weights, number):
                y, cache = part.forward(own, x, mode)
            return same_as_input(x, y, _WIDTH), cache

        numbers = jnp.arange(times, dtype=jnp.int32)
        return scan(step, x, (stack_of(times, weights), numbers, stacked(mode, times)))

    def backward(weights: Weights, caches: Cache, dy: Tree) -> tuple[Tree, Weights]:
        return back_through(part, times, weights, caches, dy)

    fields = ONLY_ROUTES | {"routing": "stacked", "decode": partial(decode_blocks, part.decode, times)}
    bare = wrapper("repeat", layer, lambda layer: repeat(layer, times), init, forward, backward, **fields)
    return combinator(conforming(bare))


def decode_blocks(
    block: Decode, times: int, weights: Weights, x: Tree, states: Tree, at: Cursor
) -> tuple[Tree, Tree]:
    """Decode by each block in turn. Their states are stacked as their weights are."""

    def step(x: Tree, each: Tree) -> tuple[Tree, Tree]:
        own, state, number = each
        with noting_blocks((own, state), (weights, states), number):
            return block(own, x, state, at)

    return scan(step, x, (weights, states, jnp.arange(times, dtype=jnp.int32)))


def stacked_init(part: Part, times: int, key: jax.Array, x: Tree, advice: str) -> Weights:
    """`times` sets of the part's weights, on a new first axis."""

    def one(key: jax.Array) -> Weights:
        weights = part.init(key, x)
        same_as_input(x, output_like(part.layer, weights, x), advice)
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
