"""The rules by which a formula on plain arrays takes `Padded`. Each sequence gets what it would get alone.

The padding is blanked on the way in and on the way out, forward and back. A rule says where each
array's real steps are, and where the formula wants them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Backward, Cache, Layer, Mode, Tree, Weights
from funnet.core.building import wrap
from funnet.core.state import Wrapped, record
from funnet.core.stepwise import OnRealSteps, stepwise_fields
from funnet.ops.window import Window
from funnet.utils.padded import (
    Layout,
    Mask,
    at_the_front,
    common_mask,
    is_padded,
    mask_of,
    masked,
    paired,
)


class Plan(NamedTuple):
    """What a rule decides for one call.

    Attributes:
        inputs: The steps of each input.
        output: The steps of the output, or of the first of several.
        nonempty: The examples that have a step to read. The output of the others is zero.
        masks: Masks for a forward that counts steps, which it is given by name.
        fill: What the formula finds in the padding.
    """

    inputs: Sequence[Layout]
    output: Layout = Layout()
    nonempty: Mask = None
    masks: Mapping[str, Mask] = MappingProxyType({})
    fill: Any = 0


@record
class _Unpadded(Wrapped):
    inputs: Sequence[Layout]
    output: Layout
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
            return _each(lambda steps, dx: steps.outward(dx, is_gradient=True), cache.inputs, dx), grads

        def products(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Tree]:
            assert layer.products is not None
            dx, found = around_backward(layer.products, weights, cache, dy)
            if isinstance(cache, _Unpadded):
                found = OnRealSteps(found, _as_inside(cache.output), _as_inside(cache.inputs[-1]))
            return dx, found

        changes: dict[str, Any] = dict(products=layer.products and products, takes_padded=True)
        return wrap(layer, around_forward, around_backward, **changes)

    unpadding.__name__, unpadding.__doc__ = plan_for.__name__, plan_for.__doc__
    return unpadding


def _as_inside(steps: Layout) -> Mask:
    return steps.outside if steps.inside is None else steps.inside


def _listed(x: Tree) -> Sequence[Tree]:
    return x if isinstance(x, tuple | list) else [x]


def _each(f: Callable[[Layout, Tree], Tree], steps: Sequence[Layout], x: Tree) -> Tree:
    results = tuple(f(own, item) for own, item in zip(steps, _listed(x), strict=True))
    return results if isinstance(x, tuple | list) else results[0]


def _first(f: Callable[[Tree], Tree], y: Tree) -> Tree:
    return (f(y[0]), *y[1:]) if isinstance(y, tuple | list) else f(y)


def stepwise(layer: Layer) -> Layer:
    """For a formula that treats each step on its own. A layer with `independent="steps"` has it already."""
    return dataclasses.replace(layer, **stepwise_fields(layer))


@rule
def with_mask(mask: Mask, *state: Mask) -> Plan:
    """For a formula that leaves out or steps over the padding by itself, wherever that is.

    Its forward takes `mask=`, and finds zeros in the padding, which may lie between real steps.
    """
    return Plan([Layout(mask), *(Layout() for _ in state)], Layout(mask), masks={"mask": mask})


@rule
def from_the_first_step(mask: jax.Array) -> Plan:
    """For a causal formula, such as a recurrence. It finds the real steps at the front, and needs no mask."""
    steps = Layout(mask, at_the_front(mask))
    return Plan([steps], steps)


@rule
def to_the_first_step(mask: jax.Array) -> Plan:
    """For a formula that reads the first step alone. It finds the real steps at the front."""
    return Plan([Layout(mask, at_the_front(mask))])


@rule
def with_a_step_in_front(mask: jax.Array) -> Plan:
    """For a formula that puts one more step before the others."""
    return Plan([Layout(mask)], Layout(jnp.pad(mask, ((0, 0), (1, 0)), constant_values=True)))


@rule
def to_the_last_step(mask: jax.Array) -> Plan:
    """For a formula that reads the last step alone. It finds the real steps at the back."""
    return Plan([Layout(mask, at_the_front(mask)[:, ::-1])])


@rule
def averaged(mask: jax.Array) -> Plan:
    """For a mean over all steps. Its forward takes `mask=`, to count them."""
    return Plan([Layout(mask)], masks={"mask": mask})


@rule
def maximized(mask: jax.Array) -> Plan:
    """For a maximum over all steps, which the padding must not win."""
    return Plan([Layout(mask)], nonempty=mask.any(axis=1), fill=-jnp.inf)


@rule
def attending(mask: Mask, *memory: Mask) -> Plan:
    """For attention, whose forward takes `mask=` and `memory_mask=`."""
    memory_mask = memory[0] if memory else mask
    nonempty = None if memory_mask is None else memory_mask.any(axis=1)
    masks = {"mask": mask, "memory_mask": memory_mask}
    return Plan([Layout(mask), *map(Layout, memory)], Layout(mask), nonempty, masks)


@rule
def querying(mask: Mask, keys: Mask, values: Mask, *bias: Mask) -> Plan:
    """For `dot_product_attention`, whose forward takes `mask=` and `key_mask=`."""
    layouts, key_mask = keys_and_values(keys, values)
    inputs = [Layout(mask), *layouts, *map(Layout, bias)]
    return Plan(inputs, Layout(mask), masks={"mask": mask, "key_mask": key_mask})


def keys_and_values(keys: Mask, values: Mask) -> tuple[list[Layout], Mask]:
    """As `paired`, for two masks of which both may be `None`."""
    return ([Layout(), Layout()], None) if keys is None and values is None else paired([keys, values])


@rule
def real_in_both(prediction: Mask, target: Mask) -> Plan:
    """For a loss, which counts the steps that are real on both sides. Its forward takes `mask=`."""
    mask = common_mask([prediction, target])
    return Plan([Layout(mask), Layout(mask)], masks={"mask": mask})


def merged(fill: Any = 0, keeps_steps: bool = True) -> Rule:
    """For a formula of several inputs. Their steps are paired in order, wherever their padding is.

    The result is laid out as the first of them is, and is as long as the shortest.
    """

    def plan(*masks: Mask) -> Plan:
        inputs, mask = paired(masks)
        return Plan(inputs, Layout(mask if keeps_steps else None), fill=fill)

    return rule(plan)


def stretched(factor: int) -> Rule:
    """For a formula that makes `factor` steps of each. It finds the real steps at the front, with `mask=`."""

    def plan(mask: jax.Array) -> Plan:
        steps = Layout(mask, at_the_front(mask))
        output = steps if factor == 1 else Layout(jnp.repeat(at_the_front(mask), factor, axis=1))
        return Plan([steps], output, masks={"mask": steps.inside})

    return rule(plan)


def windowed(place: Callable[[tuple[int, ...]], Window], fill: Any = 0, takes_mask: bool = False) -> Rule:
    """For a window that slides along time. It finds the real steps at the front, with no gaps.

    An output is real where the sequence alone would have one. If the window keeps every sequence's
    length, the steps go back to where they were, so that the output lines up with the input.
    """

    def plan(mask: jax.Array) -> Plan:
        window, steps = place((*mask.shape, 1)), Layout(mask, at_the_front(mask))
        if window.stride == (1,) and window.output == window.space:
            output = steps
        else:
            lengths, starts = mask.sum(axis=1, keepdims=True), jnp.arange(window.output[0]) * window.stride[0]
            ends = starts[None] + window.span[0] - sum(window.padding[0])
            output = Layout((ends <= lengths) & (lengths > 0))
        return Plan([steps], output, masks={"mask": steps.inside} if takes_mask else {}, fill=fill)

    return rule(plan)
