"""Find wrong labels by their gradients: a network that has learnt the rest is still pulled hard by them.

To measure that, one label in fifty is changed first.

Run it as it is for the built-in sample, or give it a folder with the full MNIST. It needs matplotlib.
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import funnet as fn

(images, digits), _ = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()
rng = np.random.default_rng(0)
is_changed = rng.permutation(len(digits)) < len(digits) // 50
labels = np.where(is_changed, (digits + rng.integers(1, 10, len(digits))) % 10, digits)

net = fn.conv2d(16, 5) >> fn.relu() >> fn.max_pool2d(2) >> fn.conv2d(32, 3) >> fn.relu() >> fn.max_pool2d(2)
net, loss = net >> fn.flatten() >> fn.dense(10), fn.softmax_cross_entropy()
recipe = dict(loss=loss, optimizer=optax.adam(2e-3), batch_size=100, epochs=4, key=jax.random.key(1))
weights = fn.train(net, net.init(jax.random.key(0), images), (images, labels), **recipe).weights


@jax.jit
def norms_of(images, labels):
    return fn.statistics(fn.native(net), loss)(weights, images, labels, fn.INFERENCE).norms


norms = np.concatenate(
    [norms_of(images[at : at + 500], labels[at : at + 500]) for at in range(0, len(images), 500)]
)
suspects = np.argsort(-norms)[: is_changed.sum()]
print(f"Of the {len(suspects)} longest gradients, {is_changed[suspects].mean():.0%} have a changed label.")

unchanged = suspects[~is_changed[suspects]]
figure = plt.figure(figsize=(9, 2.6), layout="constrained")
titles = "The longest gradients, with their labels", "The longest of those whose label was not changed"
for row, chosen, title in zip(figure.subfigures(2), (suspects, unchanged), titles, strict=True):
    row.suptitle(title)
    for axes, at in zip(row.subplots(1, 12), chosen, strict=False):
        axes.imshow(images[at], cmap="gray_r")
        axes.set(xlabel=labels[at], xticks=[], yticks=[])
figure.savefig("mislabelled.png")
