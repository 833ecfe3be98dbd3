"""Many copies of a block, scanned over stacked weights, so that the block is compiled once."""

import jax

from funnet.combinators.wrappers import wrapper
from funnet.core.arguments import whole_number
from funnet.core.calls import call, checked_backward, input_like, output_like, run_forward
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree, as_gradient
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key, require_mode, stacked
from funnet.core.paths import shapes_by_path
from funnet.core.state import Kept, offered
from funnet.core.types import Cache, Tree, Weights

_WIDTH = "change the width before the stack"


def repeat(layer: Layer, times: int) -> Layer:
    """`layer`, `times` over, each with weights of its own. They are stacked on a new first axis.

    The layer must keep its input's shape. The backward pass is a chain's, as a scan in reverse.
    """
    times = whole_number(times, "repeat's times")

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        return stacked_init(layer, times, key, input_like(x), _WIDTH)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        require_stacked(weights, times, mode)

        def step(x: Tree, each: Tree) -> tuple[Tree, Cache]:
            y, cache = run_forward(layer, each[0], x, each[1])
            require_same(x, y, _WIDTH)
            return y, cache

        y, caches = jax.lax.scan(step, x, (weights, stacked(mode, times)), times)
        return y, Kept(offered(weights, caches), (caches, ShapeTree.of(x)))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        caches, x = kept.rest

        def step(dy: Tree, each: Tree) -> tuple[Tree, Weights]:
            return checked_backward(layer, each[0], each[1], dy, x)

        return jax.lax.scan(step, as_gradient(dy, x.tree), (weights, caches), times, reverse=True)

    return wrapper("repeat", layer, forward, backward, lambda layer: repeat(layer, times), init)


def stacked_init(layer: Layer, times: int, key: jax.Array, x: Tree, advice: str) -> Weights:
    """`times` sets of the layer's weights, on a new first axis."""

    def one(key: jax.Array) -> Weights:
        weights = call(layer, "init", key, x)
        require_same(x, output_like(layer, weights, x), advice)
        return weights

    return jax.vmap(one)(jax.random.split(key, times))


def require_stacked(weights: Weights, times: int, mode: Mode) -> None:
    """Refuse weights that are not a stack of `times`."""
    require_mode(mode)
    for path, shape in shapes_by_path(weights).items():
        if shape[:1] != (times,):
            raise LayerError(
                f"every weight must be a stack of {times} on its first axis, but {path} has shape {shape}; "
                "pass the weights that this network's init made"
            )


def require_same(x: Tree, y: Tree, advice: str) -> None:
    """Refuse an output that the next block could not take as its input."""
    if ShapeTree.of(x) != ShapeTree.of(y):
        raise LayerError(
            f"a layer in a stack must keep its input's shape and dtype, but turns {describe(x)} into "
            f"{describe(y)}; {advice}"
        )
