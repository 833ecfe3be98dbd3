"""Backpropagation against two rules that send the error back through fixed random matrices.

Feedback alignment uses one in place of each transposed kernel. Its direct form sends the output's
error straight to every layer.

Run it as it is for the built-in sample, or give it a folder with the full MNIST. It needs matplotlib.
"""

import sys
from functools import partial

import jax
import matplotlib.pyplot as plt
import optax

import funnet as fn

EPOCHS = 8
train, test = fn.datasets.mnist(sys.argv[1]) if sys.argv[1:] else fn.datasets.mnist_sample()


random_matrix = jax.nn.initializers.glorot_uniform()


def feedback(key, weights, x):
    """The rule's state, which it never changes."""
    return random_matrix(key, weights["kernel"].shape)


def aligned(weights, seen, dy):
    """Dense's own backward, with another kernel. Only `dx` uses the kernel, so `grads` stays as it was."""
    return *seen.backward(weights | {"kernel": seen.state}, dy), seen.state


def direct(*blocks):
    """A chain in which each block but the last gets the output's error through its own random matrix."""

    def forward(weights, x, mode):
        caches = []
        for block, w, block_mode in zip(blocks, weights, mode.split(len(blocks)), strict=True):
            x, cache = block.forward(w, x, block_mode)
            caches.append(fn.Kept(fn.next_state(w, cache), (cache, fn.Static(x.shape[-1]))))
        return x, tuple(caches)

    def backward(weights, caches, error):
        results = []
        for at, (block, w, kept) in enumerate(zip(blocks, weights, caches, strict=True)):
            cache, width = kept.rest
            is_last = at == len(blocks) - 1
            dy = (
                error
                if is_last
                else error @ random_matrix(jax.random.key(at), (error.shape[-1], width.value))
            )
            results.append(block.backward(w, cache, dy))
        return results[0][0], tuple(grads for _, grads in results)

    return fn.Layer(
        fn.connect(*blocks).init,
        forward,
        backward,
        name="direct",
        exact=False,
        parts=dict(enumerate(blocks)),
        rebuild=lambda parts: direct(*parts.values()),
    )


blocks = fn.flatten() >> fn.dense(256) >> fn.tanh(), fn.dense(256) >> fn.tanh(), fn.dense(10)
net = fn.connect(*blocks)
rules = {
    "backpropagation": net,
    "feedback alignment": fn.swap_backward(net, aligned, init=feedback, name="dense"),
    "direct feedback alignment": direct(*blocks),
}

loss = fn.softmax_cross_entropy()
recipe = dict(loss=loss, optimizer=optax.adam(1e-3), batch_size=128, key=jax.random.key(1))
batch = train[0][:1000], train[1][:1000]


@partial(jax.jit, static_argnames="rule")
def alignment(rule, weights, batch):
    """The cosine between a rule's update of the first kernel and its true gradient."""
    grads = (fn.backprop(n, loss)(weights, *batch, fn.INFERENCE).grads for n in (rule, fn.automatic(rule)))
    return optax.cosine_similarity(*(g[0][1]["kernel"].ravel() for g in grads))


figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for name, rule in rules.items():
    weights = rule.init(jax.random.key(0), train[0])
    run, errors, cosines = None, [], [alignment(rule, weights, batch)]
    for epoch in range(1, EPOCHS + 1):
        run = fn.train(rule, weights, train, epochs=epoch, resume=run, **recipe)
        errors.append(100 * (1 - fn.accuracy(rule, run.weights, test)))
        cosines.append(alignment(rule, run.weights, batch))
    print(
        f"{name}: cosine from {cosines[0]:.2f} to {cosines[-1]:.2f}. Test accuracy: {100 - errors[-1]:.2f}%"
    )
    left.plot(range(1, EPOCHS + 1), errors, marker=".", label=name)
    right.plot(cosines, marker=".")
left.set(xlabel="epoch", ylabel="test error (%)", ylim=0)
right.set(xlabel="epoch", ylabel="first kernel's cosine with\nthe true gradient")
left.legend()
figure.savefig("feedback_alignment.png")
