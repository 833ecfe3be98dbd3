"""Clip each example's gradient before averaging, as private training does before it adds noise.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import funnet as fn

LIMIT, BATCH_SIZE = 1.0, 50
(images, digits), test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()

net = fn.conv2d(8, 5) >> fn.relu() >> fn.max_pool2d(2) >> fn.flatten() >> fn.dense(10)
backprop = fn.backprop(net, fn.softmax_cross_entropy(), per_example=True)


def clipped_mean(grads):
    """`grads` has the examples on its first axis."""
    factors = LIMIT / jnp.maximum(jax.vmap(optax.tree.norm)(grads), LIMIT)
    return jax.tree.map(lambda grad: jnp.tensordot(factors, grad, 1) / len(factors), grads)


def by_hand(weights, x, labels):
    return clipped_mean(backprop(weights, x, labels, fn.INFERENCE).grads)


def by_autodiff(weights, x, labels):
    def loss(weights, image, label):
        return -jax.nn.log_softmax(fn.automatic(net).plain(weights, image[None], fn.INFERENCE))[0, label]

    return clipped_mean(jax.vmap(jax.grad(loss), (None, 0, 0))(weights, x, labels))


@jax.jit
def step(weights, x, labels):
    return jax.tree.map(lambda weight, grad: weight - 0.5 * grad, weights, by_hand(weights, x, labels))


weights = net.init(jax.random.key(0), images)
ours, theirs = (jax.jit(f)(weights, images[:BATCH_SIZE], digits[:BATCH_SIZE]) for f in (by_hand, by_autodiff))
gap = optax.tree.norm(optax.tree.sub(ours, theirs)) / optax.tree.norm(theirs)
print(f"Relative difference from vmap(grad): {gap:.0e}")
assert gap < 1e-5

for key in jax.random.split(jax.random.key(1), 3):
    order = jax.device_get(jax.random.permutation(key, len(images)))
    for start in range(0, len(images), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        weights = step(weights, images[rows], digits[rows])
print(f"Test accuracy: {fn.accuracy(net, weights, test):.2%}")
