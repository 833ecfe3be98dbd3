"""`Padded` through whole networks, training and the reports. Each layer's own rows are in the table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import normal
from support import KEY, MODES, arguments, assert_identical, assert_same
from table_padded import MASK, padded

LOSS = fn.softmax_cross_entropy()
X = padded(normal, 4)(np.random.default_rng(0))
TAGGER = fn.connect(
    fn.embedding(7, 4, float) >> fn.position_embedding(5),
    fn.repeat(fn.residual(fn.layer_norm() >> fn.attention(2, causal=True)), 2),
    fn.residual(fn.conv1d(4, 3, padding=(2, 0)) >> fn.gelu()),
    fn.bidirectional(fn.lstm(2)) >> fn.dense(3),
)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_batch_gives_what_its_sequences_give_alone():
    net = TAGGER >> fn.max_pool1d(2, 1) >> fn.global_avg_pool()
    weights, x, _ = arguments(net, padded(normal, classes=7))
    labels, run = np.arange(5) % 3, jax.jit(fn.backprop(net, LOSS))
    together = run(weights, x, labels, MODES["training"])
    alone = [run(weights, x.values[n, MASK[n]][None], labels[n, None], MODES["training"]) for n in range(4)]
    assert_same(together.output[:4], jnp.concatenate([one.output for one in alone]))
    assert_same(together.grads, jax.tree.map(lambda *each: sum(each) / 5, *(one.grads for one in alone)))
    assert not together.output[4].any()


def test_batch_statistics_leave_padding_out():
    norm = fn.batch_norm(momentum=0)
    weights = fn.update_state(first := norm.init(KEY, X), norm.forward(first, X, MODES["training"])[1])
    np.testing.assert_allclose(weights["mean"].value, X.values[MASK].mean(0), 1e-5)
    np.testing.assert_allclose(weights["var"].value, X.values[MASK].var(0), 1e-5)


def test_dropout_keeps_the_padding_at_zero():
    y, cache = fn.dropout(0.5).forward((), X, MODES["training"])
    dx, _ = fn.dropout(0.5).backward((), cache, fn.Padded(X.values, None))
    assert_identical(dx.values, y.values)
    assert not y.values[~MASK].any() and 0 < np.count_nonzero(y.values) < X.values[MASK].size


@pytest.mark.slow
def test_training_and_evaluation_count_real_steps_only():
    rng = np.random.default_rng(0)
    sentences = [rng.integers(0, 7, n) for n in rng.integers(1, 6, 90)]
    x = fn.Padded.stack(sentences)
    tags = np.where(x.mask, x.values % 3, -100)
    recipe = dict(loss=LOSS, optimizer=optax.adam(0.03), batch_size=16, epochs=12, key=KEY)
    net = fn.embedding(7, 4) >> fn.gru(8) >> fn.dense(3)
    weights = fn.train(net, net.init(KEY, x), (x, tags), **recipe).weights
    assert fn.accuracy(net, weights, (x, tags)) == 1
    tags[:, 0] = (tags[:, 0] + 1) % 3
    assert fn.accuracy(net, weights, (x, fn.Padded(tags, x.mask))) == pytest.approx(1 - 90 / x.mask.sum())
    logits = fn.predict(net, weights, x, batch_size=32)
    expected = optax.softmax_cross_entropy_with_integer_labels(logits.values[x.mask], tags[x.mask]).sum() / 90
    assert fn.mean_loss(net, weights, (x, tags), LOSS) == pytest.approx(float(expected), rel=1e-5)
    tags[-1, 0] = 3
    for target in tags, fn.Padded(tags, x.mask):
        with pytest.raises(fn.LayerError, match="label 3 is out of range"):
            fn.train(net, weights, (x, target), **recipe)


def test_a_loss_counts_the_steps_that_are_real_on_both_sides():
    y, t = fn.Padded(np.ones((1, 3, 1)), np.array([[1, 1, 0]], bool)), np.array([[3.0, 5.0, 7.0]])
    assert fn.sum_of_squares()((), (y, fn.Padded(t, np.array([[0, 1, 1]], bool)))).tolist() == [8]


@pytest.mark.slow
def test_the_reports_take_nan_in_the_padding():
    net = fn.dense(4) >> fn.batch_norm() >> fn.relu() >> fn.gru(2) >> fn.last_step()
    assert fn.check(net, X).ok
    found = fn.probe(net, net.init(KEY, X), X, jnp.ones((5, 2)))
    assert found.first_nan is None and "NaN" not in repr(found)
    assert fn.summary(net, X).rows[1].output.mask.shape == (5, 5)
    assert " padded float32(5, 5, 4) " in repr(found)


def test_stack_pads_at_the_end():
    stacked = fn.Padded.stack([np.ones((2, 1), np.float32), [], np.full((1, 1), 2, np.float32)], length=3)
    assert stacked.values.dtype == np.float32
    assert stacked.values[..., 0].tolist() == [[1, 1, 0], [0, 0, 0], [2, 0, 0]]
    assert (stacked.mask == (stacked.values[..., 0] > 0)).all()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (([[], []],), "no step to stack"),
        (([[1, 2, 3]], 2), "sequence 0 has 3 steps, more than length=2"),
        (([[1], ["a"]],), "sequence 1 must be numbers"),
        (([np.ones((1, 2)), np.ones((1, 3))],), r"sequence 1 has shape \(3,\)"),
    ],
)
def test_stack_names_what_it_cannot_stack(args, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fn.Padded.stack(*args)


@pytest.mark.parametrize(
    ("layer", "x", "words"),
    [
        (fn.conv1d(2, 3, 2, "same"), X, "'same' with a stride"),
        (fn.max_pool1d(2, padding="same"), X, "'same' with a stride"),
        (fn.flatten(), X, "cannot take Padded sequences; put last_step"),
        (fn.max_pool2d(1), fn.Padded(X.values[..., None], MASK), "cannot take Padded"),
        (fn.lstm(2), fn.Padded(X.values, MASK.sum(1)), "mask must be booleans of shape"),
        (fn.lstm(2), fn.Padded(X.values, MASK[:, 0]), "mask must be booleans of shape"),
        (fn.relu(), fn.Padded(X.values, MASK[:, :4]), "mask must be booleans of shape"),
        (fn.dense(2), fn.Padded(X.values[..., 0], MASK), "need an axis of features"),
        (LOSS, (X, np.zeros(5, int)), "for one target a sequence, end the network with last_step"),
    ],
)
def test_what_would_leak_is_refused(layer, x, words):
    with pytest.raises(fn.LayerError, match=words):
        fn.connect(layer).init(KEY, x)


def test_a_bare_gradient_is_refused():
    _, cache = fn.tanh().forward((), X, fn.INFERENCE)
    with pytest.raises(fn.LayerError, match=r"dy must be Padded\(d, None\)"):
        fn.tanh().backward((), cache, X.values)


def unit_state(x, read):
    h = read(np.log(x[0])) + x[1]
    return (h := h / np.sqrt((h * h).sum(axis=-1, keepdims=True))), h


@pytest.mark.slow
def test_a_cell_that_is_singular_at_zero_never_meets_the_padding():
    net = fn.recurrence(fn.wire(unit_state, read=fn.dense(2)), 2) >> fn.last_step()
    values = np.array([[0, 0, 2, 3, 0], [0, 0, 0, 0, 0]], np.float32)[..., None]
    mask = values[..., 0] > 0
    weights, target = net.init(KEY, values), np.ones((2, 2), np.float32)
    alone = fn.backprop(net, fn.sum_of_squares())(weights, values[:1, 2:4], target[:1], fn.INFERENCE).grads
    for twin in net, fn.automatic(net):
        found = fn.backprop(twin, fn.sum_of_squares())(weights, fn.Padded(values, mask), target, fn.INFERENCE)
        assert_same(jax.tree.map(lambda grad: 2 * grad, found.grads), alone, 1e-6)
    empty = fn.backprop(net, fn.sum_of_squares())(
        weights, fn.Padded(values, mask & False), target, fn.INFERENCE
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves((empty.grads, empty.dx)))


@pytest.mark.slow
def test_a_cell_may_embed_and_reshape_its_own_step():
    read = fn.embedding(7, 4) >> fn.batch_norm() >> fn.reshape((2, 2)) >> fn.dense(1) >> fn.flatten()
    net = fn.recurrence(
        fn.parallel(read, fn.tanh()) >> fn.add() >> fn.branch(fn.identity(), fn.identity()), 2
    )
    ids = fn.Padded.stack([[3, 4, 5], [6], [1, 2]])
    weights = net.init(KEY, ids)
    assert_same(net(weights, ids).values[2:, :2], net(weights, ids.values[2:, :2]), 1e-6)
    assert fn.check(net, ids).ok
    assert fn.last_step()((), ids).tolist() == [5, 6, 2]


def test_a_rule_for_padding_keeps_the_plain_definition_and_the_exact_flag():
    doubled = fn.Layer(
        lambda key, x: (),
        lambda weights, x, mode: (x + x, ()),
        lambda weights, cache, dy: (dy, ()),
        plain=lambda weights, x, mode: 2 * x + 1,
        exact=False,
    )
    layer = fn.validation.stepwise(doubled)
    assert not layer.exact
    expected = np.where(MASK[..., None], 2 * X.values + 1, 0)
    np.testing.assert_allclose(layer.plain((), X, fn.INFERENCE).values, expected, atol=1e-6)
