"""Kolen-Pollack learning: the error goes back through feedback weights, which learn to be the kernel.

Both start at random, get the same update and decay at the same rate, so their difference shrinks with every
step. The feedback weights are the rule's state.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import optax

import funnet as fn

RATE, DECAY = 0.2, 0.005
train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()


def random_feedback(key, weights, x):
    return jax.nn.initializers.glorot_uniform()(key, weights["kernel"].shape)


def kolen_pollack(weights, seen, dy):
    dx, grads = seen.backward(weights | {"kernel": seen.state}, dy)
    return dx, grads, seen.state - RATE * (grads["kernel"] + DECAY * seen.state)


net = fn.flatten() >> fn.dense(256) >> fn.relu() >> fn.dense(256) >> fn.relu() >> fn.dense(10)
net = fn.swap_backward(net, kolen_pollack, init=random_feedback, path=[3, 5])


def cosine(weights):
    """Between the second kernel and its feedback weights."""
    return optax.cosine_similarity(weights[3]["kernel"].ravel(), weights[3]["rule"].value.ravel())


weights = net.init(jax.random.key(0), train[0])
optimizer = optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE))
recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optimizer, batch_size=100, key=jax.random.key(1))
run = fn.train(net, weights, train, epochs=20, **recipe)
print(f"Cosine between a kernel and its feedback: from {cosine(weights):.2f} to {cosine(run.weights):.2f}")
print(f"Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
