"""The host's side of the loop: it feeds chunks to compiled calls, and always holds a run that is whole."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from funnet.adapters.base import with_bases
from funnet.learning.run import Position, Run, after_epoch, after_steps, map_arrays
from funnet.learning.training.chunks import Chunk
from funnet.learning.training.devices import Devices
from funnet.learning.training.divergence import diverged
from funnet.learning.training.passes import Recipe
from funnet.learning.training.steps import Carry, program_of, steps, suits_a_loop

# A compiled call cannot be interrupted or report progress, so calls are sized to take about this long.
_SECONDS_A_CALL = 0.5
# Each call gets its scratch memory anew from the system, which can take a sixth of a large model's step. So a
# call of fewer steps than this may take this many times as long.
_FEW_STEPS = 8
# The pace of each program's latest call. Until it has one, a call takes one step.
_SECONDS_A_STEP = WeakKeyDictionary[Any, float]()


class Stepper:
    """Takes the steps of a run.

    A call leaves its arguments as they are, and its results replace them in one assignment. So whatever
    stops the loop finds a whole run, and a call that ends in NaN can be taken again, a step at a time.
    """

    def __init__(self, recipe: Recipe, run: Run, key: jax.Array, devices: Devices) -> None:
        self._recipe, self._key, self._devices = recipe, key, devices
        self._run = map_arrays(devices.replicated, run)
        self._looped: bool | None = None

    @property
    def run(self) -> Run:
        """The run after the last good step."""
        return map_arrays(self._devices.gathered, self._run)

    def finish_epoch(self, validation_loss: float | None, metrics: Mapping[str, float]) -> None:
        """Close the epoch that is under way."""
        self._run = after_epoch(self._run, validation_loss, metrics)

    def calls(self, chunks: Iterator[Chunk]) -> Iterator[Position]:
        """Take every step in `chunks`, and yield the position after each call."""
        placed = ((chunk, self._devices.sharded(chunk)) for chunk in chunks)
        following = next(placed, None)
        key, number = self._devices.replicated((self._key, np.int32(self._run.steps)))
        while (current := following) is not None:
            (chunk, stacked), start, suspect = current, 0, 0
            if self._looped is None:
                self._looped = suits_a_loop(self._recipe, self._carry(number), stacked, key)
            is_paced = self._looped and chunk.steps > 1
            program = program_of(self._recipe, self._carry(number), stacked, key) if is_paced else None
            while start < chunk.steps:
                run, began = self._run, time.perf_counter()
                count = self._steps_a_call(program, chunk) if is_paced and start >= suspect else 1
                stop = min(start + count, chunk.steps)
                carry, *results = steps(
                    self._recipe, self._carry(number), stacked, start, stop, key, self._looped
                )
                if stop == chunk.steps and following is current:
                    following = next(placed, None)  # The host gathers it while the device works.
                (losses, penalties), nonfinite = jax.device_get(results)
                if not np.isfinite(losses).all() or any(jax.tree.leaves(nonfinite)):
                    if stop == start + 1:
                        raise diverged(self._recipe, self.run, chunk.batch(start), self._key, nonfinite)
                    suspect = stop
                    continue
                weights = with_bases(self._recipe.net, carry.weights, run.weights)
                arrays = {"weights": weights, "optimizer_state": carry.optimizer_state}
                penalties = {name: means[start:stop].tolist() for name, means in penalties.items()}
                self._run = after_steps(run, arrays, losses[start:stop].tolist(), penalties, chunk.batch_size)
                if is_paced:
                    _SECONDS_A_STEP[program] = (time.perf_counter() - began) / (stop - start)
                start, number = stop, carry.step
                yield self._run.position

    def _carry(self, number: jax.Array) -> Carry:
        return Carry(self._run.weights, self._run.optimizer_state, number)

    def _steps_a_call(self, program: Any, chunk: Chunk) -> int:
        if self._devices.processes.are_several:  # They must make the same calls, whatever their clocks say.
            return chunk.steps
        fitting = _SECONDS_A_CALL / _SECONDS_A_STEP.get(program, math.inf)
        return max(1, int(fitting), min(_FEW_STEPS, int(_FEW_STEPS * fitting)))
