"""The networks that `funnet train` knows by name, and the way back from a file that it saved."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from funnet.combinators.wrappers import frozen
from funnet.core import Layer, Weights
from funnet.core.chain import connect
from funnet.core.state import State
from funnet.io.weights import load, load_metadata
from funnet.layers.activations import relu, silu
from funnet.layers.batch_norm import batch_norm
from funnet.layers.convolution import conv2d
from funnet.layers.dense import dense
from funnet.layers.dropout import dropout
from funnet.layers.pooling import max_pool2d
from funnet.layers.shapes import flatten
from funnet.utils.arguments import whole_number
from funnet.utils.foreign import as_arrays

__all__ = ["build", "fitted_scaling", "restore"]

TABLE, REGRESSOR = "table-mlp", "table-regressor"

# Saved files refer to these by name, so a name keeps its network for good.
_NETWORKS: dict[str, Callable[[int], Layer]] = {
    "cnn": lambda classes: connect(
        features=connect(
            *(conv2d(32, 5), max_pool2d(2), relu()), *(conv2d(64, 3), max_pool2d(2), relu()), flatten()
        ),
        classifier=dropout(0.3) >> dense(256) >> relu() >> dropout(0.3) >> dense(classes),
    ),
    "paper-mlp": lambda classes: flatten() >> dense(256) >> dense(256) >> dense(classes),
    "paper-cnn": lambda classes: connect(
        *(conv2d(32, 5), relu(), max_pool2d(2)),
        *(conv2d(64, 3), relu(), max_pool2d(2)),
        *(flatten(), dense(1024), dense(classes)),
    ),
    TABLE: lambda classes: connect(
        scaling=frozen(batch_norm()),
        classifier=dense(128) >> relu() >> dropout(0.2) >> dense(64) >> relu() >> dense(classes),
    ),
    REGRESSOR: lambda classes: connect(
        scaling=frozen(batch_norm()),
        regressor=dense(128) >> silu() >> dropout(0.2) >> dense(64) >> silu() >> dense(1),
        units=frozen(batch_norm()),
    ),
}


def build(name: str, classes: int = 10) -> Layer:
    """Return one of the networks that `funnet train` knows by name. The same arguments give the same object.

    Args:
        name: `"cnn"`, `"paper-mlp"` or `"paper-cnn"` for images of shape `(n, 28, 28, 1)`. For rows of
            numbers, `"table-mlp"` is a classifier, and `"table-regressor"` predicts one number for each row.
        classes: The number of classes. A classifier outputs a logit for each, and the regressor ignores this.
    """
    if name not in _NETWORKS:
        raise ValueError(f"there is no model {name!r}; the models are {', '.join(_NETWORKS)}")
    return _built(name, whole_number(classes, "classes"))


@functools.cache
def _built(name: str, classes: int) -> Layer:
    return _NETWORKS[name](classes)


def fitted_scaling(weights: Weights, x: ArrayLike, targets: ArrayLike | None = None) -> Weights:
    """Return a table model's weights, with its first layer set to standardise the columns of `x`.

    That layer then gives each column a mean of 0 and a standard deviation of 1. Training does not change the
    scalings that this function sets.

    Args:
        weights: The weights of a `"table-mlp"` or a `"table-regressor"` from `build`.
        x: The training rows.
        targets: The training targets, for `"table-regressor"` only. Its last layer then multiplies by their
            standard deviation and adds their mean, so that the predictions are in the targets' units.
    """
    if not (isinstance(weights, dict) and "scaling" in weights):
        raise ValueError(f"fitted_scaling takes the weights of the model {TABLE} or {REGRESSOR}")
    if ("units" in weights) != (targets is not None):
        raise ValueError(f"fitted_scaling needs the targets for {REGRESSOR}, and takes none for {TABLE}")
    x, targets = as_arrays((x, targets))
    mean, deviation = _mean_and_deviation(np.asarray(x), len(weights["scaling"]["scale"]), "x")
    fitted = {"mean": State(jnp.asarray(mean, jnp.float32)), "scale": jnp.asarray(1 / deviation, jnp.float32)}
    weights = weights | {"scaling": weights["scaling"] | fitted}
    if targets is None:
        return weights
    column = np.asarray(targets)
    mean, deviation = _mean_and_deviation(column[:, None] if column.ndim == 1 else column, 1, "the targets")
    fitted = {"bias": jnp.asarray(mean, jnp.float32), "scale": jnp.asarray(deviation, jnp.float32)}
    return weights | {"units": weights["units"] | fitted}


def _mean_and_deviation(rows: np.ndarray, width: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Those of each column. A constant column's deviation counts as 1."""
    if rows.shape[1:] != (width,) or not len(rows):
        raise ValueError(
            f"{what} must have the shape (rows, {width}), with one row or more, not {rows.shape}"
        )
    if not np.isfinite(rows).all():
        raise ValueError(f"{what} must be finite, but row {np.argwhere(~np.isfinite(rows))[0, 0]} is not")
    mean, deviation = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)
    rounding = (rows - rows.astype(np.float32)).std(axis=0)
    if len(blurred := np.flatnonzero((rounding > deviation / 100) & (deviation > abs(mean) / 1e14))):
        raise ValueError(f"float32 would blur column {blurred[0]} of {what}; subtract an offset from it")
    return mean, np.where(deviation > 1e-30, deviation, 1)


def restore(path: str | os.PathLike[str]) -> tuple[Layer, Weights]:
    """Load a file that `funnet train --save` wrote, and return its network and its weights."""
    metadata = load_metadata(path)
    if not {"model", "input_shape"} <= metadata.keys():
        raise ValueError(f"{path} does not name a built-in model; build its network, then use fn.load")
    net = build(metadata["model"], len(metadata.get("classes", range(10))))
    x = jax.ShapeDtypeStruct((1, *metadata["input_shape"]), jnp.float32)
    return net, load(path, jax.eval_shape(net.init, jax.random.key(0), x))
