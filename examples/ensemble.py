"""Eight networks trained at once: `vmap` turns the training of one into the training of many.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import optax

import funnet as fn

MEMBERS, STEPS, BATCH_SIZE = 8, 600, 64

train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()

net = fn.flatten() >> fn.dense(64) >> fn.relu() >> fn.dropout(0.1) >> fn.dense(10)
backprop = fn.backprop(net, fn.softmax_cross_entropy())
optimizer = optax.adam(5e-3)


def train_one(key, images, digits):
    """One member, whose key gives it its own weights, batches and dropout masks."""

    def step(carry, key):
        weights, state = carry
        batch_key, dropout_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, BATCH_SIZE, 0, len(images))
        found = backprop(weights, images[rows], digits[rows], fn.training(dropout_key))
        updates, state = optimizer.update(found.grads, state, weights)
        return (optax.apply_updates(weights, updates), state), None

    init_key, steps_key = jax.random.split(key)
    weights = net.init(init_key, images)
    (weights, _), _ = jax.lax.scan(
        step, (weights, optimizer.init(weights)), jax.random.split(steps_key, STEPS)
    )
    return weights


keys = jax.random.split(jax.random.key(0), MEMBERS)
members = jax.jit(jax.vmap(train_one, in_axes=(0, None, None)))(keys, *train)

probabilities = jax.nn.softmax(jax.vmap(net, in_axes=(0, None))(members, test[0]))
alone = (probabilities.argmax(-1) == test[1][None]).mean(-1)
together = (probabilities.mean(0).argmax(-1) == test[1]).mean()
print(f"Members: {alone.min():.2%} to {alone.max():.2%}")
print(f"Test accuracy: {together:.2%}")
