"""The networks that `funnet train` knows by name, and the way back from a file that it saved."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from funnet.combinators.wrappers import frozen
from funnet.core.arguments import whole_number
from funnet.core.chain import connect
from funnet.core.layer import Layer
from funnet.core.state import State
from funnet.core.types import Weights
from funnet.layers.activations import relu
from funnet.layers.convolution import conv2d
from funnet.layers.dense import dense
from funnet.layers.dropout import dropout
from funnet.layers.norms import batch_norm
from funnet.layers.pooling import max_pool2d
from funnet.layers.shapes import flatten
from funnet.learning.storage.saving import load, load_metadata

__all__ = ["build", "restore"]

TABLE = "table-mlp"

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
}


def build(name: str, classes: int = 10) -> Layer:
    """A network with a logit for each class. The same arguments give the same object.

    `"cnn"`, `"paper-mlp"` and `"paper-cnn"` take `(n, 28, 28, 1)` images, and `"table-mlp"` rows of numbers.
    """
    if name not in _NETWORKS:
        raise ValueError(f"there is no model {name!r}; the models are {', '.join(_NETWORKS)}")
    return _built(name, whole_number(classes, "classes"))


@functools.cache
def _built(name: str, classes: int) -> Layer:
    return _NETWORKS[name](classes)


def fitted_scaling(weights: Weights, x: np.ndarray) -> Weights:
    """The table model's `weights`, set to give each column of `x` the mean 0 and the deviation 1."""
    mean, deviation = x.mean(axis=0, dtype=np.float64), x.std(axis=0, dtype=np.float64)
    scale = 1 / np.where(deviation > 1e-30, deviation, 1)
    fitted = {"mean": State(jnp.asarray(mean, jnp.float32)), "scale": jnp.asarray(scale, jnp.float32)}
    return weights | {"scaling": weights["scaling"] | fitted}


def restore(path: str | os.PathLike[str]) -> tuple[Layer, Weights]:
    """The network and weights in a file from `funnet train --save`."""
    metadata = load_metadata(path)
    if not {"model", "input_shape"} <= metadata.keys():
        raise ValueError(f"{path} does not name a built-in model; build its network, then use fn.load")
    net = build(metadata["model"], len(metadata.get("classes", range(10))))
    x = jax.ShapeDtypeStruct((1, *metadata["input_shape"]), jnp.float32)
    return net, load(path, jax.eval_shape(net.init, jax.random.key(0), x))
