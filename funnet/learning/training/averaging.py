"""Averaged weights: a moving average that each step updates, or a function of the optimiser's state.

Neither kind touches a running statistic or a frozen weight. Those are taken from the weights as they are.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from funnet.adapters.base import with_bases, without_bases
from funnet.core.compiling import compiled
from funnet.core.gradients import abstract, is_float
from funnet.core.layer import Layer
from funnet.core.mode import training
from funnet.core.state import is_state, next_state
from funnet.core.types import Tree, Weights
from funnet.kernels.precision import wide
from funnet.learning.run import Run, arrays_of

Average: TypeAlias = float | Callable[[Tree, Weights], Weights]
"""A moving average's decay, or a function of the optimiser's state and the weights."""


def first_average(net: Layer, weights: Weights) -> Weights:
    """The moving average before its first step."""
    return jax.tree.map(lambda weight: weight.astype(average_dtype(weight)), without_bases(net, weights))


def average_dtype(weight: jax.Array | jax.ShapeDtypeStruct) -> Any:
    """An average is at least float32, in which small changes add up."""
    return wide(weight.dtype) if is_float(weight) else weight.dtype


def moved_average(average: Weights, weights: Weights, decay: float, steps: jax.Array) -> Weights:
    """The average after one more step, in which each step's weights count `decay` times the next step's.

    The shares add up to 1 over the `steps` so far, so the random first weights have none.
    """
    share = (1 - decay) / -jnp.expm1(steps * math.log(decay))

    def moved(old: Tree, new: Tree) -> Tree:
        if is_state(new) or not is_float(new):
            return jax.tree.map(lambda old, new: new.astype(old.dtype), old, new)
        return old + share.astype(old.dtype) * (new.astype(old.dtype) - old)

    return jax.tree.map(moved, average, weights, is_leaf=is_state)


def averaged_weights(net: Layer, run: Run, average: Average, x: Tree) -> Weights:
    """The averaged weights of `run`. A trace on `x`, an input's shapes, shows which are frozen."""
    trained = without_bases(net, run.weights)
    if callable(average):
        averaged = average(run.optimizer_state, trained)
        if jax.tree.map(jnp.shape, averaged) != jax.tree.map(jnp.shape, trained):
            raise ValueError("the function given as average must return arrays like the weights")
    else:
        averaged = arrays_of(run)["moving_average"]

    def chosen(weight: Tree, averaged: Tree, next_value: Tree) -> Tree:
        return averaged.astype(weight.dtype) if next_value is None else weight

    next_values = without_bases(net, _next_values.eval_shape(net, abstract(run.weights), x))
    return with_bases(
        net, jax.tree.map(chosen, trained, averaged, next_values, is_leaf=is_state), run.weights
    )


@compiled(fixed=1)
def _next_values(net: Layer, weights: Weights, x: Tree) -> Tree:
    """The weights that the network sets itself, and `None` for those that an optimiser moves."""
    return next_state(weights, net.forward(weights, x, training(jax.random.key(0)))[1])
