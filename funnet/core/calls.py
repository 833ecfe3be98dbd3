"""How a combinator calls its parts: results are checked, and integer outputs have no backward."""

import numbers
from typing import Any

import jax

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import (
    ShapeTree,
    abstract,
    as_gradient,
    gradient_shapes,
    is_float,
    require_dx,
    zero_gradient,
)
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode
from funnet.core.state import Kept, next_state, offered
from funnet.core.types import Cache, PartKey, Tree, Weights

_RESULTS = {"forward": "(y, cache)", "backward": "(dx, grads)"}


@jax.tree_util.register_static
class _Skipped(ShapeTree):
    """The cache of a layer with only integer outputs: enough of its input to make a zero `dx`."""


def call(layer: Layer, role: str, *args: Any) -> Any:
    """Call one of a layer's functions, and refuse a result that is not the pair it owes."""
    result = getattr(layer, role)(*args)
    if role in _RESULTS and not (isinstance(result, tuple | list) and len(result) == 2):
        raise LayerError(f"{role} must return the pair {_RESULTS[role]}, but returned {describe(result)}")
    return result


def run_forward(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
    """`layer.forward`, with a cache for `run_backward`."""
    y, cache = call(layer, "forward", weights, x, mode)
    if any(is_float(leaf) for leaf in jax.tree.leaves(y)):
        return y, cache
    return y, Kept(next_state(weights, cache), _Skipped.of(x))


def forward_without_cache(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """`layer.forward`, keeping only the next values that it offers."""
    y, cache = call(layer, "forward", weights, x, mode)
    return y, Kept(offered(weights, cache), ())


def forward_with_ends(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """`layer.forward`, with `(x, y, its own cache)` as the cache's `rest`."""
    y, cache = call(layer, "forward", weights, x, mode)
    return y, Kept(offered(weights, cache), (x, y, cache))


def run_backward(layer: Layer, weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
    """`layer.backward`, or zeros if the layer had no output that a gradient can flow from."""
    if isinstance(cache, Kept) and isinstance(cache.rest, _Skipped):
        return zero_gradient((cache.rest.tree, weights))
    return call(layer, "backward", weights, cache, dy)


def checked_backward(
    layer: Layer, weights: Weights, cache: Cache, dy: Tree, x: ShapeTree, key: PartKey = ""
) -> tuple[Tree, Weights]:
    """`run_backward` for the part with this key, with a `dx` that can be added to another of `x`."""
    dx, grads = run_backward(layer, weights, cache, dy)
    require_dx(dx, gradient_shapes(x.tree), str(key), layer.name)
    return as_gradient(dx, x.tree), grads


def round_trip(layer: Layer, weights: Weights, x: Tree, mode: Mode, dy: Tree) -> dict[str, Tree]:
    """Go forward and back, and return `y`, `dx` and `grads` by name. `dy` takes the dtypes of `y`."""
    y, cache = run_forward(layer, weights, x, mode)
    dx, grads = run_backward(layer, weights, cache, as_gradient(dy, y))
    return {"y": y, "dx": dx, "grads": grads}


def output_like(layer: Layer, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Tree:
    """The shapes and dtypes of a layer's output, found without computing it."""
    return jax.eval_shape(lambda weights, x: call(layer, "forward", weights, x, mode)[0], weights, x)


def input_like(x: Tree) -> Tree:
    """The shapes and dtypes of an example input. The usual slip is to give a bare shape."""
    if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(x)):
        raise LayerError(f"x must be arrays, or jax.ShapeDtypeStruct(shape, dtype), not {describe(x)}")
    return abstract(x)


def require_arrays(weights: Weights) -> None:
    """Refuse weights that are not a pytree of numbers. The usual slip is a run for its `.weights`."""
    for leaf in jax.tree.leaves(weights):
        if not (hasattr(leaf, "shape") or isinstance(leaf, numbers.Number)):
            hint = "; pass its .weights" if hasattr(leaf, "weights") else ""
            raise TypeError(f"weights must be arrays, as from net.init, not a {type(leaf).__name__}{hint}")
