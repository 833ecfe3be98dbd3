"""How a formula on plain arrays comes to take `Padded`.

The padding is blanked on the way in and on the way out, forward and back. A rule says where each
array's real steps are, and where the formula wants them. The rules are in `rules.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax

from funnet.core import Backward, Cache, Layer, Mode, Tree, Weights
from funnet.core.state import Wrapped, record
from funnet.core.wrapping import wrap
from funnet.ops.per_example import is_product
from funnet.padding.padded import Mask, Padded, is_padded, mask_of, masked, moved


class Steps(NamedTuple):
    """Where one array's real steps are `outside` the formula, and `inside` it if that differs."""

    outside: Mask = None
    inside: Mask = None

    def inward(self, given: Tree, fill: Any = 0) -> Tree:
        """The plain array of an input, or of an output's gradient."""
        values = given.values if is_padded(given) else given
        if self.inside is None:
            return masked(values, self.outside, fill)
        return moved(values, self.outside, self.inside, fill)

    def outward(self, values: Tree, is_gradient: bool = False) -> Tree:
        """An output, or an input's gradient, as the caller gets it."""
        if self.outside is None:
            return values
        mask = self.outside
        placed = masked(values, mask) if self.inside is None else moved(values, self.inside, mask)
        return Padded(placed, None if is_gradient else mask)


class Plan(NamedTuple):
    """What a rule decides for one call.

    Attributes:
        inputs: The steps of each input.
        output: The steps of the output, or of the first of several.
        nonempty: The examples that have a step to read. The output of the others is zero.
        masks: Masks for a forward that counts steps, which it is given by name.
        fill: What the formula finds in the padding.
    """

    inputs: Sequence[Steps]
    output: Steps = Steps()
    nonempty: Mask = None
    masks: Mapping[str, Mask] = MappingProxyType({})
    fill: Any = 0


@record
class _Unpadded(Wrapped):
    inputs: Sequence[Steps]
    output: Steps
    nonempty: Mask


Rule = Callable[[Layer], Layer]
"""From a layer on plain arrays to one that takes `Padded` too."""


def rule(plan_for: Callable[..., Plan]) -> Rule:
    """The rule that follows a plan. `plan_for` is given the mask of each input, if any of them has one."""

    def unpadding(layer: Layer) -> Layer:
        def around_forward(forward: Any, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            if not any(map(is_padded, _listed(x))):
                return forward(weights, x, mode)
            plan = plan_for(*map(mask_of, _listed(x)))
            x = _each(lambda steps, given: steps.inward(given, plan.fill), plan.inputs, x)
            y, cache = forward(weights, x, mode, **plan.masks)
            y = _first(lambda y: plan.output.outward(masked(y, plan.nonempty)), y)
            return y, _Unpadded(cache, plan.inputs, plan.output, plan.nonempty)

        def around_backward(
            backward: Backward, weights: Weights, cache: Cache, dy: Tree
        ) -> tuple[Tree, Weights]:
            if not isinstance(cache, _Unpadded):
                return backward(weights, cache, dy)
            dy = _first(lambda dy: masked(cache.output.inward(dy), cache.nonempty), dy)
            dx, grads = backward(weights, cache.inner, dy)
            if not layer.parts:
                grads = jax.tree.map(partial(_on_real_steps, cache), grads, is_leaf=is_product)
            return _each(lambda steps, dx: steps.outward(dx, is_gradient=True), cache.inputs, dx), grads

        return wrap(layer, around_forward, around_backward)

    return unpadding


def _on_real_steps(cache: _Unpadded, gradient: Any) -> Any:
    """A gradient as it is, or a product that now knows where the padding is."""
    steps = cache.inputs[-1] if getattr(gradient, "along_memory", False) else cache.output
    mask = steps.outside if steps.inside is None else steps.inside
    return gradient.only(mask) if is_product(gradient) and mask is not None else gradient


def _listed(x: Tree) -> Sequence[Tree]:
    return x if isinstance(x, tuple | list) else [x]


def _each(f: Callable[[Steps, Tree], Tree], steps: Sequence[Steps], x: Tree) -> Tree:
    results = tuple(f(own, item) for own, item in zip(steps, _listed(x), strict=True))
    return results if isinstance(x, tuple | list) else results[0]


def _first(f: Callable[[Tree], Tree], y: Tree) -> Tree:
    return (f(y[0]), *y[1:]) if isinstance(y, tuple | list) else f(y)
