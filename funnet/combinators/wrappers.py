"""Combinators around one layer, whose weights and path they share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from funnet.core import (
    INFERENCE,
    Cache,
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
from funnet.core.channels import of_kind, opened, sent, with_notes
from funnet.core.combinator import ONLY_ROUTES, conforming
from funnet.core.layer import require_layer
from funnet.core.mode import require_mode
from funnet.core.part import forward_without_cache, locating
from funnet.core.state import Kept, Wrapped, record
from funnet.layers.shapes import add
from funnet.utils.gradients import ShapeTree, add_gradients, zero_gradient
from funnet.utils.origins import as_constants
from funnet.utils.padded import is_padded, values_of
from funnet.utils.trees import shapes_by_path

_ADD = add()


@record
class _ResidualCache(Wrapped):
    sums: Cache
    change: ShapeTree


@builtin
@formula("y = x + layer(x)", "dx = dy + layer.backward(dy)")
def residual(layer: Layer) -> Layer:
    """Add a skip connection around a layer: `y = x + layer(x)`.

    The layer must keep its input's shape. The gradient comes back along both routes, so `dx` is `dy` plus the
    layer's own `dx`.
    """
    part = Part(layer)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        change, cache = part.forward(weights, x, mode)
        y, sums = _added(x, change)
        return y, _ResidualCache(cache, sums, ShapeTree.of(change))

    def backward(weights: Weights, cache: _ResidualCache, dy: Tree) -> tuple[Tree, Weights]:
        dskipped, dchange = _added_back(cache.sums, dy)
        dx, grads = part.backward(weights, cache.inner, cache.change.gradient(dchange))
        return add_gradients(dskipped, jax.tree.leaves(dx)), grads

    return locating(
        conforming(wrapper("residual", layer, residual, part.init, forward, backward, **ONLY_ROUTES))
    )


@builtin
@formula(
    "y = layer(x)  # The layer's cache is thrown away.",
    "layer(x)  # Again, to make its cache.; dx = layer.backward(dy)",
)
def recompute(layer: Layer) -> Layer:
    """Save memory by running `layer` forward again in the backward pass (gradient checkpointing).

    The forward pass keeps the layer's input in place of its cache. The weights and results do not change.
    """
    part = Part(layer, conform=False)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        y, kept = forward_without_cache(layer, weights, x, mode)
        return y, Kept(kept.next, (x, mode, kept.rest))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        # Without the barrier, XLA would see the same work twice and keep the first results.
        x, mode, notes = kept.rest
        x, mode, dy = jax.lax.optimization_barrier((x, mode, dy))
        _, cache = part.forward(weights, x, mode)
        return part.backward(weights, with_notes(cache, notes), dy)

    fields = ONLY_ROUTES | {"decode": partial(part.decode, is_last=True)}
    return locating(wrapper("recompute", layer, recompute, part.init, forward, backward, **fields))


@builtin
@formula("y = layer(x)  # As at inference.", "dx = layer.backward(dy); grads = 0")
def frozen(layer: Layer) -> Layer:
    """Keep a layer's weights from being trained, and always run it in inference mode.

    Its weights get zero gradients. `dx` is computed as usual, so the layers before it can still be trained.

    An optimiser can change a weight that has no gradient, as weight decay does. `update_state`, which `train`
    calls for you, undoes that change exactly.
    """
    part = Part(layer, conform=False)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        require_mode(mode)  # The part, which would refuse a bad one, never sees it.
        weights = as_constants(weights)
        y, cache = part.forward(weights, x, INFERENCE)
        return y, Kept(weights, cache)

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = part.backward(as_constants(weights), kept.rest, dy)
        return dx, sent(zero_gradient(weights), of_kind("tap", opened(grads)[1]))

    fields = ONLY_ROUTES | {"decode": partial(part.decode, is_last=True), "routing": None}
    return locating(wrapper("frozen", layer, frozen, part.init, forward, backward, **fields))


def wrapper(
    name: str, layer: Layer, again: Callable[[Layer], Layer], *functions: Any, **fields: Any
) -> Layer:
    """The bare combinator of these three functions around `layer`, which `again` makes of another."""
    require_layer(layer, f"what {name} is given")
    return Layer(*functions, name=name, parts={"": layer}, rebuild=lambda parts: again(parts[""]), **fields)


def _added(x: Tree, change: Tree) -> tuple[Tree, Cache]:
    """`x + change`, array by array. It is `add`, which pairs the steps of `Padded` sequences."""
    skipped, changes = (jax.tree.leaves(tree, is_leaf=is_padded) for tree in (x, change))
    if shapes_by_path(list(map(values_of, skipped))) != shapes_by_path(list(map(values_of, changes))):
        raise LayerError(
            f"its layer must keep the input's shape, but turns {describe(x)} into {describe(change)}; "
            "to project the input too, use branch(layer, shortcut) >> add(), or for any other sum, wire"
        )
    results = [_ADD.forward((), pair, INFERENCE) for pair in zip(skipped, changes, strict=True)]
    sums, caches = zip(*results, strict=True)
    return jax.tree.unflatten(jax.tree.structure(x, is_leaf=is_padded), sums), caches


def _added_back(caches: Cache, dy: Tree) -> tuple[list[jax.Array], list[jax.Array]]:
    """The arrays of the two terms' gradients."""
    each = zip(caches, jax.tree.leaves(dy, is_leaf=is_padded), strict=True)
    dskipped, dchange = zip(*(_ADD.backward((), cache, dsum)[0] for cache, dsum in each), strict=True)
    return jax.tree.leaves(dskipped), jax.tree.leaves(dchange)
