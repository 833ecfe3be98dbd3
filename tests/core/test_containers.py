"""Ported weights may come in other containers than `init` makes: a list, a `FrozenDict`, or `{}` for `()`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import freeze

import funnet as fn
from support import KEY, assert_same

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
NET = fn.dense(3) >> fn.tanh() >> fn.dense(4)
FORMS = {
    "a list": list,
    "an empty dict": lambda w: (w[0], {}, w[2]),
    "a FrozenDict": lambda w: (freeze(w[0]), (), freeze(w[2])),
}


@pytest.fixture(params=FORMS)
def weights(request):
    return FORMS[request.param](NET.init(KEY, X))


def loss(w):
    y = jnp.tanh(X @ w[0]["kernel"] + w[0]["bias"][None]) @ w[2]["kernel"] + w[2]["bias"][None]
    return ((y - X) ** 2).sum(-1).mean() / 2


@pytest.mark.slow
def test_train_keeps_them(weights):
    recipe = dict(loss=fn.sum_of_squares(), optimizer=optax.sgd(0.5), batch_size=6, epochs=1, key=KEY)
    expected = jax.tree.map(lambda w, grad: w - 0.5 * grad, weights, jax.grad(loss)(weights))
    assert_same(fn.train(NET, weights, (X, X), **recipe).weights, expected, 1e-5)


def test_as_function_takes_them(weights):
    found = jax.grad(lambda w: ((fn.as_function(NET)(w, X) - X) ** 2).sum(-1).mean() / 2)(weights)
    assert_same(found, jax.grad(loss)(weights), 1e-5)


@pytest.mark.slow
def test_the_reports_take_them(weights):
    fn.check(NET, X, weights=weights).assert_ok()
    assert fn.compare(NET, X, weights=weights, rounds=1).rows[0].relative_difference < 1e-5
    assert_same(fn.probe(NET, weights, X, X)[""].y, NET(weights, X), 1e-6)
