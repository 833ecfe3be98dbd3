"""What the benchmark trains. A network is a list of `(kind, *arguments)`, which each library builds."""

import math
from dataclasses import dataclass

import jax
import numpy as np
import optax

import funnet as fn

RELU, POOL, FLATTEN, NORM, MEAN = ("relu",), ("pool", 2, 2, 0), ("flatten",), ("batch_norm",), ("mean",)
SILU, GROUP_NORM = ("silu",), ("group_norm", 8)
EPOCH, DECAY = 54_000, 0.01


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
    is_large: bool = False
    """A large one trains with AdamW, and any other with plain SGD."""
    classes: int = 10
    labels: tuple = ()
    """The shape of one example's labels."""

    def optimizer(self):
        return optax.adamw(self.rate, weight_decay=DECAY) if self.is_large else optax.sgd(self.rate)

    @property
    def is_the_paper_s(self):
        """Whether the paper's tables have this workload."""
        return self.shape is None and not self.predicts

    def data(self, steps):
        """That many batches, as one pair of arrays."""
        count, rng = steps * self.batch, np.random.default_rng(0)
        if self.shape is None:
            return tuple(array[np.arange(count) % len(array)] for array in fn.datasets.mnist_sample()[0])
        kind, *arguments = self.layers[0]
        if kind == "embedding":
            x = rng.integers(0, arguments[0], (count, *self.shape), np.int32)
        else:
            x = rng.standard_normal((count, *self.shape), np.float32)
        return x, rng.integers(0, self.classes, (count, *self.labels), np.int32)


def conv(features, window, stride=1, padding=0, bias=True, groups=1):
    return "conv", features, window, stride, padding, bias, groups


def residual_block(features, stride):
    main = [conv(features, 3, stride, 1, False), NORM, RELU, conv(features, 3, 1, 1, False), NORM]
    return [("sum", main, [] if stride == 1 else [conv(features, 1, stride, 0, False), NORM]), RELU]


def mobile_block(channels, features, stride):
    """MobileNet's: six times as wide, a depthwise convolution, and narrow again."""
    wide = 6 * channels
    main = [conv(wide, 1, bias=False), NORM, SILU, conv(wide, 3, stride, 1, False, wide), NORM, SILU]
    main += [conv(features, 1, bias=False), NORM]
    return [("sum", main, [])] if (features, stride) == (channels, 1) else main


def unet_block(features):
    return ("sum", [GROUP_NORM, SILU, conv(features, 3, 1, 1)] * 2, [])


def transformer_block(width, heads, causal=True):
    return [
        ("sum", [("layer_norm",), ("attention", heads, causal)], []),
        ("sum", [("layer_norm",), ("dense", 4 * width), ("gelu",), ("dense", width)], []),
    ]


def gpt(words, width=384, heads=6, blocks=6, time=256):
    body = "repeat", transformer_block(width, heads), blocks
    return [
        ("embedding", words, width),
        ("position_embedding", time),
        body,
        ("layer_norm",),
        ("dense", words),
    ]


MLP = [FLATTEN, ("dense", 256), ("dense", 256), ("dense", 10)]
CNN = [conv(32, 5), RELU, POOL, conv(64, 3), RELU, POOL, FLATTEN, ("dense", 1024), ("dense", 10)]
RESNET = [conv(16, 3, 1, 1, False), NORM, RELU]
RESNET += [*residual_block(16, 1), *residual_block(32, 2), *residual_block(64, 2), MEAN, ("dense", 10)]
BLOCK = transformer_block(128, 4)
# No width in these two is a multiple of a vector's.
ODD_CNN = [conv(13, 3, 1, 1), RELU, POOL, conv(27, 5, 1, 2, False), NORM, RELU, conv(50, 3, 2, 1), RELU]
ODD_CNN += [FLATTEN, ("dense", 77), RELU, ("dense", 10)]
ODD_SEQUENCE = [("lstm", 75), ("sum", [("layer_norm",), ("attention", 3, True)], [])]
ODD_SEQUENCE += [
    ("sum", [("layer_norm",), ("dense", 203), ("gelu",), ("dense", 75)], []),
    MEAN,
    ("dense", 10),
]
RESNET_18 = [conv(64, 7, 2, 3, False), NORM, RELU, ("pool", 3, 2, 1), *residual_block(64, 1) * 2]
for width in 128, 256, 512:
    RESNET_18 += [*residual_block(width, 2), *residual_block(width, 1)]
RESNET_18 += [MEAN, ("dense", 10)]
MOBILENET = [conv(16, 3, 2, 1, False), NORM, SILU]
for sizes in (16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1):
    MOBILENET += mobile_block(*sizes)
MOBILENET += [MEAN, ("dense", 10)]
WIDE_MLP = [("dense", 2048), RELU, ("dense", 2048), RELU, ("dense", 10)]
EMBEDDING = [("embedding", 200_000, 64), FLATTEN, ("dense", 256), RELU, ("dense", 10)]
AUTOENCODER = [conv(32, 3, 1, 1), unet_block(32), conv(64, 4, 2, 1), unet_block(64)]
AUTOENCODER += [("conv_transpose2d", 32, 4, 2, 1), unet_block(32), GROUP_NORM, SILU, conv(10, 3, 1, 1)]
VIT = [conv(192, 16, 16), ("reshape", (-1, 192)), ("position_embedding", 64)]
VIT += [("repeat", transformer_block(192, 3, causal=False), 4), ("layer_norm",), MEAN, ("dense", 10)]
LARGE = dict(rate=1e-5, is_large=True)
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
    Workload("resnet-18", RESNET_18, 16, 10, (128, 128, 3), **LARGE),
    Workload("mobilenet", MOBILENET, 32, 10, (96, 96, 3), **LARGE),
    Workload("embedding", EMBEDDING, 512, 30, (8,), **LARGE),
    Workload("gpt", gpt(8192), 4, 10, (256,), classes=8192, labels=(256,), **LARGE),
    Workload("wide-mlp", WIDE_MLP, 256, 30, (1024,), **LARGE),
    Workload("autoencoder", AUTOENCODER, 32, 10, (32, 32, 3), labels=(32, 32), **LARGE),
    Workload("vit", VIT, 16, 10, (128, 128, 3), **LARGE),
]

MAKERS = {
    "conv": lambda features, window, stride, padding, bias, groups: fn.conv2d(
        features, window, stride, padding, groups=groups, bias=bias
    ),
    "pool": fn.max_pool2d,
    "mean": fn.global_avg_pool,
    "last": fn.last_step,
    "repeat": lambda block, times: fn.repeat(network(block), times),
    "sum": lambda *ways: fn.branch(*map(network, ways)) >> fn.add(),
}


def network(layers):
    """The network in funnet. Its weights are where every other library starts."""
    return fn.connect(*((MAKERS.get(kind) or getattr(fn, kind))(*args) for kind, *args in layers))


def unrolled(layers, weights):
    """The layers and their weights, with each `repeat` written out, as other libraries run it fastest."""
    for (kind, *args), own in zip(layers, weights, strict=True):
        if kind != "repeat":
            yield (kind, *args), own
            continue
        for number in range(args[1]):
            yield from unrolled(args[0], jax.tree.map(lambda stack, at=number: stack[at], own))


def operations(layers, x, predicts=False):
    """The multiplications and additions in one step's matrix products and convolutions.

    Each product is done once forward and twice back, but the input needs no gradient. Causal attention
    counts half of its scores.
    """
    layers = [each for layer in layers for each in (layer[1] * layer[2] if layer[0] == "repeat" else [layer])]
    net, total, first = network(layers), 0, True
    weights = jax.eval_shape(net.init, jax.random.key(0), x)
    for row in fn.summary(net, x).rows:
        if row.name in ("dense", "conv2d", "conv_transpose2d", "lstm", "attention"):
            layer, own = net, weights
            for key in map(int, row.path.split("/")):
                layer, own = layer[key], own[key]
            kernels = sum(leaf.size for leaf in jax.tree.leaves(own) if leaf.ndim > 1)
            if row.name == "conv_transpose2d":
                kernels //= layer.settings["stride"] ** 2
            *places, features = row.output.shape
            scores = places[1] * features * (2 - layer.settings["causal"]) if row.name == "attention" else 0
            unneeded = own.get("kernel", own.get("input_kernel")).size if first and not scores else 0
            each = kernels + scores if predicts else 3 * (kernels + scores) - unneeded
            total += 2 * math.prod(places) * each
        first = first and row.name != "embedding" and not total
    return total
