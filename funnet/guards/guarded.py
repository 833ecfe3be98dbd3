"""The constructor that makes a built-in layer of a bare triple.

A bare triple is written for clean arrays. Its input is JAX arrays of the right rank, its weights fit
that input, its `dy` is like its output, and there is no `Padded`. From the outside in, `guarded` adds
the checks that make this so, then a rule for `Padded`, and then the casts.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import Backward, Cache, Forward, Layer, LayerError, Mode, Plain, Tree, Weights, describe
from funnet.core.calls import Ends
from funnet.core.foreign import as_arrays, with_known_dtypes
from funnet.core.gradients import ShapeTree, as_gradient, has_floats, is_float, wide, zero_gradient
from funnet.core.mode import require_key
from funnet.core.paths import differences, shapes_by_path
from funnet.core.state import is_state
from funnet.core.wrapping import wrap
from funnet.guards.inputs import Takes, floats, is_array
from funnet.ops.per_example import is_product
from funnet.padding.padded import is_padded, values_of
from funnet.padding.rules import stepwise
from funnet.padding.unpadding import Rule

Precision: TypeAlias = Literal["input", "wide", "given"]
"""
- `"input"`: the formula gets every float in the dtype of the first input.
- `"wide"`: it gets them in float32 or wider, and its output is rounded to the input's dtype at the end.
- `"given"`: nothing is cast on the way in.
"""


def casting(bare: Layer, precision: Precision) -> Layer:
    """`bare`, computing in this precision.

    Its formulas may broadcast a weight along leading axes, whatever the caller has told JAX about that.
    Its backward may return a gradient for an optional weight that is absent, which is dropped.
    """

    def dtype_for(arrays: Tree) -> Any:
        first = jax.tree.leaves(arrays)[0].dtype
        return {"input": first, "wide": wide(first), "given": None}[precision]

    def around_forward(
        forward: Any, weights: Weights, x: Tree, mode: Mode, **masks: Any
    ) -> tuple[Tree, Cache]:
        weights, cast_x = cast_floats((weights, x), dtype_for(x))
        with jax.numpy_rank_promotion("allow"):
            y, cache = forward(weights, cast_x, mode, **masks)
        if precision == "given":
            return y, cache
        rounded = cast_floats(y, jax.tree.leaves(x)[0].dtype)
        narrow = {id(cast_x): x, id(y): rounded}  # A cache that keeps either of them keeps the small one.
        return rounded, jax.tree.map(lambda leaf: narrow.get(id(leaf), leaf), cache)

    def around_backward(backward: Backward, weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        with jax.numpy_rank_promotion("allow"):
            if precision == "wide":
                cache, dy = cast_floats((cache, dy), dtype_for(dy))
            dx, grads = backward(cast_floats(weights, dtype_for(dy)), cache, dy)
        return dx, _like(weights, grads) if grads else ()

    return wrap(bare, around_forward, around_backward)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    """`tree` with its floats as JAX arrays of `dtype`, or of their own if that is `None`. State stays."""

    def cast(leaf: Any) -> Any:
        return leaf if is_state(leaf) else jnp.asarray(leaf, dtype if is_float(leaf) else None)

    return jax.tree.map(cast, tree, is_leaf=is_state)


def _like(weights: Weights, grads: Weights) -> Weights:
    if is_product(grads):
        return grads
    if isinstance(grads, dict):
        return {name: _like(weights[name], grad) for name, grad in grads.items() if name in weights} or ()
    return jax.tree.map(lambda weight, grad: grad.astype(jnp.result_type(weight)), weights, grads)


Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each weight, by path."""

_ANY_FLOATS = floats("...")


def guarded(
    bare: Layer,
    *,
    takes: Takes = _ANY_FLOATS,
    shapes: Callable[[Any], Shapes] | None = None,
    padding: Rule = stepwise,
    precision: Precision = "input",
    needs: Callable[[Weights, Mode], None] = lambda weights, mode: None,
) -> Layer:
    """`bare`, made safe for any caller.

    Args:
        takes: Refuses an input of the wrong form. See `inputs.py`.
        shapes: From an input to the shapes of the weights. It refuses an input that no weights could fit.
        padding: How the formula takes `Padded`. See `padding/rules.py`.
        precision: The dtype that the formula computes in.
        needs: Refuses anything else about the weights or the mode.
    """
    if not (shapes or bare.parts or bare.init is no_weights):
        raise TypeError(f"{bare.name} has an init of its own, so guarded needs the shapes of its weights")
    layer = padding(bare if bare.parts else casting(bare, precision))  # Parts have guards of their own.

    def init(key: jax.Array, x: Tree) -> Weights:
        if bare.init is not no_weights:
            require_key(key)
        if shapes or bare.parts:
            takes(x := with_known_dtypes(x))
        if shapes:
            shapes(_values(x))
        return bare.init(key, _values(x) if shapes else x)

    def around_forward(forward: Forward, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        takes(x := as_arrays(x))
        if not bare.parts:
            weights = as_arrays(weights)
            _require_weights(weights, shapes(_values(x)) if shapes else {}, x)
        needs(weights, mode)
        x = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf), x)
        y, cache = forward(weights, x, mode)
        return y, Ends(cache, ShapeTree.of(x), ShapeTree.of(y))

    def around_backward(backward: Backward, weights: Weights, cache: Ends, dy: Tree) -> tuple[Tree, Weights]:
        if not isinstance(cache, Ends):
            raise LayerError(f"the cache must be one that this layer's forward made, not {describe(cache)}")
        weights, dy = as_arrays(weights), as_arrays(dy)
        if not has_floats(cache.y.tree):
            return zero_gradient((cache.x.tree, weights))
        dx, grads = backward(weights, cache.inner, checked_dy(dy, cache.y.tree))
        return cache.x.gradient(jax.tree.leaves(dx)), grads

    return wrap(layer, around_forward, around_backward, init=init)


def no_weights(key: jax.Array, x: Tree) -> Weights:
    """The `init` of a layer without weights."""
    return ()


def weightless(forward: Forward, backward: Backward, name: str, plain: Plain | None = None) -> Layer:
    """A layer that takes any pytree, with no guard but against weights."""

    def checked(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        _require_weights(weights, {}, x)
        return forward(weights, as_arrays(x), mode)

    return Layer(no_weights, checked, backward, name=name, plain=plain)


def _values(x: Tree) -> Tree:
    return jax.tree.map(values_of, x, is_leaf=is_padded)


def _require_weights(weights: Weights, needed: Shapes, x: Tree) -> None:
    if not needed and jax.tree.leaves(weights):
        raise LayerError(
            f"this layer has no weights, but was given {describe(weights)}; "
            "pass the weights that this network's init made"
        )
    if needed and (faults := differences(shapes_by_path(weights), needed)):
        raise LayerError(
            f"the weights do not fit an input of shape {jax.tree.leaves(x)[0].shape}: {faults}; "
            "pass the weights that this network's init made for inputs like this one"
        )


def checked_dy(dy: Tree, y: Tree) -> Tree:
    """`dy` in the dtypes of `y`. One of another shape is refused, and never broadcast."""
    if is_padded(y):
        if not (is_padded(dy) and getattr(dy.values, "shape", ())[: y.mask.ndim] == y.mask.shape):
            raise LayerError(
                f"the output is Padded with a mask of shape {y.mask.shape}, so dy must be Padded(d, None) "
                f"with d like its values, but is {describe(dy)}"
            )
        checked_dy(dy.values, y.values)
    if is_array(y) and getattr(dy, "shape", None) != y.shape:
        raise LayerError(f"dy must have the output's shape {y.shape}, but is {describe(dy)}")
    return as_gradient(dy, y)
