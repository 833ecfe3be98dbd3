"""K-FAC (Martens and Grosse, 2015) as an optax optimiser, against Adam.

It multiplies each kernel's gradient by the inverses of two small matrices, one on each side. `train` hands
those factors to the optimiser. They are of the true labels, which is called the empirical Fisher.

Run it as it is for the built-in sample, or give it a folder with the full MNIST.
"""

import sys
import time

import jax
import jax.numpy as jnp
import optax

import funnet as fn

train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()


def kfac(damping, decay=0.9, every=20):
    """For named layers. It keeps running means of the factors, and inverts them every so many steps."""

    def init(weights):
        kernels = {name: own["kernel"] for name, own in weights.items() if own}
        sizes = {
            name: (kernel.size // kernel.shape[-1], kernel.shape[-1]) for name, kernel in kernels.items()
        }
        zeros = {name: [jnp.zeros((size, size)) for size in pair] for name, pair in sizes.items()}
        return 0, zeros, zeros

    def update(grads, state, weights, *, factors, **others):
        step, means, inverses = state
        new = {name: list(factors[f"{name}/kernel"]) for name in means}
        means = optax.incremental_update(new, means, jnp.maximum(1 - decay, 1 / (step + 1)))
        inverses = jax.lax.cond(step % every == 0, lambda: jax.tree.map(inverse, means), lambda: inverses)
        updates = dict(grads)
        for name, (left, right) in inverses.items():
            kernel, bias = grads[name]["kernel"], grads[name]["bias"]
            product = left @ kernel.reshape(len(left), len(right)) @ right
            updates[name] = {"kernel": product.reshape(kernel.shape), "bias": bias @ right}
        return updates, (step + 1, means, inverses)

    def inverse(factor):
        identity = jnp.eye(len(factor))
        damped = factor + damping * (jnp.trace(factor) / len(factor) + 1e-8) * identity
        return jax.scipy.linalg.solve(damped, identity, assume_a="pos")

    return optax.GradientTransformationExtraArgs(init, update)


def with_kfac(steps):
    rate = optax.cosine_decay_schedule(1.0, steps)
    return optax.chain(kfac(damping=0.1), optax.clip_by_global_norm(1.0), optax.sgd(rate, momentum=0.7))


def with_adam(steps):
    return optax.adam(optax.cosine_decay_schedule(0.01, steps))


first = dict(conv1=fn.conv2d(16, 5), relu1=fn.relu(), pool1=fn.max_pool2d(2))
second = dict(conv2=fn.conv2d(32, 3), relu2=fn.relu(), pool2=fn.max_pool2d(3))
net = fn.connect(**first, **second, flatten=fn.flatten(), head=fn.dense(10))
weights = net.init(jax.random.key(0), train[0])

for name, make, epochs in ("K-FAC", with_kfac, 4), ("Adam", with_adam, 4), ("Adam", with_adam, 16):
    recipe = dict(loss=fn.softmax_cross_entropy(), batch_size=250, key=jax.random.key(1), progress=False)
    recipe |= dict(optimizer=make(epochs * len(train[0]) // 250), statistics=name == "K-FAC")
    fn.train(net, weights, train, epochs=1, **recipe)  # This compiles the step, which is then not timed.
    began = time.perf_counter()
    run = fn.train(net, weights, train, epochs=epochs, **recipe)
    cost = f"{run.steps} steps in {time.perf_counter() - began:.1f} s"
    accuracy = fn.accuracy(net, run.weights, test)
    print(f"{name}, {cost}. Training loss: {run.history[-1].loss:.4f}. Test accuracy: {accuracy:.2%}")
