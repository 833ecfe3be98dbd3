"""Train a digit classifier, and print its test accuracy."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

import funnet as fn
from funnet.cli.options import whole
from funnet.datasets.digits import Split
from funnet.layers.targets import require_range
from funnet.learning.saving import require_destination

_CLASSES = 10


class _Defaults(NamedTuple):
    epochs: int
    batch_size: int
    optimizer: Callable[[int], optax.GradientTransformation]
    """From the number of steps in the whole run."""


def _adamw(steps: int) -> optax.GradientTransformation:
    warmup = steps // 10
    return optax.adamw(optax.warmup_cosine_decay_schedule(6e-4, 6e-3, warmup, steps), weight_decay=0.05)


_PAPER = _Defaults(epochs=1, batch_size=128, optimizer=lambda steps: optax.sgd(0.1))
_MODELS = {
    "cnn": _Defaults(epochs=6, batch_size=128, optimizer=_adamw),
    "paper-mlp": _PAPER,
    "paper-cnn": _PAPER,
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's options."""
    add = parser.add_argument
    add(
        "--data",
        default="sample",
        metavar="SOURCE",
        help="'sample' (the default: 12,000 digits inside the package), 'mnist' (the full set, from "
        "$FUNNET_DATA/mnist or the cache, else downloaded), or a folder of IDX files",
    )
    add("--model", choices=_MODELS, default="cnn", help="the network and its optimiser (default: cnn)")
    add("--epochs", type=whole(1), metavar="N", help="passes over the data (default: 6; paper models: 1)")
    add("--batch-size", type=whole(1), metavar="N", help="examples a step (default: 128)")
    add("--seed", type=whole(0), default=0, metavar="N", help="for weights, order and dropout (default: 0)")
    add("--save", metavar="FILE", help="write the trained model to this safetensors file")
    add(
        "--backward", choices=("hand", "auto"), default="hand", help="hand-written (the default), or autodiff"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Everything that can be refused is refused before the first step."""
    defaults, net = _MODELS[options.model], fn.models.build(options.model)
    epochs, batch_size = options.epochs or defaults.epochs, options.batch_size or defaults.batch_size
    if options.save is not None:
        require_destination(options.save)
    (x, labels), test = _read(options.data)
    twin = "; backward by autodiff" * (options.backward == "auto")
    print(f"Model: {options.model}; epochs {epochs}, batch size {batch_size}, seed {options.seed}{twin}")
    print(f"\n{fn.summary(net, x[:batch_size])}\n", flush=True)

    init_key, train_key = jax.random.split(jax.random.key(options.seed))
    weights = fn.train(
        fn.automatic(net) if twin else net,
        net.init(init_key, x[:1]),
        (x, labels),
        loss=fn.softmax_cross_entropy(),
        optimizer=defaults.optimizer(epochs * math.ceil(len(x) / batch_size)),
        batch_size=batch_size,
        epochs=epochs,
        key=train_key,
        progress=True,
    ).weights
    accuracy = fn.accuracy(net, weights, test)

    if options.save is not None:
        metadata = {
            "model": options.model,
            "input_shape": x.shape[1:],
            "input_dtype": "float32",
            "input_range": (0, 1),
            "output": "logits",
            "classes": list(range(_CLASSES)),
            "data": options.data,
            "epochs": epochs,
            "batch_size": batch_size,
            "seed": options.seed,
            "backward": options.backward,
            "test_accuracy": accuracy,
            "funnet": fn.__version__,
        }
        fn.save(options.save, weights, metadata)
        print(f"Saved to {options.save}")
    print(f"Test accuracy: {accuracy:.2%}", flush=True)
    return 0


def _read(source: str) -> tuple[Split, Split]:
    if source == "sample":
        title, (train, test) = "the built-in sample of MNIST", fn.datasets.mnist_sample()
    elif source == "mnist":
        title, (train, test) = "MNIST", fn.datasets.mnist()
    else:
        title, (train, test) = source, fn.datasets.mnist(source)
    for what, (_, labels) in ("training", train), ("test", test):
        try:
            require_range(labels, _CLASSES)
        except ValueError as error:
            raise ValueError(f"in the {what} labels of {title}, {error}") from None
    hint = " (--data mnist has the full set)" if source == "sample" else ""
    print(f"Data: {title}; {len(train[1]):,} training and {len(test[1]):,} test images{hint}")
    return train, test
