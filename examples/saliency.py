"""Which pixels a CNN's answer rests on: the gradient, against guided backpropagation.

The guided rule lets only positive gradients back through each ReLU.

Run it as it is for the built-in sample, or give it a folder with the full MNIST. It needs matplotlib.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import funnet as fn

train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()

net = fn.connect(
    first=fn.conv2d(16, 5) >> fn.relu() >> fn.max_pool2d(2),
    second=fn.conv2d(32, 3) >> fn.relu() >> fn.max_pool2d(2),
    head=fn.flatten() >> fn.dense(64) >> fn.relu() >> fn.dense(10),
)
recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.adam(3e-3), batch_size=100, epochs=2)
weights = fn.train(net, net.init(jax.random.key(0), train[0]), train, **recipe, key=jax.random.key(1)).weights


def guided(weights, seen, dy):
    return seen.backward(weights, jnp.maximum(dy, 0))


def saliency(net, images):
    """Send the winning logit back to the pixels."""
    logits, cache = net.forward(weights, images, fn.INFERENCE)
    return net.backward(weights, cache, jax.nn.one_hot(logits.argmax(-1), 10))[0]


images = test[0][:1000]
pictures = {"digit": images}
for name, rule in ("gradient", net), ("guided", fn.swap_backward(net, guided, name="relu")):
    pictures[name] = np.asarray(jax.jit(saliency, static_argnums=0)(rule, images))
    energy = pictures[name] ** 2
    print(f"{name}: {energy[images > 0].sum() / energy.sum():.0%} of the squared saliency is on the stroke")

figure, axes = plt.subplots(3, 10, figsize=(9, 2.8), layout="constrained")
for row, (name, maps) in zip(axes, pictures.items(), strict=True):
    row[0].set_ylabel(name)
    for digit, cell in enumerate(row):
        picture = maps[np.argmax(test[1] == digit), ..., 0]
        cell.imshow(picture / abs(picture).max(), cmap="RdBu_r", vmin=-1, vmax=1)
        cell.set(xticks=[], yticks=[])
figure.savefig("saliency.png")
print(f"Test accuracy: {fn.accuracy(net, weights, test):.2%}")
