"""A run of training as data, and every way to make or change one. The errors of `train` carry one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from funnet.core.types import Tree, Weights


@dataclass(frozen=True)
class Epoch:
    """One pass over the data.

    Attributes:
        epoch: Its number, from 1.
        steps: The optimiser steps taken by its end, earlier epochs included.
        loss: The mean over its examples of the loss that each had when it was trained on.
        validation_loss: The mean loss of the validation data at its end, if there is any.
        metrics: What each of `train`'s `metrics` made of the validation data, by name.
        penalties: The part of `loss` that each `penalty` made, by name.
    """

    epoch: int
    steps: int
    loss: float
    validation_loss: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    penalties: Mapping[str, float] = field(default_factory=dict, hash=False)


class Position(NamedTuple):
    """How far an unfinished epoch has come: its steps, their examples, and their losses and penalties."""

    steps: int = 0
    examples: int = 0
    summed_loss: float = 0.0
    summed_penalties: Mapping[str, float] = {}


@dataclass(frozen=True)
class Run:
    """What `train` returns, and `resume=` carries on from.

    Attributes:
        weights: The weights after the last step.
        optimizer_state: The optimiser's state after it.
        history: A record of each finished epoch.
        position: How far the next epoch had come, if the run was stopped in it. Its contents are private.
    """

    weights: Weights = field(repr=False)
    optimizer_state: Tree = field(repr=False)
    history: tuple[Epoch, ...]
    position: Position = field(default=Position(), repr=False)

    @property
    def steps(self) -> int:
        """The optimiser steps taken."""
        return (self.history[-1].steps if self.history else 0) + self.position.steps


def new_run(weights: Weights, optimizer_state: Tree) -> Run:
    """A run that has taken no step."""
    return Run(weights, optimizer_state, history=())


def after_steps(
    run: Run,
    arrays: Mapping[str, Tree],
    losses: Sequence[float],
    penalties: Mapping[str, Sequence[float]],
    batch_size: int,
) -> Run:
    """`run`, after steps that had these mean losses and penalties, and left these arrays."""

    def added(total: float, means: Sequence[float]) -> float:
        for mean in means:  # One at a time, so that the sum does not depend on how the steps were grouped.
            total += mean * batch_size
        return total

    old, steps = run.position, len(losses)
    sums = {name: added(old.summed_penalties.get(name, 0.0), means) for name, means in penalties.items()}
    new = Position(old.steps + steps, old.examples + steps * batch_size, added(old.summed_loss, losses), sums)
    return replace(run, **arrays, position=new)


def after_epoch(run: Run, validation_loss: float | None, metrics: Mapping[str, float]) -> Run:
    """`run`, with the epoch whose last step it has taken written into its history."""
    _, examples, summed_loss, summed_penalties = run.position
    penalties = {name: total / examples for name, total in summed_penalties.items()}
    epoch = Epoch(
        len(run.history) + 1, run.steps, summed_loss / examples, validation_loss, metrics, penalties
    )
    return replace(run, history=(*run.history, epoch), position=Position())


def arrays_of(run: Run) -> dict[str, Tree]:
    """All the arrays of a run, by field."""
    return {"weights": run.weights, "optimizer_state": run.optimizer_state}


def map_arrays(f: Callable[[Tree], Tree], run: Run) -> Run:
    """`run`, with `f` of its arrays."""
    return replace(run, **f(arrays_of(run)))


def progress_of(run: Run) -> dict[str, Any]:
    """All the rest of a run, as JSON holds it. A run without penalties has no entries for them."""

    def brief(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value or not name.endswith("penalties")}

    return {
        "history": [brief(asdict(epoch)) for epoch in run.history],
        "position": brief(run.position._asdict()),
    }


def rejoined(arrays: Mapping[str, Tree], progress: Mapping[str, Any]) -> Run:
    """The run that `arrays_of` and `progress_of` took apart."""
    history = tuple(Epoch(**epoch) for epoch in progress["history"])
    return Run(**arrays, history=history, position=Position(**progress["position"]))


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `train`. `run` has the work done, for `resume=`."""

    run: Run


class Diverged(FloatingPointError):
    """A step of `train` made its loss or a weight NaN or infinite.

    Attributes:
        run: The run as it was before that step.
        step: The step's number, from 1.
        path: The path of the first layer at fault, or `None` if the data, loss or optimiser is.
    """

    run: Run
    step: int
    path: str | None
