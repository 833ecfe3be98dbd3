"""`swap_backward`, and per-example gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
import oracles
from cases import normal
from support import KEY, arguments, assert_identical, assert_same, by_hand, centre, fan, skip, stack

X = jnp.asarray(np.random.default_rng(0).normal(size=(5, 3)), jnp.float32)
NET = fn.connect(
    body=fan(a=fn.dense(3) >> fn.relu(), b=stack(fn.relu(), 2)), neck=skip(fn.relu()), head=fn.dense(2)
)


def swapped(**choice):
    seen_at = []

    def rule(weights, seen, dy):
        seen_at.append(seen.path)
        return seen.backward(weights, dy)

    net = fn.swap_backward(NET, rule, **choice)
    args = arguments(NET, normal(5, 3))
    assert_identical(net.init(KEY, X), NET.init(KEY, X))
    assert_identical(by_hand(net, fn.INFERENCE)(*args), by_hand(NET, fn.INFERENCE)(*args))
    return sorted(set(seen_at)), net


@pytest.mark.parametrize(
    ("choice", "paths"),
    [
        ({"name": "relu"}, ["body/a/1", "body/b", "neck"]),
        ({"name": ["dense", "fan"]}, ["body", "body/a/0", "head"]),
        ({"path": "body/a"}, ["body/a"]),
        ({"path": ["", "head"]}, ["", "head"]),
        ({"path": ["neck", "head"], "name": "dense"}, ["head"]),
    ],
)
def test_layers_are_chosen_by_path_and_kind_and_keep_their_weights(choice, paths):
    assert swapped(**choice)[0] == paths


def test_a_path_alone_chooses_a_wrapper_and_a_name_its_part():
    assert not swapped(path="neck")[1]["neck"].exact
    neck = swapped(path="neck", name="relu")[1]["neck"]
    assert (neck.exact, neck[""].exact) == (True, False)


def test_a_rule_sees_the_input_and_output_and_is_inexact_by_default():
    net = fn.swap_backward(
        fn.connect(fn.tanh()), lambda weights, seen, dy: (dy * seen.x * seen.y, ()), path=0
    )
    cache = jax.jit(net.forward)(((),), X, fn.INFERENCE)[1]
    assert_same(jax.jit(net.backward)(((),), cache, X)[0], X * X * jnp.tanh(X), 1e-6)
    assert [found.path for found in fn.check(net, X).inexact] == ["0"]
    assert not fn.check(fn.swap_backward(net, lambda w, seen, dy: (dy, ()), path=0, exact=True), X).ok


def test_state_survives_a_swap():
    net = fn.swap_backward(fn.connect(centre()), lambda w, seen, dy: seen.backward(w, dy), name="centre")
    weights = net.init(KEY, X)
    [updated] = fn.update_state(weights, net.forward(weights, X, fn.training(KEY))[1])
    assert_same(updated["mean"].value, 0.1 * X.mean(0, keepdims=True), 1e-6)


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({}, "choose the layers"),
        ({"path": ["head", "tail"]}, "no layer has the path 'tail'; the paths are ['body/a/0',"),
        ({"name": "Relu"}, "no layer has the name 'Relu'"),
        (
            {"path": "head", "name": "relu"},
            "no layer at that path has the name 'relu'; the names are ['dense']",
        ),
    ],
)
def test_a_choice_that_matches_nothing(choice, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        swapped(**choice)


@pytest.mark.slow
def test_per_example_gradients_are_vmap_of_grad(float64):
    net = fn.conv2d(2, 3) >> fn.max_pool2d(2) >> fn.dropout(0.5) >> fn.flatten() >> fn.dense(3)
    parts = [
        oracles.conv2d(2, 3),
        oracles.max_pool2d(2),
        oracles.dropout(0.5),
        oracles.flatten,
        oracles.dense,
    ]
    weights, x, _ = arguments(net, normal(4, 7, 6, 2))
    labels = jnp.arange(4) % 3

    def loss(weights, x, label, key):
        y = oracles.chain(dict(enumerate(parts)))(weights, x[None], fn.Mode(True, key))
        return oracles.softmax_cross_entropy((), (y, label[None]), None)[0], y[0]

    each = jax.vmap(jax.value_and_grad(loss, (0, 1), has_aux=True), (None, 0, 0, 0))
    expected = jax.jit(each)(weights, x, labels, jax.random.split(KEY, 4))
    found = jax.jit(fn.backprop(net, fn.softmax_cross_entropy(), per_example=True))(
        weights, x, labels, fn.training(KEY)
    )
    assert_same(((found.loss, found.output), (found.grads, found.dx)), expected)


@pytest.mark.slow
def test_per_example_gradients_refuse_what_a_batch_does():
    run = fn.backprop(fn.identity(), fn.softmax_cross_entropy(), per_example=True)
    assert run((), X, np.zeros(5, int), fn.INFERENCE).loss.shape == (5,)
    with pytest.raises(ValueError, match="label 3 is out of range"):
        run((), X, np.arange(5) % 4, fn.INFERENCE)


def checkpointed(layer, routing):
    """A user's combinator that keeps only its input, and runs `layer` again when it goes back."""
    inner = fn.repeat(layer, 2) if routing == "stacked" else layer

    def backward(weights, cache, dy):
        return inner.backward(weights, inner.forward(weights, *cache)[1], dy)

    return fn.Layer(
        inner.init,
        lambda weights, x, mode: (inner(weights, x, mode), (x, mode)),
        backward,
        parts={"": layer},
        rebuild=lambda parts: checkpointed(parts[""], routing),
        routing=routing,
    )


@pytest.mark.parametrize("routing", ["once", "stacked", "shared"])
def test_a_users_combinator_runs_its_part_again_on_the_forward_weights(routing):
    def doubled(weights, seen, dy):
        return seen.backward(jax.tree.map(lambda weight: 2 * weight, weights), dy)

    net = fn.swap_backward(checkpointed(fn.dense(3, bias=False) >> fn.tanh(), routing), doubled, path="")
    weights = net.init(KEY, X)
    kernels, ys = np.asarray(weights[0]["kernel"]).reshape(-1, 3, 3), [np.asarray(X)]
    for kernel in kernels:
        ys.append(np.tanh(ys[-1] @ kernel))
    dx = np.ones_like(X)
    for kernel, y in zip(kernels[::-1], ys[:0:-1], strict=True):
        dx = (dx * (1 - y**2)) @ (2 * kernel).T
    found = jax.jit(by_hand(net, fn.INFERENCE))(weights, X, np.ones_like(X))
    np.testing.assert_allclose(found[1], dx, atol=1e-5)
