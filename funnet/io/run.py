"""A run of training as data, and how its steps are counted. The errors of `train` carry one."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from signal import Signals
from typing import Any, NamedTuple

from funnet.core import Tree, Weights


@dataclass(frozen=True)
class Epoch:
    """One entry in a run's history. It covers one epoch or, with `every=n`, `n` steps.

    Attributes:
        epoch: The number of the epoch in which this entry ended, counting from 1.
        steps: The total number of optimiser steps that the run had taken by then.
        loss: The mean training loss over this entry's examples, each measured as it was trained on.
        validation_loss: The mean loss of the validation data at the end of this entry, or `None` if there is
            no validation data.
        metrics: The result of each of `train`'s `metrics` on the validation data, by name.
        penalties: How much each `penalty` contributed to `loss`, by name.
        skipped: The number of batches that gave NaN and that the optimiser skipped. `loss` leaves them out.
    """

    epoch: int
    steps: int
    loss: float
    validation_loss: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    penalties: Mapping[str, float] = field(default_factory=dict, hash=False)
    skipped: int = 0


class Order(NamedTuple):
    """The order in which an epoch reads a pair that `readers` processes share. A stream has no `examples`."""

    examples: int | None
    readers: int
    seed: list[int] | None


class DataPosition(NamedTuple):
    """Where a run is in its data: the finished epochs, and the batches and examples read of the next."""

    epochs: int = 0
    batches: int = 0
    examples: int = 0
    order: Order | None = None

    @property
    def epochs_begun(self) -> int:
        return self.epochs + 1 if self.batches else self.epochs


class Position(NamedTuple):
    """The steps since the history's last entry, the sums over their examples, and the place in the data."""

    steps: int = 0
    examples: int = 0
    summed_loss: float = 0.0
    summed_penalties: Mapping[str, float] = {}
    skipped: int = 0
    place: DataPosition = DataPosition()


class Step(NamedTuple):
    """What one step found: the mean loss of its batch, and the part of that which each penalty made."""

    loss: float
    penalties: Mapping[str, float]
    is_skipped: bool = False


@dataclass(frozen=True)
class Run:
    """The result of `train`. Pass it as `resume=` to train for longer.

    Attributes:
        weights: The weights after the last step.
        optimizer_state: The optimiser's state after the last step, such as Adam's moments.
        history: An entry for each finished epoch or, with `every=n`, for every `n` steps.
        position: How far the run has come since the last entry. Its contents are private.
        averaged_weights: With `average=`, the averaged weights, which validation uses. Otherwise `None`.
        best: With `keep_best=`, the best entry of the history. Otherwise `None`.
        best_weights: The weights that were validated for the `best` entry.
    """

    weights: Weights = field(repr=False)
    optimizer_state: Tree = field(repr=False)
    history: tuple[Epoch, ...]
    position: Position = field(default=Position(), repr=False)
    averaged_weights: Weights = field(default=None, repr=False)
    best: Epoch | None = field(default=None, repr=False)
    best_weights: Weights = field(default=None, repr=False)
    _moving_average: Weights = field(default=None, repr=False)  # It is at least float32.
    _hyperparameters: Mapping[str, Any] = field(default_factory=dict, repr=False)  # As they were injected.

    @property
    def steps(self) -> int:
        """The total number of optimiser steps taken."""
        return (self.history[-1].steps if self.history else 0) + self.position.steps


def new_run(weights: Weights, optimizer_state: Tree) -> Run:
    """A run that has taken no step."""
    return Run(weights, optimizer_state, history=())


def after_steps(run: Run, steps: Sequence[Step], batch_size: int) -> Run:
    """`run`, with these steps counted."""
    old, learnt = run.position, [step for step in steps if not step.is_skipped]
    summed_loss, summed_penalties = old.summed_loss, dict(old.summed_penalties)
    for step in learnt:  # One at a time, so that the sums do not depend on how the steps were grouped.
        summed_loss += step.loss * batch_size
        for name, mean in step.penalties.items():
            summed_penalties[name] = summed_penalties.get(name, 0.0) + mean * batch_size
    epochs, batches, examples, order = old.place
    position = Position(
        steps=old.steps + len(steps),
        examples=old.examples + len(learnt) * batch_size,
        summed_loss=summed_loss,
        summed_penalties=summed_penalties,
        skipped=old.skipped + len(steps) - len(learnt),
        place=DataPosition(epochs, batches + len(steps), examples + len(steps) * batch_size, order),
    )
    return replace(run, position=position)


def at_place(run: Run, place: DataPosition) -> Run:
    """`run`, at this place in its data."""
    return replace(run, position=run.position._replace(place=place))


def after_epoch(run: Run) -> Run:
    """`run`, at the start of its next pass over the data."""
    return at_place(run, DataPosition(run.position.place.epochs + 1))


def after_entry(run: Run, validation_loss: float | None, metrics: Mapping[str, float]) -> Run:
    """`run`, with the steps since the last entry written into its history."""
    position = run.position
    entry = Epoch(
        epoch=position.place.epochs_begun,
        steps=run.steps,
        loss=running_loss(position),
        validation_loss=validation_loss,
        metrics=metrics,
        penalties={name: total / position.examples for name, total in position.summed_penalties.items()},
        skipped=position.skipped,
    )
    return replace(run, history=(*run.history, entry), position=Position(place=position.place))


def running_loss(position: Position) -> float:
    """The mean loss since the last entry, which is NaN if every batch was skipped."""
    return position.summed_loss / position.examples if position.examples else math.nan


def losses_by_span(run: Run) -> dict[tuple[int, int], float]:
    """The mean loss of each entry, and of any steps since, by the steps at which they began and ended."""
    losses = {entry.steps: entry.loss for entry in run.history}
    if run.position.steps:
        losses[run.steps] = running_loss(run.position)
    return dict(zip(itertools.pairwise([0, *losses]), losses.values(), strict=True))


# The field of a run for each of its trees of arrays. The names are those in a checkpoint.
_FIELDS = {
    "weights": "weights",
    "optimizer_state": "optimizer_state",
    "moving_average": "_moving_average",
    "best_weights": "best_weights",
}
OPTIONAL_ARRAYS = "moving_average", "best_weights"


def arrays_of(run: Run) -> dict[str, Tree]:
    """All the arrays of a run, by name. Those that it does not have are `None`."""
    return {name: getattr(run, attribute) for name, attribute in _FIELDS.items()}


def with_arrays(run: Run, **arrays: Tree) -> Run:
    """`run`, with these arrays in place of its own."""
    return replace(run, **{_FIELDS[name]: tree for name, tree in arrays.items()})


def map_arrays(f: Callable[[Tree], Tree], run: Run) -> Run:
    """`run`, with `f` of each of its trees of arrays."""
    return with_arrays(run, **{name: f(tree) for name, tree in arrays_of(run).items()})


def progress_of(run: Run) -> dict[str, Any]:
    """All the rest of a run, as JSON holds it."""
    return {
        "history": [vars(entry) for entry in run.history],
        "position": run.position._asdict(),
        "best": run.best and vars(run.best),
        "hyperparameters": run._hyperparameters,
    }


def rejoined(arrays: Mapping[str, Tree], progress: Mapping[str, Any]) -> Run:
    """The run that `arrays_of` and `progress_of` took apart."""
    place = DataPosition(*progress["position"]["place"])
    place = place._replace(order=place.order and Order(*place.order))
    run = Run(
        weights=None,
        optimizer_state=None,
        history=tuple(Epoch(**entry) for entry in progress["history"]),
        position=Position(**progress["position"] | {"place": place}),
        best=progress["best"] and Epoch(**progress["best"]),
        _hyperparameters=progress["hyperparameters"],
    )
    return with_arrays(run, **arrays)


class Interrupted(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `train` raises when Ctrl-C or SIGTERM stops it.

    Attributes:
        run: The work done so far. Pass it as `resume=` to carry on.
        signal: The signal that arrived: `signal.SIGINT` or `signal.SIGTERM`.
    """

    run: Run
    signal: Signals = Signals.SIGINT


class Diverged(FloatingPointError):
    """The `FloatingPointError` that `train` raises when a step makes the loss or a weight NaN or infinite.

    Attributes:
        run: The run as it was before that step.
        step: The number of that step, counting from 1.
        path: The path of the first layer at fault. It is `None` if no layer can be named, as when the cause
            is the data, the loss or the optimiser.
    """

    run: Run
    step: int
    path: str | None
