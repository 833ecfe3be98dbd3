"""The networks that `funnet train` knows by name, and the way back from a file that it saved."""

import os

import jax
import jax.numpy as jnp

from funnet.core.chain import connect
from funnet.core.layer import Layer
from funnet.core.types import Weights
from funnet.layers.activations import relu
from funnet.layers.convolution import conv2d
from funnet.layers.dense import dense
from funnet.layers.dropout import dropout
from funnet.layers.pooling import max_pool2d
from funnet.layers.shapes import flatten
from funnet.learning.saving import load, load_metadata

__all__ = ["build", "restore"]

# Saved files refer to these by name, so a name keeps its network for good.
_NETWORKS = {
    "cnn": connect(
        features=conv2d(32, 5)
        >> max_pool2d(2)
        >> relu()
        >> conv2d(64, 3)
        >> max_pool2d(2)
        >> relu()
        >> flatten(),
        classifier=dropout(0.3) >> dense(256) >> relu() >> dropout(0.3) >> dense(10),
    ),
    "paper-mlp": flatten() >> dense(256) >> dense(256) >> dense(10),
    "paper-cnn": connect(
        *(conv2d(32, 5), relu(), max_pool2d(2)),
        *(conv2d(64, 3), relu(), max_pool2d(2)),
        *(flatten(), dense(1024), dense(10)),
    ),
}


def build(name: str) -> Layer:
    """The network `"cnn"`, `"paper-mlp"` or `"paper-cnn"`, from `(n, 28, 28, 1)` images to 10 logits."""
    if name not in _NETWORKS:
        raise ValueError(f"there is no model {name!r}; the models are {', '.join(_NETWORKS)}")
    return _NETWORKS[name]


def restore(path: str | os.PathLike[str]) -> tuple[Layer, Weights]:
    """The network and weights in a file from `funnet train --save`."""
    metadata = load_metadata(path)
    if not {"model", "input_shape"} <= metadata.keys():
        raise ValueError(f"{path} does not name a built-in model; build its network, then use fn.load")
    net = build(metadata["model"])
    x = jax.ShapeDtypeStruct((1, *metadata["input_shape"]), jnp.float32)
    return net, load(path, jax.eval_shape(net.init, jax.random.key(0), x))
