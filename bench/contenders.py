"""Each library's training loop, in its best form. All use the workload's optimiser, in float32.

The step loops have donated buffers, and batches that are cut and on the device beforehand. Nothing waits
for a loss. `funnet.train` is timed whole, from NumPy arrays.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funnet as fn
from jax_layers import in_equinox, in_flax
from workloads import DECAY, network

KEY, LOSS = jax.random.key(0), fn.softmax_cross_entropy()


class Contender(NamedTuple):
    """`prepare(x, labels)` gives a function that trains on them from the start, and returns the loss."""

    library: str
    form: str
    prepare: Callable
    scratch: Callable = lambda x, labels: None
    """From one batch to the bytes of temporary memory in the compiled step."""
    must_agree: bool = True
    """False for one that computes something else, and is only there to be compared with."""


def contenders(work, x, torch_forms):
    net, optimizer = network(work.layers), work.optimizer()
    weights = jax.jit(net.init)(KEY, x)

    def train(x, labels, **options):
        recipe = dict(loss=LOSS, optimizer=optimizer, batch_size=work.batch, epochs=1, key=KEY, shuffle=False)
        return lambda: (
            fn.train(net, weights, (x, labels), **recipe, **options, progress=False).history[0].loss
        )

    yield Contender("funnet", "train", train)
    is_gpu, start = jax.default_backend() == "gpu", (weights, optimizer.init(weights))
    if work.is_large:
        yield Contender(
            "funnet in bfloat16", "train", partial(train, compute_dtype="bfloat16"), must_agree=False
        )
    else:
        twins = {"funnet": fn.native(net), "funnet on XLA": net, "automatic twin": fn.automatic(net)}
        for library, twin in twins.items():
            yield jitted(library, partial(funnet_step, twin, optimizer), start, work.batch)
    if work.is_large or is_gpu:  # The bare loop: unlike `train`, it checks nothing, and has no data to send.
        yield scanned("funnet", partial(funnet_step, fn.native(net), optimizer), start, work.batch)
    for library, build in [("Flax", in_flax), ("Equinox", in_equinox)][: 1 if work.is_large else 2]:
        params, state, apply = build(work.layers, weights)
        unrolled = [partial(scanned, unroll=8)] if is_gpu and work.is_the_paper_s else []
        step, start = partial(_autodiff_step, apply, optimizer), (params, state, optimizer.init(params))
        # On the CPU, XLA runs autodiff's convolutions tens of times slower inside a loop.
        is_hopeless = work.is_large and x.ndim == 4 and not is_gpu
        for form in [jitted] if is_hopeless else [jitted, scanned, *unrolled]:
            yield form(library, step, start, work.batch)
    for form in torch_forms:
        yield _pytorch(form, work, weights)


def funnet_step(net, optimizer, carry, batch, **options):
    weights, moments = carry
    found = fn.backprop(net, LOSS, **options)(weights, *batch, fn.training(KEY))
    updates, moments = optimizer.update(found.grads, moments, weights)
    return (fn.update_state(optax.apply_updates(weights, updates), found.cache), moments), found.loss


def _autodiff_step(apply, optimizer, carry, batch):
    (params, state, moments), (x, labels) = carry, batch

    def loss(params):
        logits, new_state = apply(params, state, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum() / len(x), new_state

    (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params)
    updates, moments = optimizer.update(grads, moments, params)
    return (optax.apply_updates(params, updates), state, moments), value


def _batches(arrays, size):
    return [array.reshape(-1, size, *array.shape[1:]) for array in arrays]


def jitted(library, step, start, size):
    step = jax.jit(step, donate_argnums=0)

    def prepare(*data):
        batches = jax.device_put(list(zip(*_batches(data, size), strict=True)))

        def run():
            carry, losses = jax.tree.map(jnp.array, start), []
            for batch in batches:
                carry, loss = step(carry, batch)
                losses.append(loss)
            jax.block_until_ready(carry)
            return float(np.mean(jax.device_get(losses)))

        return run

    def scratch(*batch):
        return step.lower(start, batch).compile().memory_analysis().temp_size_in_bytes

    return Contender(library, "jitted step", prepare, scratch)


def scanned(library, step, start, size, unroll=1):
    steps = jax.jit(partial(jax.lax.scan, step, unroll=unroll), donate_argnums=0)

    def prepare(*data):
        batches = jax.device_put(_batches(data, size))
        return lambda: float(np.mean(jax.device_get(steps(jax.tree.map(jnp.array, start), batches)[1])))

    return Contender(library, "scanned" if unroll == 1 else "unrolled", prepare)


def pytorch_forms(may_compile):
    """The forms worth timing. On a GPU, launches take most of a small step unless it is a CUDA graph."""
    if importlib.util.find_spec("torch") is None:
        return []
    if jax.default_backend() == "gpu":
        return ["eager", "graph", "compiled graph"] if may_compile else ["eager", "graph"]
    return ["eager", "compiled"] if may_compile else ["eager"]


def _pytorch(form, work, weights):
    import torch

    from torch_layers import as_a_graph, mean_loss, on_the_device, tensors_of

    model, device = on_the_device(work.layers, weights)
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if work.is_large:
        options = dict(weight_decay=DECAY, fused=True, capturable="graph" in form)
        optimizer = torch.optim.AdamW(model.parameters(), work.rate, **options)
    else:
        optimizer = torch.optim.SGD(model.parameters(), work.rate, fused=True)

    loss_of = partial(mean_loss, model)
    if "compiled" in form:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, dynamic=False)

    def step(*batch):
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        return loss.detach()

    if "graph" in form:
        step = as_a_graph(step)

    def prepare(x, labels):
        batches = tensors_of(x, labels, work.batch, device)
        if "graph" in form:
            step(*batches[0])  # Recording moves the weights, so it comes before they are set.

        def run():
            model.load_state_dict(start)
            for moments in optimizer.state.values():
                for tensor in moments.values():
                    tensor.zero_()
            return torch.stack([step(*batch) for batch in batches]).mean().item()

        return run

    return Contender("PyTorch", form, prepare)
