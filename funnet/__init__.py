"""Purely functional neural networks on JAX, with every backward pass written by hand."""

from funnet import datasets, graph, models
from funnet.analysis.as_function import as_function
from funnet.analysis.automatic import automatic, lift
from funnet.analysis.checking.check import check
from funnet.analysis.compare import compare
from funnet.analysis.diagram import diagram
from funnet.analysis.editing import swap_backward
from funnet.analysis.probe import probe
from funnet.analysis.summary import summary
from funnet.core.chain import connect
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode, training
from funnet.core.rewrite import rewrite
from funnet.core.state import Kept, State, Static, next_state, update_state
from funnet.layers.activations import activation, identity, relu, sigmoid, softmax, tanh
from funnet.layers.convolution import conv2d
from funnet.layers.dense import dense
from funnet.layers.dropout import dropout
from funnet.layers.losses import (
    categorical_cross_entropy,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    sum_of_squares,
)
from funnet.layers.pooling import max_pool2d
from funnet.layers.shapes import flatten, reshape
from funnet.learning.backprop import backprop
from funnet.learning.evaluate import accuracy, mean_loss, predict
from funnet.learning.saving import load, load_metadata, save
from funnet.learning.train import train

__version__ = "0.1.0"

__all__ = [
    "INFERENCE",
    "Kept",
    "Layer",
    "LayerError",
    "Mode",
    "State",
    "Static",
    "accuracy",
    "activation",
    "as_function",
    "automatic",
    "backprop",
    "categorical_cross_entropy",
    "check",
    "compare",
    "connect",
    "conv2d",
    "datasets",
    "dense",
    "diagram",
    "dropout",
    "flatten",
    "graph",
    "identity",
    "lift",
    "load",
    "load_metadata",
    "max_pool2d",
    "mean_loss",
    "models",
    "next_state",
    "predict",
    "probe",
    "relu",
    "reshape",
    "rewrite",
    "save",
    "sigmoid",
    "sigmoid_cross_entropy",
    "softmax",
    "softmax_cross_entropy",
    "sum_of_squares",
    "summary",
    "swap_backward",
    "tanh",
    "train",
    "training",
    "update_state",
]
