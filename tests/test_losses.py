"""Losses at extreme values, and on targets that do not fit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from support import KEY, by_hand

LOSSES = [
    fn.softmax_cross_entropy(),
    fn.sigmoid_cross_entropy(),
    fn.categorical_cross_entropy(),
    fn.sum_of_squares(),
]
THIRDS = jnp.full((2, 3), 1 / 3)


def passes(loss, prediction, target):
    losses, cache = loss.forward((), (jnp.asarray(prediction), jnp.asarray(target)), fn.INFERENCE)
    (dprediction, dtarget), _ = loss.backward((), cache, jnp.ones_like(losses))
    assert dtarget is None or np.isfinite(dtarget).all()
    return losses.tolist(), dprediction.tolist()


@pytest.mark.parametrize("target", [[0, 1], [[1.0, 0], [0, 1]]])
def test_softmax_cross_entropy_at_extreme_logits(target):
    logits = [[1e4, -1e4], [1e4, -1e4]]
    assert passes(fn.softmax_cross_entropy(), logits, target) == ([0, 2e4], [[0, 0], [1, -1]])


def test_a_masked_class_costs_nothing():
    losses, dz = passes(fn.softmax_cross_entropy(), [[0, -np.inf, 0]], [[1.0, 0, 0]])
    assert (losses, dz) == (pytest.approx([np.log(2)]), [[-0.5, 0, 0.5]])


def test_sigmoid_cross_entropy_at_extreme_logits():
    result = passes(fn.sigmoid_cross_entropy(), [1e4, 1e4, -1e4, -1e4], [1.0, 0, 1, 0])
    assert result == ([0, 1e4, 1e4, 0], [0, 1, -1, 0])


def test_categorical_cross_entropy_at_zero_and_one():
    losses, dp = passes(fn.categorical_cross_entropy(), [[1.0, 0], [1, 0]], [0, 1])
    assert (losses, dp) == (pytest.approx([0, 30 * np.log(10)]), [[-1, 0], [0, 0]])


def test_softmax_then_categorical_equals_the_fused_loss():
    logits, labels = jnp.array([[1.0, 2, 3], [30, 0, -20]]), jnp.array([0, 2])
    apart = fn.backprop(fn.softmax(), fn.categorical_cross_entropy())((), logits, labels, fn.INFERENCE)
    p = np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum(1, keepdims=True)
    np.testing.assert_allclose(apart.dx, (p - np.eye(3)[[0, 2]]) / 2, atol=1e-6)
    assert apart.loss == pytest.approx(-np.log(p[[0, 1], [0, 2]]).mean())


def test_a_column_against_a_vector_does_not_broadcast():
    assert passes(fn.sum_of_squares(), [[1.0], [2], [3]], [1.0, 0, 0]) == ([0, 2, 4.5], [[0], [2], [3]])


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_refused_or_nan_and_never_wraps(loss, label):
    labels = jnp.array([0, label])
    with pytest.raises(ValueError, match=f"label {label} is out of range: with 3 classes"):
        loss((), (THIRDS, labels))
    assert np.isnan(jax.jit(loss)((), (THIRDS, labels))).tolist() == [False, True]
    assert np.isnan(jax.jit(fn.backprop(fn.identity(), loss))((), THIRDS, labels, fn.INFERENCE).dx[1]).all()


def test_binary_labels_are_zero_or_one():
    with pytest.raises(ValueError, match="label -1 is out of range: with 2 classes"):
        fn.sigmoid_cross_entropy()((), (jnp.zeros((2, 1)), np.array([1, -1])))


def test_byte_labels_reach_past_their_dtype():
    logits = jnp.zeros((1, 300)).at[0, 255].set(50)
    assert jax.jit(fn.softmax_cross_entropy())((), (logits, np.array([255], np.uint8))).tolist() == [0]


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
@pytest.mark.parametrize("target", [np.zeros(2), np.zeros(3, int), np.zeros((2, 1), int), np.zeros((1, 3))])
def test_a_target_of_another_shape(loss, target):
    with pytest.raises(ValueError, match=re.escape("shape (2, 3), or be integer labels of shape (2,)")):
        loss((), (THIRDS, target))


def test_one_class_points_to_the_sigmoid():
    with pytest.raises(ValueError, match="use sigmoid_cross_entropy"):
        fn.softmax_cross_entropy()((), (jnp.zeros((2, 1)), jnp.ones((2, 1))))


def test_a_loss_composes_like_any_layer():
    loss = fn.sum_of_squares() >> fn.activation(jnp.sqrt, lambda x: 0.5 / jnp.sqrt(x))
    found = fn.backprop(fn.identity(), loss)((), jnp.array([[2.0, 2]]), jnp.zeros((1, 2)), fn.training(KEY))
    assert (found.loss, found.dx.tolist()) == (2, [[0.5, 0.5]])


def test_a_loss_gives_one_value_an_example():
    loss = fn.sum_of_squares().replace(forward=lambda w, x, mode: (x[0].sum(), ()))
    with pytest.raises(ValueError, match="one value an example"):
        fn.backprop(fn.identity(), loss)((), THIRDS, THIRDS, fn.INFERENCE)


def test_many_classes_keep_the_rules_for_extremes_and_bad_labels():
    logits = np.zeros((4, 2000), np.float32)
    logits[0, :2], logits[1, 2:] = (1e4, -1e4), -np.inf
    found = jax.jit(by_hand(fn.softmax_cross_entropy(), fn.INFERENCE))
    losses, (dz, _), _ = jax.device_get(found((), (logits, np.array([1, 0, 2000, -1])), np.ones(4)))
    np.testing.assert_allclose(losses, [2e4, np.log(2), np.nan, np.nan], rtol=1e-6)
    assert dz[:2, :3].tolist() == [[1, -1, 0], [-0.5, 0.5, 0]] and np.isnan(dz[2:]).all()
