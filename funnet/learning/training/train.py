"""The training loop."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from funnet.adapters.base import loras_in, without_bases
from funnet.core.arguments import positive_number, real_number, require_arrays, require_flag, whole_number
from funnet.core.errors import describe
from funnet.core.layer import Layer, require_layer
from funnet.core.mode import require_key
from funnet.core.paths import differences, shapes_by_path
from funnet.core.tracers import unwrap_key
from funnet.core.types import Weights
from funnet.cpu import library
from funnet.cpu.swapping import on_one_device
from funnet.learning.data import Data, batches, is_pair, require_repeatable
from funnet.learning.evaluation.evaluate import mean_loss, require_fit
from funnet.learning.run import Interrupted, Run, map_arrays, new_run
from funnet.learning.storage.checkpoints import Checkpoints
from funnet.learning.training.chunks import Feed
from funnet.learning.training.devices import Devices
from funnet.learning.training.passes import Recipe
from funnet.learning.training.progress import progress_bar, report_epoch, report_resumption
from funnet.learning.training.stepper import Stepper

Metrics: TypeAlias = Mapping[str, Callable[[Layer, Weights, Data], Any]]


def train(
    net: Layer,
    weights: Weights,
    data: Data,
    *,
    loss: Layer,
    optimizer: optax.GradientTransformation,
    batch_size: int | None = None,
    epochs: int,
    key: jax.Array,
    shuffle: bool = True,
    validation: Data | None = None,
    metrics: Metrics | None = None,
    callback: Callable[[Run], object] | None = None,
    progress: bool | None = None,
    resume: Run | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    microbatch_size: int | None = None,
    compute_dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    clip_examples: float | None = None,
    statistics: bool = False,
    update_in_backward: bool = False,
) -> Run:
    """Train `net` from `weights`, which are left as they are.

    Args:
        data: The pair `(x, target)`, or an iterable of such batches that is read once an epoch.
        loss: A layer from `(prediction, target)` to one value an example.
        optimizer: Any optax optimiser.
        batch_size: How a pair is cut into batches. What is left over is a short last batch.
        epochs: The total number of epochs. To add two to a run of three, pass 5.
        key: The source of the order of examples and of each step's randomness.
        shuffle: Whether a pair gets a new order each epoch. An iterable's batches are used as they come.
        validation: Data whose mean loss is recorded after each epoch.
        metrics: More to record of it, by name: functions of `(net, weights, data)`, such as `accuracy`.
        callback: Called with the run after each epoch. A true result stops training there.
        progress: Whether to report on standard error. By default, only if that is a terminal.
        resume: An earlier run to carry on. Its weights are used in place of `weights`.
        checkpoints: A folder in which the run is kept. If it holds one, training carries on from that.
        checkpoint_seconds: The time between checkpoints within an epoch. Each epoch also ends with one.
        microbatch_size: The most examples in one pass. A larger batch accumulates its gradient in several.
        compute_dtype: A dtype for the passes, such as bfloat16. Weights and updates keep their own.
        mesh: Devices that share each batch. Across processes, each gives the same arguments.
        clip_examples: The length to which each example's gradient is cut, before the mean is taken.
        statistics: Whether the optimiser's `update` also gets the batch's `factors`, `squares` and `taps`.
        update_in_backward: Whether to update each weight as soon as its gradient exists, to save memory.

    Raises:
        Interrupted: On Ctrl-C. Its `run` has the work done.
        Diverged: When a loss or a weight turns NaN or infinite. Its `run` has the last good weights.
    """
    devices, metrics = Devices(mesh), _metrics(metrics, validation)
    recipe = _recipe(net, loss, optimizer, microbatch_size, compute_dtype)
    recipe = _with_backward_options(recipe, clip_examples, statistics, update_in_backward)
    kernels = library.choice().instruction_set if mesh is None and on_one_device(weights) else None
    recipe = recipe._replace(sharding=devices.sharding, kernels=kernels)
    require_key(key)
    epochs, seconds = whole_number(epochs, "epochs"), real_number(checkpoint_seconds, "checkpoint_seconds", 0)
    if not (callback is None or callable(callback)):
        raise TypeError(f"the callback must be a function of the run, not {describe(callback)}")
    processes = devices.processes
    shown = processes.is_leader and (sys.stderr.isatty() if progress is None else progress)

    with devices.scope():
        run, key = _start(recipe, weights, resume, epochs, devices), devices.gathered(key)
        if epochs - len(run.history) > 1:
            require_repeatable(data, "the data")
        if epochs - len(run.history) > 1 or metrics:
            require_repeatable(validation, "the validation data")
        order_key, step_key = jax.random.split(key)
        feed = Feed(data, batch_size, order_key if shuffle else None)
        require_fit(net, loss, run.weights, feed.first)
        if validation is not None and is_pair(validation):
            require_fit(net, loss, run.weights, next(batches(validation)))

        is_compared = checkpoints is not None or processes.are_several
        facts = {**feed.facts(), "key": np.asarray(unwrap_key(key)).tolist()} if is_compared else {}
        processes.require_agreement("data, batch size, epochs and key", json.dumps([facts, epochs]))
        processes.require_agreement("weights", run.weights)
        devices.warn_if_uneven(min(feed.batch_size, recipe.microbatch_size or feed.batch_size))
        notes = {} if checkpoints is None else {"network": repr(net), "data": feed.checksum()}
        store = Checkpoints(checkpoints, seconds, facts, notes, processes)
        start, (run, stopped_short_of) = run, store.restored(run)
        epochs_begun = len(run.history) + 1 if run.position.steps else len(run.history)
        if epochs_begun > epochs:
            raise ValueError(f"the run in {checkpoints} is already past epoch {epochs}; ask for more epochs")
        if shown and run is not start:
            report_resumption(checkpoints, run)
        if epochs <= stopped_short_of:
            return run

        stepper, stopped = Stepper(recipe, run, step_key, devices), False
        try:
            for number in range(len(run.history) + 1, epochs + 1):
                title, began = f"epoch {number}/{epochs}", time.perf_counter()
                with progress_bar(shown, title, feed.steps) as report:
                    for position in stepper.calls(feed.chunks(number, run.position, devices.room(kernels))):
                        report(position.steps, position.summed_loss / position.examples)
                        if store.due:
                            store.keep(stepper.run)
                stepper.finish_epoch(*_validate(recipe, stepper.run.weights, validation, metrics))
                run = stepper.run
                if shown:
                    report_epoch(title, run.history[-1], time.perf_counter() - began)
                if callback is not None:
                    should_stop = bool(callback(run))
                    stopped = bool(processes.broadcast(should_stop))
                if stopped:
                    break
                store.keep(run)
        except KeyboardInterrupt as error:
            interrupted = Interrupted(f"after step {stepper.run.steps}; this error's .run has the work done")
            interrupted.run = stepper.run
            raise interrupted.with_traceback(error.__traceback__) from None
        finally:
            store.keep(stepper.run, epochs if stopped else 0)
        return run


def _recipe(net: Layer, loss: Layer, optimizer: Any, microbatch_size: int | None, dtype: Any) -> Recipe:
    require_layer(net, "the network")
    require_layer(loss, "the loss")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"the optimizer must be optax's, such as optax.adam(1e-3), not {describe(optimizer)}")
    known = [jnp.dtype(name) for name in ("bfloat16", "float32")]
    if dtype is not None and dtype not in known:
        raise ValueError(f"compute_dtype must be bfloat16 or float32, not {dtype!r}")
    size = None if microbatch_size is None else whole_number(microbatch_size, "microbatch_size")
    return Recipe(net, loss, optimizer, size, None if dtype is None else jnp.dtype(dtype))


def _with_backward_options(recipe: Recipe, clip: float | None, statistics: bool, is_early: bool) -> Recipe:
    require_flag(statistics, "statistics")
    require_flag(is_early, "update_in_backward")
    clip = None if clip is None else positive_number(clip, "clip_examples")
    for name, value in (
        ("clip_examples", clip),
        ("statistics", statistics),
        ("microbatch_size", recipe.microbatch_size),
    ):
        if is_early and value:
            raise ValueError(
                f"update_in_backward cannot go with {name}, with which no update is known before the "
                "backward pass has ended"
            )
    if is_early and loras_in(recipe.net):
        raise ValueError("update_in_backward would save nothing with lora, whose gradients are small already")
    if statistics and not isinstance(recipe.optimizer, optax.GradientTransformationExtraArgs):
        raise TypeError(
            "statistics are handed to the optimizer by name, so it must be an "
            "optax.GradientTransformationExtraArgs"
        )
    return recipe._replace(clip_examples=clip, statistics=statistics, update_in_backward=is_early)


def _metrics(metrics: Metrics | None, validation: Data | None) -> Metrics:
    if metrics is None:
        return {}
    if not (
        isinstance(metrics, Mapping) and all(isinstance(n, str) and callable(f) for n, f in metrics.items())
    ):
        raise TypeError(
            f"metrics must be functions by name, such as {{'accuracy': fn.accuracy}}, not {metrics!r}"
        )
    if metrics and validation is None:
        raise ValueError("metrics are measured on the validation data, so they need validation=")
    return metrics


def _start(recipe: Recipe, weights: Weights, resume: Run | None, epochs: int, devices: Devices) -> Run:
    """The run that the arguments start from, in the definite dtypes that a checkpoint of it would have."""
    run = new_run(weights, None) if resume is None else resume
    if not isinstance(run, Run):
        raise TypeError(f"resume must be the run that train returned, not {describe(resume)}")
    require_arrays(run.weights)
    if epochs <= len(run.history):
        raise ValueError(
            f"epochs counts the {len(run.history)} already run, so it must be more than that to resume"
        )
    run = map_arrays(devices.gathered, run)
    trained = without_bases(recipe.net, run.weights)
    if run.steps:
        needed = jax.eval_shape(recipe.optimizer.init, trained)
        if faults := differences(shapes_by_path(run.optimizer_state), shapes_by_path(needed)):
            raise ValueError(f"the run to resume used another optimizer: in its state, {faults}")
    else:
        run = new_run(run.weights, recipe.optimizer.init(trained))
    return map_arrays(lambda arrays: jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), arrays), run)


def _validate(
    recipe: Recipe, weights: Weights, validation: Data | None, metrics: Metrics
) -> tuple[float | None, dict[str, float]]:
    """The mean loss of the validation data, and each metric of it."""
    if validation is None:
        return None, {}
    measured = {name: metric(recipe.net, weights, validation) for name, metric in metrics.items()}
    for name, value in measured.items():
        if value is None or np.ndim(value):
            raise TypeError(f"the metric {name} must return one number, not {describe(value)}")
        measured[name] = float(value)
    return mean_loss(recipe.net, weights, validation, recipe.loss), measured
