"""Purely functional neural networks on JAX, with every backward pass written by hand."""

from funnet import datasets, graph, models, validation
from funnet.combinators.bidirectional import bidirectional
from funnet.combinators.recurrence import recurrence
from funnet.combinators.reversible import reversible
from funnet.combinators.side_by_side import branch, parallel
from funnet.combinators.stacks import repeat
from funnet.combinators.tied import tied
from funnet.combinators.wire import wire
from funnet.combinators.wrappers import frozen, recompute, residual
from funnet.core.chain import connect
from funnet.core.decoding import Appended, Cursor, Held
from funnet.core.layer import Layer, rewrite
from funnet.core.mode import INFERENCE, Mode, training
from funnet.core.part import Part
from funnet.core.state import Exact, Kept, State, Static, next_state, update_state
from funnet.gradcheck.check import check
from funnet.gradcheck.check_gradient import check_gradient
from funnet.inspect.compare import compare
from funnet.inspect.diagram import diagram
from funnet.inspect.probe import probe
from funnet.inspect.stepper.step_through import step_through
from funnet.inspect.summary import summary
from funnet.io.run import Diverged, Interrupted
from funnet.io.weights import load, load_metadata, save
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
from funnet.layers.dot_product_attention import dot_product_attention
from funnet.layers.dropout import dropout
from funnet.layers.embedding import class_token, embedding, position_embedding
from funnet.layers.group_norm import group_norm
from funnet.layers.losses import (
    absolute_error,
    categorical_cross_entropy,
    huber,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    sum_of_squares,
)
from funnet.layers.norms import layer_norm, rms_norm
from funnet.layers.pooling import (
    avg_pool1d,
    avg_pool2d,
    first_step,
    global_avg_pool,
    global_max_pool,
    last_step,
    max_pool1d,
    max_pool2d,
)
from funnet.layers.recurrent import gru, lstm, rnn
from funnet.layers.shapes import add, concat, flatten, reshape
from funnet.layers.upsampling import upsample1d, upsample2d
from funnet.trainer.backprop import backprop, statistics
from funnet.trainer.by_block import by_block
from funnet.trainer.evaluate import accuracy, mean_loss, predict, r_squared, rmse
from funnet.trainer.train import train
from funnet.transforms.automatic import as_function, automatic, lift
from funnet.transforms.caches import compress, swap_cache
from funnet.transforms.generate import generate
from funnet.transforms.lora import lora, merge_lora
from funnet.transforms.loss import loss, penalty
from funnet.transforms.native import native
from funnet.transforms.rules import swap_backward, tap
from funnet.utils.errors import LayerError
from funnet.utils.padded import Padded
from funnet.validation.guarded import guarded

__version__ = "0.3.0"

# fmt: off
__all__ = [  # noqa: RUF022
    # The contract
    "Layer", "LayerError", "Mode", "INFERENCE", "training", "Padded", "Kept", "State", "Static", "next_state",
    "update_state", "rewrite", "guarded", "Part", "Cursor", "Appended", "Held", "Exact",
    # Layers with weights
    "dense", "conv1d", "conv2d", "conv_transpose2d", "embedding", "position_embedding", "rnn", "lstm", "gru",
    "attention", "batch_norm", "group_norm", "layer_norm", "rms_norm", "class_token",
    # Layers without
    "activation", "identity", "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "softplus", "tanh",
    "softmax", "log_softmax", "dropout", "flatten", "reshape", "add", "concat", "avg_pool1d", "avg_pool2d",
    "max_pool1d", "max_pool2d", "global_avg_pool", "global_max_pool", "last_step", "stop_gradient",
    "upsample1d", "upsample2d", "dot_product_attention", "first_step",
    # Losses
    "softmax_cross_entropy", "sigmoid_cross_entropy", "categorical_cross_entropy", "sum_of_squares",
    "absolute_error", "huber", "loss", "penalty",
    # Combinators
    "connect", "branch", "parallel", "residual", "recompute", "frozen", "repeat", "reversible", "recurrence",
    "bidirectional", "tied", "wire",
    # Autodiff, rules and reports
    "automatic", "lift", "as_function", "swap_backward", "tap", "check", "check_gradient",
    "swap_cache", "compress", "compare", "probe", "summary", "diagram", "step_through",
    # Learning
    "backprop", "statistics", "train", "Diverged", "Interrupted", "predict", "accuracy", "rmse", "r_squared",
    "mean_loss", "save", "load", "load_metadata", "native", "by_block",
    # Fine-tuning and generating
    "lora", "merge_lora", "generate",
    # Modules
    "datasets", "graph", "models", "validation",
]
# fmt: on
