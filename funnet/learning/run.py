"""A run of training as data, and the errors that carry one out of `train`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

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
    """

    epoch: int
    steps: int
    loss: float
    validation_loss: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)


class Position(NamedTuple):
    """How far an unfinished epoch has come: its steps, their examples, and the sum of those ones' losses."""

    steps: int = 0
    examples: int = 0
    summed_loss: float = 0.0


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
