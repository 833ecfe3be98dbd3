"""The host's side of the loop: it feeds chunks to compiled calls, and always holds a run that is whole."""

import dataclasses
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from funnet.learning.blame import diverged
from funnet.learning.chunks import Chunk
from funnet.learning.devices import Devices
from funnet.learning.run import Epoch, Position, Run
from funnet.learning.steps import Carry, Recipe, steps, suits_a_loop

# A compiled call cannot be interrupted or report progress, so calls are sized to take about this long.
_SECONDS_A_CALL = 0.5


class Stepper:
    """Takes the steps of a run.

    A call leaves its arguments as they are, and its results replace them in one assignment. So whatever
    stops the loop finds a whole run, and a call that ends in NaN can be taken again, a step at a time.
    """

    def __init__(self, recipe: Recipe, run: Run, key: jax.Array, devices: Devices) -> None:
        self._recipe, self._key, self._devices = recipe, key, devices
        self._run = _with(run, devices.copied((run.weights, run.optimizer_state)))
        self._steps_a_call = 1
        self._looped: bool | None = None

    @property
    def run(self) -> Run:
        """The run after the last good step."""
        return _with(self._run, self._devices.gathered((self._run.weights, self._run.optimizer_state)))

    def finish(self, epoch: Epoch) -> None:
        """Close the epoch that is under way."""
        self._run = dataclasses.replace(self._run, history=(*self._run.history, epoch), position=Position())

    def calls(self, chunks: Iterator[Chunk]) -> Iterator[Position]:
        """Take every step in `chunks`, and yield the position after each call."""
        following, key = next(chunks, None), self._devices.copied(self._key)
        while (chunk := following) is not None:
            stacked, start, suspect = self._devices.shared_out(chunk), 0, 0
            while start < chunk.steps:
                run, began = self._run, time.perf_counter()
                carry = Carry(run.weights, run.optimizer_state, self._devices.copied(np.int32(run.steps)))
                if self._looped is None:
                    self._looped = suits_a_loop(self._recipe, carry, stacked, key)
                stop = min(
                    start + (self._steps_a_call if self._looped and start >= suspect else 1), chunk.steps
                )
                carry, *results = steps(self._recipe, carry, stacked, start, stop, key, self._looped)
                if stop == chunk.steps and following is chunk:
                    following = next(chunks, None)  # The host gathers it while the device works.
                losses, nonfinite = jax.device_get(results)
                if not np.isfinite(losses).all() or any(jax.tree.leaves(nonfinite)):
                    if stop == start + 1:
                        raise diverged(self._recipe, self.run, chunk.batch(start), self._key, nonfinite)
                    suspect = stop
                    continue
                position = _advanced(run.position, losses[start:stop].tolist(), chunk.batch_size)
                self._run = Run(carry.weights, carry.optimizer_state, run.history, position)
                # Processes must make the same calls, so they cannot go by their clocks.
                pace = (stop - start) * _SECONDS_A_CALL / (time.perf_counter() - began)
                self._steps_a_call = chunk.steps if self._devices.several else max(1, int(pace))
                start = stop
                yield position


def first_run(recipe: Recipe, run: Run) -> Run:
    """`run` with an optimiser state, and with the definite dtypes that a checkpoint of it would have."""
    state = run.optimizer_state if run.steps else recipe.optimizer.init(run.weights)
    return _with(run, jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), (run.weights, state)))


def _with(run: Run, arrays: tuple[object, object]) -> Run:
    return dataclasses.replace(run, weights=arrays[0], optimizer_state=arrays[1])


def _advanced(position: Position, losses: list[float], batch_size: int) -> Position:
    summed = position.summed_loss
    for loss in losses:  # One at a time, so that the sum does not depend on the calls.
        summed += loss * batch_size
    return Position(position.steps + len(losses), position.examples + len(losses) * batch_size, summed)
