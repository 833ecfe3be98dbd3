"""Compiled code goes when what it was compiled for goes, and not before."""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.backend import get_backend

import funnet as fn
from funnet.utils import jit as compiling
from funnet.utils.jit import compiled

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("float32")
DATA = X, np.arange(4) % 2


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """In a real search full collections are rare, so nothing here may wait for one.

    Nor may the bound on programs make room by dropping those of earlier tests, which would hide a leak.
    """
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 10**6)
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def programs():
    """A function that counts the programs which this test has compiled and which are still alive.

    Thousands of tests fill JAX's own caches, which then drop an old program for each new one. Holding on to
    the earlier programs keeps that out of the count, where it would hide a leak or fail a sound test.
    """
    earlier = get_backend().live_executables()
    return lambda: len(get_backend().live_executables()) - len(earlier)


def network():
    return fn.flatten() >> fn.dense(4) >> fn.relu() >> fn.dense(2)


def trial(net, loss, optimizer):
    options = {"batch_size": 4, "epochs": 1, "key": KEY, "validation": DATA}
    run = fn.train(net, net.init(KEY, X), DATA, loss=loss, optimizer=optimizer, **options)
    fn.accuracy(net, run.weights, DATA)
    return run


@pytest.mark.parametrize("fresh", ["net", "loss", "optimizer"])
def test_a_trial_s_code_goes_with_whichever_part_was_its_own(fresh, programs):
    makers = {"net": network, "loss": fn.softmax_cross_entropy, "optimizer": lambda: optax.adam(0.1)}
    kept = {name: make() for name, make in makers.items()}
    runs, before, own = [trial(**kept)], programs(), makers[fresh]()
    runs.append(trial(**kept | {fresh: own}))
    assert programs() > before
    reference = weakref.ref(getattr(own, "update", own))
    del own
    assert (reference(), programs()) == (None, before)


def recurrent():
    return fn.lstm(4) >> fn.repeat(fn.residual(fn.dense(4) >> fn.relu()), 2) >> fn.last_step() >> fn.dense(2)


def language_model():
    return fn.embedding(5, 4) >> fn.attention(1, causal=True) >> fn.dense(5)


def statistics(net, weights, x):
    return fn.statistics(net, fn.softmax_cross_entropy())(weights, *DATA, fn.INFERENCE)


USES = {
    "predict": (recurrent, X, fn.predict),
    "a plain call": (recurrent, X, lambda net, weights, x: net(weights, x)),
    "a native call": (recurrent, X, lambda net, weights, x: fn.native(net)(weights, x)),
    "statistics": (recurrent, X, statistics),
    "generate": (language_model, np.ones((1, 2), int), lambda *args: fn.generate(*args, steps=2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_a_use_of_fresh_layers_leaves_neither_them_nor_code(name, programs):
    make, x, use = USES[name]

    def once():
        net = make()
        use(net, net.init(KEY, x), x)
        return weakref.ref(net)

    once()  # It compiles what all such networks share.
    before = programs()
    assert (once()(), programs()) == (None, before)


@dataclass(frozen=True)
class Wrapped:
    init: Any
    update: Any


@pytest.mark.parametrize(
    "rebuilt",
    [
        lambda optimizer: optimizer,
        lambda optimizer: optax.GradientTransformation(optimizer.init, optimizer.update),
        lambda optimizer: Wrapped(optimizer.init, optimizer.update),
    ],
    ids=["an instance", "a tuple of its methods", "a dataclass"],
)
def test_an_equal_optimizer_compiles_nothing_until_what_it_is_made_of_goes(rebuilt, compilations, programs):
    net, loss, optimizer = network(), fn.softmax_cross_entropy(), optax.MultiSteps(optax.sgd(0.1), 2)
    trial(net, loss, rebuilt(optimizer))
    compilations.clear()
    trial(net, loss, rebuilt(optimizer))
    assert not compilations
    before = programs()
    del optimizer
    assert programs() < before


def test_layers_that_are_all_kept_lose_the_least_recently_used_code(monkeypatch, programs):
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 2)
    traced, layers = [], {name: fn.tanh().replace(name=name) for name in "abc"}

    @compiled(fixed=1)
    def apply(layer, x):
        traced.append(layer.name)
        return layer((), x)

    before = programs()
    for name in "abacab":
        apply(layers[name], X)
    assert ("".join(traced), programs()) == ("abcb", before + 2)


@pytest.mark.slow
def test_a_search_over_widths_keeps_code_for_only_the_latest(monkeypatch, programs):
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 2)
    counts = []
    for width in 71, 72, 73:
        trial(fn.flatten() >> fn.dense(width), fn.softmax_cross_entropy(), optax.adam(0.1))
        counts.append(programs())
    assert counts[2] <= counts[1]


def test_a_compiled_draw_has_the_bits_of_jax_s_own():
    expected = jax.nn.initializers.glorot_uniform()(jax.random.split(KEY)[0], (4, 300))
    np.testing.assert_array_equal(fn.dense(300).init(KEY, X)["kernel"], expected)


def test_a_new_object_at_a_dead_one_s_address_gets_its_own_code():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

    class Unreferenceable:
        __slots__ = ("factor",)
        __init__ = Scale.__init__

    scaled = compiled(fixed=1)(lambda scale, x: scale.factor * x)
    for kind in Scale, Unreferenceable:
        assert [float(scaled(kind(factor), 1.0)) for factor in range(4)] == [0, 1, 2, 3]


def test_the_other_arguments_can_be_static_or_donated_by_name():
    @compiled(fixed=1, static_argnames="times", donate_argnames="x")
    def tiled(layer, kept, x, times):
        return layer((), x + kept), jnp.tile(kept, times)

    layer, kept, x = fn.relu(), jnp.ones(2), jnp.array([-3.0, 3.0])
    assert tiled.eval_shape(layer, kept, x, 3)[1].shape == (6,)
    assert tiled.trace(layer, kept, x, 3).jaxpr is tiled.trace(layer, kept, x, 3).jaxpr
    y, _ = tiled(layer, kept, x, 3)
    assert (y.tolist(), x.is_deleted(), kept.is_deleted()) == ([0, 4], True, False)
