"""Inference on any amount of data, one compiled batch at a time, and the scores of its predictions."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Tree, Weights, describe
from funnet.core.layer import require_layer, walk
from funnet.core.mode import training
from funnet.core.part import locating
from funnet.io.transfers import is_scattered, on_automatic_axes, whole_on_host
from funnet.ops.native import choice
from funnet.trainer.data import Batch, Data, batches, count, on_host, slices
from funnet.transforms.native import native
from funnet.transforms.objective import example_losses, example_penalties
from funnet.utils.arguments import require_arrays, whole_number
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import is_float
from funnet.utils.jit import compiled, is_traced
from funnet.utils.padded import values_of
from funnet.validation.inputs import require_range
from funnet.validation.pairing import gives_probabilities, require_suitable_output
from funnet.validation.targets import (
    checked_ignore,
    counted_steps,
    has_each_value,
    holds_labels,
    require_ignorable,
)

_FLOAT32 = np.dtype("float32")
_NO_REAL_STEP = "no step is real in both the output and the target"


def predict(net: Layer, weights: Weights, x: Tree, *, batch_size: int = 256) -> Tree:
    """Run the network on `x` in inference mode, and return its outputs as NumPy arrays.

    Args:
        batch_size: The number of examples to run at a time. Lower it if you run out of memory.
    """
    if (y := _quick_outputs(net, weights, x, batch_size)) is not None:
        return y
    weights, batch_size = _prepare(net, weights, batch_size)
    x = on_host(x, "x")
    if not (total := count(x)):
        raise ValueError("x is empty: it has no examples")
    outputs, start = None, 0
    for batch in slices(x, batch_size):
        y = _outputs_on_host(net, weights, batch)
        if outputs is None:
            outputs = jax.tree.map(lambda leaf: np.empty((total, *leaf.shape[1:]), leaf.dtype), y)
        for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(y), strict=True):
            whole[start : start + batch_size] = part
        start += batch_size
    return outputs


def accuracy(
    net: Layer, weights: Weights, data: Data, *, batch_size: int = 256, ignore: int | None = None
) -> float:
    """Return the share of examples whose predicted class is right, from 0 to 1.

    The predicted class is the one with the largest output. If the network has a single output, a value above
    0 means class 1, or above ½ if that output is always from 0 to 1, as after a sigmoid. An output with a NaN
    counts as wrong.

    Args:
        data: The pair `(x, target)`, or an iterable of such batches. A one-hot or soft target stands for its
            most likely class. If there is a label for each step or pixel, all but the padding count.
        batch_size: The number of examples to run at a time.
        ignore: A label to leave out. Examples, steps and pixels that have it are not counted.
    """
    weights, batch_size = _prepare(net, weights, batch_size)
    ignore = checked_ignore(ignore)
    right = total = 0
    for x, target in _pieces(data, batch_size):
        hits = real_hits(
            _outputs_on_host(net, weights, x), target, ignore, partial(_threshold, net, weights, x)
        )
        right, total = right + int(hits.sum()), total + hits.size
    if not total:
        ignored = "" if ignore is None else f"every label is {ignore}, which is ignored, or "
        raise ValueError(f"there is nothing to count: {ignored}{_NO_REAL_STEP}")
    return right / total


def rmse(net: Layer, weights: Weights, data: Data, *, batch_size: int = 256) -> float:
    """Return the root mean squared error of a regression, in the units of the target.

    The mean is over every value that is not padding. `data` and `batch_size` are as for `accuracy`.
    """
    return float(np.sqrt(_squares(net, weights, data, batch_size).mean_squared_error.mean()))


def r_squared(net: Layer, weights: Weights, data: Data, *, batch_size: int = 256) -> float:
    """Return the R² of a regression: `1 − mean squared error / variance of the target`.

    It is 1 for a perfect fit, 0 for always predicting this data's mean, and negative for anything worse. With
    several outputs on the last axis, it is the mean of their separate R². `data` and `batch_size` are as for
    `accuracy`.
    """
    squares = _squares(net, weights, data, batch_size)
    if not squares.variance.all():
        raise ValueError("R² needs a target that varies, but it is the same in every example; use rmse")
    return float(np.mean(1 - squares.mean_squared_error / squares.variance))


def mean_loss(net: Layer, weights: Weights, data: Data, loss: Layer, *, batch_size: int = 256) -> float:
    """Return the mean loss of the examples in `data`, including any penalties.

    The network runs in inference mode. `data` and `batch_size` are as for `accuracy`.
    """
    weights, batch_size = _prepare(net, weights, batch_size)
    require_layer(loss, "the loss")
    summed, total = 0.0, 0
    for x, target in _pieces(data, batch_size):
        with on_automatic_axes(weights) as own:
            losses = _fetched(_losses(net, loss, choice().instruction_set, own, x, target)).astype(np.float64)
        if np.isnan(losses).any():
            explain_nan(net, loss, weights, (x, target))
        summed, total = summed + float(losses.sum()), total + losses.size
    return summed / total


def ignoring_as(loss: Layer, metric: Callable[..., Any]) -> Callable[..., Any]:
    """`metric`, leaving out the label that `loss` ignores, if it has an `ignore` argument that is not set."""
    labels = (layer.settings.get("ignore") for _, layer in walk(loss))
    ignored = {label for label in labels if isinstance(label, int | np.integer)}
    argument = inspect.signature(metric).parameters.get("ignore") if len(ignored) == 1 else None
    return partial(metric, ignore=ignored.pop()) if argument and argument.default is None else metric


def require_fit(net: Layer, loss: Layer, weights: Weights, batch: Batch) -> None:
    """Trace the network and its loss on `batch`, so that whatever does not fit raises. Nothing runs.

    Integer targets keep their values in this trace, so the loss can refuse a label out of range,
    which in compiled code it can only turn into NaN.
    """

    def trace(output: Tree, traced: Tree) -> jax.Array:
        target = jax.tree.map(lambda known, leaf: leaf if is_float(leaf) else known, batch[1], traced)
        return example_losses(loss, output, target, INFERENCE)[0]

    jax.eval_shape(trace, _outputs.eval_shape(net, None, weights, batch[0]), batch[1])
    require_suitable_output(net, loss, weights, *batch, training(jax.random.key(0)))


def explain_nan(net: Layer, loss: Layer, weights: Weights, batch: Batch) -> None:
    """Let the layers see the values that compiled code hid from them, so that they can refuse them."""
    require_fit(net, loss, weights, batch)
    for x, target in slices(batch, 256):
        example_losses(loss, _outputs_on_host(net, weights, x), target, INFERENCE)


@compiled(fixed=1, static_argnames="kernels")
def _outputs(net: Layer, kernels: str | None, weights: Weights, x: Tree) -> Tree:
    """`kernels` is the instruction set of the native kernels, or `None` to stay on XLA."""
    return locating(net if kernels is None else native(net))(weights, x)


@compiled(fixed=2, static_argnames="kernels")
def _losses(
    net: Layer, loss: Layer, kernels: str | None, weights: Weights, x: Tree, target: Tree
) -> jax.Array:
    y, cache = locating(net if kernels is None else native(net)).forward(weights, x, INFERENCE)
    require_suitable_output(net, loss, weights, x, target, INFERENCE)
    losses = example_losses(loss, y, target, INFERENCE)[0]
    return sum(example_penalties(net, cache, len(losses)).values(), losses)


def _prepare(net: Layer, weights: Weights, batch_size: int) -> tuple[Weights, int]:
    require_layer(net, "the network")
    leaves = jax.tree.leaves(weights)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError("weights must have values, as from net.init or load, and not only shapes")
    if not all(isinstance(leaf, jax.Array) for leaf in leaves):
        require_arrays(weights)
        weights = jax.device_put(as_arrays(weights))
    return weights, whole_number(batch_size, "batch_size")


def _quick_outputs(net: Layer, weights: Weights, x: Tree, batch_size: int) -> Tree:
    """The outputs for one float32 array that is a single batch, or `None` for any other arguments.

    A server calls `predict` on one example after another, and the usual checks would add a third to its time.
    """
    is_plain = type(x) is np.ndarray and x.dtype == _FLOAT32 and x.ndim and type(batch_size) is int
    if not (is_plain and isinstance(net, Layer) and 0 < len(x) <= batch_size):
        return None
    try:
        y = _batch_of_outputs.of_layer(net)(choice().instruction_set, weights, x)
        return np.asarray(y).copy() if hasattr(y, "shape") else jax.tree.map(np.array, y)
    except (TypeError, LayerError, RuntimeError):
        return None  # The usual way has better errors, and copes with sharded weights.


def _threshold(net: Layer, weights: Weights, x: Tree) -> float:
    with on_automatic_axes(weights) as own:
        return 0.5 if gives_probabilities(net, own, x) else 0.0


def _pieces(data: Data, size: int) -> Iterator[Batch]:
    return (piece for batch in batches(data) for piece in slices(batch, size))


class Squares(NamedTuple):
    """Sums over rows, for each output, from which the errors' size and the target's variance follow.

    Targets are measured from the first one, `origin`, so that a large offset costs the variance no digits.
    """

    rows: int = 0
    origin: Any = None
    targets: Any = 0.0
    squared_targets: Any = 0.0
    squared_errors: Any = 0.0

    def plus(self, y: np.ndarray, t: np.ndarray) -> "Squares":
        """The sums with these predictions and targets too, which are both `(rows, outputs)`."""
        if not len(t):
            return self
        origin = self.origin if self.rows else t[0]
        if t.shape[1] != len(origin):
            raise LayerError(
                f"one batch has {len(origin)} outputs on its last axis, and another {t.shape[1]}; "
                "if those are steps, add a last axis of size 1"
            )
        return Squares(
            self.rows + len(t),
            origin,
            self.targets + np.sum(t - origin, axis=0),
            self.squared_targets + np.sum((t - origin) ** 2, axis=0),
            self.squared_errors + np.sum((y - t) ** 2, axis=0),
        )

    @property
    def mean_squared_error(self) -> np.ndarray:
        return self.squared_errors / self.rows

    @property
    def variance(self) -> np.ndarray:
        return self.squared_targets / self.rows - (self.targets / self.rows) ** 2


def _squares(net: Layer, weights: Weights, data: Data, batch_size: int) -> Squares:
    weights, batch_size = _prepare(net, weights, batch_size)
    squares = Squares()
    for x, target in _pieces(data, batch_size):
        squares = squares.plus(*real_rows(_outputs_on_host(net, weights, x), target))
    if not squares.rows:
        raise ValueError(f"there is nothing to count: {_NO_REAL_STEP}")
    return squares


def _fetched(results: Tree) -> Tree:
    """`results` as NumPy arrays. Traced data was refused earlier, with its own message."""
    results = jax.tree.map(lambda leaf: whole_on_host(leaf) if is_scattered(leaf) else leaf, results)
    if is_traced(results):
        raise TypeError("weights cannot be traced here; under jit or vmap, use backprop or net(weights, x)")
    return jax.tree.map(np.array, results)


def _outputs_on_host(net: Layer, weights: Weights, x: Tree) -> Tree:
    with on_automatic_axes(weights) as own:
        y = _fetched(_batch_of_outputs(net, choice().instruction_set, own, x))
    has_ids = any(leaf.dtype.kind in "iu" for leaf in jax.tree.leaves(x))
    if has_ids and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(y)):
        locating(net)(weights, x)  # Compiled, an embedding can only answer an id out of range with NaN.
    return y


@compiled(fixed=1, static_argnames="kernels")
def _batch_of_outputs(net: Layer, kernels: str | None, weights: Weights, x: Tree) -> Tree:
    y = _outputs(net, kernels, weights, x)
    if any(leaf.shape[:1] != (count(x),) for leaf in jax.tree.leaves(y)):
        raise LayerError(f"the output must keep the batch axis, but {count(x)} examples gave {describe(y)}")
    return y


def real_rows(y: Tree, target: Tree) -> tuple[np.ndarray, np.ndarray]:
    """Predictions and their targets as float64 `(rows, outputs)`, leaving out those on padding."""
    if not isinstance(values_of(y), np.ndarray):
        raise LayerError(f"a regression's output must be one array of values, not {describe(y)}")
    y, target = _on_real_steps(y, target)
    if not has_each_value(target, y.shape):
        raise LayerError(
            f"the target is {describe(target)}, but it must have the prediction's shape {y.shape}; "
            "for class labels, use accuracy"
        )
    outputs = y.shape[-1] if y.ndim > 1 else 1
    y, target = (side.astype(np.float64).reshape(-1, outputs) for side in (y, target))
    if not np.isfinite(target).all():
        raise LayerError("a target is NaN or infinite; leave out its example, or mask its step with Padded")
    return y, target


def real_hits(y: Tree, target: Tree, ignore: int | None, threshold: Callable[[], float]) -> np.ndarray:
    """Whether each prediction is right, leaving out those on padding and those whose label is `ignore`.

    A single output means class 1 if it is above `threshold()`.
    """
    if not isinstance(values_of(y), np.ndarray):
        raise LayerError(f"accuracy needs the output to be one array of scores, not {describe(y)}")
    y, target = _on_real_steps(y, target)
    y = y.astype(np.float64).reshape(len(y), *(y.shape[1:] or (1,)))
    if y.shape[-1] == 1:
        y = y - threshold()
    if ignore is not None and y.shape[-1] == 1 and not holds_labels(target, y.shape):
        counted = target.ravel() != ignore  # A single logit's label is 0 or 1, in any of its shapes.
        return _hits(y.reshape(-1, 1)[counted], target.ravel()[counted])
    require_ignorable(target, y.shape, ignore)
    if ignore is not None and holds_labels(target, y.shape):
        return _hits(y[target != ignore], target[target != ignore])
    return _hits(y, target)


def _on_real_steps(y: Tree, target: Tree) -> tuple[np.ndarray, np.ndarray]:
    """The two arrays. If either is padded, each step that is real in both becomes a row."""
    mask, y, target = counted_steps(y, target), values_of(y), values_of(target)
    return (y, target) if mask is None else (y[np.asarray(mask)], target[np.asarray(mask)])


def _hits(y: np.ndarray, target: np.ndarray) -> np.ndarray:
    known = ~np.isnan(y).any(axis=-1)
    labels = holds_labels(target, y.shape)
    if not is_float(target):
        require_range(target, y.shape[-1] if labels else 2)
    if labels:
        return known & (y.argmax(axis=-1) == target)
    t = target.astype(np.float64).reshape(y.shape)
    if not ((t >= 0) & (t <= 1)).all():
        raise LayerError("accuracy needs integer labels or probabilities, but a target is outside 0 to 1")
    if y.shape[-1] == 1:
        return known & ((y > 0) == (t > 0.5))[..., 0]
    tied = (t == t.max(axis=-1, keepdims=True)).sum(axis=-1) > 1
    if (tied & (abs(t.sum(axis=-1) - 1) > 0.01)).any():
        raise LayerError(
            "accuracy needs one class an example, but a target row marks none or several; "
            "for multi-label targets, compare predict(...) > 0 with them, or > 0.5 after a sigmoid"
        )
    return known & (y.argmax(axis=-1) == t.argmax(axis=-1))
