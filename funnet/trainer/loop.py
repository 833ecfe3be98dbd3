"""The loop of `train`: steps, then an entry in the history and a report, until the budget is spent."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from funnet.core import Weights, describe
from funnet.io.checkpoints import Checkpoints
from funnet.io.run import (
    Diverged,
    Epoch,
    Interrupted,
    Run,
    Step,
    after_entry,
    after_epoch,
    at_place,
    running_loss,
)
from funnet.io.transfers import is_scattered
from funnet.trainer.averaging import averaged_weights
from funnet.trainer.devices import Devices
from funnet.trainer.evaluate import ignoring_as, mean_loss
from funnet.trainer.feed import Feed, Supply
from funnet.trainer.passes import Recipe, augmented_like
from funnet.trainer.plan import Budget, Watch
from funnet.trainer.signals import Signals, Terminated
from funnet.trainer.stepper import Stepper
from funnet.utils.display import printable


class Loop:
    """One call of `train`, from the run that it starts with."""

    def __init__(
        self,
        recipe: Recipe,
        run: Run,
        key: jax.Array,
        feed: Feed,
        budget: Budget,
        watch: Watch,
        devices: Devices,
        store: Checkpoints,
        shown: bool,
    ) -> None:
        self._recipe, self._feed, self._budget, self._watch = recipe, feed, budget, watch
        self._devices, self._processes, self._store, self._shown = devices, devices.processes, store, shown
        self._signals = Signals(is_saved=store.has_folder, can_release=not devices.processes.are_several)
        self._stepper = Stepper(recipe, run, key, devices, self._signals)
        self._supply: Supply | None = None
        self._is_stopped = False
        self._is_best_stale = run.best is not None and watch.score is not None

    def to_the_end(self) -> Run:
        """Train, and return the run. After any error the work done is saved, and goes with the error."""
        if callable(self._watch.average):
            self.run()  # A function that does not fit the optimiser should fail now, and not at the end.
        with self._signals:
            try:
                while not (self._is_stopped or self._is_finished()):
                    self._make_an_entry()
                self._save()
                with self._processes.sharing_errors():
                    self._signals.deliver()
                return self.run()
            except BaseException as error:
                if not self._stepper.is_whole:
                    raise
                if self._can_save_after(error):
                    self._save()
                # A scheduler ends the loader's workers too, and their error may come before our signal.
                if isinstance(error, KeyboardInterrupt) or self._signals.is_terminated:
                    raise self._interrupted(error).with_traceback(error.__traceback__) from None
                with suppress(Exception):  # The first error says more than any from here.
                    error.run = self.run()  # type: ignore[attr-defined]
                    if not isinstance(error, Diverged):
                        error.add_note(
                            f"This error's .run has the {self._stepper.progress.steps} steps done."
                        )
                raise

    def run(self) -> Run:
        """The run as the user gets it."""
        run = self._devices.gathered(self._stepper.run(to_keep=True))
        if self._watch.average is None:
            return run
        x = augmented_like(self._recipe, self._feed.first_batch)[0]
        return replace(run, averaged_weights=averaged_weights(self._recipe.net, run, self._watch.average, x))

    def _is_finished(self) -> bool:
        progress = self._stepper.progress
        return self._budget.is_spent_by(progress) and not progress.position.steps

    def _make_an_entry(self) -> None:
        began, title = time.perf_counter(), self._title()
        ends_an_epoch = self._take_steps(title)
        if not self._stepper.progress.position.steps:
            return
        self._enter(ends_an_epoch)
        entry = self._stepper.progress.history[-1]
        if self._shown:
            report_entry(
                self._title(entry.steps) if self._budget.every else title, entry, time.perf_counter() - began
            )
        if entry.validation_loss is not None:
            with self._processes.sharing_errors():
                self._log(entry.steps, {**entry.metrics, "validation_loss": entry.validation_loss})
        if self._watch.callback is not None:
            run = self.run()
            with self._processes.sharing_errors(), self._signals.released():
                should_stop = bool(self._watch.callback(run))
            self._is_stopped = bool(self._processes.broadcast(should_stop))
        if self._is_time_to_save(self._stepper.progress if self._budget.every is None else None):
            self._save()

    def _take_steps(self, title: str) -> bool:
        """Train until an entry is due, and return whether that is because an epoch's data has ended."""
        stepper, budget = self._stepper, self._budget
        last_step = budget.next_entry(stepper.progress)
        with progress_bar(self._shown, title, self._steps_in_the_entry(last_step)) as report:
            while stepper.progress.steps < last_step and not budget.is_spent_by(stepper.progress):
                supply = self._current_supply()
                taken = stepper.call(supply, last_step - stepper.progress.steps)
                if taken is None:
                    self._supply = None
                    if budget.every is None and stepper.progress.position.steps:
                        return True
                    stepper.progress = after_epoch(stepper.progress)
                    continue
                report(stepper.progress.position.steps, running_loss(stepper.progress.position))
                with self._processes.sharing_errors():
                    self._log_steps(taken)
                    supply.raise_if_interrupted()
                    self._signals.deliver()
                if self._is_time_to_save():
                    self._save()
        return False

    def _current_supply(self) -> Supply:
        if self._supply is None:
            progress, room = self._stepper.progress, self._devices.room(self._recipe.kernels)
            self._stepper.progress = at_place(progress, place := self._feed.resumed(progress.position.place))
            chunks = self._feed.chunks(place, self._budget.steps - progress.steps, room)
            self._supply = Supply(chunks, self._devices, self._signals)
        return self._supply

    def _enter(self, ends_an_epoch: bool) -> None:
        """Validate, and write the entry. The run changes only once nothing can fail any more."""
        watch, progress = self._watch, self._stepper.progress
        weights = best_weights = None
        if watch.validation is not None or watch.score is not None:
            run = self.run()
            weights = run.weights if watch.average is None else run.averaged_weights
            best_weights = run.best_weights
        with self._processes.sharing_errors(), self._signals.released():
            if self._is_best_stale and progress.best:  # The validation data or the metrics may have changed.
                loss, metrics = _validate(self._recipe, best_weights, watch)
                progress = replace(
                    progress, best=replace(progress.best, validation_loss=loss, metrics=metrics)
                )
            progress = after_entry(progress, *_validate(self._recipe, weights, watch))
            is_best = watch.score is not None and _is_best(progress, watch)
        if watch.score is not None and self._processes.broadcast(is_best):
            progress = replace(
                progress, best=progress.history[-1], best_weights=self._devices.placed(weights)
            )
        self._stepper.progress = after_epoch(progress) if ends_an_epoch else progress
        self._is_best_stale = False

    def _log_steps(self, taken: list[Step]) -> None:
        if self._watch.log is not None:
            for number, step in enumerate(taken, self._stepper.progress.steps - len(taken) + 1):
                if not step.is_skipped:
                    self._log(number, {**step.penalties, "loss": step.loss})

    def _log(self, number: int, figures: dict[str, float]) -> None:
        if self._watch.log is not None and self._processes.is_leader:
            self._watch.log(number, figures)  # Signals wait, so that the log has no gap after a resumption.

    def _is_time_to_save(self, after_an_epoch: Run | None = None) -> bool:
        return self._store.has_folder and bool(self._processes.broadcast(self._store.is_due(after_an_epoch)))

    def _save(self) -> None:
        limits = [self._budget.epochs, self._budget.steps] if self._is_stopped else None
        self._store.keep(self._stepper.run(to_keep=False), limits)

    def _can_save_after(self, error: BaseException) -> bool:
        """Saving shards takes every process, so it would wait for ever after an error of this one alone."""
        arrays = jax.tree.leaves(self._stepper.run(to_keep=False).weights)
        is_shared = isinstance(error, Diverged) or self._processes.have_shared(error)
        return is_shared or not any(map(is_scattered, arrays))

    def _interrupted(self, error: BaseException) -> Interrupted:
        is_terminated = self._signals.is_terminated or isinstance(error, Terminated)
        number = signal.SIGTERM if is_terminated else signal.SIGINT
        steps, by = self._stepper.progress.steps, "by SIGTERM " if is_terminated else ""
        interrupted = Interrupted(f"{by}after step {steps}; this error's .run has the work done")
        interrupted.run, interrupted.signal = self.run(), number
        return interrupted

    def _title(self, step: float | None = None) -> str:
        budget, progress = self._budget, self._stepper.progress
        if budget.every is None:
            name, number, total = "epoch", float(progress.position.place.epochs + 1), budget.epochs
        else:
            name, number, total = "step", step or budget.next_entry(progress), budget.steps
        return f"{name} {number:.0f}" if math.isinf(total) else f"{name} {number:.0f}/{total}"

    def _steps_in_the_entry(self, last_step: float) -> int | None:
        progress = self._stepper.progress
        most = last_step - progress.steps
        if self._budget.every is None and self._feed.steps is not None:
            most = min(most, self._feed.steps - progress.position.place.batches)
        return None if math.isinf(most) else int(most) + progress.position.steps


def _validate(recipe: Recipe, weights: Weights, watch: Watch) -> tuple[float | None, Mapping[str, float]]:
    """The mean loss of the validation data, and each metric of it."""
    if watch.validation is None:
        return None, {}
    metrics = {name: ignoring_as(recipe.loss, metric) for name, metric in watch.metrics.items()}
    measured = {
        name: _number(metric(recipe.net, weights, watch.validation), f"the metric {name}")
        for name, metric in metrics.items()
    }
    return mean_loss(recipe.net, weights, watch.validation, recipe.loss), measured


def _is_best(run: Run, watch: Watch) -> bool:
    """Whether the last entry beats the best so far. The earlier of two equals stays, and NaN never wins."""
    assert watch.score is not None
    score = _number(watch.score(run.history[-1]), "keep_best")
    return not math.isnan(score) and (run.best is None or score > watch.score(run.best))


def _number(value: Any, what: str) -> float:
    if value is None or np.ndim(value):
        raise TypeError(f"{what} must return one number, not {describe(value)}")
    return float(value)


Reporter = Callable[[int, float], None]
"""Takes the steps done since the history's last entry, and their mean loss."""


@contextmanager
def progress_bar(shown: bool, title: str, total: int | None) -> Iterator[Reporter]:
    """A bar for the steps of one entry, drawn only on a terminal, and wiped when they end."""
    if not (shown and sys.stderr.isatty()):
        yield lambda done, loss: None
        return

    from rich import progress  # Loaded only when there is something to draw.
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[status]}"),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, status="starting")
    try:  # Not `with`: Ctrl-C while the bar starts would leave the cursor hidden.
        bar.start()
        yield lambda done, loss: bar.update(task, completed=done, status=f"loss {loss:.4f}")
    finally:
        bar.stop()


def report_entry(title: str, epoch: Epoch, seconds: float) -> None:
    """One line for an entry in the history."""
    groups = {"loss": epoch.loss}, epoch.penalties, {"validation loss": epoch.validation_loss}, epoch.metrics
    figures = (group.items() for group in groups)
    shown = (f"{name} {value:.4f}" for some in figures for name, value in some if value is not None)
    skipped = [f"skipped {epoch.skipped}"] if epoch.skipped else []
    print(printable("  ".join([title, *shown, *skipped, f"{seconds:.1f} s"])), file=sys.stderr)


def report_resumption(folder: object, run: Run) -> None:
    """One line for a run that was found in a checkpoint."""
    done = f"step {run.steps}, with {run.position.place.epochs} of its epochs done"
    print(printable(f"carrying on from the checkpoint in {folder}: {done}"), file=sys.stderr)
