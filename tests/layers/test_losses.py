"""Losses at extreme values, and on targets that do not fit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import QUARTIC
from support import KEY, assert_same, by_hand

LOSSES = [
    fn.softmax_cross_entropy(),
    fn.sigmoid_cross_entropy(),
    fn.categorical_cross_entropy(),
    fn.sum_of_squares(),
    fn.softmax_cross_entropy(smoothing=0.1, class_weights=[1, 0, 2], ignore=-100),
    fn.absolute_error(),
    fn.huber(),
    fn.loss(lambda y, t: (y - t) ** 4),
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


@pytest.mark.parametrize("classes", [3, 1024])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_nan_under_an_ignored_label_spoils_nothing(classes, smoothing):
    loss = fn.softmax_cross_entropy(smoothing=smoothing, ignore=255)
    logits, labels = np.zeros((2, 2, classes), np.float32), np.array([[255, 1], [255, 255]], np.uint8)
    logits[labels == 255] = np.nan
    expected = np.zeros_like(logits)
    expected[0, 1] = (1 - smoothing) * (1 / classes - np.eye(classes)[1])
    for layer in loss, fn.automatic(loss):
        losses, (dz, _), _ = jax.jit(by_hand(layer, fn.INFERENCE))((), (logits, labels), np.ones(2))
        np.testing.assert_allclose(losses, [np.log(classes), 0], rtol=1e-6)
        np.testing.assert_allclose(dz, expected, atol=1e-6)


def test_an_ignored_label_does_not_wrap_around_in_bytes():
    loss = fn.softmax_cross_entropy(ignore=-1)
    assert loss((), (jnp.zeros((1, 256)), np.array([255], np.uint8))) == pytest.approx(np.log(256))


def test_class_weights_are_copied_and_may_be_traced():
    def losses(class_weights):
        return fn.softmax_cross_entropy(class_weights=class_weights)((), (THIRDS, jnp.array([0, 2])))

    given = np.array([1.0, 2, 3])
    loss, traced = fn.softmax_cross_entropy(class_weights=given), jax.jit(losses)(given.copy())
    given[:] = 0
    for found in traced, loss((), (THIRDS, jnp.array([0, 2]))):
        np.testing.assert_allclose(found, np.log(3) * np.array([1, 3]), rtol=1e-6)


def test_huber_and_absolute_error_by_hand():
    y, t = [[0.5], [-3.0], [0.0], [1e30]], [0.0, 0, 0, 0]
    assert passes(fn.huber(2), y, t) == (pytest.approx([0.125, 4, 0, 2e30]), [[0.5], [-2], [0], [2]])
    assert passes(fn.absolute_error(), y, t) == (pytest.approx([0.5, 3, 0, 1e30]), [[1], [-1], [0], [1]])


STEPS = fn.Padded(jnp.ones((2, 3, 1)), jnp.array([[True, True, False]] * 2))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: fn.softmax_cross_entropy(smoothing=1.5), "smoothing must be from 0 to 1"),
        (lambda: fn.softmax_cross_entropy(ignore=[0, 1]), "ignore must be one whole number"),
        (lambda: fn.softmax_cross_entropy(class_weights={0: 1, 1: 2}), "one number for each class"),
        (lambda: fn.softmax_cross_entropy(class_weights=[1, np.inf]), "must be finite, and 0 or more"),
        (lambda: fn.softmax_cross_entropy(class_weights=[1, -1]), "must be finite, and 0 or more"),
        (
            lambda: fn.softmax_cross_entropy(class_weights=[1])((), (THIRDS, THIRDS)),
            "has 1 weights, but the prediction has 3 classes",
        ),
        (lambda: fn.softmax_cross_entropy(ignore=0)((), (THIRDS, THIRDS)), "ignore=0 needs integer labels"),
        (lambda: fn.huber(0), "delta must be more than 0"),
        (lambda: fn.loss("mse"), "a function of (prediction, target), or a layer"),
        (lambda: fn.loss(lambda y, t: jnp.mean(y - t))((), (THIRDS, THIRDS)), "keep the first axes (2,)"),
        (lambda: fn.loss(lambda y, t: y > t)((), (THIRDS, THIRDS)), "must give floats"),
        (lambda: fn.loss(lambda y, t: y.sum((1, 2)))((), (STEPS, STEPS)), "keep the first axes (2, 3)"),
        (lambda: fn.loss(fn.add() >> fn.dense(3))((), (THIRDS, THIRDS)), "a loss cannot have weights"),
    ],
)
def test_a_bad_option_is_named(use, cause):
    with pytest.raises((ValueError, TypeError), match=re.escape(cause)):
        use()


def test_a_formula_that_is_nan_on_padding_spoils_nothing():
    poisson = fn.loss(lambda y, t: y - t * jnp.log(y))
    found = fn.backprop(fn.identity(), poisson)((), STEPS, jnp.full((2, 3), 3), fn.INFERENCE)
    assert (found.loss, found.dx.values[..., 0].tolist()) == (2, [[-1, -1, 0]] * 2)


@pytest.mark.slow
def test_the_layer_in_a_loss_keeps_its_own_backward_and_takes_the_blame():
    loss = fn.loss(fn.add() >> fn.activation(jnp.sin, jnp.ones_like, name="wrong"))
    assert passes(loss, [[1.0], [2]], [3.0, 4])[1] == [[1], [1]]
    assert {(fault.path, fault.name) for fault in fn.check(loss, (THIRDS, THIRDS)).faults} == {("1", "wrong")}


@pytest.mark.slow
def test_statistics_refuse_a_formula_that_mixes_examples():
    loss = fn.loss(lambda y, t: (y - y.mean(0, keepdims=True) - t) ** 2)
    with pytest.raises(fn.LayerError, match="across the examples"):
        fn.statistics(fn.dense(3), loss)(fn.dense(3).init(KEY, THIRDS), THIRDS, THIRDS, fn.INFERENCE)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [*LOSSES[4:], QUARTIC[0]], ids=repr)
def test_a_loss_works_with_check_statistics_native_and_train(loss):
    rng, net = np.random.default_rng(0), fn.dense(8) >> fn.tanh() >> fn.dense(3)
    x = fn.Padded(rng.normal(size=(6, 4, 5)).astype(np.float32), rng.random((6, 4)) < 0.7)
    labels, weights = rng.integers(0, 3, (6, 4)), net.init(KEY, x)
    labels[::2, 0] = loss.settings.get("ignore", 0)
    fn.check(loss, (net(weights, x), labels)).assert_ok()

    each = jax.jit(fn.backprop(net, loss, per_example=True))(weights, x, labels, fn.INFERENCE).grads
    norms = np.sqrt(sum(np.square(g).reshape(6, -1).sum(1) for g in jax.tree.leaves(each)))
    found = jax.jit(fn.statistics(fn.native(net), fn.native(loss)))(weights, x, labels, fn.INFERENCE)
    np.testing.assert_allclose(found.norms, norms, rtol=1e-5)

    recipe = dict(loss=loss, optimizer=optax.sgd(0.01), batch_size=6, epochs=1, key=KEY)
    stepped = jax.tree.map(lambda w, g: w - 0.01 * g.mean(0), weights, each)
    assert_same(fn.train(net, weights, (x, labels), **recipe).weights, stepped, 1e-5)


def test_a_loss_that_sums_the_wrong_axis_is_refused_even_where_the_sizes_are_equal():
    square, steps = (
        np.ones((3, 3), "float32"),
        fn.Padded(np.ones((3, 3, 3), "float32"), np.eye(3, dtype=bool)),
    )
    for axis, y in (0, square), (1, steps):
        with pytest.raises(fn.LayerError, match="keep the first axes"):
            fn.loss(lambda y, t, axis=axis: (y * t).sum(axis))((), (y, y))
        assert fn.loss(lambda y, t: (y * t).sum(-1))((), (y, y)).tolist() == [3, 3, 3]
