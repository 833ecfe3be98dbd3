"""A siamese network, which says whether two MNIST digits are the same. One tower sees both."""

import argparse

import jax
import numpy as np
import optax

import funnet as fn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="the full MNIST; by default, the built-in sample")
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()
rng = np.random.default_rng(0)


def pairs(images, labels):
    """Each image twice: once with another of its class, and once with one of another class."""
    order = np.lexsort((rng.random(len(labels)), labels))
    alike = np.concatenate([np.roll(order[labels[order] == label], 1) for label in np.unique(labels)])
    unlike = np.concatenate(
        [rng.choice(np.flatnonzero(labels != label), np.sum(labels == label)) for label in np.unique(labels)]
    )
    first, second = np.tile(order, 2), np.concatenate([alike, unlike])
    return (images[first], images[second]), labels[first] == labels[second]


def alike(x, tower, judge):
    first, second = x
    return judge(np.abs(tower(first) - tower(second)))  # The two calls share their weights.


tower = fn.connect(
    fn.conv2d(16, 5) >> fn.max_pool2d(2) >> fn.relu(),
    fn.conv2d(32, 3, bias=False) >> fn.max_pool2d(2) >> fn.batch_norm() >> fn.relu(),
    fn.flatten() >> fn.dense(32),
)
net = fn.wire(alike, tower=tower, judge=fn.dense(1))

digits = fn.datasets.mnist(args.folder) if args.folder else fn.datasets.mnist_sample()
train, test = (pairs(*split) for split in digits)
recipe = dict(loss=fn.sigmoid_cross_entropy(), optimizer=optax.adam(3e-3), batch_size=100, epochs=args.epochs)
run = fn.train(net, net.init(jax.random.key(0), train[0]), train, **recipe, key=jax.random.key(1))
print(f"Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
