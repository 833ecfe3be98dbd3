"""The cost of `fn.automatic(net)` against `jax.grad` of the same network written directly in JAX."""

import statistics
import time

import jax
import optax
from jax import lax

import funnet as fn

ROUNDS, REPEATS = 15, 5


def dense(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def block(weights, x):
    y = lax.conv_general_dilated(
        x, weights["kernel"], (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return lax.reduce_window(
        jax.nn.relu(y + weights["bias"]), -float("inf"), lax.max, *[(1, 2, 2, 1)] * 2, "VALID"
    )


DIRECT = {
    "paper-cnn": lambda w, x: dense(w[8], dense(w[7], block(w[3], block(w[0], x)).reshape(len(x), -1))),
    "paper-mlp": lambda w, x: dense(w[3], dense(w[2], dense(w[1], x.reshape(len(x), -1)))),
}


def measure(name, x, labels):
    net = fn.models.build(name)
    backprop = fn.backprop(fn.automatic(net), fn.softmax_cross_entropy())

    def twin(weights, x, labels):
        return backprop(weights, x, labels, fn.INFERENCE).grads

    @jax.grad
    def direct(weights, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(DIRECT[name](weights, x), labels).mean()

    args = jax.device_put((net.init(jax.random.key(0), x), x, labels))
    sides = [jax.jit(side).lower(*args).compile() for side in (twin, direct)]
    ours, theirs = (side(*args) for side in sides)
    assert optax.tree.norm(optax.tree.sub(ours, theirs)) < 1e-4 * optax.tree.norm(theirs)

    def seconds(side):
        began = time.perf_counter()
        for _ in range(REPEATS):
            jax.block_until_ready(side(*args))
        return time.perf_counter() - began

    ratios = [seconds(sides[0]) / seconds(sides[1]) for _ in range(ROUNDS)]
    scratch = " against ".join(f"{side.memory_analysis().temp_size_in_bytes:,}" for side in sides)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{name}: {statistics.median(ratios):.2f}× jax.grad's time ({spread}); scratch bytes {scratch}")


if __name__ == "__main__":
    (images, digits), _ = fn.datasets.mnist_sample()
    for name in DIRECT:
        measure(name, images[:128], digits[:128])
