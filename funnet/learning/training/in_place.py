"""Steps that write over their weights and optimiser state, so that a large model needs one copy of them.

Such a step cannot be taken back. So it first works out whether the new weights would be finite, which needs
no memory for them, and only then makes the update. The same test shows when an optimiser skips a batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from funnet.adapters.base import without_bases
from funnet.core.compiling import compiled
from funnet.core.gradients import zero_gradient
from funnet.core.state import Kept, is_state, update_state
from funnet.core.types import Tree, Weights
from funnet.learning.data import Batch
from funnet.learning.training.passes import Recipe
from funnet.learning.training.steps import (
    Carry,
    Losses,
    batch_at,
    carried,
    joined,
    learn,
    next_carry,
    no_losses,
    nonfinite,
    noted,
)


class _Loop(NamedTuple):
    at: jax.Array
    is_good: jax.Array
    carry: Carry
    losses: Losses
    nonfinite: Weights


@compiled(fixed=1, static_argnames="looped", donate_argnames="carry")
def steps_in_place(
    recipe: Recipe,
    carry: Carry,
    bases: Weights,
    stacked: Batch,
    start: int,
    stop: int,
    key: jax.Array,
    skip: bool,
    looped: bool = True,
) -> tuple[Carry, Losses, Weights]:
    """As `steps`, but `carry` is used up, and the loop ends before a step that would not be finite.

    The new carry's `step` shows how many were taken. `bases` has the base of each `lora`, which `carry`
    lacks. With `skip`, the step is one that `is_skipped`: the update is made, but the network's own state
    stays as it is.
    """

    def one(loop: _Loop) -> _Loop:
        whole, batch = joined(recipe, loop.carry, bases), batch_at(loop.at, stacked)
        found, update = learn(recipe, whole, batch, key)
        next_values = jax.tree.map(
            lambda old, new: None if new is None else _chosen(skip, old, new),
            whole.weights,
            found.next_values,
            is_leaf=is_state,
        )
        trial = without_bases(recipe.net, update_state(update()[0], Kept(next_values, ())))
        faults = nonfinite(loop.carry.weights, trial)
        is_good = (jnp.isfinite(found.means.loss) | skip) & ~_any(faults)
        carry = lax.cond(
            is_good,
            lambda: carried(recipe, next_carry(recipe, whole, update, next_values, batch, key)),
            lambda: loop.carry,
        )
        losses = noted(loop.losses, loop.at, (found.means.loss, found.means.penalties))
        return _Loop(loop.at + 1, is_good, carry, losses, faults)

    no_faults = jax.tree.map(lambda _: jnp.array(False), carry.weights)
    first = _Loop(jnp.asarray(start), jnp.array(True), carry, no_losses(recipe, stacked), no_faults)
    last = lax.while_loop(lambda loop: loop.is_good & (loop.at < stop), one, first) if looped else one(first)
    return recipe.divided((last.carry, last.losses, last.nonfinite))


@compiled(fixed=1)
def is_skipped(recipe: Recipe, carry: Carry, stacked: Batch, index: int, key: jax.Array) -> jax.Array:
    """Whether the gradients of a batch are not finite, and the optimiser keeps that out of all it returns."""
    found, update = learn(recipe, carry, batch_at(index, stacked), key)
    grads, (weights, state) = without_bases(recipe.net, found.means.grads), update()
    is_harmed = _any(nonfinite((carry.weights, carry.optimizer_state), (weights, state)))
    return recipe.divided(_any(nonfinite(zero_gradient(grads), grads)) & ~is_harmed)


def _any(flags: Tree) -> jax.Array:
    return jnp.array(jax.tree.leaves(flags), bool).any()


def _chosen(is_first: bool, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda first, second: jnp.where(is_first, first, second), first, second)
