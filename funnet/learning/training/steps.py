"""The compiled part of training: many optimiser steps in one call."""

import re
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import optax
from jax import lax

from funnet.adapters.base import with_bases, without_bases
from funnet.core.mode import Mode
from funnet.core.objective import penalties_in
from funnet.core.state import Kept, update_state
from funnet.core.types import Tree, Weights
from funnet.cpu.barrier import all_at_once
from funnet.cpu.rows import Rows, is_rows
from funnet.learning.data import Batch, count
from funnet.learning.training.early_updates import EarlyUpdates
from funnet.learning.training.passes import Pass, Recipe, accumulated, mode_of, one_pass

# Reading a program's text takes as long as many steps, so the answer lasts as long as the program does.
_SUITS_A_LOOP = WeakKeyDictionary[Any, bool]()


class Carry(NamedTuple):
    """What one step hands to the next."""

    weights: Weights
    optimizer_state: Tree
    step: jax.Array


Losses = tuple[jax.Array, dict[str, jax.Array]]
"""A mean loss, and its penalties by name."""


def step(recipe: Recipe, carry: Carry, batch: Batch, key: jax.Array) -> tuple[Carry, Losses]:
    """Learn from one batch, and return its mean loss. `key` and the step's number fix its randomness."""
    learn = _update_in_backward if recipe.update_in_backward else _update_after_backward
    weights, optimizer_state, found = learn(recipe, carry, batch, mode_of(key, carry.step))
    weights = update_state(weights, Kept(found.next_values, ()))
    return Carry(weights, optimizer_state, carry.step + 1), (found.means.loss, found.means.penalties)


def _update_after_backward(
    recipe: Recipe, carry: Carry, batch: Batch, mode: Mode
) -> tuple[Weights, Tree, Pass]:
    run = partial(accumulated, recipe, batch=batch, mode=mode)
    found = run(carry.weights)
    trained, whole = partial(without_bases, recipe.net), partial(with_bases, recipe.net, source=carry.weights)
    loss, grads, extras = found.means.loss, trained(found.means.grads), found.means.statistics
    if recipe.statistics:
        extras = extras | {"squares": trained(extras["squares"]), "taps": found.taps}
    grads = grads if recipe.kernels is None else all_at_once(grads)
    arguments = grads, carry.optimizer_state, trained(carry.weights), loss
    weights, state = _updated(recipe, lambda weights: run(whole(weights)).means.loss, *arguments, **extras)
    return whole(weights), state, found


def _update_in_backward(recipe: Recipe, carry: Carry, batch: Batch, mode: Mode) -> tuple[Weights, Tree, Pass]:
    update = partial(_updated, recipe, _no_line_search)
    early = EarlyUpdates(update, carry.weights, carry.optimizer_state)
    found, messages = one_pass(recipe, carry.weights, batch, mode, early.inside)
    the_rest = update(found.means.grads, carry.optimizer_state, carry.weights, found.means.loss)
    return *early.merged(*the_rest, messages), found


def _no_line_search(weights: Weights) -> jax.Array:
    raise ValueError(
        "update_in_backward cannot serve an optimizer that searches along a line, which needs all the "
        "gradients at once; leave update_in_backward off"
    )


def _updated(
    recipe: Recipe,
    loss_of: Any,
    grads: Weights,
    state: Tree,
    weights: Weights,
    loss: jax.Array,
    **extras: Tree,
) -> tuple[Weights, Tree]:
    """Line searches and plateau schedules ask for the loss. Other optimisers ignore those arguments."""
    update = optax.with_extra_args_support(recipe.optimizer).update
    try:
        updates, state = update(grads, state, weights, value=loss, grad=grads, value_fn=loss_of, **extras)
    except TypeError as error:
        if not extras and re.search(r"missing .*'(factors|squares|taps)'", str(error)):
            raise TypeError(f"{error}; train gives the optimizer those only with statistics=True") from error
        raise
    return optax.apply_updates(weights, updates), state


@partial(jax.jit, static_argnames=("recipe", "looped"))
def steps(
    recipe: Recipe, carry: Carry, stacked: Batch, start: int, stop: int, key: jax.Array, looped: bool = True
) -> tuple[Carry, Losses, Weights]:
    """Take a step on each of `stacked[start:stop]`. Unless `looped`, `stop` must be `start + 1`.

    It returns the new carry, the losses at their batches' indices, and for each weight whether the steps
    made it NaN or infinite. The bounds are ordinary arguments, so any number of steps runs the same
    compiled code, and gives the same bits however the steps are divided among calls. The base of
    a `lora` is left out of the new carry, since returning it would copy it.
    """
    given = carry.weights

    def trained(carry: Carry) -> Carry:
        return carry._replace(weights=without_bases(recipe.net, carry.weights))

    def one(index: jax.Array, state: tuple[Carry, Losses]) -> tuple[Carry, Losses]:
        carry, losses = state
        batch = jax.tree.map(partial(_at, index), stacked, is_leaf=is_rows)
        carry = carry._replace(weights=with_bases(recipe.net, carry.weights, given))
        carry, (loss, penalties) = step(recipe, carry, batch, key)
        new = loss, {name: penalties.get(name, jnp.zeros(())) for name in names}
        return trained(carry), jax.tree.map(
            lambda each, value: each.at[index].set(value.astype(each.dtype)), losses, new
        )

    names, zeros = [name for _, name in penalties_in(recipe.net)], jnp.zeros(count(stacked), float)
    carry = trained(carry)
    first = carry, (zeros, dict.fromkeys(names, zeros))
    last, losses = lax.fori_loop(start, stop, one, first) if looped else one(jnp.asarray(start), first)
    if recipe.sharding is not None:
        last, losses = lax.with_sharding_constraint((last, losses), recipe.sharding.update(spec=jax.P()))
    nonfinite = jax.tree.map(
        lambda old, new: jnp.any(~jnp.isfinite(new) & (new != old)), carry.weights, last.weights
    )
    return last, losses, nonfinite


def program_of(recipe: Recipe, carry: Carry, stacked: Batch, key: jax.Array) -> Any:
    """An object that stays the same for as long as these arguments would run the same compiled loop."""
    return steps.trace(recipe, carry, stacked, 0, 1, key, True).jaxpr


def suits_a_loop(recipe: Recipe, carry: Carry, stacked: Batch, key: jax.Array) -> bool:
    """Inside a loop, XLA for the CPU runs a convolution many times slower unless its channels are last.

    Autodiff's kernel gradient is such a convolution, so `automatic` and `lift` can bring one in.
    """
    if jax.default_backend() != "cpu":
        return True
    traced = steps.trace(recipe, carry, stacked, 0, 1, key, True)
    if traced.jaxpr not in _SUITS_A_LOOP:
        layouts = re.findall(r"dim_numbers = (\[.*?\]x\[.*?\]->\[.*?\])", traced.lower().as_text())
        channels_last = r"\[b, ([\d, ]*)f\]x\[\1i, o\]->\[b, \1f\]"
        _SUITS_A_LOOP[traced.jaxpr] = all(re.fullmatch(channels_last, layout) for layout in layouts)
    return _SUITS_A_LOOP[traced.jaxpr]


def _at(index: jax.Array, stack: jax.Array | Rows) -> jax.Array:
    return stack[index] if isinstance(stack, Rows) else lax.dynamic_index_in_dim(stack, index, keepdims=False)
