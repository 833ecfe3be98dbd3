"""How a layer that treats each step on its own comes to take `Padded`.

Its functions get plain arrays. Where the padding was, they find copies of a real step, since zeros may be
outside a formula's domain, and a gradient of zero times an infinite derivative is NaN. What they return for
those steps is blanked. A combinator's parts get the mask back, so they may look along time.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.functions import checked_result, no_weights
from funnet.core.mode import Mode
from funnet.core.state import Wrapped, record
from funnet.utils.errors import LayerError, describe
from funnet.utils.gradients import ShapeTree, is_float, require_dx
from funnet.utils.padded import (
    Layout,
    Mask,
    Padded,
    expand,
    has_padded,
    is_padded,
    mask_of,
    masked,
    moved,
    paired,
    values_of,
    without_masks,
)
from funnet.utils.trees import Cache, Tree, Weights

_YOUR_OWN = "deal with Padded in the combinator, and say takes_padded=True"


@record
class _StepwiseCache(Wrapped):
    inputs: Sequence[Layout]
    mask: Mask
    x: ShapeTree


@record
class _PartCache(Wrapped):
    x: ShapeTree
    y: ShapeTree
    y_masks: Sequence[Mask]


@record
class OnRealSteps:
    """What `products` gave, and where the real steps of its layer's output and last input are."""

    products: Tree
    output: Mask
    last_input: Mask


def stepwise_fields(layer: Any) -> dict[str, Any]:
    """The fields of a `Layer` whose functions are those of `layer`, but take `Padded` too."""
    own = {role: getattr(layer, role) for role in ("init", "forward", "backward", "plain", "products")}
    parts, rebuild = layer.parts, layer.rebuild

    def function(role: str, mask: Mask) -> Any:
        if not parts:
            return own[role]
        return getattr(rebuild({key: _with_mask(part, mask) for key, part in parts.items()}), role)

    def init(key: jax.Array, x: Tree) -> Weights:
        return own["init"](key, without_masks(x))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if not has_padded(x):
            return own["forward"](weights, x, mode)
        if any(part.independent != "steps" for part in parts.values()) and not _is_one_array(x):
            raise LayerError(f"only it knows which of {describe(x)} each part reads; {_YOUR_OWN}")
        values, inputs, mask = _unpadded(x)
        y, cache = checked_result("forward", function("forward", mask)(weights, values, mode))
        return _padded(y, mask), _StepwiseCache(cache, inputs, mask, ShapeTree.of(values))

    def plain(weights: Weights, x: Tree, mode: Mode) -> Tree:
        if not has_padded(x):
            return own["plain"](weights, x, mode)
        values, _, mask = _unpadded(x)
        return _padded(function("plain", mask)(weights, values, mode), mask)

    def back(role: str, weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        if not isinstance(cache, _StepwiseCache):
            return own[role](weights, cache, dy)
        dy = jax.tree.map(lambda each: masked(each.values, cache.mask), dy, is_leaf=is_padded)
        dx, grads = checked_result("backward", function(role, cache.mask)(weights, cache.inner, dy))
        require_dx(dx, cache.x.tree, "", layer.name)
        dx = _each(partial(Layout.outward, is_gradient=True), cache.inputs, cache.x, dx)
        return dx, OnRealSteps(grads, cache.mask, cache.mask) if role == "products" else grads

    return dict(
        init=no_weights if own["init"] is no_weights else init,
        forward=functools.wraps(own["forward"])(forward),
        backward=functools.wraps(own["backward"])(partial(back, "backward")),
        plain=own["plain"] and plain,
        products=own["products"] and partial(back, "products"),
        takes_padded=True,
    )


def _is_one_array(x: Tree) -> bool:
    return len(jax.tree.leaves(x, is_leaf=is_padded)) == 1


def _unpadded(x: Tree) -> tuple[Tree, list[Layout], Mask]:
    """The plain arrays, where the steps of each were, and the steps that are real in all."""
    leaves, nesting = jax.tree.flatten(x, is_leaf=is_padded)
    for leaf in leaves:
        values_of(leaf)  # This refuses a mask that does not fit.
    inputs, mask = paired(list(map(mask_of, leaves)))
    values = [
        _filled(moved(jnp.asarray(leaf.values), *steps), mask) if is_padded(leaf) else leaf
        for leaf, steps in zip(leaves, inputs, strict=True)
    ]
    return jax.tree.unflatten(nesting, values), inputs, mask


def _filled(values: jax.Array, mask: Any) -> jax.Array:
    """`values`, with each sequence's first real step in its padding. One with no such step gets ones."""
    filler = jnp.ones((), values.dtype) if is_float(values) else jnp.zeros((), values.dtype)
    if mask.ndim == 2 and mask.shape[1] != 0:
        first = jnp.take_along_axis(values, expand(mask.argmax(axis=1), values.ndim), axis=1, mode="clip")
        filler = jnp.where(expand(mask.any(axis=1), values.ndim), jax.lax.stop_gradient(first), filler)
    return jnp.where(expand(mask, values.ndim), values, filler)


def _padded(y: Tree, mask: Any) -> Tree:
    if any(jnp.shape(leaf)[: mask.ndim] != mask.shape for leaf in jax.tree.leaves(y)):
        raise LayerError(
            f'with independent="steps", its output must keep the axes {mask.shape}, but is {describe(y)}'
        )
    return jax.tree.map(Layout(mask).outward, y)


def _each(f: Callable[[Any, Any], Any], items: Sequence[Any], like: ShapeTree, gradient: Tree) -> Tree:
    """`f(item, array)` for each array of a gradient, which has `None` where `like` has integers."""
    arrays = like.structure.flatten_up_to(like.gradient(jax.tree.leaves(gradient)))
    return jax.tree.unflatten(like.structure, [f(*pair) for pair in zip(items, arrays, strict=True)])


def _with_mask(part: Any, mask: Any) -> Any:
    """`part`, for a combinator that sees plain arrays. It gets those with the mask's axes as `Padded`."""

    def has_steps(leaf: Any) -> bool:
        return jnp.shape(leaf)[: mask.ndim] == mask.shape

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if not (
            any(map(has_steps, jax.tree.leaves(x))) and (part.independent == "steps" or _is_one_array(x))
        ):
            raise LayerError(
                f'with independent="steps", it must give {part.name} one array with the axes {mask.shape}, '
                f"and not {describe(x)}; otherwise {_YOUR_OWN}"
            )
        given = jax.tree.map(lambda leaf: Layout(mask).outward(leaf) if has_steps(leaf) else leaf, x)
        y, cache = part.forward(weights, given, mode)
        outputs, nesting = jax.tree.flatten(y, is_leaf=is_padded)
        if not all(is_padded(each) and each.mask.shape == mask.shape for each in outputs):
            raise LayerError(
                f'with independent="steps", its parts must keep the axes {mask.shape}, but {part.name} '
                f"turns {describe(x)} into {describe(y)}; otherwise {_YOUR_OWN}"
            )
        y = jax.tree.unflatten(nesting, [_filled(moved(o.values, o.mask, mask), mask) for o in outputs])
        return y, _PartCache(cache, ShapeTree.of(x), ShapeTree.of(y), [each.mask for each in outputs])

    def backward(weights: Weights, cache: _PartCache, dy: Tree) -> tuple[Tree, Weights]:
        dy = _each(lambda own, d: Padded(moved(masked(d, mask), mask, own), None), cache.y_masks, cache.y, dy)
        dx, grads = part.backward(weights, cache.inner, dy)
        return cache.x.gradient(jax.tree.leaves(dx)), grads

    return part.replace(forward=forward, backward=backward)
