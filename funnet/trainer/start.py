"""The run that a call of `train` starts from: a new one, the one to resume, or a checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree, Weights
from funnet.io.checkpoints import Checkpoints
from funnet.io.run import Run, arrays_of, map_arrays, new_run, with_arrays
from funnet.io.transfers import whole_on_host
from funnet.trainer.averaging import average_dtype, first_average
from funnet.trainer.devices import Devices
from funnet.trainer.optimizers import first_state
from funnet.trainer.passes import Recipe
from funnet.transforms.lora import without_bases
from funnet.utils.gradients import abstract
from funnet.utils.jit import compiled
from funnet.utils.trees import by_path, differences, nested_as, replaced, shapes_by_path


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
    """The optimiser's first state. Made in compiled code, it is sharded from the start."""
    trained = without_bases(recipe.net, weights)
    try:
        return (_compiled_state.eval_shape if only_shapes else _compiled_state)(recipe, trained)
    except jax.errors.JAXTypeError:  # Only an optimiser's `update` has to be traceable.
        return first_state(recipe.optimizer, trained, recipe.statistics)


@compiled(fixed=1)
def _compiled_state(recipe: Recipe, weights: Weights) -> Tree:
    return recipe.divided(first_state(recipe.optimizer, weights, recipe.statistics))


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
