"""Checked ways to run one layer. A combinator uses `Part`, and the reports use the rest."""

from dataclasses import dataclass
from typing import Any

import jax

from funnet.core.errors import LayerError, describe
from funnet.core.foreign import with_known_dtypes
from funnet.core.functions import checked_result
from funnet.core.gradients import ShapeTree, abstract, as_gradient, has_floats, require_dx, zero_gradient
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode
from funnet.core.notes import notes_in
from funnet.core.state import Kept, Static, Wrapped, find_next_values, next_state, record
from funnet.core.types import Cache, PartKey, Tree, Weights


@record
class PartCache(Wrapped):
    """A part's cache, the shapes of its input, and whether it had a float output to go back from."""

    x: ShapeTree
    has_gradient: Static[bool]


@dataclass(frozen=True)
class Part:
    """A layer, as its combinator calls it. A `dx` of the wrong shape is refused with the part's `key`.

    With `conform`, each `dx` gets the very structure and dtypes of `x`, so that it can be added to
    another, or carried by a scan. Otherwise it is handed on as it is.
    """

    layer: Layer
    key: PartKey = ""
    conform: bool = True

    def init(self, key: jax.Array, x: Tree) -> Weights:
        return self.layer.init(key, x)

    def forward(self, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, PartCache]:
        y, cache = call(self.layer, "forward", weights, x, mode)
        if not (has_gradient := has_floats(y)):
            cache = Kept(next_state(weights, cache), ())
        return y, PartCache(cache, ShapeTree.of(x), Static(has_gradient))

    def backward(self, weights: Weights, cache: PartCache, dy: Tree) -> tuple[Tree, Weights]:
        (dx, grads), x = self.unchecked_backward(weights, cache, dy), cache.x.tree
        require_dx(dx, x, str(self.key), self.layer.name)
        return as_gradient(dx, x) if self.conform else dx, grads

    def unchecked_backward(self, weights: Weights, cache: PartCache, dy: Tree) -> tuple[Tree, Weights]:
        """The layer's backward, or zeros if all its outputs were integers."""
        if not cache.has_gradient.value:
            return zero_gradient((cache.x.tree, weights))
        return call(self.layer, "backward", weights, cache.inner, dy)


def call(layer: Layer, role: str, *args: Any) -> Any:
    """Call a layer's `init`, `forward` or `backward`, and refuse a result of the wrong form."""
    return checked_result(role, getattr(layer, role)(*args))


def forward_without_cache(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """`layer.forward`, keeping only the next values of its weights, and the notes."""
    y, cache = call(layer, "forward", weights, x, mode)
    return y, Kept(find_next_values(weights, cache), notes_in(cache))


@record
class Ends(Wrapped):
    """A layer's cache, with its input and output."""

    x: Tree
    y: Tree


def forward_with_ends(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
    """`layer.forward`, with `Ends` as its cache."""
    y, cache = call(layer, "forward", weights, x, mode)
    return y, Ends(cache, x, y)


def round_trip(layer: Layer, weights: Weights, x: Tree, mode: Mode, dy: Tree) -> dict[str, Tree]:
    """Go forward and back, and return `y`, `dx` and `grads` by name. `dy` takes the dtypes of `y`."""
    y, cache = Part(layer).forward(weights, x, mode)
    dx, grads = Part(layer).unchecked_backward(weights, cache, as_gradient(dy, y))
    return {"y": y, "dx": dx, "grads": grads}


def output_like(layer: Layer, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Tree:
    """The shapes and dtypes of a layer's output, found without computing it."""
    return jax.eval_shape(lambda weights, x: call(layer, "forward", weights, x, mode)[0], weights, x)


def input_like(x: Tree) -> Tree:
    """The shapes and dtypes of an example input. The usual slip is to give a bare shape."""
    if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(x)):
        raise LayerError(f"x must be arrays, or jax.ShapeDtypeStruct(shape, dtype), not {describe(x)}")
    return abstract(with_known_dtypes(x))
