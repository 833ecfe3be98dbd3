"""How a combinator calls its parts: results are checked, and integer outputs have no backward."""

import numbers
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode
from funnet.core.paths import by_path, join, shapes_by_path
from funnet.core.state import Kept, next_state, offered
from funnet.core.types import Cache, Tree, Weights

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_RESULTS = {"forward": "(y, cache)", "backward": "(dx, grads)"}


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Skipped:
    """The cache of a layer with only integer outputs: enough of its input to make a zero `dx`."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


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
    leaves, structure = jax.tree.flatten(abstract(x))
    return y, Kept(next_state(weights, cache), _Skipped(structure, tuple(leaves)))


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
        x = jax.tree.unflatten(cache.rest.structure, cache.rest.leaves)
        return jax.tree.map(_zero_gradient, (x, weights))
    return call(layer, "backward", weights, cache, dy)


def gradient_shapes(x: Tree) -> Shapes:
    """The path and shape of each float leaf of `x`."""
    return tuple((path, jnp.shape(leaf)) for path, leaf in by_path(x).items() if is_float(leaf))


def require_dx(dx: Tree, shapes: Shapes, path: str, name: str) -> None:
    """Refuse a `dx` that the layer before would broadcast, or be blamed for."""
    given = shapes_by_path(dx)
    for at, shape in shapes:
        if given.get(at) != shape:
            raise LayerError(
                f"backward must return (dx, grads), with {join('dx', at)} of the input's shape {shape}, "
                f"but dx is {describe(dx)}",
                path,
                name,
            )


def require_dy(dy: Tree, y: Tree) -> None:
    """Refuse a `dy` that lacks the shape of some float leaf of `y`."""
    if not set(gradient_shapes(y)) <= set(shapes_by_path(dy).items()):
        raise LayerError(f"dy must be shaped like the output, {describe(y)}, but is {describe(dy)}")


def round_trip(layer: Layer, weights: Weights, x: Tree, mode: Mode, dy: Tree) -> dict[str, Tree]:
    """Go forward and back, and return `y`, `dx` and `grads` by name. `dy` takes the dtypes of `y`."""
    y, cache = run_forward(layer, weights, x, mode)
    require_dy(dy, y)
    dy = jax.tree.map(
        lambda leaf, d: jnp.asarray(d, jnp.result_type(leaf)) if is_float(leaf) else None, y, dy
    )
    dx, grads = run_backward(layer, weights, cache, dy)
    return {"y": y, "dx": dx, "grads": grads}


def output_like(layer: Layer, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Tree:
    """The shapes and dtypes of a layer's output, found without computing it."""
    return jax.eval_shape(lambda weights, x: call(layer, "forward", weights, x, mode)[0], weights, x)


def abstract(tree: Tree) -> Tree:
    """The shapes and dtypes that `tree` has once it is inside JAX."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), tree)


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


def is_float(leaf: Any) -> bool:
    """Whether `leaf` has a gradient."""
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def _zero_gradient(leaf: Any) -> jax.Array | None:
    return jnp.zeros(jnp.shape(leaf), jnp.result_type(leaf)) if is_float(leaf) else None
