"""Write a layer, get its backward wrong, and let `check` say where and why.

The bug does not stop the network from training, which is how such bugs live on.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import funnet as fn

train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()


def parametric_relu(total):
    """`y = x` above zero and `slope × x` below, with one learnt slope a feature."""

    def init(key, x):
        return {"slope": jnp.full((1, x.shape[-1]), 0.25, x.dtype)}

    def forward(weights, x, mode):
        return jnp.where(x > 0, x, weights["slope"] * x), x

    def backward(weights, x, dy):
        dslope = total(dy * jnp.minimum(x, 0), axis=0, keepdims=True)
        return jnp.where(x > 0, dy, weights["slope"] * dy), {"slope": dslope}

    return fn.Layer(init, forward, backward, name="parametric_relu")


# A slope serves every example, so its gradient is a sum. The loss has already taken the mean.
for total in jnp.mean, jnp.sum:
    net = fn.connect(body=fn.flatten() >> fn.dense(64) >> parametric_relu(total), head=fn.dense(10))
    print(f"With {total.__name__}:\n{fn.check(net, train[0][:8])}")
    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.sgd(0.2), batch_size=100, epochs=5)
    run = fn.train(net, net.init(jax.random.key(0), train[0]), train, **recipe, key=jax.random.key(1))
    print(f"Test accuracy: {fn.accuracy(net, run.weights, test):.2%}")
