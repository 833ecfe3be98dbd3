"""Combinators around one layer, whose weights and path they share."""

from collections.abc import Callable

import jax

from funnet.core.calls import checked_backward, forward_without_cache, run_backward, run_forward
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree, add_gradients, as_gradient, zero_gradient
from funnet.core.layer import Backward, Forward, Init, Layer, require_layer
from funnet.core.locate import locating
from funnet.core.mode import INFERENCE, Mode, require_mode
from funnet.core.padded import is_padded
from funnet.core.paths import shapes_by_path
from funnet.core.state import Kept, offered
from funnet.core.types import PartKey, Tree, Weights
from funnet.layers.merging import add
from funnet.layers.shared.masks import values_of

_ADD = add()


def residual(layer: Layer) -> Layer:
    """`y = x + layer(x)`. The gradient takes both ways back: `dx = dy +` the layer's own `dx`."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        change, cache = run_forward(layer, weights, x, mode)
        skipped, changes = (jax.tree.leaves(tree, is_leaf=is_padded) for tree in (x, change))
        if shapes_by_path(list(map(values_of, skipped))) != shapes_by_path(list(map(values_of, changes))):
            raise LayerError(
                f"its layer must keep the input's shape, but turns {describe(x)} into {describe(change)}; "
                "to project the input too, use branch(layer, shortcut) >> add(), or for any other sum, wire"
            )
        sums, adds = zip(
            *(_ADD.forward((), pair, mode) for pair in zip(skipped, changes, strict=True)), strict=True
        )
        y = jax.tree.unflatten(jax.tree.structure(x, is_leaf=is_padded), sums)
        return y, Kept(offered(weights, cache), (cache, adds, *map(ShapeTree.of, (x, change, y))))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        cache, adds, x, change, y = kept.rest
        dsums = jax.tree.leaves(as_gradient(dy, y.tree), is_leaf=is_padded)
        dpairs = [_ADD.backward((), *each)[0] for each in zip(adds, dsums, strict=True)]
        dskipped, dchanges = (jax.tree.leaves(side) for side in zip(*dpairs, strict=True))
        dx, grads = checked_backward(layer, weights, cache, change.gradient(dchanges), x)
        return add_gradients(x.gradient(dskipped), dx), grads

    return wrapper("residual", layer, forward, backward, residual)


def recompute(layer: Layer) -> Layer:
    """`layer`, keeping only its input. The backward pass runs it forward again, trading time for memory."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        y, kept = forward_without_cache(layer, weights, x, mode)
        return y, Kept(kept.next, (x, mode))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        # Without the barrier, XLA would see the same work twice and keep the first results.
        (x, mode), dy = jax.lax.optimization_barrier((kept.rest, dy))
        return run_backward(layer, weights, run_forward(layer, weights, x, mode)[1], dy)

    return wrapper("recompute", layer, forward, backward, recompute)


def frozen(layer: Layer) -> Layer:
    """`layer` in inference mode, with weights that training leaves bit for bit. `dx` passes through.

    Its gradients are zeros, and it offers its weights as their own next values, so `update_state`
    undoes what an optimiser does without a gradient, such as weight decay.
    """

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        require_mode(mode)
        weights = jax.lax.stop_gradient(weights)
        y, cache = run_forward(layer, weights, x, INFERENCE)
        return y, Kept(weights, cache)

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        return run_backward(layer, jax.lax.stop_gradient(weights), kept.rest, dy)[0], zero_gradient(weights)

    return wrapper("frozen", layer, forward, backward, frozen)


def wrapper(
    name: str,
    layer: Layer,
    forward: Forward,
    backward: Backward,
    again: Callable[[Layer], Layer],
    init: Init | None = None,
) -> Layer:
    """The combinator around `layer` that `again` makes of another. Its `init` is by default the layer's."""
    require_layer(layer, f"what {name} is given")
    parts: dict[PartKey, Layer] = {"": layer}
    made = Layer(
        init or layer.init, forward, backward, name=name, parts=parts, rebuild=lambda p: again(p[""])
    )
    return locating(made)
