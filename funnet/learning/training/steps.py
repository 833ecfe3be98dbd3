"""The compiled part of training: many optimiser steps in one call."""

import re
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding

from funnet.core.layer import Layer
from funnet.core.mode import Mode, training
from funnet.core.state import Kept, is_state, next_state, update_state
from funnet.core.types import Tree, Weights
from funnet.cpu.barrier import all_at_once
from funnet.cpu.rewrite import native
from funnet.cpu.rows import Rows, is_rows
from funnet.guards.casts import cast_floats
from funnet.kernels.precision import wide
from funnet.learning.backprop import backprop
from funnet.learning.data import Batch, count, take

# Reading a program's text takes as long as many steps, so the answer lasts as long as the program does.
_SUITS_A_LOOP = WeakKeyDictionary[Any, bool]()


class Recipe(NamedTuple):
    """What a step is compiled from. The same recipe on the same shapes compiles once."""

    net: Layer
    loss: Layer
    optimizer: optax.GradientTransformation
    microbatch_size: int | None = None
    compute_dtype: Any = None
    sharding: NamedSharding | None = None
    """How a batch is spread over devices."""
    kernels: str | None = None
    """The instruction set of the native kernels, or `None` to stay on XLA."""


class Carry(NamedTuple):
    """What one step hands to the next."""

    weights: Weights
    optimizer_state: Tree
    step: jax.Array


class Pass(NamedTuple):
    """A batch's mean loss, its gradient, and the next values of the network's weights."""

    loss: jax.Array
    grads: Weights
    next_values: Tree


def step(recipe: Recipe, carry: Carry, batch: Batch, key: jax.Array) -> tuple[Carry, jax.Array]:
    """Learn from one batch, and return its mean loss. `key` and the step's number fix its randomness."""
    run = partial(_accumulated, recipe, batch=batch, mode=mode_of(key, carry.step))
    found = run(carry.weights)
    if recipe.kernels is not None:
        found = found._replace(grads=all_at_once(found.grads))
    # Line searches and plateau schedules ask for the loss. Other optimisers ignore these arguments.
    extras = {"value": found.loss, "grad": found.grads, "value_fn": lambda weights: run(weights).loss}
    update = optax.with_extra_args_support(recipe.optimizer).update
    updates, optimizer_state = update(found.grads, carry.optimizer_state, carry.weights, **extras)
    weights = update_state(optax.apply_updates(carry.weights, updates), Kept(found.next_values, ()))
    return Carry(weights, optimizer_state, carry.step + 1), found.loss


@partial(jax.jit, static_argnames=("recipe", "looped"))
def steps(
    recipe: Recipe, carry: Carry, stacked: Batch, start: int, stop: int, key: jax.Array, looped: bool = True
) -> tuple[Carry, jax.Array, Weights]:
    """Take a step on each of `stacked[start:stop]`. Unless `looped`, `stop` must be `start + 1`.

    It returns the new carry, the losses at their batches' indices, and for each weight whether the steps
    made it NaN or infinite. The bounds are ordinary arguments, so any number of steps runs the same
    compiled code, and gives the same bits however the steps are divided among calls.
    """

    def one(index: jax.Array, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        carry, losses = state
        batch = jax.tree.map(partial(_at, index), stacked, is_leaf=is_rows)
        carry, loss = step(recipe, carry, batch, key)
        return carry, losses.at[index].set(loss.astype(losses.dtype))

    first = carry, jnp.zeros(count(stacked), float)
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


def mode_of(key: jax.Array, number: jax.Array | int) -> Mode:
    """The mode of the step, or of the microbatch, with this number."""
    return training(jax.random.fold_in(key, number))


def _at(index: jax.Array, stack: jax.Array | Rows) -> jax.Array:
    return stack[index] if isinstance(stack, Rows) else lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _accumulated(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> Pass:
    """`_pass` over each microbatch in turn, weighted by its size. State moves on after each."""
    total, size = count(batch), recipe.microbatch_size
    if size is None or total <= size:
        return _pass(recipe, weights, batch, mode)

    def add(sums: Pass, numbered: tuple[Any, Batch]) -> tuple[Pass, None]:
        assert mode.key is not None
        (number, piece), share = numbered, count(numbered[1]) / total
        found = _pass(
            recipe, update_state(weights, Kept(sums.next_values, ())), piece, mode_of(mode.key, number)
        )
        added = jax.tree.map(lambda a, b: a + share * b.astype(a.dtype), sums[:2], found[:2])
        return Pass(added[0], added[1], found.next_values), None

    whole = total // size
    like = jax.eval_shape(partial(_pass, recipe), weights, take(batch, slice(size)), mode)
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, wide(a.dtype)), like[:2])
    next_values = jax.tree.map(
        lambda w, new: None if new is None else w, weights, like.next_values, is_leaf=is_state
    )
    pieces = jax.tree.map(lambda leaf: leaf[: whole * size].reshape(whole, size, *leaf.shape[1:]), batch)
    sums, _ = lax.scan(add, Pass(zeros[0], zeros[1], next_values), (jnp.arange(whole), pieces))
    if total % size:
        sums, _ = add(sums, (whole, take(batch, slice(whole * size, None))))
    return jax.tree.map(lambda leaf, old: leaf.astype(old.dtype), sums, like)


def _pass(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> Pass:
    """Forward and back in the recipe's dtype, with the results in those of the weights."""
    if recipe.sharding is not None:
        # Every device computes the whole of an uneven batch. XLA can divide one, but aborts on some scatters.
        spec = jax.P() if count(batch) % recipe.sharding.mesh.size else recipe.sharding.spec
        batch = lax.with_sharding_constraint(batch, recipe.sharding.update(spec=spec))
    x, target = batch
    narrow, x = cast_floats((weights, x), recipe.compute_dtype)
    net = recipe.net if recipe.kernels is None else native(recipe.net)
    found = backprop(net, recipe.loss)(narrow, x, target, mode)
    next_values = next_state(narrow, found.cache)
    if recipe.compute_dtype is None:
        return Pass(found.loss, found.grads, next_values)

    def widened(weight: Any, rounded: Any, new: Any) -> Any:
        # A frozen weight's next value is itself, rounded. It must keep all of its digits.
        return new if new is None or is_state(new) else jnp.where(new == rounded, weight, new)

    grads = jax.tree.map(lambda grad, weight: grad.astype(weight.dtype), found.grads, weights)
    return Pass(found.loss, grads, jax.tree.map(widened, weights, narrow, next_values, is_leaf=is_state))
