"""What `compress`, `recompute` and `reversible` save and cost: `python bench/caches.py`, or with `mnist`.

The memory is how far one compiled gradient raises a process's resident peak, less the weights' gradients.
Each has a process of its own, and needs Linux. The times are from interleaved rounds in one process.
"""

import multiprocessing
import sys
from functools import partial
from pathlib import Path
from statistics import median

import jax
import numpy as np
import optax

import funnet as fn
from funnet.trainer.in_place import release_freed_memory
from speed import timed
from step_memory import resident
from workloads import MOBILENET, NORM, RELU, RESNET_18, conv, network, transformer_block

KEY, LOSS, DEPTH, ROUNDS = jax.random.key(0), fn.softmax_cross_entropy(), 48, 7
HEAD = fn.global_avg_pool() >> fn.dense(10)


def convolution(width):
    return fn.group_norm(8) >> fn.silu() >> fn.conv2d(width, 3, padding="same")


def stacks(block, reversible):
    """`reversible` is another network: its two functions are each half as wide."""
    nets = {"": fn.repeat(block, DEPTH), "recompute": fn.repeat(fn.recompute(block), DEPTH)}
    return {
        way: net >> HEAD for way, net in (nets | {"reversible": fn.reversible(*reversible, DEPTH)}).items()
    }


def chain(layers):
    def recomputed(path, layer):
        return fn.recompute(layer) if layer.name == "branch" else layer

    return {"": network(layers), "recompute": fn.rewrite(network(layers), recomputed)}


NETWORKS = {
    "repeat of convolutions": (stacks(fn.residual(convolution(32)), [convolution(16)] * 2), (32, 32, 32, 32)),
    "repeat of transformer blocks": (
        stacks(network(transformer_block(128, 4)), [network(way) for _, way, _ in transformer_block(64, 2)]),
        (16, 128, 128),
    ),
    "ResNet-18 for 32×32": (chain([conv(64, 3, 1, 1, False), NORM, RELU, *RESNET_18[4:]]), (64, 32, 32, 3)),
    "ResNet-18 for 128×128": (chain(RESNET_18), (64, 128, 128, 3)),
    "MobileNet": (chain(MOBILENET), (64, 96, 96, 3)),
}


def gradient(name, way):
    """A compiled function of no arguments. `way` is a number of bits, or a key of the network's variants."""
    (nets, shape), rng = NETWORKS[name], np.random.default_rng(0)
    net = nets[way] if way in nets else fn.compress(nets[""], way)
    x, labels = jax.device_put((rng.standard_normal(shape, np.float32), rng.integers(0, 10, shape[0])))
    arguments, run = (
        (jax.jit(net.init)(KEY, x), x, labels, fn.training(KEY)),
        fn.backprop(fn.native(net), LOSS),
    )
    compiled = jax.jit(lambda *arguments: run(*arguments).grads).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


def memory(name, way):
    run = gradient(name, way)
    run()
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, grads = resident("VmRSS"), run()
    return resident("VmHWM") - before - sum(leaf.nbytes for leaf in jax.tree.leaves(grads))


def table(name):
    ways = ["", 8, 4, 2, *list(NETWORKS[name][0])[1:]]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        sizes = {way: pool.apply(memory, (name, way)) for way in ways}
    runs = {way: gradient(name, way) for way in ways}
    grads = {way: np.concatenate([np.ravel(a) for a in jax.tree.leaves(runs[way]())]) for way in ways[:4]}
    # Memory that has lain idle is slow to get again, so each timed call follows one that is not.
    rounds = [{way: [timed(run)[0] for _ in range(2)][1] for way, run in runs.items()} for _ in range(ROUNDS)]
    print(f"{name}: {sizes[''] / 1e6:.0f} MB, {median(each[''] for each in rounds) * 1000:.0f} ms")
    for way in ways[1:]:
        line = f"  {way}: {sizes[way] / sizes['']:.3f} of the memory"
        line += f", {median(each[way] / each[''] for each in rounds):.2f} of the time"
        if way in grads:
            line += f", error {np.linalg.norm(grads[way] - grads['']) / np.linalg.norm(grads['']):.2g}"
        print(line, flush=True)


def mnist():
    """The command's CNN on all of MNIST, for three epochs from each of three keys."""
    net, (train, test) = fn.models.build("cnn"), fn.datasets.mnist()
    recipe = dict(loss=LOSS, optimizer=optax.adam(optax.cosine_decay_schedule(2e-3, 1407)), batch_size=128)

    def accuracy(trained, key):
        run = fn.train(
            trained, net.init(key, train[0][:1]), train, **recipe, epochs=3, key=key, progress=False
        )
        return 100 * fn.accuracy(net, run.weights, test)

    for bits in 32, 8, 4, 2:
        found = list(
            map(partial(accuracy, net if bits == 32 else fn.compress(net, bits)), jax.random.split(KEY, 3))
        )
        print(f"{bits} bits: {np.mean(found):.2f}% ({min(found):.2f} to {max(found):.2f})", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["mnist"]:
        mnist()
    else:
        for name in NETWORKS:
            table(name)
