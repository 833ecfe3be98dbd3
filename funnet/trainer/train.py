"""`train`: it checks its arguments, finds the run to start from, and sets up the loop."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from funnet.core import Layer, Tree, Weights, describe
from funnet.core.layer import require_layer
from funnet.core.mode import require_key
from funnet.io.checkpoints import Checkpoints
from funnet.io.run import Run, arrays_of, map_arrays, new_run, with_arrays
from funnet.io.transfers import whole_on_host
from funnet.ops.native import choice, on_one_device, using_kernels, using_xla
from funnet.trainer import plan
from funnet.trainer.averaging import Average, average_dtype, first_average, is_kept
from funnet.trainer.data import Batch, Data, batches, is_pair
from funnet.trainer.devices import Devices, ordinary
from funnet.trainer.evaluate import require_fit
from funnet.trainer.experiment import Experiment, allowed_changes
from funnet.trainer.feed import Feed
from funnet.trainer.formulas import made_by_kernels
from funnet.trainer.loop import Loop, report_resumption
from funnet.trainer.optimizers import first_state, require_optimizer
from funnet.trainer.passes import Recipe, augmented_on_host, mode_of
from funnet.trainer.shards import Shard
from funnet.transforms.lora import loras_in, without_bases
from funnet.utils.arguments import positive_number, real_number, require_arrays, require_flag, whole_number
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import abstract
from funnet.utils.jit import compiled, unwrap_key
from funnet.utils.trees import by_path, differences, nested_as, replaced, shapes_by_path


def train(
    net: Layer,
    weights: Weights,
    data: Data,
    *,
    loss: Layer,
    optimizer: optax.GradientTransformation,
    batch_size: int | None = None,
    epochs: int | None = None,
    key: jax.Array,
    shuffle: bool = True,
    validation: Data | None = None,
    metrics: plan.Metrics | None = None,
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
    steps: int | None = None,
    every: int | None = None,
    log: plan.Log | None = None,
    keep_best: bool | plan.Score = False,
    average: Average | None = None,
    shard: Shard | None = None,
    local_data: bool = False,
    allow_changes: str | Iterable[str] = (),
    augment: Callable[[jax.Array, Batch], Batch] | None = None,
) -> Run:
    """Train a network on data, and return a `Run` that holds the new weights and the history of the loss.

    You must give `epochs`, `steps` or both.

    A run may resume with another recipe. An epoch that has begun keeps its order, unless the data has another
    size. A stream is read again from its start, so pass a new generator. The best weights are validated once
    more, so that they compete fairly. Of entries that tie, the earlier is the best.

    The optimiser gets whichever of `value`, `grad`, `value_fn`, `grad_fn` and `obj_fn` it asks for. A metric
    with the argument `ignore` gets the label that the loss ignores. A function as `average` must be written
    in JAX if the network has state.

    Args:
        net: The network to train.
        weights: The weights to start from. They are not changed.
        data: The pair `(x, target)`, with one example in each row. Or an iterable of such batches, which is
            read once for each epoch. The target may be `None`.
        loss: The loss to minimise, such as `softmax_cross_entropy()`. It is a layer that maps
            `(prediction, target)` to one value for each example.
        optimizer: An Optax optimiser, such as `optax.adam(1e-3)`.
        batch_size: The number of examples in each step, if `data` is a pair. Any that are left over make a
            shorter last batch.
        epochs: The total number of passes over the data. To add two to a run of three, pass 5.
        key: A JAX random key. It decides the order of the examples, and other random choices such as
            dropout's.
        shuffle: Whether to shuffle the examples for each epoch. An iterable's batches are used as they come.
        validation: Held-out data. Its mean loss is recorded in each entry of the history.
        metrics: Other scores to record for the validation data, such as `{"accuracy": fn.accuracy}`. Each is
            a function of `(net, weights, data)`.
        callback: A function that is called with the run so far, after each entry of the history. If it
            returns true, training stops.
        progress: Whether to show progress on standard error. By default, it is shown only in a terminal.
        resume: An earlier run to carry on from. Its weights are used in place of `weights`.
        checkpoints: A folder to save the run in as it goes. If the folder already holds a run of the same
            experiment, training carries on from there. A run of another is refused.
        checkpoint_seconds: The time between checkpoints. Unless you give `every`, one is also saved at the
            end of each epoch.
        microbatch_size: Turns on gradient accumulation. Each batch goes through the network this many
            examples at a time, and the optimiser takes one step for the whole batch.
        compute_dtype: The dtype of the forward and backward passes, `"bfloat16"` or `"float32"`. The weights
            and their updates keep their own dtype.
        mesh: A `jax.sharding.Mesh` of the devices to divide each batch among. With several processes, each of
            them must pass the same arguments.
        clip_examples: A limit on the norm of each example's gradient. A larger gradient is scaled down to
            this norm before the mean is taken.
        statistics: If true, the optimiser's `update` also gets the keyword arguments `squares`, `factors` and
            `taps`, as `fn.statistics` computes them for the batch.
        update_in_backward: If true, each weight is updated as soon as its gradient is known, to save memory.
        steps: The total number of optimiser steps. If you give `epochs` too, training ends at whichever limit
            comes first.
        every: Add an entry to the history after every so many steps, rather than after each epoch. Validation
            and the callback happen once for each entry.
        log: A function of `(step, figures)`, which is called for each step with a dict of its loss and
            penalties. After each validation, it is also called with the validation loss and the metrics.
        keep_best: If true, `run.best_weights` are the weights that had the lowest validation loss. To judge
            by something else, pass a function that gives an entry of the history a score. The highest score
            wins.
        average: The decay of a moving average of the weights, such as 0.999. Or a function of
            `(optimizer_state, weights)` that returns averaged weights. Validation then uses the averaged
            weights, and they are returned as `run.averaged_weights`.
        shard: A function of a weight's `(path, shape)` that returns the `PartitionSpec` by which that weight
            is divided over `mesh`.
        local_data: If true, each of several processes passes only its own share of the data.
        allow_changes: The names of the arguments that may differ from those of the run in `checkpoints`,
            such as `["optimizer"]`. Training then carries on from that run's weights, with the new arguments.
        augment: A JAX function of `(key, (x, target))` that returns the pair to train on, as for noise or
            random crops. It runs on the device, with a new key in each step. Validation data is not changed.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM. The error's `run` holds the work done so far.
        Diverged: If a loss or a weight becomes NaN or infinite. The error's `run` has the last good weights.
    """
    recipe = _recipe(net, loss, optimizer, microbatch_size, compute_dtype)
    recipe = _with_backward_options(recipe, clip_examples, statistics, update_in_backward)
    if not (augment is None or callable(augment)):
        raise TypeError(f"augment must be a function of (key, batch), not {describe(augment)}")
    budget = plan.budget(epochs, steps, every)
    watch = plan.watch(validation, metrics, average, keep_best, callback, log)
    allowed = allowed_changes(allow_changes)
    require_key(key)
    seconds, given = real_number(checkpoint_seconds, "checkpoint_seconds", 0), _given(weights, resume, budget)
    devices = Devices(mesh, shard, local_data, given.weights)
    recipe = recipe._replace(
        augment=augment,
        sharding=devices.sharding,
        shards=devices.shards,
        kernels=choice().instruction_set if mesh is None and on_one_device(given.weights) else None,
        average=watch.average if is_kept(watch.average, given.weights) else None,
    )
    shown = devices.processes.is_leader and (sys.stderr.isatty() if progress is None else progress)

    with devices.scope():
        like = shapes_of_a_run(recipe, given, devices)
        key = key if mesh is None else ordinary(key)
        plan.require_enough_passes(data, watch, budget, given)
        order_key, step_key = jax.random.split(key)
        feed = Feed(data, batch_size, order_key if shuffle else None, devices.readers)
        first = feed.first if augment is None else feed.first_batch
        require_fit(net, loss, like.weights, augmented_on_host(recipe, first, mode_of(step_key, given.steps)))
        if validation is not None and is_pair(validation):
            require_fit(net, loss, like.weights, next(batches(validation)))
        devices.warn_if_uneven(min(feed.batch_size, recipe.microbatch_size or feed.batch_size))

        seed, experiment = np.asarray(unwrap_key(key)).tolist(), None
        _require_agreement(devices, feed, seed, budget, watch, checkpoints is not None, given.weights)
        if checkpoints is not None:
            experiment = Experiment(recipe, weights, given, like, feed, seed, watch, devices, allowed)
            recipe = recipe._replace(programs=experiment.programs)
        with Checkpoints(checkpoints, seconds, experiment, devices.processes) as store:
            run, is_restored = first_run(recipe, given, like, devices, store)
            budget.require_not_past(run, f"the run in {checkpoints}" if is_restored else "the run to resume")
            if shown and is_restored:
                report_resumption(checkpoints, run)
            loop = Loop(recipe, run, step_key, feed, budget, watch, devices, store, shown)
            del run  # Or its arrays would stay until training has ended.
            limits = store.stopped_short_of if is_restored and callback is not None else None
            if limits and budget.is_within(*limits):
                return loop.run()
            return loop.to_the_end()


def _recipe(net: Layer, loss: Layer, optimizer: Any, microbatch_size: int | None, dtype: Any) -> Recipe:
    require_layer(net, "the network")
    require_layer(loss, "the loss")
    require_optimizer(optimizer)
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


def _given(weights: Weights, resume: Run | None, budget: plan.Budget) -> Run:
    """The run that the arguments start from. A new one has no optimiser state yet."""
    run = new_run(as_arrays(weights), None) if resume is None else resume
    if not isinstance(run, Run):
        raise TypeError(f"resume must be the run that train returned, not {describe(resume)}")
    require_arrays(run.weights)
    if run.steps:
        budget.require_room_after(run)
    return run


def _require_agreement(
    devices: Devices,
    feed: Feed,
    seed: list[int],
    budget: plan.Budget,
    watch: plan.Watch,
    is_saved: bool,
    weights: Weights,
) -> None:
    """Refuse arguments with which one process would wait for ever for another, or learn something else."""
    if not (processes := devices.processes).are_several:
        return
    processes.require_agreement(
        "data (with local_data, its amount), batch size, epochs, steps and key",
        _as_array([feed.sizes(), feed.batch_size, feed.is_shuffled, seed, astuple(budget)]),
    )
    are_absent = [each is None for each in (watch.validation, watch.average, watch.score, watch.callback)]
    processes.require_agreement(
        "choice of validation, average, keep_best, callback and checkpoints",
        _as_array([are_absent, is_saved]),
    )
    processes.require_agreement("weights", weights)
    if devices.readers == 1:  # Each would train on only its share of its own batches, and lose the rest.
        processes.require_agreement("data; if each reads its own part, pass local_data=True", feed.first)
    if watch.validation is not None and not isinstance(watch.validation, Iterator):
        processes.require_agreement("validation data", next(batches(watch.validation)))


def _as_array(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def shapes_of_a_run(recipe: Recipe, given: Run, devices: Devices) -> Run:
    """A run with the shapes, dtypes and shardings of every array that it may have, and no values."""
    weights, state = abstract((given.weights, _new_state(recipe, given.weights, only_shapes=True)))
    if given.steps and (faults := differences(shapes_by_path(given.optimizer_state), shapes_by_path(state))):
        raise ValueError(f"the run to resume used another optimizer: in its state, {faults}")
    average = jax.tree.map(_widened_shape, without_bases(recipe.net, weights))
    like = with_arrays(new_run(weights, state), moving_average=average, best_weights=weights)
    if (shards := devices.shards) is None:
        return like
    return map_arrays(lambda tree: jax.tree.map(_with_sharding, tree, shards.of(tree)), like)


def first_run(
    recipe: Recipe, given: Run, like: Run, devices: Devices, store: Checkpoints
) -> tuple[Run, bool]:
    """The later of the `given` run and the newest checkpoint, on the devices, and whether it is that one."""
    run = store.restored(like)
    is_restored = run is not like and (run.steps, len(run.history)) > (given.steps, len(given.history))
    if not is_restored:
        run = replace(given, averaged_weights=None) if given.steps else new_run(given.weights, None)
        run = map_arrays(lambda tree: devices.placed(jax.tree.map(_definite, tree)), run)
        state = run.optimizer_state if run.steps else devices.placed(_new_state(recipe, run.weights))
        run = with_arrays(run, optimizer_state=nested_as(like.optimizer_state, state))
    run = with_new_hyperparameters(
        run, recipe.optimizer, without_bases(recipe.net, run.weights), devices.placed
    )
    average = arrays_of(run)["moving_average"]
    if recipe.average is None:
        average = None
    elif average is None:
        average = first_average(recipe.net, run.weights)
    return with_arrays(run, moving_average=average), is_restored


def _new_state(recipe: Recipe, weights: Weights, only_shapes: bool = False) -> Tree:
    """The optimiser's first state, in arrays of its own. Compiled code makes it sharded at once."""
    trained = without_bases(recipe.net, weights)
    try:
        return (_compiled_state.eval_shape if only_shapes else _compiled_state)(recipe, trained)
    except jax.errors.JAXTypeError:  # Only an optimiser's `update` has to be traceable.
        return jax.tree.map(jnp.copy, first_state(recipe.optimizer, trained, recipe.statistics))


@compiled(fixed=1)
def _compiled_state(recipe: Recipe, weights: Weights) -> Tree:
    with using_xla() if recipe.kernels is None else using_kernels():
        return recipe.divided(
            made_by_kernels(lambda: first_state(recipe.optimizer, weights, recipe.statistics))
        )


def _definite(leaf: Any) -> Any:
    """`leaf` in the dtype that a checkpoint of it would have, which a Python number lacks."""
    if isinstance(leaf, jax.Array):
        return jnp.asarray(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
    return np.asarray(leaf, jnp.result_type(leaf))


def _widened_shape(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, average_dtype(like))


def _with_sharding(like: jax.ShapeDtypeStruct, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def with_new_hyperparameters(
    run: Run, optimizer: Any, weights: Weights, placed: Callable[[Tree], Tree]
) -> Run:
    """`run`, with each number that this optimiser sets otherwise than the one that `run` was trained with.

    The others stay as the state has them, since a schedule or the user may have changed them there.
    """
    if not (held := _among(run.optimizer_state)):
        return run
    first = {path: whole_on_host(value) for path, value in _first(optimizer, weights).items()}
    old, new = run._hyperparameters, {path: value.tolist() for path, value in first.items()}
    changed = {
        path: placed(first[path].astype(held[path].dtype)) for path in held if old.get(path) != new[path]
    }
    return replace(run, optimizer_state=replaced(run.optimizer_state, changed), _hyperparameters=new)


@compiled(fixed=1)
def _first(optimizer: Any, weights: Weights) -> dict[str, Any]:
    """Compiled, this makes none of the rest of the state."""
    return _among(optimizer.init(weights))


def _among(state: Tree) -> dict[str, Any]:
    return {path: leaf for path, leaf in by_path(state).items() if "hyperparams" in path.split("/")[:-1]}
