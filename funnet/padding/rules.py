"""The rules by which layers take `Padded`. Under each, a sequence gets what it would get alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from funnet.ops.window import Window
from funnet.padding.padded import Mask, at_the_front, common_mask, moved
from funnet.padding.unpadding import Plan, Rule, Steps, rule


@rule
def stepwise(mask: jax.Array) -> Plan:
    """For a formula that treats each step on its own."""
    return Plan([Steps(mask)], Steps(mask))


@rule
def with_mask(mask: Mask, *state: Mask) -> Plan:
    """For a formula that leaves out or steps over the padding by itself. Its forward takes `mask=`."""
    return Plan([Steps(mask), *(Steps() for _ in state)], Steps(mask), masks={"mask": mask})


@rule
def from_the_first_step(mask: jax.Array) -> Plan:
    """For a formula that counts from the first step. It finds the real steps at the front."""
    steps = Steps(mask, at_the_front(mask))
    return Plan([steps], steps)


@rule
def to_the_last_step(mask: jax.Array) -> Plan:
    """For a formula that reads the last step alone. It finds the real steps at the back."""
    return Plan([Steps(mask, at_the_front(mask)[:, ::-1])])


@rule
def averaged(mask: jax.Array) -> Plan:
    """For a mean over all steps. Its forward takes `mask=`, to count them."""
    return Plan([Steps(mask)], masks={"mask": mask})


@rule
def maximized(mask: jax.Array) -> Plan:
    """For a maximum over all steps, which the padding must not win."""
    return Plan([Steps(mask)], nonempty=mask.any(axis=1), fill=-jnp.inf)


@rule
def attending(mask: Mask, *memory: Mask) -> Plan:
    """For attention, whose forward takes `mask=` and `memory_mask=`."""
    memory_mask = memory[0] if memory else mask
    nonempty = None if memory_mask is None else memory_mask.any(axis=1)
    masks = {"mask": mask, "memory_mask": memory_mask}
    return Plan([Steps(mask), *map(Steps, memory)], Steps(mask), nonempty, masks)


@rule
def real_in_both(prediction: Mask, target: Mask) -> Plan:
    """For a loss, which counts the steps that are real on both sides. Its forward takes `mask=`."""
    mask = common_mask([prediction, target])
    return Plan([Steps(mask), Steps(mask)], masks={"mask": mask})


def merged(fill: Any = 0, keeps_steps: bool = True) -> Rule:
    """For a formula of several inputs. Their steps are paired in order, wherever their padding is.

    The result is laid out as the first of them is, and is as long as the shortest.
    """

    def plan(*masks: Mask) -> Plan:
        first = next(mask for mask in masks if mask is not None)
        inputs, aligned = [], []
        for mask in masks:
            stays = mask is None or mask is first or mask.shape != first.shape or mask.ndim == 1
            inputs.append(Steps(mask) if stays else Steps(mask, first))
            aligned.append(mask if stays else moved(mask, mask, first))
        return Plan(inputs, Steps(common_mask(aligned) if keeps_steps else None), fill=fill)

    return rule(plan)


def stretched(factor: int) -> Rule:
    """For a formula that makes `factor` steps of each. It finds the real steps at the front, with `mask=`."""

    def plan(mask: jax.Array) -> Plan:
        steps = Steps(mask, at_the_front(mask))
        output = steps if factor == 1 else Steps(jnp.repeat(at_the_front(mask), factor, axis=1))
        return Plan([steps], output, masks={"mask": steps.inside})

    return rule(plan)


def windowed(place: Callable[[tuple[int, ...]], Window], fill: Any = 0, takes_mask: bool = False) -> Rule:
    """For a window that slides along time. It finds the real steps at the front, with no gaps.

    An output is real where the sequence alone would have one. If the window keeps every sequence's
    length, the steps go back to where they were, so that the output lines up with the input.
    """

    def plan(mask: jax.Array) -> Plan:
        window, steps = place((*mask.shape, 1)), Steps(mask, at_the_front(mask))
        if window.stride == (1,) and window.output == window.space:
            output = steps
        else:
            lengths, starts = mask.sum(axis=1, keepdims=True), jnp.arange(window.output[0]) * window.stride[0]
            ends = starts[None] + window.span[0] - sum(window.padding[0])
            output = Steps((ends <= lengths) & (lengths > 0))
        return Plan([steps], output, masks={"mask": steps.inside} if takes_mask else {}, fill=fill)

    return rule(plan)
