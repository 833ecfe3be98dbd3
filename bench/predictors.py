"""Each library's inference, in its best form. A step is one call, from a NumPy batch to NumPy outputs."""

from functools import partial

import jax
import numpy as np

import funnet as fn
from contenders import KEY, Contender
from jax_layers import in_equinox, in_flax
from workloads import network


def predictors(work, x, torch_forms):
    net = network(work.layers)
    weights = jax.jit(net.init)(KEY, x)
    yield _calling("funnet", "predict", partial(fn.predict, net, weights), work.batch)
    yield _calling("funnet on XLA", "jitted call", partial(jax.jit(net), weights), work.batch)
    for library, build in ("Flax", in_flax), ("Equinox", in_equinox):
        params, state, apply = build(work.layers, weights)
        outputs = jax.jit(lambda params, state, x, apply=apply: apply(params, state, x)[0])
        yield _calling(library, "jitted call", partial(outputs, params, state), work.batch)
    for form in torch_forms:
        yield _calling("PyTorch", form, _pytorch(form, work, weights), work.batch)


def _calling(library, form, outputs, size):
    """In place of a loss, the libraries must agree on the mean size of the outputs."""

    def prepare(x, labels):
        batches = np.split(x, len(x) // size)
        return lambda: float(np.abs([np.asarray(outputs(batch)) for batch in batches]).mean())

    return Contender(library, form, prepare)


def _pytorch(form, work, weights):
    import torch

    from torch_layers import as_a_graph, on_the_device

    model, device = on_the_device(work.layers, weights)
    model.eval()
    if "compiled" in form:
        torch.compiler.reset()
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    if "graph" in form:
        model = as_a_graph(model)

    def outputs(x):
        with torch.inference_mode():
            return model(torch.from_numpy(x).to(device).permute(0, 3, 1, 2)).cpu().numpy()

    return outputs
