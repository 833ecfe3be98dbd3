"""Train a classifier of digits or of a table's rows, or a regression on a table, and print its test score."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import funnet as fn
from funnet.cli import plot, sources
from funnet.cli.options import add_table_format, whole
from funnet.cli.sources import Source
from funnet.io.run import Run
from funnet.io.weights import require_destination
from funnet.models import REGRESSOR, TABLE, fitted_scaling
from funnet.ops.native import choice
from funnet.utils.display import printable

_TABLE_STEPS = 2000  # A table gets the epochs that take about this many steps, within the model's limits.


class _Defaults(NamedTuple):
    epochs: int
    batch_size: int
    optimizer: Callable[[int], optax.GradientTransformation]
    """From the number of steps in the whole run."""


def _adamw(steps: int) -> optax.GradientTransformation:
    warmup = steps // 10
    return optax.adamw(optax.warmup_cosine_decay_schedule(6e-4, 6e-3, warmup, steps), weight_decay=0.05)


def _adamw_for_regression(steps: int) -> optax.GradientTransformation:
    """A strong decay keeps a small table's noise from being learned. A long run gets the same in total."""
    rate = optax.warmup_cosine_decay_schedule(2e-3, 2e-2, steps // 10, steps)
    return optax.adamw(rate, weight_decay=0.75 * min(1, _TABLE_STEPS / steps))


_PAPER = _Defaults(epochs=1, batch_size=128, optimizer=lambda steps: optax.sgd(0.1))
_MODELS = {
    "cnn": _Defaults(epochs=6, batch_size=128, optimizer=_adamw),
    "paper-mlp": _PAPER,
    "paper-cnn": _PAPER,
    TABLE: _Defaults(epochs=100, batch_size=32, optimizer=_adamw),
    REGRESSOR: _Defaults(epochs=100, batch_size=32, optimizer=_adamw_for_regression),
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    add = parser.add_argument
    add(
        "--data",
        default="sample",
        metavar="SOURCE",
        help="'sample' (the default: 12,000 digits inside the package), 'mnist' (the full set, from "
        "$FUNNET_DATA/mnist or the cache, else downloaded), a folder of IDX or CSV files, "
        "an npz file, or a table",
    )
    add(
        "--label",
        metavar="COLUMN",
        help="a table's column of labels, by name or number from 1, if not evident",
    )
    add_table_format(parser)
    add(
        "--model",
        choices=_MODELS,
        help=f"the network and its optimiser (default: cnn, or {TABLE} for a table)",
    )
    add("--epochs", type=whole(1), metavar="N", help="passes over the data (default: the model's; 6 for cnn)")
    add("--batch-size", type=whole(1), metavar="N", help="examples a step (default: 128, or 32 for a table)")
    add("--seed", type=whole(0), default=0, metavar="N", help="for weights, order and dropout (default: 0)")
    add("--save", metavar="FILE", help="write the trained model to this safetensors file")
    add("--checkpoints", metavar="FOLDER", help="keep the run here, and carry on from what is here")
    add("--plot", metavar="FILE", help="draw the learning curves and the test set's mistakes in this file")
    add(
        "--backward", choices=("hand", "auto"), default="hand", help="hand-written (the default), or autodiff"
    )
    add(
        "--regression",
        action="store_true",
        help="predict the number in a table's --label column, not a class",
    )
    add(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="leave out these columns of a table, by name or number from 1",
    )
    add(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="take these columns of a table for features, although they look like row numbers or ids",
    )
    add("--text", action="store_true", help="encode a table's text features, with an input for each category")
    add(
        "--gaps",
        choices=("drop", "fill"),
        help="drop a table's rows that have missing values, or fill these from the training rows",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Everything that can be refused is refused before the first step."""
    _require_outputs(options)
    if options.regression and options.model not in (None, REGRESSOR):
        raise ValueError(f"the model {options.model} is not for regression; leave out --model")
    asked = REGRESSOR if options.regression else options.model
    source = sources.read(options, asked)
    model, (x, labels) = asked or (TABLE if source.is_table else "cnn"), source.train
    if source.is_table != (model in (TABLE, REGRESSOR)):
        raise ValueError(
            f"the model {model} is not for {'a table' if source.is_table else 'images'}; leave out --model"
        )
    task, defaults = task_for(source), _MODELS[model]
    net = fn.models.build(model) if source.is_regression else fn.models.build(model, len(source.classes))
    batch_size = options.batch_size or defaults.batch_size
    steps = math.ceil(len(x) / batch_size)
    enough = max(10, _TABLE_STEPS // steps) if source.is_table else defaults.epochs
    epochs, is_twin = options.epochs or min(defaults.epochs, enough), options.backward == "auto"
    twin = "; backward by autodiff" if is_twin else ""
    print(f"Model: {model}; epochs {epochs}, batch size {batch_size}, seed {options.seed}{twin}")
    print(printable(f"Kernels: {_kernels(is_twin)}"))
    print(f"\n{fn.summary(net, x[:batch_size])}\n", flush=True)

    metadata = {"model": model, "input_shape": x.shape[1:], "input_dtype": "float32", **source.facts}
    metadata |= {**task.facts, "data": options.data, "epochs": epochs}
    metadata |= {
        "batch_size": batch_size,
        "seed": options.seed,
        "backward": options.backward,
        "funnet": fn.__version__,
    }
    init_key, train_key = jax.random.split(jax.random.key(options.seed))
    weights = net.init(init_key, x[:1])
    if source.is_table:
        weights = fitted_scaling(weights, x, labels if source.is_regression else None)
    try:
        trained = fn.train(
            fn.automatic(net) if is_twin else net,
            weights,
            (x, labels),
            loss=task.loss,
            optimizer=defaults.optimizer(epochs * steps),
            batch_size=batch_size,
            epochs=epochs,
            key=train_key,
            validation=source.test if options.plot else None,
            metrics=task.metrics if options.plot else None,
            progress=True,
            checkpoints=options.checkpoints,
            allow_changes="optimizer",  # The model fixes it, but its schedule grows with the epochs.
        )
    except (fn.Interrupted, fn.Diverged) as stop:
        _rescue(stop.run, options, metadata)
        raise
    scores = {name: metric(net, trained.weights, source.test) for name, metric in task.metrics.items()}
    if options.save is not None:
        fn.save(options.save, trained.weights, metadata | {f"test_{name}": scores[name] for name in scores})
        print(printable(f"Saved to {options.save}"))
    if options.plot is not None:
        plot.draw(options.plot, trained.history, source, fn.predict(net, trained.weights, source.test[0]))
        print(printable(f"Plotted in {options.plot}"))
    print(task.report.format(**scores), flush=True)
    return 0


def _kernels(is_twin: bool) -> str:
    """Which path training takes, and why if it is the slower one."""
    instruction_set, reason = choice()
    if is_twin:
        return "XLA's, since autodiff works on the plain definitions"
    if instruction_set is None:
        return (
            f"XLA's, and not funnet's faster ones, since {reason}"
            if jax.default_backend() == "cpu"
            else "XLA's"
        )
    return f"native ({instruction_set})"


def _require_outputs(options: argparse.Namespace) -> None:
    if options.save is not None:
        require_destination(options.save)
    if options.plot is not None:
        plot.require_drawable(options.plot)
    if options.checkpoints == "":
        raise ValueError("the name of the checkpoints' folder is empty; write . for the current one")
    given = {f"--{flag}": getattr(options, flag) for flag in ("data", "save", "plot", "checkpoints")}
    flags: dict[Path, str] = {}
    for flag, name in given.items():
        if (
            name
            and not Path(name).is_dir()
            and (first := flags.setdefault(Path(name).resolve(), flag)) != flag
        ):
            raise ValueError(f"{flag} would overwrite {name}, which {first} names")


def _rescue(run: Run, options: argparse.Namespace, metadata: dict[str, Any]) -> None:
    """Keep the weights of a run that was stopped. A finished model that `--save` names stays as it is."""
    if options.save is not None and run.steps:
        path = Path(options.save).with_stem(f"{Path(options.save).stem}.unfinished")
        fn.save(path, run.weights, metadata | {"epochs": len(run.history)})
        print(printable(f"The weights after step {run.steps} are in {path}"), file=sys.stderr)
    if options.checkpoints is not None and run.steps:
        print(
            printable(f"The same command carries on from the checkpoint in {options.checkpoints}"),
            file=sys.stderr,
        )


class Task(NamedTuple):
    """What `funnet train` minimises and measures.

    Attributes:
        metrics: The scores of the test set, by name.
        report: The command's last lines, with a field for each score.
        facts: What a saved model records of its output.
    """

    loss: fn.Layer
    metrics: dict[str, Callable[..., float]]
    report: str
    facts: dict[str, Any]


def task_for(source: Source) -> Task:
    """A regression's errors are divided by the target's deviation, so one recipe suits any units."""
    if not source.is_regression:
        facts = {"output": "logits", "classes": source.classes}
        return Task(
            fn.softmax_cross_entropy(), {"accuracy": fn.accuracy}, "Test accuracy: {accuracy:.2%}", facts
        )
    deviation = float(np.std(source.train[1], dtype=np.float64))
    loss = fn.loss(fn.wire(lambda pair: ((pair[0] - pair[1]) / deviation) ** 2 / 2))
    metrics: dict[str, Callable[..., float]] = {"rmse": fn.rmse, "r_squared": fn.r_squared}
    return Task(loss, metrics, "Test RMSE: {rmse:.6g}\nTest R²: {r_squared:.4f}", {"output": "value"})
