"""A graph as a layer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import both, labels
from formulas import FORMULAS
from funnet import graph
from support import KEY, arguments, assert_identical, assert_same, by_autodiff, by_hand

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def affine():
    kernel = graph.parameter("kernel", np.zeros((3, 2)), init=jax.nn.initializers.normal(1))
    return graph.trace(lambda x: np.tanh(x @ kernel + graph.parameter("bias", [1, 2])), X).layer("affine")


def test_parameters_are_weights_and_the_batch_may_change():
    weights = affine().init(KEY, X[:5].astype(jnp.bfloat16))
    assert_identical(weights["bias"], jnp.array([1, 2], jnp.bfloat16))
    assert (weights["kernel"].shape, bool(weights["kernel"].all())) == ((3, 2), True)
    assert affine()(weights, X[:2].astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_pytrees_integers_and_an_output_used_twice(float64):
    def formula(xp, x, count, gain):
        y = gain * xp.sin(x["a"]) * count
        return {"y": y, "again": y, "x": x["a"]}

    layer = graph.trace(
        lambda x, count: formula(np, x, count, graph.parameter("gain", 1)), {"a": 0, "unused": 0}, 0
    ).layer()
    args = arguments(layer, both(lambda rng: {"a": rng.normal(size=4), "unused": np.ones(2)}, labels(5, 4)))
    expected = by_autodiff(lambda w, x, mode: formula(jnp, *x, w["gain"]), fn.INFERENCE)(*args)
    assert_same(by_hand(layer, fn.INFERENCE)(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["power", "where", "max", "broadcast matrices", "concatenate", "unpack"])
def test_check_passes_operators(name):
    formula, *shapes = FORMULAS[name]
    x = tuple(np.random.default_rng(0).uniform(0.5, 2.5, shape).astype(np.float32) for shape in shapes)
    fn.check(graph.trace(partial(formula, np), *x).layer(), x if len(x) > 1 else x[0]).assert_ok()


@pytest.mark.slow
def test_check_names_the_operator_and_a_swap_reaches_it():
    wrong = graph.primitive(jnp.sin)(jnp.cos)
    net = fn.connect(first=fn.dense(3), formula=graph.trace(lambda x: x * wrong(x) ** 2, X).layer())
    assert [(fault.path, fault.name) for fault in fn.check(net, X).faults] == [("formula/#1", "cos")]
    mended = fn.swap_backward(
        net, lambda w, seen, dy: ((-dy * jnp.sin(seen.x[0]),), ()), name="cos", exact=True
    )
    fn.check(mended, X).assert_ok()


@pytest.mark.slow
def test_it_trains_saves_and_probes_like_any_layer(tmp_path):
    net = fn.connect(formula=affine(), head=fn.dense(1) >> graph.exp)
    loss = graph.trace(lambda y, t: np.sum((y - t) ** 2, -1) / 2, X[:, :1], X[:, :1]).layer()
    data, recipe = (X, np.exp(X[:, :1])), dict(optimizer=optax.adam(0.03), batch_size=4, epochs=100, key=KEY)
    run = fn.train(net, net.init(KEY, X), data, loss=loss, **recipe)
    twin = fn.train(fn.automatic(net), net.init(KEY, X), data, loss=fn.sum_of_squares(), **recipe)
    assert run.history[-1].loss < run.history[0].loss / 2
    assert_same(run.weights, twin.weights, 1e-4)
    fn.save(tmp_path / "file", run.weights)
    assert_identical(
        fn.load(tmp_path / "file", run.weights["formula"], part="formula"), run.weights["formula"]
    )
    probed = jax.jit(partial(fn.probe, net))(run.weights, X, data[1])
    assert [row.name for row in probed.rows[1:5]] == ["affine", "matmul", "add", "tanh"]


def test_a_mismatch_names_the_path():
    net = fn.connect(formula=affine())
    with pytest.raises(fn.LayerError, match=r"layer formula/#2 \(matmul\).*\(8, 2\)"):
        net.init(KEY, X[:, :2])
    with pytest.raises(fn.LayerError, match=r"layer formula \(affine\).*bias is missing"):
        net({"formula": {"kernel": X[:3, :2]}}, X)
    with pytest.raises(fn.LayerError, match="must nest as"):
        net.init(KEY, (X, X))
    with pytest.raises(fn.LayerError, match="build it on a batch"):
        graph.trace(lambda x: x[0] * x[1], X[0]).layer().init(KEY, X)


@pytest.mark.slow
def test_whole_powers_of_negative_numbers_make_no_nan():
    layer = graph.trace(lambda x: x**2.0 + x ** np.arange(3), X).layer()
    fn.check(layer, X).assert_ok()
    assert fn.probe(layer, (), X, X).first_nan is None


def test_an_infinite_slope_before_a_comparison_does_no_harm():
    layer = graph.trace(lambda x: x * (np.sqrt((x * x).sum(-1, keepdims=True)) < 1), X).layer()
    zeros = np.zeros_like(X)
    assert_identical(jax.jit(by_hand(layer, fn.INFERENCE))((), zeros, X)[1], jnp.asarray(X))


@pytest.mark.parametrize(
    "formula", [lambda x: x.reshape(len(x), -1), lambda x: x / x.size, lambda x: x - x[len(x) - 1]]
)
def test_a_graph_that_holds_its_batch_size_refuses_another(formula):
    layer = graph.trace(formula, X[:4]).layer()
    assert_same(layer((), X[4:]), formula(X[4:]), 1e-6)
    with pytest.raises(fn.LayerError, match="builds another graph"):
        layer((), X)


def test_reading_the_width_is_harmless():
    assert_same(graph.trace(lambda x: x / x.shape[1], X[:4]).layer()((), X), X / 3, 1e-6)
