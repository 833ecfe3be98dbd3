"""Random networks of every layer and combinator against `jax.vjp`. `FUNNET_NETWORKS=500` tries that many."""

import os

import jax
import pytest

import funnet as fn
from cases import labels, normal, tied
from networks import Networks
from support import MODES, arguments, assert_same, by_autodiff
from table import CASES, LOSSES
from table_padded import MASK, alone, padded

pytestmark = pytest.mark.usefixtures("float64")

COVERING = [0, 2, 4, 5, 15, 18, 20, 23, 31, 33, 35, 38, 45, 46]  # Between them, these have every layer.
SEEDS = range(int(os.environ["FUNNET_NETWORKS"])) if "FUNNET_NETWORKS" in os.environ else COVERING


def network(seed):
    made = Networks(seed)
    shape = made.some(1, 3), *[made.some(3, 6) for _ in range(made.one_of(1, 1, 2))], made.some(2, 4)
    if seed % 6 == 0:
        return *made.language(shape, 1), labels(5, *shape[:-1])
    return *made.chain(shape, 2), made.one_of(normal, tied)(*shape)


def agree(net, plain, draw, mode):
    weights, x, dy = arguments(net, draw, gain=0.5)
    y, cache = jax.jit(net.forward)(weights, x, mode)
    assert_same(
        (y, *jax.jit(net.backward)(weights, cache, dy)), jax.jit(by_autodiff(plain, mode))(weights, x, dy)
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_backward_is_the_vjp(seed):
    agree(*network(seed), MODES["inference" if seed % 4 == 3 else "training"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(SEEDS) // 3))
def test_a_padded_sequence_gets_what_it_gets_alone(seed):
    net, plain = Networks(seed, separable=True).chain((*MASK.shape, 4), 1)
    mask = MASK[[0, 3]] if seed % 2 else MASK[[1, 2]]
    agree(net, alone(plain, mask), padded(normal, 4, mask=mask), MODES["training"])


@pytest.mark.slow
def test_the_networks_hold_every_layer():
    names = set()
    for seed in COVERING:
        fn.rewrite(network(seed)[0], lambda path, layer: names.add(layer.name) or layer)
    others = "automatic", "lift", "swap_backward", "graph", "multiply", *LOSSES
    others += "tap", "penalty", "stop_gradient"  # These have tests of their own, through the combinators.
    others += "upsample1d", "upsample2d", "lora", "swap_cache"
    others += "dot_product_attention", "first_step", "class_token"
    assert names == {case.layer.name for case in CASES.values() if not case.layer.name.endswith(others)}
