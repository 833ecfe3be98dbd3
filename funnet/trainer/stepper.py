"""The host's side of a compiled call: it sizes the call, checks it, and explains a step that gave NaN."""

import math
import time
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Mode, Tree, Weights
from funnet.core.state import is_state
from funnet.inspect.probe import probe
from funnet.io.run import Diverged, Run, Step, after_steps, arrays_of, with_arrays
from funnet.trainer.data import Batch, count, slices
from funnet.trainer.devices import Devices
from funnet.trainer.evaluate import explain_nan, require_fit
from funnet.trainer.feed import Placed, Supply
from funnet.trainer.in_place import fitness, own_copy, release_freed_memory
from funnet.trainer.passes import Recipe, augmented_on_host, mode_of
from funnet.trainer.signals import Signals
from funnet.trainer.steps import Carry, Losses, is_skipped, joined, steps, steps_in_place, suits_a_loop
from funnet.transforms.lora import with_bases, without_bases
from funnet.transforms.objective import objective
from funnet.utils.display import label
from funnet.utils.gradients import abstract, is_float
from funnet.utils.trees import by_path
from funnet.validation.guarded import cast_floats

# A compiled call cannot be interrupted or report progress, so calls are sized to take about this long.
_SECONDS_A_CALL = 0.5
# Each call gets its scratch memory anew from the system, which can take a sixth of a large model's step. So a
# call of fewer steps than this may take this many times as long.
_FEW_STEPS = 8
# The pace of each program's latest call. Until it has one, a call takes one step.
_SECONDS_A_STEP = WeakKeyDictionary[Any, float]()
# Weights and optimiser state of more bytes than this are updated in place. So are those of an eighth as
# many, if formulas make that the faster way.
_MOST_BYTES_TO_COPY = 2**27


class Stepper:
    """Takes the steps of a run, in one of two ways.

    For a small run, a call leaves its arguments as they are, and is checked only when it has ended. If it
    made a NaN, it is taken again, a step at a time. For a large run, a call writes over its arguments, and
    checks each step beforehand. That costs a look at the gradients in every step, and saves a copy.

    Attributes:
        progress: The run after the last good step, without the arrays that steps change.
    """

    def __init__(self, recipe: Recipe, run: Run, key: jax.Array, devices: Devices, signals: Signals) -> None:
        self._recipe, self._devices, self._signals = recipe, devices, signals
        self._key, self._placed_key = key, devices.placed(key)
        arrays, nothing = arrays_of(run), jax.tree.map(lambda _: None, run.weights, is_leaf=is_state)
        trained, number = without_bases(recipe.net, run.weights), devices.placed(np.int32(run.steps))
        self._bases = with_bases(recipe.net, nothing, run.weights)
        self._carry = Carry(trained, run.optimizer_state, number, arrays["moving_average"])
        self.progress = with_arrays(run, weights=None, optimizer_state=None, moving_average=None)
        # The ids of the carry's arrays that someone else may hold. A new run's state is its own.
        self._lent = _ids(self._carry if run.steps else self._carry._replace(optimizer_state=None))
        self._is_in_place = _suits_in_place(recipe, self._carry, devices.room(None))
        if self._is_in_place:  # An early update cannot be tried first, and a copy costs more than it saves.
            self._recipe = recipe._replace(update_in_backward=False)
        self._looped: bool | None = None
        self._suspect_until = 0

    @property
    def is_whole(self) -> bool:
        """Whether there still is a run. A call in place that fails, as for lack of memory, takes it along."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self._carry))

    def run(self, to_keep: bool) -> Run:
        """The run after the last good step. Unless it is `to_keep`, the next call may use up its arrays."""
        self._lent = _ids(self._carry) if to_keep else self._lent
        weights, state, _, average = joined(self._recipe, self._carry, self._bases)
        return with_arrays(self.progress, weights=weights, optimizer_state=state, moving_average=average)

    def call(self, supply: Supply, most: float) -> list[Step] | None:
        """Take up to `most` steps in one call, and return them, or `None` at the end of the epoch."""
        if (placed := supply.current()) is None:
            return None
        with self._signals.released():
            program = self._program(placed)
        left = placed.chunk.steps - placed.done
        count = int(min(left, most, self._steps_a_call(program)))
        began = time.perf_counter()
        results = self._launch(placed, count, self._is_in_place)
        if count == left:
            supply.read_ahead()
        taken, faults = self._collect(placed, *results)
        if len(taken) == count and program is not None:
            _SECONDS_A_STEP[program] = (time.perf_counter() - began) / count
        if not taken and count > 1 and not self._is_in_place:
            self._suspect_until = self.progress.steps + count
        elif not taken:
            return self._skip_or_diverge(placed, faults)
        return taken

    def _skip_or_diverge(self, placed: Placed, faults: Weights) -> list[Step]:
        """Deal with the next step, which is not finite. A label out of range is never skipped."""
        recipe, devices, batch = self._recipe, self._devices, placed.chunk.batch(placed.done)
        carry = joined(recipe, self._carry, self._bases)
        batch = augmented_on_host(recipe, batch, mode_of(self._key, self.progress.steps))
        with devices.processes.sharing_errors():
            if devices.sees_all:
                explain_nan(recipe.net, recipe.loss, devices.gathered(self.run(to_keep=False)).weights, batch)
            else:
                require_fit(recipe.net, recipe.loss, abstract(carry.weights), batch)
        if is_skipped(recipe, carry, placed.stacked, placed.done, self._placed_key):
            taken, faults = self._collect(placed, *self._launch(placed, 1, True, skip=True), skip=True)
            if taken:
                return taken
        run = devices.gathered(self.run(to_keep=True))
        raise diverged(recipe, run, batch if devices.sees_all else None, self._key, faults)

    def _launch(
        self, placed: Placed, count: int, in_place: bool, skip: bool = False
    ) -> tuple[Carry, Losses, Weights]:
        """Start a call. Its results are not ready yet."""
        if in_place and self._lent:
            self._take_copies()
        loop = steps_in_place if in_place else steps
        data = placed.stacked, placed.done, placed.done + count, self._placed_key
        return loop(self._recipe, self._carry, self._bases, *data, skip, in_place, self._looped)

    def _collect(
        self, placed: Placed, carry: Carry, losses: Losses, faults: Weights, skip: bool = False
    ) -> tuple[list[Step], Weights]:
        """Wait for a call and keep its good steps. It returns them, and which weights were not finite."""
        (means, penalties), faults, number = jax.device_get((losses, faults, carry.step))
        indices = range(placed.done, placed.done + int(number) - self.progress.steps)
        is_good = np.isfinite(means).all() and not any(jax.tree.leaves(faults))
        if not (is_good or self._is_in_place or skip):
            return [], faults
        columns = {name: values.tolist() for name, values in penalties.items()}
        taken = [
            Step(float(means[at]), {name: columns[name][at] for name in columns}, skip) for at in indices
        ]
        self._carry, self._lent = carry, set() if self._is_in_place or skip else _ids(carry)
        self.progress = after_steps(self.progress, taken, self._devices.whole_batch(placed.chunk.batch_size))
        placed.done += len(taken)
        return taken, faults

    def _take_copies(self) -> None:
        """Copy the lent arrays a few at a time, so that the old ones go at once if nobody kept them."""
        (leaves, structure), pending = jax.tree.flatten(self._carry), 0
        for at in [at for at, leaf in enumerate(leaves) if id(leaf) in self._lent]:
            leaves[at] = jax.block_until_ready(own_copy(leaves[at], self._recipe.kernels))
            self._carry = jax.tree.unflatten(structure, leaves)
            if self.progress.steps and (pending := pending + leaves[at].nbytes) > _MOST_BYTES_TO_COPY / 4:
                release_freed_memory()
                pending = 0
        self._lent = set()

    def _program(self, placed: Placed) -> Any:
        """An object that is the same whenever the same loop would run, or `None` if a call has one step."""
        if self._looped is not None and not (self._looped and placed.chunk.steps > 1):
            return None
        loop = steps_in_place if self._is_in_place else steps
        data = placed.stacked, 0, 1, self._placed_key
        traced = loop.trace(self._recipe, self._carry, self._bases, *data, False, self._is_in_place, True)
        if self._looped is None:
            self._looped = traced.jaxpr in _SECONDS_A_STEP or suits_a_loop(traced)  # It has looped before.
        return traced.jaxpr if self._looped and placed.chunk.steps > 1 else None

    def _steps_a_call(self, program: Any) -> int:
        if program is None or self.progress.steps < self._suspect_until:
            return 1
        fitting = _SECONDS_A_CALL / _SECONDS_A_STEP.get(program, math.inf)
        count = max(1, fitting, min(_FEW_STEPS, _FEW_STEPS * fitting))
        return int(self._devices.processes.gather(float(count)).min())  # All must make the same calls.


def _ids(carry: Carry) -> set[int]:
    return set(map(id, jax.tree.leaves(carry)))


def _suits_in_place(recipe: Recipe, carry: Carry, room: float) -> bool:
    """Whether the run is large, and its update can be tried before it is made.

    On a GPU, trying it costs several launches for each weight, so a run is copied while there is ample room.
    """
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(carry))
    if recipe.statistics or size <= max(_MOST_BYTES_TO_COPY, room) / 8:
        return False
    weights, state = abstract(carry[:2])
    found = fitness.eval_shape(recipe.optimizer, recipe.kernels, weights, state, weights).value
    return (
        found.is_cheap if size > _MOST_BYTES_TO_COPY else found.has_formulas and not recipe.update_in_backward
    )


def diverged(recipe: Recipe, run: Run, batch: Batch | None, key: jax.Array, nonfinite: Weights) -> Diverged:
    """The error for the step after `run`. `nonfinite` says which weights it left NaN or infinite.

    The step is run again outside `jit`, to find the layer at fault. A process that has only a part of the
    batch or of the weights cannot do that, and gives no `batch`.
    """
    weight = next((path for path, bad in by_path(nonfinite).items() if bad), None)
    if batch is None:
        path, cause = None, f"{weight or 'the loss'} is not finite; one process alone could name the layer"
    else:
        in_update = None, f"every layer's values are finite, but the update to {weight or 'a weight'} is not"
        path, cause = _first_cause(recipe, run.weights, batch, mode_of(key, run.steps)) or in_update
    epoch = run.position.place.epochs + 1
    error = Diverged(f"training diverged at step {run.steps + 1}, in epoch {epoch}: {cause}")
    error.run, error.step, error.path = run, run.steps + 1, path
    error.add_note("This error's .run has the weights from before that step.")
    return error


def _first_cause(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> tuple[str | None, str] | None:
    """The cause in the first microbatch that has one."""
    size = recipe.microbatch_size or count(batch)
    assert mode.key is not None
    causes = (
        _cause(recipe, weights, piece, mode if size >= count(batch) else mode_of(mode.key, number))
        for number, piece in enumerate(slices(batch, size))
    )
    return next(filter(None, causes), None)


def _cause(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> tuple[str | None, str] | None:
    """The path of the layer at fault, if it is one, and the cause in words."""
    (weights, x), target = cast_floats((weights, batch[0]), recipe.compute_dtype), batch[1]
    output, cache = recipe.net.forward(weights, x, mode)
    loss, penalties, dy, _ = objective(recipe.net, recipe.loss, output, cache, target, mode)
    seen = probe(recipe.net, weights, x, mode=mode, loss=recipe.loss, target=target)
    made = [(what, at) for what, at in (("an infinity", seen.first_infinity), ("NaN", seen.first_nan)) if at]
    forward = [(what, at) for what, at in made if at.direction == "forward" and not _finite(output)]
    if not forward and not _finite((loss, dy)):
        for what, values in ("input", x), ("target", target):
            if not _finite(values):
                return None, f"the batch's {what} holds NaN or an infinity"
        if name := next((name for name, value in penalties.items() if not _finite(value)), None):
            return None, f"the output is finite, but the penalty named {name!r} is not"
        return None, f"the output is finite, but the loss ({recipe.loss.name}) or its gradient is not"
    if not made:
        return None
    # A layer such as tanh turns an infinity into a finite value, and the harm then shows only going backward.
    if not forward and not _finite(x) and not _cause(recipe, weights, (_made_finite(x), target), mode):
        return None, "the batch's input holds NaN or an infinity"
    what, at = (forward or [(what, at) for what, at in made if at.direction == "backward"] or made)[0]
    return at.path, f"{label(at.path, at.name)} is the first to make {what}, going {at.direction}"


def _made_finite(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: jnp.nan_to_num(a, nan=1, posinf=1, neginf=-1) if is_float(a) else a, tree)


def _finite(tree: Tree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in map(np.asarray, jax.tree.leaves(tree)) if is_float(leaf))
