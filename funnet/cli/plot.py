"""The picture of `funnet train --plot`: the learning curves, and the worst mistakes or the errors."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from funnet.cli.sources import Source
from funnet.io.run import Epoch
from funnet.io.weights import require_destination
from funnet.utils.display import printable

_MISTAKES = 10


def require_drawable(path: str) -> None:
    """Refuse now what `draw` could not do after training."""
    require_destination(path, is_for_weights=False)
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise ValueError(f"--plot must name a .png, .svg, .pdf or .jpg file, not {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: pip install matplotlib")


def draw(path: str, history: Sequence[Epoch], source: Source, outputs: np.ndarray) -> None:
    """`outputs` are the network's, for each test example."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # A label is text.
        figure = Figure(figsize=(10, 5.6), layout="constrained")
        grid = figure.add_gridspec(2, 1, height_ratios=(1, 1) if source.is_table else (2, 1))
        top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        if source.is_regression:
            _curves(top, history, "rmse", "Test RMSE")
            _errors(bottom, source, outputs[:, 0])
        else:
            _curves(top, history, "accuracy", "Test accuracy")
            _mistakes(bottom, source, np.asarray(jax.nn.softmax(outputs)))
        figure.savefig(path)


def _curves(figure: Any, history: Sequence[Epoch], metric: str, title: str) -> None:
    """The loss and one metric, by epoch."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    losses, scores = figure.subplots(1, 2)
    tested = [epoch for epoch in history if metric in epoch.metrics]
    style: dict[str, Any] = {"marker": "o", "markersize": 4 if len(history) < 30 else 0}
    losses.plot(*zip(*((e.epoch, e.loss) for e in history), strict=True), label="training", **style)
    losses.plot([e.epoch for e in tested], [e.validation_loss for e in tested], label="test", **style)
    losses.set(title="Loss", ylim=(0, 1.08 * losses.get_ylim()[1]))
    losses.legend(frameon=False)
    scores.plot([e.epoch for e in tested], [e.metrics[metric] for e in tested], color="C1", **style)
    scores.set_title(title)
    if metric == "accuracy":
        scores.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in losses, scores:
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _errors(figure: Any, source: Source, predictions: np.ndarray) -> None:
    """Each test row's prediction against its target, and its error against its prediction."""
    targets = source.test[1]
    figure.suptitle(
        printable(f"The test set's {len(targets):,} rows, in the units of {source.facts['target']}")
    )
    fit, errors = figure.subplots(1, 2)
    is_crowded = len(targets) > 1000
    style = {"s": 3 if is_crowded else 12, "alpha": 0.3 if is_crowded else 0.8, "linewidths": 0}
    fit.scatter(targets, predictions, rasterized=is_crowded, **style)
    fit.axline((targets[0], targets[0]), slope=1, color="gray", linewidth=1)
    fit.set(xlabel="target", ylabel="prediction")
    errors.scatter(predictions, predictions - targets, rasterized=is_crowded, **style)
    errors.axhline(0, color="gray", linewidth=1)
    errors.set(xlabel="prediction", ylabel="prediction − target")


def _mistakes(figure: Any, source: Source, chances: np.ndarray) -> None:
    """The wrong answers that gave the right class the least probability."""
    (x, labels), answers = source.test, chances.argmax(axis=1)
    wrong = np.flatnonzero(answers != labels)
    worst = wrong[np.argsort(chances[wrong, labels[wrong]])][:_MISTAKES]
    figure.suptitle(
        f"The worst of {len(wrong):,} mistakes on the test set"
        if len(wrong)
        else "No mistake on the test set"
    )
    names = [printable(str(name)) for name in source.classes]
    if source.is_table and len(worst):
        rows = [
            [
                names[labels[i]],
                names[answers[i]],
                f"{chances[i].max():.0%}",
                printable("  ".join(source.shown(i))),
            ]
            for i in worst
        ]
        axes = figure.subplots()
        axes.axis("off")
        headings = (
            "label",
            "answer",
            "probability",
            printable("  ".join(source.facts["columns"][:6]).strip() or "the row's first numbers"),
        )
        axes.table(
            rows, colLabels=headings, colWidths=(0.17, 0.17, 0.11, 0.55), loc="upper center", cellLoc="left"
        )
    elif len(worst):
        for at, i in enumerate(worst, start=1):
            axes = figure.add_subplot(1, _MISTAKES, at)
            axes.imshow(x[i, ..., 0], cmap="gray_r", vmin=0, vmax=1)
            axes.set_title(
                f"{names[labels[i]]} read as {names[answers[i]]}\n{chances[i].max():.0%}", fontsize=9
            )
            axes.set(xticks=[], yticks=[])
