"""The dtype that a formula computes in. Whichever it is, each gradient comes back in its weight's own."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import Backward, Cache, Layer, Mode, Tree, Weights
from funnet.core.gradients import is_float, wide
from funnet.core.state import is_state
from funnet.core.wrapping import wrap
from funnet.ops.per_example import is_product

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
