"""Averaged weights: a moving average that each step updates, or a function of the optimiser's state.

The running statistics of the last weights would not fit the averaged ones, nor would their average. So in a
network that has any, the averaged weights also run forward on each batch, and keep statistics of their own. A
frozen weight, or the state of a learning rule, is taken from the weights as it is.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.mode import training
from funnet.core.state import State, is_state, next_state, state_of, with_state
from funnet.io.run import Run, arrays_of
from funnet.trainer.data import take
from funnet.trainer.passes import Recipe
from funnet.transforms.lora import with_bases, without_bases
from funnet.utils.gradients import abstract, is_float, wide
from funnet.utils.jit import compiled
from funnet.validation.guarded import cast_floats

Average: TypeAlias = float | Callable[[Tree, Weights], Weights]
"""A moving average's decay, or a function of the optimiser's state and the weights."""


def is_kept(average: Average | None, weights: Weights) -> bool:
    """Whether a run must keep an average from step to step. A function's needs that only for statistics."""
    return _has_statistics(weights) if callable(average) else average is not None


def first_average(net: Layer, weights: Weights) -> Weights:
    """The moving average before its first step."""
    return jax.tree.map(lambda weight: weight.astype(average_dtype(weight)), without_bases(net, weights))


def average_dtype(weight: jax.Array | jax.ShapeDtypeStruct) -> Any:
    """An average is at least float32, in which small changes add up."""
    return wide(weight.dtype) if is_float(weight) else weight.dtype


def next_average(
    recipe: Recipe, average: Weights, weights: Weights, state: Tree, steps: jax.Array, x: Tree, mode: Mode
) -> Weights:
    """The run's `average` after a step on `x`, which led to these weights and optimiser's `state`."""
    if recipe.average is None:
        return None
    trained = without_bases(recipe.net, weights)
    if callable(recipe.average):
        moved = _by_function(recipe.average, state, trained)
    else:
        moved = _moved(average, trained, recipe.average, steps)
    moved = _like(moved, average)
    if not _has_statistics(average):
        return moved
    average = with_state(moved, state_of(average))
    whole = with_bases(recipe.net, _like(average, trained), weights)
    whole, x = cast_floats((whole, take(x, slice(recipe.microbatch_size))), recipe.compute_dtype)
    _, cache = recipe.on_its_kernels().forward(whole, x, mode)
    found = state_of(without_bases(recipe.net, next_state(whole, cache)))
    # A batch that the optimiser skips must leave no NaN here either.
    sound = jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(new), new, old), found, state_of(average))
    return with_state(average, sound)


def _moved(average: Weights, weights: Weights, decay: float, steps: jax.Array) -> Weights:
    """The average after one more step, in which each step's weights count `decay` times the next step's.

    The shares add up to 1 over the `steps` so far, so the random first weights have none.
    """
    share = (1 - decay) / -jnp.expm1(steps * math.log(decay))

    def moved(old: jax.Array, new: jax.Array) -> jax.Array:
        return old + share.astype(old.dtype) * (new.astype(old.dtype) - old) if is_float(new) else new

    return jax.tree.map(moved, average, weights)


def averaged_weights(net: Layer, run: Run, average: Average, x: Tree) -> Weights:
    """The averaged weights of `run`. A trace on `x`, an input's shapes, shows which are frozen."""
    trained, averaged = without_bases(net, run.weights), arrays_of(run)["moving_average"]
    if callable(average):
        kept, averaged = averaged, _by_function(average, run.optimizer_state, trained)
        averaged = averaged if kept is None else with_state(averaged, state_of(kept))

    def chosen(weight: Tree, averaged: Tree, next_value: Tree) -> Tree:
        return averaged if next_value is None or type(weight) is State else weight

    next_values = without_bases(net, _next_values.eval_shape(net, abstract(run.weights), x))
    own = jax.tree.map(chosen, trained, _like(averaged, trained), next_values, is_leaf=is_state)
    return with_bases(net, own, run.weights)


def _by_function(average: Callable[[Tree, Weights], Weights], state: Tree, weights: Weights) -> Weights:
    averaged = average(state, weights)
    if jax.tree.map(jnp.shape, averaged) != jax.tree.map(jnp.shape, weights):
        raise ValueError("the function given as average must return arrays like the weights")
    return averaged


def _like(averaged: Weights, weights: Weights) -> Weights:
    return jax.tree.map(lambda new, weight: new.astype(weight.dtype), averaged, weights)


def _has_statistics(weights: Weights) -> bool:
    return any(type(leaf) is State for leaf in jax.tree.leaves(weights, is_leaf=is_state))


@compiled(fixed=1)
def _next_values(net: Layer, weights: Weights, x: Tree) -> Tree:
    """The weights that the network sets itself, and `None` for those that an optimiser moves."""
    return next_state(weights, net.forward(weights, x, training(jax.random.key(0)))[1])
