"""The compiled part of training: many optimiser steps in one call."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from funnet.core.layer import Layer
from funnet.core.mode import training
from funnet.core.state import update_state
from funnet.core.types import Tree, Weights
from funnet.learning.backprop import backprop
from funnet.learning.chunks import Chunk
from funnet.learning.data import Batch, count
from funnet.learning.progress import Report

# A compiled call cannot be interrupted or report progress, so calls are sized to take about this long.
_SECONDS_A_CALL = 0.5


class Recipe(NamedTuple):
    """What a step is compiled from. The same recipe on the same shapes compiles once."""

    net: Layer
    loss: Layer
    optimizer: optax.GradientTransformation


class Carry(NamedTuple):
    """What one step hands to the next."""

    weights: Weights
    optimizer_state: Tree
    step: jax.Array


def step(recipe: Recipe, carry: Carry, batch: Batch, key: jax.Array) -> tuple[Carry, jax.Array]:
    """Learn from one batch, and return its mean loss. `key` and the step's number fix its randomness."""
    mode = training(jax.random.fold_in(key, carry.step))
    run = backprop(recipe.net, recipe.loss)
    found = run(carry.weights, *batch, mode)
    # Line searches and plateau schedules ask for the loss. Other optimisers ignore these arguments.
    extras = {"value": found.loss, "grad": found.grads, "value_fn": lambda w: run(w, *batch, mode).loss}
    update = optax.with_extra_args_support(recipe.optimizer).update
    updates, optimizer_state = update(found.grads, carry.optimizer_state, carry.weights, **extras)
    weights = update_state(optax.apply_updates(carry.weights, updates), found.cache)
    return Carry(weights, optimizer_state, carry.step + 1), found.loss


@partial(jax.jit, static_argnames=("recipe", "looped"), donate_argnames="carry")
def steps(
    recipe: Recipe, carry: Carry, stacked: Batch, start: int, stop: int, key: jax.Array, looped: bool = True
) -> tuple[Carry, jax.Array]:
    """Take a step on each of `stacked[start:stop]`. The losses come back at the same indices.

    The bounds are ordinary arguments, so any number of steps runs the same compiled code, and gives
    the same bits however the steps are divided among calls. `carry` is consumed. Unless `looped`,
    `stop` must be `start + 1`.
    """

    def one(index: jax.Array, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        carry, losses = state
        batch = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), stacked)
        carry, loss = step(recipe, carry, batch, key)
        return carry, losses.at[index].set(loss.astype(losses.dtype))

    first = carry, jnp.zeros(count(stacked), float)
    return lax.fori_loop(start, stop, one, first) if looped else one(jnp.asarray(start), first)


def _suits_a_loop(recipe: Recipe, carry: Carry, stacked: Batch, key: jax.Array) -> bool:
    """Inside a loop, XLA for the CPU runs a convolution many times slower unless its channels are last.

    Autodiff's kernel gradient is such a convolution, so `automatic` and `lift` can bring one in.
    """
    if jax.default_backend() != "cpu":
        return True
    layouts = re.findall(
        r"dim_numbers = (\[.*?\]x\[.*?\]->\[.*?\])",
        steps.lower(recipe, carry, stacked, 0, 1, key, True).as_text(),
    )
    return all(re.fullmatch(r"\[b, ([\d, ]*)f\]x\[\1i, o\]->\[b, \1f\]", layout) for layout in layouts)


class Stepper:
    """Runs `steps` over chunks, and owns the carry that those calls consume.

    `on_nan` is given the examples of any chunk with a loss that is NaN.
    """

    def __init__(self, recipe: Recipe, carry: Carry, key: jax.Array, on_nan: Callable[[Batch], None]) -> None:
        self.carry = carry
        self._recipe, self._key, self._on_nan = recipe, key, on_nan
        self._steps_a_call = 1
        self._looped: bool | None = None

    def epoch(self, chunks: Iterator[Chunk], report: Report) -> float:
        """Take every step in `chunks`, and return the mean loss of their examples."""
        summed, examples, done = 0.0, 0, 0
        for chunk, losses in self._calls(chunks):
            if np.isnan(losses).any():
                self._on_nan(chunk.examples())
            for loss in losses.tolist():  # One at a time, so that the sum does not depend on the calls.
                summed += loss * chunk.batch_size
            examples, done = examples + len(losses) * chunk.batch_size, done + len(losses)
            report(done, summed / examples)
        return summed / examples

    def _calls(self, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
        following = next(chunks, None)
        while (chunk := following) is not None:
            stacked, start = jax.device_put(chunk.stacked), 0
            if self._looped is None:
                self._looped = _suits_a_loop(self._recipe, self.carry, stacked, self._key)
            while start < chunk.steps:
                stop = min(start + (self._steps_a_call if self._looped else 1), chunk.steps)
                began = time.perf_counter()
                self.carry, losses = steps(
                    self._recipe, self.carry, stacked, start, stop, self._key, self._looped
                )
                if stop == chunk.steps:
                    following = next(chunks, None)  # The host gathers it while the device works.
                finished = np.asarray(losses)[start:stop]
                seconds_a_step = (time.perf_counter() - began) / len(finished)
                self._steps_a_call = max(1, int(_SECONDS_A_CALL / seconds_a_step))
                yield chunk, finished
                start = stop
