"""Clipped steps and per-example statistics, against `vmap(grad)`, Opacus and BackPACK.

The method is that of `speed.py`: the same weights and data, results that must agree, and interleaved rounds.
"""

import argparse
import importlib.util
import json
import os
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # On a GPU, PyTorch needs room too.

import jax
import jax.numpy as jnp
import optax

import funnet as fn
from contenders import KEY, LOSS, Contender, funnet_step, jitted
from jax_layers import in_flax
from speed import product_rate, race, show
from workloads import BLOCK, CNN, MEAN, MLP, Workload, network

LENGTH = 1.0  # At the start, every example's gradient is longer than this.
WORKLOADS = [
    Workload("mlp", MLP, 128, 20, (28, 28, 1)),
    Workload("cnn", CNN, 64, 4, (28, 28, 1)),
    Workload("transformer", [*BLOCK * 2, MEAN, ("dense", 10)], 32, 3, (64, 128)),
]
# One number for each quantity, which needs all of it. BackPACK's second factor is of sampled labels.
SUMS = {
    "norms": lambda found: found.norms.sum(),
    "squares": lambda found: optax.tree.sum(found.squares),
    "factors": lambda found: sum(jnp.trace(factors.inputs) for factors in found.factors.values()),
}


def twins(work):
    """The network by the name of its back end, and its weights."""
    net = network(work.layers)
    weights = jax.jit(net.init)(KEY, work.data(1)[0])
    on_xla = {"funnet on XLA": net} if jax.default_backend() == "cpu" else {}
    return {"funnet": fn.native(net)} | on_xla, weights


def clipping(work):
    nets, weights = twins(work)
    for library, net in nets.items():
        step, start = partial(funnet_step, net, work.optimizer()), (weights, work.optimizer().init(weights))
        yield jitted(library, partial(step, clip_examples=LENGTH), start, work.batch)._replace(form="clipped")
        ordinary = jitted(f"{library}, ordinary", step, start, work.batch)
        yield ordinary._replace(form="not clipped", must_agree=False)
    params, state, apply = in_flax(work.layers, weights)
    for size in work.batch, 8, 1:  # A few examples' gradients may stay in the processor's cache.
        step = partial(_vmap_step, lambda params, x: apply(params, state, x)[0], work.rate, size)
        yield jitted("vmap(grad)", step, params, work.batch)._replace(form=f"{size} at a time")
    if importlib.util.find_spec("opacus"):
        from torch_per_example import in_opacus

        for mode in "ghost", "hooks", "ew", "functorch":
            yield Contender("Opacus", mode, in_opacus(work, weights, mode, LENGTH))


def _vmap_step(apply, rate, size, params, batch):
    def loss(params, x, label):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, x[None])[0], label)

    def add(sums, some):
        losses, grads = jax.vmap(jax.value_and_grad(loss), (None, 0, 0))(params, *some)
        scales = LENGTH / jnp.maximum(jax.vmap(optax.tree.norm)(grads), LENGTH)
        return jax.tree.map(lambda total, each: total + jnp.tensordot(scales, each, 1), sums, grads), losses

    pieces = [array.reshape(-1, size, *array.shape[1:]) for array in batch]
    sums, losses = jax.lax.scan(add, optax.tree.zeros_like(params), pieces)
    return optax.tree.add_scale(params, -rate / losses.size, sums), losses.mean()


def measuring(quantity, work):
    """Each returns the gradient and the quantity, as BackPACK does."""
    nets, weights = twins(work)
    for library, net in nets.items():

        def measure(weights, x, labels, net=net):
            found = fn.statistics(net, LOSS)(weights, x, labels, fn.INFERENCE)
            return SUMS[quantity](found), found.grads, getattr(found, quantity)

        yield _measurer(library, quantity, jax.jit(measure), weights, work.batch)
    # BackPACK has nothing for a layer norm or for attention.
    if importlib.util.find_spec("backpack") and work.name != "transformer":
        from torch_per_example import in_backpack

        yield Contender("BackPACK", quantity, in_backpack(work, weights, quantity))


def _measurer(library, quantity, measure, weights, size):
    def prepare(x, labels):
        batches = jax.device_put(
            [(x[at : at + size], labels[at : at + size]) for at in range(0, len(x), size)]
        )
        return lambda: sum(float(measure(weights, *batch)[0]) for batch in batches)

    def scratch(*batch):
        return measure.lower(weights, *batch).compile().memory_analysis().temp_size_in_bytes

    return Contender(library, quantity, prepare, scratch)


FIELDS = {"clipped": clipping} | {quantity: partial(measuring, quantity) for quantity in SUMS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="the tables with one of these"
    )
    parser.add_argument("--rounds", type=int, default=7, help="how often each is timed (default: 7)")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="default: build/bench")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    options.out.mkdir(parents=True, exist_ok=True)
    peak, results = product_rate(), {}
    for task, field in FIELDS.items():
        for work in WORKLOADS:
            if any(word in (name := f"{work.name} {task}") for word in options.only):
                results[name] = race(work, list(field(work)), options.rounds, False, peak)
                show(name, results[name])
                (options.out / "per_example.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
