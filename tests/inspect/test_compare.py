"""`compare`. Its times come from a clock that the tests control."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from funnet.inspect import compare
from support import centre, fan, stack

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)


@pytest.mark.slow
def test_every_layer_has_a_row_through_a_fan_and_a_scan():
    rows = fn.compare(fan(a=stack(fn.dense(6) >> fn.dropout(0.5), 3), b=fn.tanh()), X, rounds=1).rows
    assert [(row.path, row.name, row.calls) for row in rows] == [
        ("", "fan", 1),
        ("a", "stack", 1),
        ("a", "connect", 3),
        ("a/0", "dense", 3),
        ("a/1", "dropout", 3),
        ("b", "tanh", 1),
    ]
    assert max(row.relative_difference for row in rows) < 1e-5
    assert min(cost.seconds for row in rows for cost in (row.hand, row.automatic)) > 0


def test_a_wrong_gradient_shows_in_its_row_and_the_whole():
    doubled = fn.activation(jnp.sin, lambda x: 2 * jnp.cos(x))
    whole, dense, wrong = fn.compare(fn.dense(2) >> doubled, X, rounds=1).rows
    assert [row.relative_difference for row in (whole, dense, wrong)] == pytest.approx(
        [0.5, 0, 0.5], abs=1e-6
    )


@pytest.mark.slow
def test_autodiff_gets_the_plain_definition_and_weights_are_not_counted():
    _, pool, _, dense = fn.compare(fn.max_pool2d(2) >> fn.flatten() >> fn.dense(5), IMAGES, rounds=1).rows
    # By hand a pool keeps one byte an output. Autodiff of reduce_window keeps the input.
    assert (pool.hand.kept_bytes, pool.automatic.kept_bytes) == (2 * 4 * 4 * 3, IMAGES.nbytes)
    assert dense.hand.kept_bytes == dense.automatic.kept_bytes == 2 * 48 * 4


def test_the_table_says_where_autodiff_wins(monkeypatch):
    def forward(weights, x, mode):
        return 2 * x, x

    def backward(weights, x, dy):
        return 2 * dy + 0 * jnp.sort(x.T @ x).sum(), ()

    monkeypatch.setattr(compare, "_times", lambda passes, rounds: np.array([[0.002] * 3, [0.001] * 3]))
    result = fn.compare(fn.Layer(fn.identity().init, forward, backward, name="wasteful"), X)
    assert result.rows[0].autodiff_wins == ("time", "kept", "scratch")
    assert repr(result).splitlines()[1].split()[:6] == ["wasteful", "0", "2", "/", "1", "0.50×"]
    assert repr(result).splitlines()[1].endswith("time, kept, scratch")


def test_the_sides_are_timed_apart(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(compare.time, "perf_counter", lambda: next(clock))
    seconds = compare._times([lambda: None, lambda: next(clock)], rounds=3)
    assert seconds.tolist() == [[1, 1, 1], [2, 2, 2]]


def test_gradients_of_the_wrong_shape_are_refused():
    layer = fn.dense(2).replace(backward=lambda weights, x, dy: (x, {"kernel": dy, "bias": dy[0]}))
    with pytest.raises(fn.LayerError, match=r"grads/kernel has shape \(4, 2\) instead of \(6, 2\)"):
        fn.compare(layer, X)


def test_a_gradient_that_cancels_to_zero_is_no_large_difference():
    assert fn.compare(fn.dense(8) >> centre(), X, rounds=1).rows[0].relative_difference < 1e-5
