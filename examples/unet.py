"""A small U-Net, which finds the strokes of MNIST digits under heavy noise."""

import argparse

import jax
import numpy as np
import optax

import funnet as fn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="the full MNIST; by default, the built-in sample")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()
rng = np.random.default_rng(0)


def noisy(images):
    """The images with normal noise, and as the target which of their pixels are ink."""
    return images + 0.5 * rng.standard_normal(images.shape, np.float32), images > 0.5


def convolution(channels):
    return fn.conv2d(channels, 3, padding="same", bias=False) >> fn.batch_norm() >> fn.relu()


def level(channels, below):
    """One level of the U. `below` works at half the resolution, and the skip connection keeps the detail."""
    return fn.connect(
        down=convolution(channels),
        across=fn.branch(skip=fn.identity(), below=fn.max_pool2d(2) >> below >> fn.upsample2d(2, "bilinear")),
        up=fn.concat() >> convolution(channels),
    )


def overlap(found, ink):
    """Intersection over union: the pixels that both call ink, over those that either does."""
    return np.sum(found & ink) / np.sum(found | ink)


net = level(8, level(16, convolution(32))) >> fn.conv2d(1, 1)

digits = fn.datasets.mnist(args.folder) if args.folder else fn.datasets.mnist_sample()
train, (images, ink) = (noisy(images) for images, _ in digits)
recipe = dict(loss=fn.sigmoid_cross_entropy(), optimizer=optax.adam(1e-2), batch_size=50, epochs=args.epochs)
run = fn.train(net, net.init(jax.random.key(0), train[0]), train, **recipe, key=jax.random.key(1))
found = fn.predict(net, run.weights, images) > 0
baseline = max(overlap(images > threshold, ink) for threshold in np.arange(0, 2, 0.1))
print(f"Overlap with the ink, by the best threshold: {baseline:.1%}")
print(f"Overlap with the ink, by the U-Net: {overlap(found, ink):.1%}")
print(f"Pixels right: {np.mean(found == ink):.2%}, where {np.mean(~ink):.2%} are blank")
