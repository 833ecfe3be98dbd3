"""How far training raises the resident memory of a process that holds a large workload's weights and data.

Each library has a process of its own, in which it trains twice. The second time counts, so compiling and
loading are left out. The rise has the optimiser's state, the gradients and the activations. It needs Linux.
"""

import gc
import multiprocessing
from dataclasses import replace
from pathlib import Path

import jax

import funnet as fn
from funnet.trainer.in_place import release_freed_memory
from workloads import DECAY, WORKLOADS, gpt, network

KEY, STEPS = jax.random.key(0), 4
LARGE = {work.name: work for work in WORKLOADS if work.is_large}
LARGE["gpt, 32,000 words, batch 8"] = replace(LARGE["gpt"], layers=gpt(32_000), classes=32_000, batch=8)


def with_funnet(work, weights, data):
    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=work.optimizer(), batch_size=work.batch)
    net = network(work.layers)
    return lambda: fn.train(net, weights, data, **recipe, epochs=1, key=KEY, progress=False)


def with_pytorch(work, weights, data):
    import torch

    from torch_layers import mean_loss, on_the_device, tensors_of

    model, device = on_the_device(work.layers, weights)
    batches = tensors_of(*data, work.batch, device)

    def train():
        optimizer = torch.optim.AdamW(model.parameters(), work.rate, weight_decay=DECAY, fused=True)
        for batch in batches:
            mean_loss(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def resident(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def rise(library, name):
    """In bytes."""
    work = LARGE[name]
    data = work.data(STEPS)
    weights = jax.jit(network(work.layers).init)(KEY, data[0][:1])
    train = library(work, weights, data)
    train()
    gc.collect()
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = resident("VmRSS")
    train()
    return resident("VmHWM") - before


if __name__ == "__main__":
    for name in LARGE:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            ours, theirs = (pool.apply(rise, (library, name)) for library in (with_funnet, with_pytorch))
        print(
            f"{name}: {ours / 1e6:,.0f} MB, PyTorch {theirs / 1e6:,.0f} MB, {ours / theirs:.2f}", flush=True
        )
