"""The dense network of "Compositional Deep Learning in Futhark", with the training loop written out.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import jax.numpy as jnp

import funnet as fn

(images, digits), test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()

net = fn.flatten() >> fn.dense(256) >> fn.dense(256) >> fn.dense(10)
loss = fn.softmax_cross_entropy()


@jax.jit
def step(weights, x, labels, key):
    # These four lines are what fn.backprop does.
    logits, cache = net.forward(weights, x, fn.training(key))
    losses, loss_cache = loss.forward((), (logits, labels), fn.INFERENCE)
    (dlogits, _), _ = loss.backward((), loss_cache, jnp.ones_like(losses) / len(losses))
    _, grads = net.backward(weights, cache, dlogits)
    return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, weights, grads), losses.mean()


init_key, order_key, step_key = jax.random.split(jax.random.key(0), 3)
weights = net.init(init_key, images)
order = jax.device_get(jax.random.permutation(order_key, len(images)))
for number, start in enumerate(range(0, len(images), 128)):
    rows = order[start : start + 128]
    weights, mean = step(weights, images[rows], digits[rows], jax.random.fold_in(step_key, number))
    if number % 25 == 0:
        print(f"step {number:3}  loss {mean:.4f}")
print(f"Test accuracy: {fn.accuracy(net, weights, test):.2%}")
