"""Layer, Mode, connect and rewrite."""

import copy
import dataclasses
import functools
import inspect
import operator
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from support import KEY, assert_identical, fan, scale, stack

X = jnp.arange(6.0).reshape(2, 3) / 4


def paths(net):
    seen = []
    fn.rewrite(net, lambda path, layer: seen.append((path, layer.name)) or layer)
    return seen


def test_a_chain_that_grows_in_a_loop_is_made_once(monkeypatch):
    layers, sizes = [scale() for _ in range(4001)], []
    monkeypatch.setattr("funnet.core.chain.connect", lambda *all: sizes.append(len(all)) or fn.connect(*all))
    net = layers[2000]
    for step in range(1, 2001):
        earlier, net = net, layers[2000 - step] >> net >> layers[2000 + step]
    assert list(net.parts.values()) == layers and type(net) is fn.Layer and sizes == [4001]
    assert list(earlier.parts.values()) == layers[1:-1]


def test_a_layer_is_an_immutable_hashable_triple():
    layer = scale()
    assert tuple(layer) == (layer.init, layer.forward, layer.backward)
    net = layer >> fn.relu()
    assert {net: 1}[copy.deepcopy(net)] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        net.name = "other"
    with pytest.raises(TypeError):
        net.parts[0] = fn.relu()


def test_a_users_own_layer_composes():
    init, forward, backward = scale() >> scale()
    assert_identical(init(KEY, X), ({"gain": jnp.ones(3)},) * 2)
    weights = {"gain": jnp.full(3, 2.0)}, {"gain": jnp.full(3, 3.0)}
    y, cache = forward(weights, x=X, mode=fn.INFERENCE)
    assert_identical(y, 6 * X)
    dx, grads = backward(weights, cache, jnp.ones((2, 3)))
    assert_identical((dx, grads), (jnp.full((2, 3), 6.0), ({"gain": 3 * X.sum(0)}, {"gain": 2 * X.sum(0)})))


def test_connect_keeps_its_grouping_and_the_operator_splices_one_level():
    a, b, c = (fn.identity().replace(name=name) for name in "abc")
    assert repr(a >> b >> c) == repr(a >> (b >> c)) == "connect(a, b, c)"
    assert repr(fn.connect(a, b >> c)) == "connect(a, connect(b, c))"
    assert repr(fn.connect(a, b >> c) >> a) == "connect(a, connect(b, c), a)"
    assert repr(fn.connect(first=a) >> b) == "connect(connect(first=a), b)"
    assert repr((a >> b).replace(name="block") >> c) == "connect(block(a, b), c)"
    assert repr((a >> b).replace(backward=a.backward) >> c) == "connect(connect, c)"
    assert repr((a >> b).replace(name="block").replace(name="connect") >> c) == "connect(connect(a, b), c)"
    assert fn.connect(a, b >> c).init(KEY, X) == ((), ((), ()))


def test_named_parts_run_in_the_order_written_even_under_jit():
    net = fn.connect(z=fn.activation(jnp.exp, jnp.exp), a=fn.activation(jnp.negative, lambda x: -1))
    assert net.init(KEY, X) == {"z": (), "a": ()}
    np.testing.assert_allclose(jax.jit(net)(net.init(KEY, X), X), -np.exp(X), rtol=1e-6)


def test_parts_are_found_by_key():
    head = fn.dense(2)
    net = fn.connect(body=fn.relu() >> head)
    assert net["body"][1] is net["body"][-1] is head
    with pytest.raises(KeyError, match=r"no part 'head'.*\['body'\]"):
        net["head"]


def test_an_empty_chain_is_the_identity():
    net = fn.connect()
    assert_identical(net(net.init(KEY, X), X, fn.training(KEY)), X)


def test_shapes_are_inferred_from_arrays_or_their_descriptions():
    net = fn.conv2d(4, (3, 2)) >> fn.max_pool2d(2) >> fn.flatten() >> fn.dense(5)
    weights = net.init(KEY, jax.ShapeDtypeStruct((1, 9, 7, 2), jnp.float32))
    shapes = {"kernel": (3, 2, 2, 4), "bias": (4,)}, (), (), {"kernel": (36, 5), "bias": (5,)}
    assert jax.tree.map(jnp.shape, weights) == shapes
    assert_identical(net.init(KEY, np.zeros((6, 9, 7, 2))), weights)


def test_each_part_and_each_step_has_its_own_randomness():
    net, x = fn.branch(fn.dropout(0.5), fn.dropout(0.5)), jnp.ones((1, 200))
    masks = [y > 0 for step in (1, 2, 1) for y in net(((), ()), x, fn.training(jax.random.key(step)))]
    assert 25 < jnp.count_nonzero((fn.dropout(0.5) >> fn.dropout(0.5))(((), ()), x, fn.training(KEY))) < 75
    assert len({mask.tobytes() for mask in masks[:4]}) == 4
    assert_identical(masks[:2], masks[4:])
    first, second = (fn.dense(3) >> fn.dense(3)).init(KEY, X)
    assert not np.array_equal(first["kernel"], second["kernel"])


def test_mode_is_a_pytree_with_a_static_flag():
    assert jax.tree.leaves(fn.INFERENCE) == []
    assert jax.jit(lambda mode: 1 if mode.training else 0)(fn.training(jax.random.PRNGKey(0))) == 1
    assert fn.INFERENCE.split(2) == (fn.INFERENCE, fn.INFERENCE)


def test_rewrite_visits_parts_first_through_any_combinator():
    net = fn.connect(body=fan(left=fn.relu() >> fn.tanh(), right=stack(scale(), 2)), head=fn.dense(1))
    assert paths(net) == [
        ("body/left/0", "relu"),
        ("body/left/1", "tanh"),
        ("body/left", "connect"),
        ("body/right", "scale"),
        ("body/right", "stack"),
        ("body", "fan"),
        ("head", "dense"),
        ("", "connect"),
    ]
    assert fn.rewrite(net, lambda path, layer: layer) is net


def test_rewrite_changes_what_runs_and_keeps_a_combinators_other_fields():
    net = fn.connect(fan(a=fn.relu(), b=fn.relu()).replace(name="block", exact=False))
    new = fn.rewrite(net, lambda path, layer: fn.tanh() if path == "0/b" else layer)
    assert (new[0].name, new[0].exact) == ("block", False)
    np.testing.assert_allclose(new(net.init(KEY, X), -X), np.tanh(-X), rtol=1e-6)


def test_an_edited_combinator_is_a_leaf_so_its_edit_survives():
    edited = (fn.relu() >> fn.relu()).replace(backward=lambda weights, cache, dy: (-dy, weights))
    net = fn.rewrite(fn.connect(edited, fn.identity()), lambda path, layer: layer.replace(exact=False))
    assert [path for path, _ in paths(net)] == ["0", "1", ""]
    weights = net.init(KEY, X)
    assert_identical(net.backward(weights, net.forward(weights, X, fn.INFERENCE)[1], X)[0], -X)


def test_a_layer_with_only_integer_outputs_has_its_backward_skipped():
    def never(*args):
        raise AssertionError

    pick = fn.Layer(lambda key, x: {"w": jnp.ones(2)}, lambda w, x, mode: (x.argmax(-1), ()), never)
    spread = fn.Layer(lambda key, x: (), lambda w, x, mode: (x * 1.0, ()), lambda w, cache, dy: (None, ()))
    net = scale() >> pick >> fn.flatten() >> spread
    weights = net.init(KEY, X)
    y, cache = jax.jit(net.forward)(weights, X, fn.INFERENCE)
    assert_identical(jax.jit(net.backward)(weights, cache, y), jax.tree.map(jnp.zeros_like, (X, weights)))


def long_chain(length):
    return functools.reduce(operator.rshift, [(scale, fn.relu)[i % 2]() for i in range(length)])


@pytest.mark.slow
def test_a_chain_of_a_thousand_layers_runs():
    net = long_chain(1000)
    weights = net.init(KEY, X)
    y, cache = net.forward(weights, X, fn.training(KEY))
    dx, grads = net.backward(weights, cache, jnp.ones_like(y))
    assert_identical((y, dx, grads[0]), (X, (X > 0).astype(X.dtype), {"gain": X.sum(0)}))
    assert_identical(jax.jit(net)(weights, X), X)
    assert len(fn.summary(net, X).rows) == 1001


@pytest.mark.slow
def test_the_work_of_a_chain_is_linear_in_its_length():
    def python_calls(length):
        net, calls = long_chain(length), []
        sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(None))
        try:
            weights = net.init(KEY, X)
            y, cache = net.forward(weights, X, fn.INFERENCE)
            net.backward(weights, cache, y)
        finally:
            sys.setprofile(None)
        return len(calls)

    python_calls(40), python_calls(400)  # Whatever is compiled once is compiled here.
    assert python_calls(400) < 11 * python_calls(40)


def test_the_source_of_a_backward_is_its_formula():
    assert "dy * (1 - y) * (1 + y)" in inspect.getsource(fn.tanh().backward)
