"""`guarded`, which makes a bare formula safe for any caller.

A bare formula is written for clean arrays. Its input is JAX arrays of the right rank, its weights fit that
input, its `dy` is like its output, and there is no `Padded`. From the outside in, `guarded` adds the checks
that make this so, then a rule for `Padded`, and then the casts.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import (
    INFERENCE,
    Backward,
    Cache,
    Cursor,
    Decode,
    Forward,
    Init,
    Layer,
    LayerError,
    Mode,
    Tree,
    Weights,
    describe,
    no_weights,
)
from funnet.core.building import wrap
from funnet.core.functions import checked_result
from funnet.core.layer import Independent, require_layer
from funnet.core.mode import require_key
from funnet.core.part import Ends
from funnet.core.state import is_state
from funnet.ops.native import products_in, runs_on_kernels
from funnet.utils.foreign import as_arrays, with_known_dtypes
from funnet.utils.gradients import ShapeTree, abstract, as_gradient, has_floats, is_float, wide, zero_gradient
from funnet.utils.origins import cast, unrounded
from funnet.utils.padded import has_padded, is_padded, without_masks
from funnet.utils.trees import differences, shapes_by_path
from funnet.validation.inputs import NO_PADDED, Takes, floats, is_array
from funnet.validation.padding import Rule

Precision: TypeAlias = Literal["input", "fastest", "wide", "given"]
"""
- `"input"`: the formula gets every float in the dtype of the first input.
- `"fastest"`: the same, except that on the native kernels, which take only float32, bfloat16 is as for
`"wide"`. - `"wide"`: it gets them in float32 or wider, and its output is rounded to the input's dtype at the
end. - `"given"`: nothing is cast on the way in.
"""


def casting(bare: Layer, precision: Precision) -> Layer:
    """`bare`, computing in this precision.

    Its formulas may broadcast a weight along leading axes, whatever the caller has told JAX about that.
    Its backward may return a gradient for an optional weight that is absent, which is dropped.
    """

    def dtype_for(arrays: Tree) -> Any:
        if (given := _first_dtype(arrays)) is None or precision == "given":
            return None
        is_widened = precision == "fastest" and given == jnp.bfloat16 and runs_on_kernels()
        return wide(given) if precision == "wide" or is_widened else given

    def around_forward(
        forward: Any, weights: Weights, x: Tree, mode: Mode, **masks: Any
    ) -> tuple[Tree, Cache]:
        weights, cast_x = cast_floats((weights, x), dtype_for(x))
        with jax.numpy_rank_promotion("allow"), products_in(_first_dtype(x)):
            y, cache = forward(weights, cast_x, mode, **masks)
        if dtype_for(x) is None:
            return y, cache
        rounded = cast_floats(y, _first_dtype(x))
        narrow = {id(cast_x): x, id(y): rounded}  # A cache that keeps either of them keeps the small one.
        return rounded, jax.tree.map(lambda leaf: narrow.get(id(leaf), leaf), cache)

    def going_back(backward: Backward, weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        with jax.numpy_rank_promotion("allow"), products_in(_first_dtype(dy)):
            if precision == "wide" or (precision == "fastest" and dtype_for(dy) != _first_dtype(dy)):
                cache, dy = cast_floats((cache, dy), dtype_for(dy))
            return checked_result("backward", backward(cast_floats(weights, dtype_for(dy)), cache, dy))

    def around_backward(backward: Backward, weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = going_back(backward, weights, cache, dy)
        return dx, _like(weights, grads) if jax.tree.leaves(grads) else ()

    def decode(own: Decode, weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
        return around_forward(lambda weights, x, mode: own(weights, x, state, at), weights, x, INFERENCE)

    return wrap(
        bare,
        around_forward,
        around_backward,
        products=bare.products and partial(going_back, bare.products),
        decode=bare.decode and partial(decode, bare.decode),
    )


def _first_dtype(arrays: Tree) -> Any:
    return next((jnp.result_type(leaf) for leaf in jax.tree.leaves(arrays) if is_float(leaf)), None)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    """`tree` with its floats as JAX arrays of `dtype`, or of their own if that is `None`. State stays."""

    def cast_one(leaf: Any) -> Any:
        if is_state(leaf):
            return leaf
        if getattr(leaf, "dtype", None) == jnp.bfloat16 and dtype == jnp.float32 and runs_on_kernels():
            return unrounded(leaf)
        return cast(leaf, dtype if is_float(leaf) else None)

    return jax.tree.map(cast_one, tree, is_leaf=is_state)


def _like(weights: Weights, grads: Weights) -> Weights:
    if isinstance(grads, dict):
        return {name: _like(weights[name], grad) for name, grad in grads.items() if name in weights} or ()
    return jax.tree.map(lambda weight, grad: cast(grad, jnp.result_type(weight)), weights, grads)


Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each weight, by path."""

_ANY_FLOATS = floats("...")


def guarded(
    bare: Layer,
    *,
    takes: Takes = _ANY_FLOATS,
    shapes: Callable[[Any], Shapes] | None = None,
    padding: Rule | None = None,
    precision: Precision = "input",
    needs: Callable[[Weights, Mode], None] = lambda weights, mode: None,
    independent: Independent = None,
) -> Layer:
    """Return `bare` with the checks, the casts and the handling of `Padded` that the built-in layers have.

    Its functions then see only inputs and weights that fit, in one dtype, and need not cast their results.

    Args:
        takes: A function that refuses an input of the wrong form, such as
            `fn.validation.floats("batch", "time", "features")`. By default, any one array of floats will do.
        shapes: From an input to the shape of each weight, by path. By default, they are those that `init`
            gives.
        padding: How the formula takes `Padded`, such as `fn.validation.with_mask`. With none, `Padded` is
            refused, unless the layer has `independent="steps"` or `takes_padded=True`.
        precision: The dtype that the formula computes in: that of the `"input"`, a `"wide"` one of float32 or
            more, the `"fastest"` of those two, or whatever is `"given"`. The parts of a combinator do their
            own casts.
        needs: A function of `(weights, mode)` that refuses anything else about those.
        independent: The value of that field, if `bare` does not state it.
    """
    require_layer(bare, "what guarded is given")
    if not (shapes or bare.parts or bare.init is no_weights):
        shapes = partial(_shapes_from, bare.init)
    layer = bare if bare.parts else casting(bare, precision)
    layer = layer if padding is None else padding(layer)
    layer = dataclasses.replace(layer, independent=independent or layer.independent)

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        takes(x := with_known_dtypes(x))
        if shapes:
            shapes(without_masks(x))
        return layer.init(key, without_masks(x) if shapes else x)

    def around_forward(forward: Forward, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        takes(x := as_arrays(x))
        if has_padded(x) and not layer.takes_padded:
            raise LayerError(NO_PADDED)
        if not bare.parts:
            weights = as_arrays(weights)
            _require_weights(weights, shapes(without_masks(x)) if shapes else {}, x)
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

    return wrap(layer, around_forward, around_backward, init=no_weights if bare.init is no_weights else init)


def weightless(forward: Forward, backward: Backward, name: str, **fields: Any) -> Layer:
    """A layer that takes any pytree, with no guard but against weights."""

    def checked(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        _require_weights(weights, {}, x)
        return forward(weights, as_arrays(x), mode)

    return Layer(no_weights, checked, backward, name=name, **fields)


def _shapes_from(init: Init, x: Tree) -> Shapes:
    return shapes_by_path(jax.eval_shape(lambda: init(jax.random.key(0), abstract(x))))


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
