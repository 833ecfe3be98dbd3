"""What the benchmark trains. A network is a list of `(kind, *arguments)`, which each library builds."""

import math
from dataclasses import dataclass

import jax
import numpy as np

import funnet as fn

RELU, POOL, FLATTEN, NORM, MEAN = ("relu",), ("pool",), ("flatten",), ("batch_norm",), ("mean",)
EPOCH = 54_000


@dataclass(frozen=True)
class Workload:
    """`steps` batches make one timed round. A `shape` of `None` stands for MNIST's digits."""

    name: str
    layers: list
    batch: int
    steps: int
    shape: tuple | None = None
    rate: float = 0.1
    predicts: bool = False
    """Whether a step is one call for a batch's outputs, and not a step of training."""

    @property
    def is_the_paper_s(self):
        """Whether the paper's tables have this workload."""
        return self.shape is None and not self.predicts

    def data(self, steps):
        """That many batches, as one pair of arrays."""
        count, rng = steps * self.batch, np.random.default_rng(0)
        if self.shape is None:
            return tuple(array[np.arange(count) % len(array)] for array in fn.datasets.mnist_sample()[0])
        return rng.standard_normal((count, *self.shape), np.float32), rng.integers(0, 10, count, np.int32)


def conv(features, window, stride=1, padding=0, bias=True):
    return "conv", features, window, stride, padding, bias


def residual_block(features, stride):
    main = [conv(features, 3, stride, 1, False), NORM, RELU, conv(features, 3, 1, 1, False), NORM]
    return [("sum", main, [] if stride == 1 else [conv(features, 1, stride, 0, False), NORM]), RELU]


MLP = [FLATTEN, ("dense", 256), ("dense", 256), ("dense", 10)]
CNN = [conv(32, 5), RELU, POOL, conv(64, 3), RELU, POOL, FLATTEN, ("dense", 1024), ("dense", 10)]
RESNET = [conv(16, 3, 1, 1, False), NORM, RELU]
RESNET += [*residual_block(16, 1), *residual_block(32, 2), *residual_block(64, 2), MEAN, ("dense", 10)]
BLOCK = [
    ("sum", [("layer_norm",), ("attention", 4)], []),
    ("sum", [("layer_norm",), ("dense", 512), ("gelu",), ("dense", 128)], []),
]
# No width in these two is a multiple of a vector's.
ODD_CNN = [conv(13, 3, 1, 1), RELU, POOL, conv(27, 5, 1, 2, False), NORM, RELU, conv(50, 3, 2, 1), RELU]
ODD_CNN += [FLATTEN, ("dense", 77), RELU, ("dense", 10)]
ODD_SEQUENCE = [("lstm", 75), ("sum", [("layer_norm",), ("attention", 3)], [])]
ODD_SEQUENCE += [
    ("sum", [("layer_norm",), ("dense", 203), ("gelu",), ("dense", 75)], []),
    MEAN,
    ("dense", 10),
]
WORKLOADS = [
    *(Workload(f"mlp-{n}", MLP, n, EPOCH // n) for n in (16, 32, 64, 128)),
    *(Workload(f"cnn-{n}", CNN, n, 1024 // n) for n in (16, 32, 64, 128)),
    Workload("resnet-8", RESNET, 64, 3, (32, 32, 3), 0.01),
    Workload("lstm", [("lstm", 256), ("last",), ("dense", 10)], 32, 5, (64, 128), 0.01),
    Workload("transformer", [*BLOCK * 4, MEAN, ("dense", 10)], 2, 2, (1024, 128), 0.01),
    Workload("odd-cnn", ODD_CNN, 50, 10, (30, 30, 3), 0.01),
    Workload("odd-sequence", ODD_SEQUENCE, 21, 10, (99, 37), 0.01),
    Workload("predict-1", CNN, 1, 400, predicts=True),
    Workload("predict-256", CNN, 256, 8, predicts=True),
]

MAKERS = {
    "conv": lambda features, window, stride, padding, bias: fn.conv2d(
        features, window, stride, padding, bias=bias
    ),
    "pool": lambda: fn.max_pool2d(2),
    "mean": fn.global_avg_pool,
    "last": fn.last_step,
    "attention": lambda heads: fn.attention(heads, causal=True),
    "sum": lambda *ways: fn.branch(*map(network, ways)) >> fn.add(),
}


def network(layers):
    """The network in funnet. Its weights are where every other library starts."""
    return fn.connect(*((MAKERS.get(kind) or getattr(fn, kind))(*args) for kind, *args in layers))


def operations(layers, x, predicts=False):
    """The multiplications and additions in one step's matrix products and convolutions.

    Each product is done once forward and twice back, but the input needs no gradient. Causal attention
    counts half of its scores.
    """
    net, total, first = network(layers), 0, True
    weights = jax.eval_shape(net.init, jax.random.key(0), x)
    for row in fn.summary(net, x).rows:
        if row.name in ("dense", "conv2d", "lstm", "attention"):
            own = weights
            for key in row.path.split("/"):
                own = own[int(key)]
            kernels = [leaf.size for leaf in jax.tree.leaves(own) if leaf.ndim > 1]
            *places, features = row.output.shape
            scores = 3 * places[1] * features if row.name == "attention" else 0
            unneeded = own.get("kernel", own.get("input_kernel")).size if first and not scores else 0
            each = sum(kernels) + scores // 3 if predicts else 3 * sum(kernels) + scores - unneeded
            total, first = total + 2 * math.prod(places) * each, False
    return total
