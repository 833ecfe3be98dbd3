"""`automatic`, `lift` and `as_function`, with the real Flax and Equinox on the other side."""

from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import funnet as fn
import oracles
from cases import normal
from funnet.trainer import stepper
from support import (
    KEY,
    MODES,
    arguments,
    assert_identical,
    assert_same,
    by_autodiff,
    by_hand,
    centre,
    fan,
    flax_nnx,
    held,
    stack,
)
from table import CASES

X = jnp.asarray(np.random.default_rng(0).normal(size=(8, 4)), jnp.float32)
IMAGES = np.random.default_rng(0).normal(size=(16, 12, 12, 1)).astype(np.float32)
CNN = fn.conv2d(8, 3) >> fn.relu() >> fn.max_pool2d(2) >> fn.flatten() >> fn.dense(3)
PLAIN_CNN = oracles.chain(
    dict(
        enumerate(
            [
                oracles.conv2d(8, 3),
                oracles.of(jax.nn.relu),
                oracles.max_pool2d(2),
                oracles.flatten,
                oracles.dense,
            ]
        )
    )
)
DOUBLED = fn.tanh().replace(backward=lambda w, cache, dy: fn.tanh().backward(w, cache, 2 * dy))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["connect", "identity", "pool ties", "softmax loss, labels"])
def test_the_twin_is_a_lawful_layer(float64, name):
    layer, oracle, draw, _ = CASES[name]
    twin, mode = fn.automatic(layer), MODES["training"]
    weights, x, dy = arguments(layer, draw)
    expected = jax.jit(by_autodiff(oracle, mode))(weights, x, dy)
    assert_identical(twin.init(KEY, x), layer.init(KEY, x))
    assert_same(by_hand(twin, mode)(weights, x, dy), expected)
    y, cache = jax.jit(twin.forward)(weights, x, mode)
    assert_same((y, *jax.jit(twin.backward)(weights, cache, dy)), expected)


def test_the_twin_runs_no_hand_written_backward_and_no_tuned_forward():
    def refuse(*_):
        raise AssertionError

    pool = fn.max_pool2d(2).replace(backward=refuse)
    twin = fn.automatic(fan(a=stack(DOUBLED, 1) >> pool.replace(plain=lambda w, x, mode: x[:, ::2, ::2])))
    _, dx, _ = by_hand(twin, fn.INFERENCE)(twin.init(KEY, IMAGES), IMAGES, jnp.ones((16, 6, 6, 1)))
    assert_same(dx, jax.grad(lambda x: jnp.tanh(x)[:, ::2, ::2].sum())(IMAGES), 1e-6)


def test_an_edited_chain_keeps_its_plain_definition():
    edited = fn.connect(fn.relu().replace(plain=lambda w, x, mode: 3 * x)).replace(
        backward=lambda w, c, dy: (dy, w)
    )
    assert_same(fn.automatic(edited)(((),), X), 3 * X)


@pytest.mark.slow
def test_the_twin_trains_to_the_same_losses_with_state_dropout_and_frozen_weights(float64):
    net = fn.connect(CNN, centre(), fn.dropout(0.2), held(fn.dense(3)), stack(fn.dense(3) >> fn.tanh(), 2))
    data = IMAGES.astype(float), np.arange(16) % 3
    recipe = {"loss": fn.softmax_cross_entropy(), "optimizer": optax.sgd(0.1), "batch_size": 8, "key": KEY}
    hand, auto = (
        fn.train(n, net.init(KEY, data[0]), data, epochs=3, **recipe) for n in (net, fn.automatic(net))
    )
    assert [epoch.loss for epoch in auto.history] == pytest.approx(
        [epoch.loss for epoch in hand.history], rel=1e-12
    )
    assert_same(auto.weights, hand.weights)
    assert hand.weights[1]["mean"].value.any()


def test_the_twin_compiles_to_the_work_and_memory_of_jax_grad():
    loss = fn.lift(lambda pair: jnp.square(pair[0]).sum(-1))

    def twin(weights, x):
        return fn.backprop(fn.automatic(CNN), loss)(weights, x, x, fn.INFERENCE).grads

    direct = jax.grad(lambda weights, x: jnp.square(PLAIN_CNN(weights, x, fn.INFERENCE)).sum(-1).mean())
    ours, theirs = (jax.jit(f).lower(CNN.init(KEY, IMAGES), IMAGES).compile() for f in (twin, direct))
    assert ours.memory_analysis().temp_size_in_bytes <= theirs.memory_analysis().temp_size_in_bytes
    assert ours.cost_analysis()["flops"] <= theirs.cost_analysis()["flops"]


def test_the_twins_errors_name_the_path():
    twin = fn.automatic(fn.connect(body=fn.relu() >> fn.dense(2)))
    with pytest.raises(fn.LayerError, match=r"layer body/1 \(dense\): the weights do not fit"):
        fn.predict(twin, twin.init(KEY, X), X[:, :3])


def lifted_linen():
    module = linen.Sequential([linen.Dense(6), linen.LayerNorm(), linen.gelu])
    return module.init, lambda weights, x, mode: module.apply(weights, x)


def lifted_nnx():
    nnx = flax_nnx()

    def make(key):
        return nnx.Linear(4, 6, rngs=nnx.Rngs(key))

    graph = nnx.graphdef(make(KEY))
    return lambda key, x: nnx.state(make(key)), lambda weights, x, mode: nnx.merge(graph, weights)(x)


def lifted_equinox():
    def make(key):
        return eqx.partition(eqx.nn.MLP(4, 6, 5, 1, jnp.tanh, key=key), eqx.is_array)

    rest = make(KEY)[1]
    return lambda key, x: make(key)[0], lambda weights, x, mode: jax.vmap(eqx.combine(weights, rest))(x)


@pytest.mark.slow
@pytest.mark.parametrize("module", [lifted_linen, lifted_nnx, lifted_equinox])
def test_a_module_in_a_network(module, tmp_path):
    init, function = module()
    net = fn.dense(4) >> fn.lift(function, init) >> fn.dense(2)
    weights, x, dy = arguments(net, normal(8, 4))
    plain = oracles.chain({0: oracles.dense, 1: function, 2: oracles.dense})
    expected = jax.jit(by_autodiff(plain, fn.INFERENCE))(weights, x, dy)
    assert_same(by_hand(net, fn.INFERENCE)(weights, x, dy), expected, 1e-5)
    fn.check(net, X).assert_ok()
    recipe = {"loss": fn.sum_of_squares(), "optimizer": optax.adam(0.03), "batch_size": 8, "key": KEY}
    run = fn.train(net, net.init(KEY, X), (X, X[:, :2]), epochs=40, **recipe)
    assert run.history[-1].loss < run.history[0].loss / 5
    fn.save(tmp_path / "weights", run.weights)
    assert_identical(jax.tree.leaves(fn.load(tmp_path / "weights", weights)), jax.tree.leaves(run.weights))


@pytest.mark.slow
def test_flaxs_batch_norm_keeps_its_statistics():
    module = linen.BatchNorm(momentum=0.5)

    def init(key, x):
        variables = module.init(key, x, use_running_average=True)
        return variables | {"batch_stats": jax.tree.map(fn.State, variables["batch_stats"])}

    def function(weights, x, mode):
        variables = weights | {"batch_stats": {k: v.value for k, v in weights["batch_stats"].items()}}
        return module.apply(variables, x, use_running_average=not mode.training, mutable="batch_stats")

    net = fn.connect(fn.lift(function, init, with_state=True))
    recipe = {"loss": fn.sum_of_squares(), "optimizer": optax.adamw(0.1), "batch_size": 8, "key": KEY}
    [weights] = fn.train(net, net.init(KEY, X), (X, X + 1), epochs=2, **recipe).weights
    assert_same(weights["batch_stats"]["mean"].value, 0.75 * X.mean(0), 1e-6)
    assert (weights["params"]["bias"] > 0.1).all()
    fn.check(net, X).assert_ok()


def test_what_lift_refuses():
    with pytest.raises(fn.LayerError, match="weights must be float arrays, but act is"):
        fn.lift(lambda w, x, mode: x, lambda key, x: {"act": jnp.tanh}).init(KEY, X)
    with pytest.raises(fn.LayerError, match="has no weights"):
        fn.lift(jnp.sin)(X, X)
    with pytest.raises(TypeError, match=r"fn\.automatic"):
        fn.lift(fn.relu())
    with pytest.raises(fn.LayerError, match=r"must return \(y, next\)"):
        fn.lift(lambda w, x, mode: x, lambda key, x: (), with_state=True)((), X)


def test_jax_grad_runs_the_hand_written_backward_under_jit_and_vmap():
    f = fn.as_function(DOUBLED)
    assert_same(f((), X), jnp.tanh(X))
    assert_same(jax.jit(jax.vmap(jax.grad(lambda x: f((), x).sum())))(X), 2 / jnp.cosh(X) ** 2, 1e-5)


@pytest.mark.slow
def test_as_function_with_integers_and_a_cache():
    f = fn.as_function(fn.identity() >> fn.softmax_cross_entropy())
    labels = jnp.arange(8) % 4
    expected = jax.nn.softmax(X) - jnp.eye(4)[labels]
    assert_same(jax.grad(lambda z: f(((), ()), (z, labels)).sum())(X), expected, 1e-6)

    def total(weights):
        y, cache = fn.as_function(centre(), with_cache=True)(weights, X, fn.training(KEY))
        return y.sum(), fn.update_state(weights, cache)

    _, updated = jax.jit(jax.grad(total, has_aux=True))(centre().init(KEY, X))
    assert_same(updated["mean"].value, 0.1 * X.mean(0, keepdims=True), 1e-6)


def linen_gradients(net, f):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Dense(4)(x)
            return f(self.param("inner", net.init, x), x)

    weights = Model().init(KEY, X)
    return jax.grad(lambda weights: Model().apply(weights, X).sum())(weights)


def nnx_gradients(net, f):
    nnx = flax_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.first, self.inner = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Param(net.init(KEY, X))

    return nnx.grad(lambda model: f(model.inner.get_value(), model.first(X)).sum())(Model())


def equinox_gradients(net, f):
    class Model(eqx.Module):
        first: eqx.nn.Linear
        inner: tuple

    model = Model(eqx.nn.Linear(4, 4, key=KEY), net.init(KEY, X))
    return eqx.filter_jit(eqx.filter_grad(lambda model: f(model.inner, jax.vmap(model.first)(X)).sum()))(
        model
    )


@pytest.mark.parametrize("gradients", [linen_gradients, nnx_gradients, equinox_gradients])
def test_a_network_in_a_module(gradients):
    """The last layer's backward is twice the true one, and so is every gradient if that backward ran."""
    net = fn.dense(3) >> DOUBLED
    true = gradients(net, lambda weights, x: jnp.tanh(oracles.dense(weights[0], x, None)))
    found = gradients(net, fn.as_function(net))
    assert_same(jax.tree.leaves(found), [2 * leaf for leaf in jax.tree.leaves(true)], 1e-5)


@pytest.mark.parametrize(
    ("net", "looped"), [(CNN, True), (fn.automatic(CNN), False), (fn.automatic(CNN[3] >> CNN[4]), True)]
)
def test_train_keeps_autodiffs_convolutions_out_of_its_loop(net, looped, monkeypatch):
    """On the CPU they are many times slower there, which would slander autodiff."""
    if jax.default_backend() != "cpu":
        pytest.skip("other devices always loop")
    spy = mock.Mock(wraps=stepper.steps)
    monkeypatch.setattr(stepper, "steps", spy)
    recipe = {"loss": fn.softmax_cross_entropy(), "optimizer": optax.sgd(0.1), "batch_size": 4, "key": KEY}
    run = fn.train(net, net.init(KEY, IMAGES), (IMAGES, np.arange(16) % 3), epochs=1, **recipe)
    assert {call.args[-1] for call in spy.call_args_list} == {looped}
    assert run.history[0].steps == 4
