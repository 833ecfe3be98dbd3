"""What a person sees while a network trains. It all goes to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from funnet.display.table import printable
from funnet.learning.run import Epoch, Run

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
