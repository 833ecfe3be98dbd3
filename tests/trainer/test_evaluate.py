"""`predict`, `accuracy` and `mean_loss`."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from support import KEY

SAME = fn.identity()
LABELS = np.arange(10) % 3
SCORES = np.eye(3, dtype=np.float32)[[*LABELS[:8], 0, 1]]  # Only the last two are wrong.
SQUARES = fn.sum_of_squares()


@pytest.mark.parametrize(
    "target", [LABELS, np.eye(3)[LABELS], np.eye(3, dtype=int)[LABELS], np.eye(3)[LABELS] / 2 + 0.1]
)
@pytest.mark.parametrize("batch_size", [1, 4, 256])
def test_the_short_last_batch_counts(target, batch_size):
    assert fn.accuracy(SAME, (), (SCORES, target), batch_size=batch_size) == 0.8


def test_uneven_batches_weigh_by_their_examples():
    batches = [(SCORES[a:b], LABELS[a:b]) for a, b in [(0, 7), (7, 7), (7, 10)]]
    assert fn.accuracy(SAME, (), iter(batches), batch_size=4) == 0.8
    assert fn.mean_loss(SAME, (), iter(batches), loss=SQUARES, batch_size=4) == 0.2


@pytest.mark.parametrize("logit_shape", [(4,), (4, 1)])
@pytest.mark.parametrize(
    "target", [np.array([0, 1, 1, 1]), np.array([[0.1], [0.9], [1], [0.6]]), np.arange(4) > 0]
)
def test_a_single_logit_is_thresholded_at_zero(logit_shape, target):
    assert fn.accuracy(SAME, (), (np.reshape([-0.1, 0.1, 0.4, -2], logit_shape), target)) == 0.75


def test_nan_is_never_right():
    assert fn.accuracy(SAME, (), (np.full((2, 3), np.nan), np.zeros(2, int))) == 0
    assert fn.accuracy(SAME, (), (np.full((2, 1), np.nan), np.zeros(2, int))) == 0


def test_predict_infers_every_example_of_any_pytree():
    x = {"a": np.arange(10.0, dtype=np.float32), "b": (SCORES, LABELS.astype(np.int32))}
    np.testing.assert_equal(fn.predict(SAME, (), x, batch_size=4), x)
    np.testing.assert_array_equal(fn.predict(fn.dropout(0.5), (), jnp.asarray(SCORES)), SCORES)


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda net, weights, data: fn.predict(net, weights, data[0]),
        fn.accuracy,
        lambda *args: fn.mean_loss(*args, loss=SQUARES),
    ],
)
def test_memory_is_bounded(evaluate):
    sizes = set()
    net = SAME.replace(forward=lambda w, x, mode: sizes.add(len(x)) or (x[:, :2], ()))
    x = np.broadcast_to(np.float32(1), (50_000, 2_000))  # 400 MB if it were ever copied whole.
    tracemalloc.start()
    evaluate(net, (), (x, np.zeros(len(x), int)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sizes == {256, 50_000 % 256}
    assert peak < 20e6


@pytest.mark.parametrize("evaluate", [fn.accuracy, lambda *args: fn.mean_loss(*args, loss=SQUARES)])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((SCORES, LABELS[:9]), "unequal numbers"),
        ((SCORES[:0], LABELS[:0]), "empty"),
        (iter([]), "empty"),
        ((SCORES, LABELS + 1), "label 3 is out of range"),
        ((SCORES, LABELS - 1), "label -1 is out of range"),
        ((SCORES, LABELS + 2**32), "does not fit"),
        ((SCORES, LABELS * 1.0), "integer labels"),
    ],
)
def test_bad_data(evaluate, data, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        evaluate(SAME, (), data)


def test_bad_input_to_predict():
    with pytest.raises(ValueError, match="empty"):
        fn.predict(SAME, (), SCORES[:0])
    with pytest.raises(ValueError, match="keep the batch axis"):
        fn.predict(SAME.replace(forward=lambda w, x, mode: (x.T, ())), (), SCORES)
    with pytest.raises(ValueError, match=re.escape("(3, 2) instead of (3, 5)")):
        fn.predict(fn.dense(5), fn.dense(2).init(KEY, SCORES), SCORES)


def test_weights_without_values_are_refused():
    net = fn.dense(2)
    with pytest.raises(TypeError, match="not only shapes"):
        fn.predict(net, jax.eval_shape(net.init, KEY, SCORES), SCORES)
    with pytest.raises(TypeError, match="weights cannot be traced"):
        jax.jit(lambda weights: fn.predict(net, weights, SCORES))(net.init(KEY, SCORES))
    with pytest.raises(TypeError, match="weights cannot be traced"):
        jax.grad(lambda weights: fn.mean_loss(net, weights, (SCORES, SCORES[:, :2]), SQUARES))(
            net.init(KEY, SCORES)
        )


def test_accuracy_is_not_for_regression():
    with pytest.raises(ValueError, match="outside 0 to 1"):
        fn.accuracy(SAME, (), (SCORES, 5 * SCORES))


@pytest.mark.parametrize("row", [[1, 1, 0], [0, 0, 0]])
def test_accuracy_is_not_for_several_labels(row):
    with pytest.raises(ValueError, match="multi-label"):
        fn.accuracy(SAME, (), (SCORES[:2], np.array([[1, 0, 0], row])))


def test_an_even_mixture_stands_for_its_first_class():
    assert fn.accuracy(SAME, (), (SCORES[:2], np.array([[0.5, 0.5, 0]] * 2))) == 0.5


def test_either_byte_order_is_read():
    np.testing.assert_array_equal(fn.predict(SAME, (), SCORES.astype(">f4")), SCORES)


@pytest.mark.parametrize("ignore", [-100, 255, 2])
def test_an_ignored_label_is_not_counted(ignore):
    labels = np.where(LABELS == 2, ignore, LABELS)  # Of the seven that are left, the last is wrong.
    scores = np.where(labels[:, None] == ignore, np.nan, SCORES)
    assert fn.accuracy(SAME, (), (scores, labels), batch_size=1, ignore=ignore) == 6 / 7
    assert (
        fn.accuracy(SAME, (), (scores.reshape(1, 2, 5, 3), labels.reshape(1, 2, 5)), ignore=ignore) == 6 / 7
    )
    steps = fn.Padded(labels.reshape(2, 5), np.arange(10).reshape(2, 5) > 0)
    assert fn.accuracy(SAME, (), (scores.reshape(2, 5, 3), steps), ignore=ignore) == 5 / 6


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_a_single_logit_s_label_can_be_ignored(shape):
    data = np.array([1.0, -1, 1, 1]), np.reshape([1, 0, 0, -1], shape)
    assert fn.accuracy(SAME, (), data, ignore=-1) == 2 / 3


@pytest.mark.parametrize(
    ("target", "cause"),
    [(0 * LABELS, "every label is 0"), (LABELS - 1, "-1 is out of range"), (SCORES, "needs integer labels")],
)
def test_ignore_hides_no_fault(target, cause):
    with pytest.raises(ValueError, match=cause):
        fn.accuracy(SAME, (), (SCORES, target), ignore=0)
