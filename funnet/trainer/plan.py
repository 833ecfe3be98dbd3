"""How long a run is, and what is measured, kept and reported along the way."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from funnet.core import Layer, Weights, describe
from funnet.io.run import Epoch, Run
from funnet.trainer.averaging import Average
from funnet.trainer.data import Data, require_repeatable
from funnet.utils.arguments import real_number, whole_number

Metrics: TypeAlias = Mapping[str, Callable[[Layer, Weights, Data], Any]]
Log: TypeAlias = Callable[[int, dict[str, float]], object]
Score: TypeAlias = Callable[[Epoch], float]


@dataclass(frozen=True)
class Budget:
    """The `epochs` and the `steps` of a whole run, of which one may be infinite, and the steps an entry."""

    epochs: float
    steps: float
    every: int | None

    def is_spent_by(self, run: Run) -> bool:
        """Whether `run` may take no more steps."""
        return run.position.place.epochs >= self.epochs or run.steps >= self.steps

    def next_entry(self, run: Run) -> float:
        """The step by which the history gets its next entry."""
        if self.every is None:
            return self.steps
        last_entry = run.steps - run.position.steps
        return min(self.steps, (last_entry // self.every + 1) * self.every)

    def is_within(self, epochs: float, steps: float) -> bool:
        """Whether this asks for no more than a budget of those `epochs` and `steps` did."""
        return self.epochs <= epochs and self.steps <= steps

    def require_room_after(self, run: Run) -> None:
        """Refuse a run to resume that has nothing left to do."""
        entered = run.steps - run.position.steps
        for name, limit, done in (
            ("epochs", self.epochs, run.position.place.epochs),
            ("steps", self.steps, entered),
        ):
            if limit <= done:
                raise ValueError(
                    f"{name} counts the {done} already run, so it must be more than that to resume"
                )

    def require_not_past(self, run: Run, where: str) -> None:
        """Refuse a run that has gone further than this budget allows."""
        begun = run.position.place.epochs_begun
        for name, limit, done in ("epoch", self.epochs, begun), ("step", self.steps, run.steps):
            if done > limit:
                raise ValueError(f"{where} is already past {name} {limit}; ask for more {name}s")


def budget(epochs: int | None, steps: int | None, every: int | None) -> Budget:
    """The budget that `train`'s arguments ask for."""
    if epochs is None and steps is None:
        raise TypeError("train needs epochs, steps or both, to know when to stop")
    return Budget(
        epochs=math.inf if epochs is None else whole_number(epochs, "epochs"),
        steps=math.inf if steps is None else whole_number(steps, "steps"),
        every=None if every is None else whole_number(every, "every"),
    )


@dataclass(frozen=True)
class Watch:
    """The arguments of `train` that say what to measure and whom to tell. `score` finds the best entry."""

    validation: Data | None
    metrics: Metrics
    average: Average | None
    score: Score | None
    callback: Callable[[Run], object] | None
    log: Log | None


def watch(
    validation: Data | None, metrics: Any, average: Any, keep_best: Any, callback: Any, log: Any
) -> Watch:
    """The same, checked."""
    metrics = {} if metrics is None else metrics
    if not (
        isinstance(metrics, Mapping) and all(isinstance(n, str) and callable(f) for n, f in metrics.items())
    ):
        raise TypeError(
            f"metrics must be functions by name, such as {{'accuracy': fn.accuracy}}, not {metrics!r}"
        )
    if metrics and validation is None:
        raise ValueError("metrics are measured on the validation data, so they need validation=")
    if not (callback is None or callable(callback)):
        raise TypeError(f"the callback must be a function of the run, not {describe(callback)}")
    if not (log is None or callable(log)):
        raise TypeError(f"log must be a function of the step and its figures, not {describe(log)}")
    if log is not None and (taken := {"loss", "validation_loss"} & metrics.keys()):
        raise ValueError(f"log already gets a figure named {min(taken)!r}; give that metric another name")
    if not (average is None or callable(average) or 0 < (average := real_number(average, "average")) < 1):
        raise ValueError(f"average must be a decay between 0 and 1, such as 0.999, not {average}")
    return Watch(validation, metrics, average, _score(keep_best, validation), callback, log)


def require_enough_passes(data: Data, watch: Watch, budget: Budget, run: Run) -> None:
    """Refuse data that can be read only once, if it is sure to be needed again."""
    more_epochs = budget.epochs - run.position.place.epochs > 1
    if more_epochs and math.isinf(budget.steps):
        require_repeatable(data, "the data")
    if more_epochs or watch.metrics or budget.every or watch.score:
        require_repeatable(watch.validation, "the validation data")


def _score(keep_best: Any, validation: Data | None) -> Score | None:
    if keep_best is True and validation is None:
        raise ValueError("keep_best=True keeps the lowest validation loss, so it needs validation=")
    if isinstance(keep_best, bool):
        return _less_validation_loss if keep_best else None
    if not callable(keep_best):
        raise TypeError(
            "keep_best must be True, or a function of an entry in the history that is highest for the best, "
            f"such as lambda entry: entry.metrics['accuracy'], not {keep_best!r}"
        )
    return keep_best


def _less_validation_loss(entry: Epoch) -> float:
    assert entry.validation_loss is not None
    return -entry.validation_loss
