"""A network whose hidden kernels and activations are all +1 or −1, trained by a straight-through rule.

The true gradient of a sign is zero, so autodiff trains only the last layer. The rule passes `dy` on
wherever the input is small, as if the sign were a clip.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import math
import sys

import jax
import jax.numpy as jnp
import optax

import funnet as fn

train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()


def sign(x):
    return jnp.where(x >= 0, 1, -1).astype(x.dtype)


def binary_dense(features):
    """Dense, with the signs of its kernel. Their gradient goes straight to the real kernel beneath."""
    dense = fn.dense(features)

    def binary(weights):
        return weights | {"kernel": sign(weights["kernel"]) / len(weights["kernel"]) ** 0.5}

    return dense.replace(
        forward=lambda weights, x, mode: dense.forward(binary(weights), x, mode),
        backward=lambda weights, cache, dy: dense.backward(binary(weights), cache, dy),
        name="binary_dense",
        exact=False,
    )


def straight_through(weights, seen, dy):
    return dy * (abs(seen.x) <= 1), ()


step = fn.lift(sign, name="sign")
net = fn.flatten() >> binary_dense(512) >> step >> binary_dense(512) >> step >> fn.dense(10)
net = fn.swap_backward(net, straight_through, name="sign")

weights, steps = net.init(jax.random.key(0), train[0]), 8 * math.ceil(len(train[0]) / 128)
optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optimizer, batch_size=128, key=jax.random.key(1))
for name, rule in ("true gradient", fn.automatic(net)), ("straight-through", net):
    run = fn.train(rule, weights, train, epochs=8, **recipe)
    print(f"{name}. Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
