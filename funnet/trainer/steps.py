"""The compiled part of training: many optimiser steps in one call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from funnet.core import Mode, Tree, Weights
from funnet.core.state import Kept, is_state, update_state
from funnet.ops.backend import all_at_once, choose
from funnet.trainer.averaging import next_average
from funnet.trainer.chunks import Rows, is_rows
from funnet.trainer.data import Batch, count
from funnet.trainer.early_updates import EarlyUpdates
from funnet.trainer.formulas import no_bounds
from funnet.trainer.in_place import any_of, guarded_update, nonfinite
from funnet.trainer.optimizers import CannotServe, Offer, updated
from funnet.trainer.passes import Pass, Recipe, accumulated, mode_of, one_pass
from funnet.transforms.lora import with_bases, without_bases
from funnet.transforms.objective import penalties_in
from funnet.utils.gradients import zero_gradient
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import compiled
from funnet.utils.origins import noting

_STEPS_WITHOUT_THE_HOST = 16


class Carry(NamedTuple):
    """What one step hands to the next."""

    weights: Weights
    optimizer_state: Tree
    step: jax.Array
    moving_average: Weights = None


Losses = tuple[jax.Array, dict[str, jax.Array]]
"""A mean loss, and its penalties by name."""

Update = Callable[[], tuple[Weights, Tree]]
"""Gives the weights and the optimiser's state after an update."""


def learn(
    recipe: Recipe, carry: Carry, batch: Batch, key: jax.Array, is_guarded: bool = False
) -> tuple[Pass, Update]:
    """The pass over a batch, and the update that follows from it. The step's number fixes its draws.

    An update that `is_guarded` waits for all the gradients by itself.
    """
    if recipe.update_in_backward:
        return _update_in_backward(recipe, carry, batch, mode_of(key, carry.step))
    return _update_after_backward(recipe, carry, batch, mode_of(key, carry.step), is_guarded)


def next_carry(
    recipe: Recipe, carry: Carry, weights: Weights, state: Tree, batch: Batch, key: jax.Array
) -> Carry:
    """The carry, without bases, after an update that gave these weights and this state of the optimiser."""
    number, mode = carry.step + 1, mode_of(key, carry.step)
    average = next_average(recipe, carry.moving_average, weights, state, number, batch[0], mode)
    return recipe.divided(Carry(without_bases(recipe.net, weights), state, number, average))


def _update_after_backward(
    recipe: Recipe, carry: Carry, batch: Batch, mode: Mode, is_guarded: bool
) -> tuple[Pass, Update]:
    trained, whole = partial(without_bases, recipe.net), partial(with_bases, recipe.net, source=carry.weights)
    found = accumulated(recipe, carry.weights, batch, mode)
    grads, statistics = recipe.divided(trained(found.means.grads)), found.means.statistics
    if recipe.statistics:
        statistics = statistics | {"squares": trained(statistics["squares"]), "taps": found.taps}
    grads = grads if recipe.kernels is None or is_guarded else all_at_once(grads)
    on_xla = recipe._replace(kernels=None)
    objective = Offer(
        value=found.means.loss,
        value_fn=lambda weights: accumulated(recipe, whole(weights), batch, mode).means.loss,
        obj_fn=lambda weights: accumulated(on_xla, whole(weights), batch, mode).means.loss,
        grad_fn=lambda weights, _: trained(accumulated(recipe, whole(weights), batch, mode).means.grads),
    )

    def update() -> tuple[Weights, Tree]:
        arguments = grads, carry.optimizer_state, trained(carry.weights), objective
        weights, state = updated(recipe.optimizer, *arguments, **statistics)
        return whole(weights), state

    return found, update


def _update_in_backward(recipe: Recipe, carry: Carry, batch: Batch, mode: Mode) -> tuple[Pass, Update]:
    def update(grads: Weights, state: Tree, weights: Weights, loss: jax.Array) -> tuple[Weights, Tree]:
        return updated(recipe.optimizer, grads, state, weights, Offer(loss, *[_no_search] * 3))

    early = EarlyUpdates(update, carry.weights, carry.optimizer_state)
    found, messages = one_pass(recipe, carry.weights, batch, mode, early.inside)
    arguments = found.means.grads, carry.optimizer_state, carry.weights, found.means.loss
    return found, lambda: early.merged(*update(*arguments), messages)


def _no_search(*_: Any) -> jax.Array:
    raise CannotServe(
        "update_in_backward cannot serve an optimizer that searches along a line, or tries other weights in "
        "any way, which needs all the gradients at once; leave update_in_backward off"
    )


class _Loop(NamedTuple):
    at: jax.Array
    carry: Carry
    losses: Losses
    is_good: jax.Array
    faults: Weights = None
    bounds: Tree = None


def _steps(
    recipe: Recipe,
    carry: Carry,
    bases: Weights,
    stacked: Batch,
    start: int,
    stop: int,
    key: jax.Array,
    skip: bool = False,
    in_place: bool = False,
    looped: bool = True,
) -> tuple[Carry, Losses, Weights]:
    """Take a step on each of `stacked[start:stop]`. Unless `looped`, `stop` must be `start + 1`.

    It returns the new carry, the losses at their batches' indices, and for each weight whether the steps
    made it NaN or infinite. The bounds are ordinary arguments, so any number of steps runs the same
    compiled code, and gives the same bits however the steps are divided among calls. `bases` has the base of
    each `lora`, which the carry lacks, since returning it would copy it.

    `in_place`, the carry is used up, so a step cannot be taken back. So each is `guarded_update`, and the
    loop ends before one that would not be finite. With
    `skip`, the step is one that `is_skipped`: the update is made, but the network's own state stays as it is.
    """

    def unless_skipped(old: Tree, new: Tree) -> Tree:
        return None if new is None else jax.tree.map(partial(jnp.where, skip), old, new)

    @noting()  # The update asks what the gradients were made of.
    def one(loop: _Loop) -> _Loop:
        whole = joined(recipe, loop.carry, bases)
        batch = recipe.augmented(batch_at(loop.at, stacked), mode_of(key, whole.step))
        found, update = learn(recipe, whole, batch, key, in_place)
        losses, next_values = (
            noted(loop.losses, loop.at, (found.means.loss, found.means.penalties)),
            found.next_values,
        )
        if in_place:
            next_values = jax.tree.map(unless_skipped, whole.weights, next_values, is_leaf=is_state)

        def settled() -> tuple[Weights, Tree]:
            """The network's own next values overwrite the optimiser's."""
            weights, state = update()
            return without_bases(recipe.net, update_state(weights, Kept(next_values, ()))), state

        def after(weights: Weights, state: Tree) -> Carry:
            return next_carry(
                recipe, whole, with_bases(recipe.net, weights, whole.weights), state, batch, key
            )

        if not in_place:
            return loop._replace(at=loop.at + 1, carry=after(*settled()), losses=losses)
        is_wanted = loop.is_good & (jnp.isfinite(found.means.loss) | skip)
        new, faults, is_good, bounds = guarded_update(
            settled, loop.carry[:2], loop.bounds, is_wanted, recipe.kernels
        )
        carry = after(*new)
        step, average = jax.tree.map(partial(jnp.where, is_good), carry[2:], loop.carry[2:])
        faults = jax.tree.map(partial(jnp.where, loop.is_good), faults, loop.faults)
        return _Loop(loop.at + 1, Carry(*carry[:2], step, average), losses, is_good, faults, bounds)

    first = _Loop(jnp.asarray(start), recipe.divided(carry), no_losses(recipe, stacked), jnp.array(True))
    if in_place:
        no_faults = jax.tree.map(lambda _: jnp.array(False), carry.weights)
        first = first._replace(faults=no_faults, bounds=[no_bounds() for _ in jax.tree.leaves(carry[:2])])
    last = _looping(one, first, stop, is_on_kernels=recipe.kernels is not None) if looped else one(first)
    faults = last.faults if in_place else nonfinite(carry.weights, last.carry.weights)
    return recipe.divided((last.carry, last.losses, faults))


def _looping(one: Callable[[_Loop], _Loop], first: _Loop, stop: int, is_on_kernels: bool) -> _Loop:
    """Take steps up to `stop`, or to the first that is not good.

    A GPU's host waits for the device in each turn of a loop whose length is not known. So there a turn is a
    scan of several steps, for as long as so many are left.
    """

    def in_turns_of(count: int, turn: Callable[[_Loop], _Loop], loop: _Loop) -> _Loop:
        return lax.while_loop(lambda loop: loop.is_good & (loop.at + count <= stop), turn, loop)

    def several(loop: _Loop) -> _Loop:
        return lax.scan(lambda loop, _: (traced_once(loop), None), loop, length=_STEPS_WITHOUT_THE_HOST)[0]

    if is_on_kernels:
        return in_turns_of(1, one, first)
    traced_once = jax.jit(one)
    singly = partial(in_turns_of, 1, traced_once)
    return choose(
        first, cpu=singly, gpu=lambda loop: singly(in_turns_of(_STEPS_WITHOUT_THE_HOST, several, loop))
    )


steps = compiled(fixed=1, static_argnames=("in_place", "looped"))(_steps)
steps_in_place = compiled(fixed=1, static_argnames=("in_place", "looped"), donate_argnames="carry")(_steps)


@compiled(fixed=1)
def is_skipped(recipe: Recipe, carry: Carry, stacked: Batch, index: int, key: jax.Array) -> jax.Array:
    """Whether the gradients of a batch are not finite, and the optimiser keeps that out of all it returns."""
    batch = recipe.augmented(batch_at(index, stacked), mode_of(key, carry.step))
    found, update = learn(recipe, carry, batch, key)
    grads, (weights, state) = without_bases(recipe.net, found.means.grads), update()
    is_harmed = any_of(nonfinite((carry.weights, carry.optimizer_state), (weights, state)))
    return recipe.divided(any_of(nonfinite(zero_gradient(grads), grads)) & ~is_harmed)


def joined(recipe: Recipe, carry: Carry, source: Weights) -> Carry:
    """`carry`, with the bases of `source` again."""
    return carry._replace(weights=with_bases(recipe.net, carry.weights, source))


def batch_at(index: jax.Array | int, stacked: Batch) -> Batch:
    """One of the batches."""

    def one(stack: jax.Array | Rows) -> jax.Array:
        return stack[index] if isinstance(stack, Rows) else lax.dynamic_index_in_dim(stack, index, 0, False)

    return jax.tree.map(one, stacked, is_leaf=is_rows)


def no_losses(recipe: Recipe, stacked: Batch) -> Losses:
    """A zero for the loss and each penalty of each batch."""
    zeros = jnp.zeros(count(stacked), float)
    return zeros, {name: zeros for _, name in penalties_in(recipe.net)}


def noted(losses: Losses, index: jax.Array, new: Losses) -> Losses:
    """`losses`, with those of one batch at its index."""
    new = new[0], {name: new[1].get(name, jnp.zeros(())) for name in losses[1]}
    return jax.tree.map(lambda each, value: each.at[index].set(value.astype(each.dtype)), losses, new)


def suits_a_loop(traced: Any) -> bool:
    """Inside a loop, XLA for the CPU runs a convolution many times slower unless its channels are last.

    Autodiff's kernel gradient is such a convolution, so `automatic` and `lift` can bring one in.
    """

    def has_channels_last(convolution: Any) -> bool:
        inputs, kernel, outputs = convolution.params["dimension_numbers"]
        last = len(inputs) - 1
        return inputs == outputs == (0, last, *range(1, last)) and kernel == (
            last,
            last - 1,
            *range(last - 1),
        )

    operations = operations_in(traced.jaxpr, platform="cpu")
    return jax.default_backend() != "cpu" or all(
        has_channels_last(each) for each in operations if each.primitive.name == "conv_general_dilated"
    )
