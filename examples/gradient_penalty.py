"""Train with a penalty on the loss's gradient for the image, which makes small changes to it matter less.

`dx` comes from the hand-written backward pass. That is plain JAX, so `jax.grad` can differentiate it again.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import funnet as fn

BATCH_SIZE, NUDGE = 100, 0.1
train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()
net = fn.flatten() >> fn.dense(256) >> fn.silu() >> fn.dense(10)
backprop, optimizer = fn.backprop(net, fn.softmax_cross_entropy()), optax.adam(2e-3)


def penalised(weights, x, labels, strength):
    found = backprop(weights, x, labels, fn.INFERENCE)
    own_dx = len(x) * found.dx  # `dx` is the gradient of the batch's mean loss.
    return found.loss + strength * (own_dx**2).sum() / len(x)


@jax.jit
def step(weights, state, x, labels, strength):
    updates, state = optimizer.update(jax.grad(penalised)(weights, x, labels, strength), state)
    return optax.apply_updates(weights, updates), state


for strength in 0.0, 1.0:
    weights = net.init(jax.random.key(0), train[0])
    state = optimizer.init(weights)
    for key in jax.random.split(jax.random.key(1), 10):
        for rows in jax.device_get(jax.random.permutation(key, len(train[0]))).reshape(-1, BATCH_SIZE):
            weights, state = step(weights, state, train[0][rows], train[1][rows], strength)
    # Each pixel moves a little in the direction that raises the loss most.
    nudged = jnp.clip(test[0] + NUDGE * jnp.sign(backprop(weights, *test, fn.INFERENCE).dx), 0, 1)
    clean, attacked = fn.accuracy(net, weights, test), fn.accuracy(net, weights, (nudged, test[1]))
    print(f"Strength {strength}. On nudged images: {attacked:.2%}. Test accuracy: {clean:.2%}")
