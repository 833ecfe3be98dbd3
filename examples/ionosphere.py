"""The fdag report's three classifiers of radar returns, by five-fold cross-validation."""

import argparse

import jax
import numpy as np
import optax

import funnet as fn
from _data import find, records

OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.01, momentum=0.9),
    "adagrad": optax.adagrad(0.1),
    "adadelta": optax.adadelta(1.0),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="ionosphere.data")
parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
parser.add_argument("--penalty", type=float, default=0.1, help="C, in C / 2n × the sum of squared weights")
parser.add_argument("--bad", type=int, nargs="*", default=[12, 6], help="the widths of that class's layers")
parser.add_argument("--good", type=int, nargs="*", default=[4], help="the widths of that class's layers")
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def parse(line):
    *numbers, label = line.split(",")
    return np.asarray_chkfinite(numbers, np.float32).reshape(34), ["b", "g"].index(label.strip())


rows = records(find("ionosphere/ionosphere.data", args.path), parse, "34 numbers and g or b, with commas")
x, labels = map(np.array, zip(*rows, strict=True))


def score(widths):
    """One class's own stack, which ends in that class's score."""
    return fn.connect(*(fn.dense(width) >> fn.relu() for width in widths), fn.dense(1))


models = {
    "logistic regression": fn.dense(2),
    "dropout network": fn.dense(10) >> fn.relu() >> fn.dropout(0.5) >> fn.dense(2),
    "class-separated network": fn.connect(
        shared=fn.dense(20) >> fn.relu(),
        classes=fn.branch(bad=score(args.bad), good=score(args.good)),
        scores=fn.concat(),
    ),
}

size = len(x) // 5  # Five folds in a row. What is left over is always trained on.
penalty = optax.add_decayed_weights(args.penalty / (len(x) - size))
optimizer = optax.chain(penalty, OPTIMIZERS[args.optimizer])
recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optimizer, batch_size=10, epochs=args.epochs)
for name, net in models.items():
    accuracies = []
    for fold, key in enumerate(jax.random.split(jax.random.key(args.seed), 5)):
        held, (init_key, key) = np.arange(len(x)) // size == fold, jax.random.split(key)
        run = fn.train(net, net.init(init_key, x), (x[~held], labels[~held]), **recipe, key=key)
        accuracies.append(fn.accuracy(net, run.weights, (x[held], labels[held])))
    print(f"{name}. Test accuracy: {np.mean(accuracies):.2%}")
