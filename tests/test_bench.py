"""The benchmark's contenders do the same work. Nothing here is timed."""

import dataclasses
import importlib
import itertools

import jax
import pytest

from support import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    with jax.numpy_rank_promotion("allow"):
        yield importlib.import_module


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "residual", "sequence"])
def test_funnet_flax_and_equinox_reach_the_same_loss(bench, name):
    w = bench("workloads")
    layers, shape = {
        "cnn": (w.CNN, (12, 12, 1)),
        "residual": ([*w.residual_block(4, 2), w.MEAN, ("dense", 10)], (6, 6, 3)),
        "sequence": ([("lstm", 128), *w.BLOCK, ("last",), ("dense", 10)], (5, 3)),
    }[name]
    work = dataclasses.replace(w.WORKLOADS[0], layers=layers, shape=shape, batch=4, rate=0.01)
    x, labels = work.data(2)
    field = [c for c in bench("contenders").contenders(work, x[:4], []) if c.form != "scanned"]
    losses = [contender.prepare(x, labels)() for contender in field]
    assert len(losses) == 6
    assert losses == pytest.approx([losses[-1]] * 6, rel=1e-4)


@pytest.mark.slow
def test_funnet_and_vmap_clip_alike(bench):
    module = bench("per_example")
    work = dataclasses.replace(module.WORKLOADS[0], shape=(3, 3, 1), batch=16)
    field = list(itertools.islice(module.clipping(work), 7))  # Those after these need PyTorch.
    losses = {c.must_agree: [] for c in field}
    for contender in field:
        losses[contender.must_agree].append(contender.prepare(*work.data(2))())
    assert losses[True] == pytest.approx([losses[True][-1]] * 5, rel=1e-5)
    assert losses[False][0] != pytest.approx(losses[True][0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["images", "tokens"])
def test_the_large_workloads_layers_and_adamw_agree_in_every_library(bench, name):
    w, contenders = bench("workloads"), bench("contenders")
    images = [w.conv(8, 3, 1, 1), ("pool", 3, 2, 1), *w.mobile_block(8, 8, 1), w.unet_block(8)]
    images += [("conv_transpose2d", 10, 4, 2, 1)]
    layers, shape, labels = {
        "images": (images, (6, 6, 3), (6, 6)),
        "tokens": (w.gpt(10, 8, 2, 2, 5), (5,), (5,)),
    }[name]
    work = w.Workload(name, layers, 4, 3, shape, rate=1e-3, is_large=True, labels=labels)
    x, labels = work.data(3)
    field = [c for c in contenders.contenders(work, x[:4], contenders.pytorch_forms(False)) if c.must_agree]
    losses = [contender.prepare(x, labels)() for contender in field]
    assert len(losses) >= 3 and losses == pytest.approx([losses[-1]] * len(losses), rel=1e-4)


def test_the_count_of_operations(bench):
    w = bench("workloads")
    # The first product has no input gradient.
    products = 2 * 784 * 256 + 3 * 256 * 256 + 3 * 256 * 10
    assert w.operations(w.MLP, jax.numpy.zeros((16, 28, 28, 1))) == 2 * 16 * products
