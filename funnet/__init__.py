"""Purely functional neural networks on JAX, with every backward pass written by hand."""

from funnet import datasets, graph, models
from funnet.adapters.lora import lora, merge_lora
from funnet.analysis.as_function import as_function
from funnet.analysis.automatic import automatic, lift
from funnet.analysis.checking.check import check
from funnet.analysis.compare import compare
from funnet.analysis.diagram import diagram
from funnet.analysis.editing import swap_backward, tap
from funnet.analysis.loss import loss, penalty
from funnet.analysis.probe import probe
from funnet.analysis.stepper.step_through import step_through
from funnet.analysis.summary import summary
from funnet.combinators.bidirectional import bidirectional
from funnet.combinators.recurrence import recurrence
from funnet.combinators.reversible import reversible
from funnet.combinators.side_by_side import branch, parallel
from funnet.combinators.stacks import repeat
from funnet.combinators.tied import tied
from funnet.combinators.wire import wire
from funnet.combinators.wrappers import frozen, recompute, residual
from funnet.core.chain import connect
from funnet.core.errors import LayerError
from funnet.core.layer import Layer, rewrite
from funnet.core.mode import INFERENCE, Mode, training
from funnet.core.state import Kept, State, Static, next_state, update_state
from funnet.generation.generate import generate
from funnet.layers.activations import (
    activation,
    elu,
    gelu,
    identity,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    stop_gradient,
    tanh,
)
from funnet.layers.attention import attention
from funnet.layers.batch_norm import batch_norm
from funnet.layers.convolution import conv1d, conv2d, conv_transpose2d
from funnet.layers.dense import dense
from funnet.layers.dropout import dropout
from funnet.layers.embedding import embedding, position_embedding
from funnet.layers.losses import (
    absolute_error,
    categorical_cross_entropy,
    huber,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    sum_of_squares,
)
from funnet.layers.merging import add, concat
from funnet.layers.norms import group_norm, layer_norm, rms_norm
from funnet.layers.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from funnet.layers.recurrent import gru, lstm, rnn
from funnet.layers.reductions import global_avg_pool, global_max_pool, last_step
from funnet.layers.shapes import flatten, reshape
from funnet.layers.upsampling import upsample1d, upsample2d
from funnet.learning.backprop import backprop, statistics
from funnet.learning.evaluation.evaluate import accuracy, mean_loss, predict, r_squared, rmse
from funnet.learning.run import Diverged, Interrupted
from funnet.learning.storage.saving import load, load_metadata, save
from funnet.learning.training.train import train
from funnet.padding.padded import Padded
from funnet.transforms.native import native

__version__ = "0.3.0"

# fmt: off
__all__ = [  # noqa: RUF022
    # The contract
    "Layer", "LayerError", "Mode", "INFERENCE", "training", "Padded", "Kept", "State", "Static", "next_state",
    "update_state", "rewrite",
    # Layers with weights
    "dense", "conv1d", "conv2d", "conv_transpose2d", "embedding", "position_embedding", "rnn", "lstm", "gru",
    "attention", "batch_norm", "group_norm", "layer_norm", "rms_norm",
    # Layers without
    "activation", "identity", "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "softplus", "tanh",
    "softmax", "log_softmax", "dropout", "flatten", "reshape", "add", "concat", "avg_pool1d", "avg_pool2d",
    "max_pool1d", "max_pool2d", "global_avg_pool", "global_max_pool", "last_step", "stop_gradient",
    "upsample1d", "upsample2d",
    # Losses
    "softmax_cross_entropy", "sigmoid_cross_entropy", "categorical_cross_entropy", "sum_of_squares",
    "absolute_error", "huber", "loss", "penalty",
    # Combinators
    "connect", "branch", "parallel", "residual", "recompute", "frozen", "repeat", "reversible", "recurrence",
    "bidirectional", "tied", "wire",
    # Autodiff, rules and reports
    "automatic", "lift", "as_function", "swap_backward", "tap", "check", "compare", "probe", "summary",
    "diagram", "step_through",
    # Learning
    "backprop", "statistics", "train", "Diverged", "Interrupted", "predict", "accuracy", "rmse", "r_squared",
    "mean_loss", "save", "load", "load_metadata", "native",
    # Fine-tuning and generating
    "lora", "merge_lora", "generate",
    # Modules
    "datasets", "graph", "models",
]
# fmt: on
