"""State, and how its next values travel from the cache to the weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from support import KEY, assert_identical, counter, fan, stack

X = jnp.ones((5, 3))
ONE, TWO, THREE = (jnp.full(2, value, jnp.float32) for value in (1, 2, 3))


class Pair(NamedTuple):
    mean: object
    gain: object


def test_state_is_matched_by_path_not_by_order():
    weights = {"a": fn.State(ONE), "b": fn.State(ONE), "kernel": ONE}
    cache = {"0": fn.State(ONE), "b": fn.State(THREE), "a": TWO, "kernel": THREE}
    assert_identical(
        fn.update_state(weights, cache), {"a": fn.State(TWO), "b": fn.State(THREE), "kernel": ONE}
    )


def test_state_is_found_in_any_container():
    new = fn.update_state([Pair(fn.State(ONE), ONE)], (Pair(fn.State(TWO), None),))
    assert_identical(new, [Pair(fn.State(TWO), ONE)])


def test_state_passes_through_combinators_under_jit():
    net = fn.dense(3) >> fan(a=counter() >> fn.relu(), b=stack(counter(), 2))
    weights = net.init(KEY, X)
    new = jax.jit(lambda w: fn.update_state(w, net.forward(w, X, fn.training(KEY))[1]))(weights)
    assert new[1]["a"][0]["seen"].value == 5
    assert new[1]["b"]["seen"].value.tolist() == [5, 5]
    assert_identical(new[0], weights[0])


def test_kept_offers_next_values_from_a_cache_of_another_layout():
    weights = ({"mean": fn.State(ONE), "gain": ONE}, ())
    offers = fn.next_state(weights, ({"mean": fn.State(TWO), "gain": THREE}, X))
    assert_identical(offers, ({"mean": fn.State(TWO), "gain": None}, ()))
    new = fn.update_state({"part": weights}, {"part": fn.Kept(offers, X)})
    assert_identical(new, {"part": ({"mean": fn.State(TWO), "gain": ONE}, ())})


@pytest.mark.parametrize(
    "cache", [(X,), ({"other": fn.State(ONE)},), (), (fn.Kept((), {"mean": fn.State(ONE)}),)]
)
def test_a_missing_next_value_is_an_error(cache):
    with pytest.raises(ValueError, match="no next value for the state 0/mean"):
        fn.update_state(({"mean": fn.State(ONE)},), cache)


def test_a_misshapen_next_value_is_an_error():
    with pytest.raises(ValueError, match=r"mean has shape \(2,\).*\(5, 3\)"):
        fn.update_state({"mean": fn.State(ONE)}, {"mean": fn.State(X)})


def test_training_writes_offers_over_weight_decay():
    inner = fn.dense(3)

    def forward(weights, x, mode):
        y, cache = inner.forward(weights, x, mode)
        return y, fn.Kept(weights, cache)

    held = inner.replace(forward=forward, backward=lambda w, cache, dy: inner.backward(w, cache.rest, dy))
    net = held >> counter() >> fn.dense(3)
    weights = net.init(KEY, X)
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    run = fn.train(
        net, weights, (X, X), loss=fn.sum_of_squares(), optimizer=optimizer, batch_size=2, epochs=3, key=KEY
    )
    assert_identical(run.weights[0], weights[0])
    assert run.weights[1]["seen"].value == 15
    assert not np.array_equal(run.weights[2]["kernel"], weights[2]["kernel"])
