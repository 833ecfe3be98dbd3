"""The compiled part of training: many optimiser steps in one call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from funnet.core import Mode, Tree, Weights
from funnet.core.state import Kept, is_state, update_state
from funnet.ops.backend import all_at_once
from funnet.trainer.averaging import next_average
from funnet.trainer.chunks import Rows, is_rows
from funnet.trainer.data import Batch, count
from funnet.trainer.early_updates import EarlyUpdates
from funnet.trainer.optimizers import CannotServe, Offer, updated
from funnet.trainer.passes import Pass, Recipe, accumulated, mode_of, one_pass
from funnet.transforms.lora import with_bases, without_bases
from funnet.transforms.objective import penalties_in
from funnet.utils.gradients import zero_gradient
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import compiled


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


def learn(recipe: Recipe, carry: Carry, batch: Batch, key: jax.Array) -> tuple[Pass, Update]:
    """The pass over a batch, and the update that follows from it. The step's number fixes its draws."""
    way = _update_in_backward if recipe.update_in_backward else _update_after_backward
    return way(recipe, carry, batch, mode_of(key, carry.step))


def next_carry(
    recipe: Recipe, carry: Carry, update: Update, batch: Batch, key: jax.Array, next_values: Tree
) -> Carry:
    """The carry after an update, without bases. The network's `next_values` overwrite the optimiser's."""
    weights, state = update()
    weights, number = update_state(weights, Kept(next_values, ())), carry.step + 1
    mode = mode_of(key, carry.step)
    average = next_average(recipe, carry.moving_average, weights, state, number, batch[0], mode)
    return recipe.divided(Carry(without_bases(recipe.net, weights), state, number, average))


def _update_after_backward(recipe: Recipe, carry: Carry, batch: Batch, mode: Mode) -> tuple[Pass, Update]:
    trained, whole = partial(without_bases, recipe.net), partial(with_bases, recipe.net, source=carry.weights)
    found = accumulated(recipe, carry.weights, batch, mode)
    grads, statistics = recipe.divided(trained(found.means.grads)), found.means.statistics
    if recipe.statistics:
        statistics = statistics | {"squares": trained(statistics["squares"]), "taps": found.taps}
    grads = grads if recipe.kernels is None else all_at_once(grads)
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
    is_good: jax.Array | bool = True
    faults: Weights = None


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

    `in_place`, the carry is used up, so a step cannot be taken back. So each first works out whether its
    weights would be finite, which needs no memory for them, and the loop ends before one that would not. With
    `skip`, the step is one that `is_skipped`: the update is made, but the network's own state stays as it is.
    """

    def unless_skipped(old: Tree, new: Tree) -> Tree:
        return None if new is None else jax.tree.map(partial(jnp.where, skip), old, new)

    def one(loop: _Loop) -> _Loop:
        whole, batch = joined(recipe, loop.carry, bases), batch_at(loop.at, stacked)
        found, update = learn(recipe, whole, batch, key)
        losses = noted(loop.losses, loop.at, (found.means.loss, found.means.penalties))
        taken = partial(next_carry, recipe, whole, update, batch, key)
        if not in_place:
            return _Loop(loop.at + 1, taken(found.next_values), losses)
        next_values = jax.tree.map(unless_skipped, whole.weights, found.next_values, is_leaf=is_state)
        trial = without_bases(recipe.net, update_state(update()[0], Kept(next_values, ())))
        faults = nonfinite(loop.carry.weights, trial)
        is_good = (jnp.isfinite(found.means.loss) | skip) & ~_any(faults)
        return _Loop(
            loop.at + 1,
            lax.cond(is_good, lambda: taken(next_values), lambda: loop.carry),
            losses,
            is_good,
            faults,
        )

    no_faults = jax.tree.map(lambda _: jnp.array(False), carry.weights) if in_place else None
    first = _Loop(jnp.asarray(start), recipe.divided(carry), no_losses(recipe, stacked), faults=no_faults)
    last = lax.while_loop(lambda loop: loop.is_good & (loop.at < stop), one, first) if looped else one(first)
    faults = last.faults if in_place else nonfinite(carry.weights, last.carry.weights)
    return recipe.divided((last.carry, last.losses, faults))


steps = compiled(fixed=1, static_argnames=("in_place", "looped"))(_steps)
steps_in_place = compiled(fixed=1, static_argnames=("in_place", "looped"), donate_argnames="carry")(_steps)


@compiled(fixed=1)
def is_skipped(recipe: Recipe, carry: Carry, stacked: Batch, index: int, key: jax.Array) -> jax.Array:
    """Whether the gradients of a batch are not finite, and the optimiser keeps that out of all it returns."""
    found, update = learn(recipe, carry, batch_at(index, stacked), key)
    grads, (weights, state) = without_bases(recipe.net, found.means.grads), update()
    is_harmed = _any(nonfinite((carry.weights, carry.optimizer_state), (weights, state)))
    return recipe.divided(_any(nonfinite(zero_gradient(grads), grads)) & ~is_harmed)


def _any(flags: Tree) -> jax.Array:
    return jnp.array(jax.tree.leaves(flags), bool).any()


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


def nonfinite(old: Tree, new: Tree) -> Tree:
    """For each array, whether a value of it has become NaN or infinite. An old infinity is no fault."""

    def has_become(old: jax.Array, new: jax.Array) -> jax.Array:
        if not jnp.issubdtype(new.dtype, jnp.inexact):
            return jnp.array(False)
        return jnp.any(~jnp.isfinite(new) & (new != old))

    return jax.tree.map(has_become, old, new)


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
