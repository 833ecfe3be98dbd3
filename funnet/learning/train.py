"""The training loop."""

import sys
import time
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import optax

from funnet.core.calls import require_arrays
from funnet.core.errors import describe, whole_number
from funnet.core.layer import Layer, require_layer
from funnet.core.mode import require_key
from funnet.core.paths import differences, shapes_by_path
from funnet.core.types import Tree, Weights
from funnet.learning.chunks import Feed
from funnet.learning.data import Data, batches, is_pair, require_repeatable
from funnet.learning.evaluate import explain_nan, mean_loss, require_fit
from funnet.learning.progress import progress_bar
from funnet.learning.steps import Carry, Recipe, Stepper


@dataclass(frozen=True)
class Epoch:
    """One pass over the data.

    Attributes:
        epoch: Its number, from 1.
        steps: The optimiser steps taken by its end, earlier epochs included.
        loss: The mean over its examples of the loss that each had when it was trained on.
        validation_loss: The mean loss of the validation data at its end, if there is any.
    """

    epoch: int
    steps: int
    loss: float
    validation_loss: float | None = None


@dataclass(frozen=True)
class Run:
    """What `train` returns, and `resume=` carries on from."""

    weights: Weights = field(repr=False)
    optimizer_state: Tree = field(repr=False)
    history: tuple[Epoch, ...]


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
    progress: bool | None = None,
    resume: Run | None = None,
) -> Run:
    """Train `net` from `weights`, which are left as they are.

    Args:
        data: The pair `(x, target)`, or an iterable of such batches that is read once an epoch.
        loss: A layer from `(prediction, target)` to one value an example.
        optimizer: Any optax optimiser.
        batch_size: How a pair is cut into batches. What is left over is a short last batch.
        epochs: The number of passes over the data, those of `resume` included.
        key: The source of the order of examples and of each step's randomness.
        shuffle: Whether a pair gets a new order each epoch. An iterable's batches are used as they come.
        validation: Data whose mean loss is recorded after each epoch.
        progress: Whether to report on standard error. By default, only if that is a terminal.
        resume: An earlier run to carry on. Its weights are used in place of `weights`.
    """
    require_layer(net, "the network")
    require_layer(loss, "the loss")
    require_key(key)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"the optimizer must be optax's, such as optax.adam(1e-3), not {describe(optimizer)}")
    recipe = Recipe(net, loss, optimizer)
    run = Run(weights, None, ()) if resume is None else resume
    if not isinstance(run, Run):
        raise TypeError(f"resume must be the run that train returned, not {describe(resume)}")
    require_arrays(run.weights)
    epochs, history = whole_number(epochs, "epochs"), list(run.history)
    if epochs <= len(history):
        raise ValueError(
            f"epochs counts the {len(history)} already run, so it must be more than that to resume"
        )
    for what, source in ("the data", data), ("the validation data", validation):
        if source is not None and is_pair(source):
            require_fit(net, loss, run.weights, next(batches(source)))
        elif source is not None and epochs - len(history) > 1:
            require_repeatable(source, what)

    order_key, step_key = jax.random.split(key)
    feed = Feed(data, batch_size, order_key if shuffle else None)
    stepper = Stepper(
        recipe, _first_carry(optimizer, run), step_key, partial(explain_nan, net, loss, run.weights)
    )
    shown = sys.stderr.isatty() if progress is None else progress
    for number in range(len(history) + 1, epochs + 1):
        title, began = f"epoch {number}/{epochs}", time.perf_counter()
        with progress_bar(shown, title, feed.steps) as report:
            mean = stepper.epoch(feed.chunks(number), report)
        held_out = None if validation is None else mean_loss(net, stepper.carry.weights, validation, loss)
        history.append(Epoch(number, int(stepper.carry.step), mean, held_out))
        if shown:
            validated = "" if held_out is None else f"  validation loss {held_out:.4f}"
            print(
                f"{title}  loss {mean:.4f}{validated}  {time.perf_counter() - began:.1f} s", file=sys.stderr
            )
    return Run(stepper.carry.weights, stepper.carry.optimizer_state, tuple(history))


def _first_carry(optimizer: optax.GradientTransformation, run: Run) -> Carry:
    """A private copy of where `run` stands, since compiled steps overwrite their buffers."""
    if run.history:
        state, needed = run.optimizer_state, jax.eval_shape(optimizer.init, run.weights)
        if faults := differences(shapes_by_path(state), shapes_by_path(needed)):
            raise ValueError(f"the run to resume used another optimizer: in its state, {faults}")
    else:
        state = optimizer.init(run.weights)
    carry = Carry(run.weights, state, jnp.asarray(run.history[-1].steps if run.history else 0, jnp.int32))
    return jax.tree.map(jnp.array, carry)
