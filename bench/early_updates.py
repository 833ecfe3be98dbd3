"""The time and the scratch memory of `train(update_in_backward=True)`, against an ordinary step's."""

import itertools
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funnet as fn
from funnet.ops.native import choice
from funnet.trainer.passes import Recipe
from funnet.trainer.steps import Carry, steps
from speed import timed

KEY, LOSS = jax.random.key(0), fn.sum_of_squares()
DEPTH, WIDTH, BATCH, ROUNDS = 24, 512, 32, 9
STEPS = 16 if jax.default_backend() == "cpu" else 256
BLOCK = fn.dense(WIDTH) >> fn.tanh()
NETWORKS = {"repeat": fn.repeat(BLOCK, DEPTH), "connect": fn.connect(*[BLOCK] * DEPTH)}
OPTIMIZERS = {"SGD": optax.sgd(1e-3), "Adam": optax.adam(1e-5)}


def scratch(net, weights, optimizer, is_early):
    """The bytes of temporary memory in the loop that `train` compiles."""
    kernels = choice().instruction_set if jax.default_backend() == "cpu" else None
    recipe = Recipe(net, LOSS, optimizer, kernels=kernels, update_in_backward=is_early)
    carry, x = Carry(weights, optimizer.init(weights), jnp.int32(0)), jnp.zeros((STEPS, BATCH, WIDTH))
    return (
        steps.lower(recipe, carry, None, (x, x), 0, STEPS, KEY).compile().memory_analysis().temp_size_in_bytes
    )


def compare(net, optimizer):
    data = tuple(np.random.default_rng(0).standard_normal((2, STEPS * BATCH, WIDTH), np.float32))
    weights = jax.jit(net.init)(KEY, data[0][:1])
    recipe = dict(loss=LOSS, optimizer=optimizer, batch_size=BATCH, epochs=1, key=KEY, progress=False)

    def loss(is_early):
        return fn.train(net, weights, data, **recipe, update_in_backward=is_early).history[0].loss

    if not np.isclose(ordinary := loss(False), early := loss(True), rtol=1e-4):
        raise SystemExit(f"the losses disagree: {ordinary} and {early}")
    rounds = [(timed(lambda: loss(False))[0], timed(lambda: loss(True))[0]) for _ in range(ROUNDS)]
    ratios = [early / ordinary for ordinary, early in rounds]
    before, after = (scratch(net, weights, optimizer, is_early) / 1e6 for is_early in (False, True))
    return (
        f"an ordinary step takes {median(ordinary for ordinary, _ in rounds) / STEPS * 1000:.3g} ms, "
        f"and this {median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"scratch {before:.1f} MB and {after:.1f} MB"
    )


if __name__ == "__main__":
    for shape, rule in itertools.product(NETWORKS, OPTIMIZERS):
        print(f"{shape}, {rule}: {compare(NETWORKS[shape], OPTIMIZERS[rule])}", flush=True)
