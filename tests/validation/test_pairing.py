"""A network, a loss, a score and targets that do not suit each other: the result is right, or refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import funnet as fn
from support import KEY

SAME = fn.identity()
Z = np.array([[-2.0], [-0.5], [0.5], [3.0]], np.float32)
LOGITS, LABELS = np.hstack([Z, -Z]), np.array([1, 0, 0, 0])


def trained(net, loss, data, **options):
    x = data[0] if isinstance(data, tuple) else data[0][0]
    recipe = dict(optimizer=optax.sgd(0.0), batch_size=4, epochs=1, key=KEY)
    return fn.train(net, net.init(KEY, x), data, loss=loss, **recipe | options).history[-1]


def by(function, **options):
    return lambda net, loss, data: (
        function(net, loss, **options)(net.init(KEY, data[0]), *data, fn.INFERENCE).loss
    )


def by_mean_loss(net, loss, data):
    return fn.mean_loss(net, net.init(KEY, data[0]), data, loss)


@pytest.fixture(
    params=[
        pytest.param(by(fn.backprop), id="backprop"),
        pytest.param(by_mean_loss, id="mean_loss"),
        pytest.param(by(fn.statistics), id="statistics", marks=pytest.mark.slow),
        pytest.param(lambda *args: trained(*args).loss, id="train", marks=pytest.mark.slow),
    ]
)
def loss_of(request):
    with jax.numpy_rank_promotion("allow"):
        yield request.param


def squares(pair):
    return ((pair[0] - pair[1]) ** 2).sum(-1)


WRITTEN_OUT = fn.Layer(
    lambda key, x: (),
    lambda weights, pair, mode: (squares(pair), pair),
    lambda weights, pair, dy: ((jnp.zeros_like(pair[0]), None), ()),
)


@pytest.mark.parametrize("loss", [fn.lift(squares), fn.wire(squares), WRITTEN_OUT], ids=repr)
@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4,), (4, 1)), ((4, 4), (4,)), ((4, 4, 1), (4, 4))])
def test_a_loss_that_broadcasts_over_the_batch_is_refused(loss, shapes, loss_of):
    with pytest.raises(fn.LayerError, match="compares each example with the others' targets"):
        loss_of(SAME, loss, tuple(np.ones(shape, np.float32) for shape in shapes))


def test_one_head_that_broadcasts_is_refused(loss_of):
    def both(pair):
        (logits, y), (labels, t) = pair
        return fn.softmax_cross_entropy()((), (logits, labels)) + squares((y, t))

    with pytest.raises(fn.LayerError, match="broadcasts"):
        loss_of(SAME, fn.lift(both), ((LOGITS, Z), (LABELS, Z[:, 0])))


@pytest.mark.parametrize(
    ("loss", "data", "expected"),
    [
        (fn.lift(lambda p: (p[0][:, 0] - p[1]) ** 2), (Z, Z[:, 0] + 2), 4),
        (fn.loss(lambda y, t: squares((y, t))), (Z, Z[:, 0] + 2), 4),
        (fn.lift(lambda p: jnp.take_along_axis(p[0], p[1][:, None], 1)[:, 0]), (np.eye(4), LABELS), 0),
        (
            fn.lift(lambda p: (p[0] * jax.nn.one_hot(p[1], 4) * np.arange(4)).sum(1)),
            (np.ones((4, 4)), LABELS),
            0.25,
        ),
    ],
)
def test_a_loss_that_lines_up_the_shapes_itself_is_left_alone(loss, data, expected, loss_of):
    assert loss_of(SAME, loss, data) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "target", "expected"),
    [
        (lambda p: (abs(p[0] - p[0].T) * (p[1][:, None] > p[1][None])).sum(1), LABELS, (1.5 + 2.5 + 5) / 4),
        (lambda p: (p[0][:, 0] - p[1]) * np.arange(4), np.zeros(4), (-0.5 + 1 + 9) / 4),
        (lambda p: (p[0] - p[1][None]).sum(1), np.ones(2), 2 * (0.25 - 1)),
    ],
    ids=["pairs on purpose", "a constant for each example", "one target for all"],
)
def test_an_unusual_loss_is_left_alone(function, target, expected):
    assert by(fn.backprop)(SAME, fn.lift(function), (Z, target)) == pytest.approx(expected)


SIGMOIDS = {
    "plain": fn.sigmoid(),
    "nested": fn.connect(head=fn.frozen(fn.recompute(SAME >> fn.sigmoid()))),
    "reshaped": fn.sigmoid() >> fn.reshape((1, -1)) >> fn.flatten(),
    "lifted": fn.lift(jax.nn.sigmoid),
    "wired": fn.wire(lambda x: fn.graph.sigmoid(x)),
    "written out": fn.lift(lambda x: 1 / (1 + jnp.exp(-x))),
    "from tanh": fn.lift(lambda x: (jnp.tanh(x) + 1) / 2),
    "hard": fn.lift(jax.nn.hard_sigmoid),
    "averaged": fn.lift(lambda x: jnp.stack([x] * 5, 1)) >> fn.sigmoid() >> fn.global_avg_pool(),
}
SOFTMAXES = {
    "softmax": fn.softmax(),
    "nested softmax": fn.repeat(fn.dense(2) >> fn.softmax(), 2) >> fn.flatten(),
    "lifted softmax": fn.lift(jax.nn.softmax),
}


@pytest.mark.parametrize("net", [*SIGMOIDS.values(), fn.tanh(), SAME], ids=[*SIGMOIDS, "tanh", "logit"])
def test_a_perfect_single_output_has_the_accuracy_one(net):
    assert fn.accuracy(net, net.init(KEY, Z), (Z, Z[:, 0] > 0)) == 1


@pytest.mark.parametrize("net", (SIGMOIDS | SOFTMAXES).values(), ids=SIGMOIDS | SOFTMAXES)
def test_probabilities_are_not_taken_for_logits(net):
    for loss in fn.softmax_cross_entropy(), fn.sigmoid_cross_entropy() >> fn.lift(jnp.sqrt):
        with pytest.raises(fn.LayerError, match="remove the softmax or sigmoid"):
            by(fn.backprop)(net, loss, (LOGITS, np.eye(2)[LABELS]))


def test_every_caller_refuses_a_softmax_and_takes_a_log_softmax(loss_of):
    loss, data = fn.softmax_cross_entropy(), (LOGITS, LABELS)
    with pytest.raises(fn.LayerError, match="takes logits"):
        loss_of(fn.softmax(), loss, data)
    expected = -scipy.special.log_softmax(LOGITS, axis=1)[np.arange(4), LABELS].mean()
    assert loss_of(fn.log_softmax(), loss, data) == pytest.approx(expected)
    of_the_log = fn.parallel(fn.lift(jnp.log), SAME) >> loss
    assert loss_of(fn.softmax(), of_the_log, data) == pytest.approx(expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sum_of_no_terms_gives_no_warning():
    net, x = fn.lift(lambda x: x + x[:, :0].sum(axis=1, keepdims=True)), np.zeros((2, 4), np.float32)
    loss = fn.mean_loss(net, (), (x, np.zeros(2, int)), fn.softmax_cross_entropy())
    assert loss == pytest.approx(np.log(4))


def test_a_softmax_on_padded_steps_is_refused():
    x = fn.Padded.stack([LOGITS, LOGITS[:2]])
    with pytest.raises(fn.LayerError, match="takes logits"):
        by_mean_loss(fn.softmax(), fn.softmax_cross_entropy(), (x, np.zeros((2, 4), int)))


@pytest.mark.slow
def test_a_softmax_is_refused_on_a_mesh():
    mesh = jax.make_mesh((2,), ("batch",))
    with pytest.raises(fn.LayerError, match="takes logits"):
        trained(fn.dense(2) >> fn.softmax(), fn.softmax_cross_entropy(), (LOGITS, LABELS), mesh=mesh)


def test_a_softmax_that_is_only_for_inference_may_be_trained():
    net = fn.lift(lambda w, x, mode: x if mode.training else jax.nn.softmax(x), lambda key, x: ())
    found = fn.backprop(net, fn.softmax_cross_entropy())((), 0 * LOGITS, LABELS, fn.training(KEY))
    assert found.loss == pytest.approx(np.log(2))


@pytest.mark.parametrize("net", [SAME, fn.softplus(), fn.sigmoid()], ids=repr)
def test_categorical_cross_entropy_takes_only_probabilities(net, loss_of):
    with pytest.raises(fn.LayerError, match="probabilities"):
        loss_of(net, fn.categorical_cross_entropy(), (abs(LOGITS), LABELS))


@pytest.mark.parametrize(
    ("net", "loss", "data"),
    [
        (SAME, fn.sigmoid_cross_entropy(), (Z, LABELS + 1.0)),
        (SAME, fn.sigmoid_cross_entropy(), (Z, 2.0 * LABELS - 1)),
        (SAME, fn.softmax_cross_entropy(), (LOGITS, 2 * np.eye(2)[LABELS])),
        (fn.softmax(), fn.categorical_cross_entropy(), (LOGITS, np.eye(2)[LABELS] - 0.1)),
    ],
)
def test_float_targets_outside_zero_to_one_are_refused_or_nan(net, loss, data, loss_of):
    with pytest.raises(fn.LayerError, match="targets must be from 0 to 1"):
        loss_of(net, loss, data)
    assert np.isnan(jax.jit(fn.backprop(net, loss))((), *data, fn.INFERENCE).loss)


@pytest.mark.slow
def test_a_float_label_out_of_range_is_refused_late_in_a_stream():
    stream = [(Z, LABELS + 0.0)] * 20 + [(Z, LABELS + 1.0)]
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)
    with pytest.raises(fn.LayerError, match="targets must be from 0 to 1, but one is 2"):
        trained(fn.dense(1), fn.sigmoid_cross_entropy(), stream, optimizer=optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("ignore", [-100, 0])
def test_a_metric_leaves_out_the_label_that_the_loss_ignores(ignore):
    data = np.eye(3, dtype=np.float32)[[1, 2, 2, 1]], np.array([1, 2, 1, ignore])
    metrics = {"plain": fn.accuracy, "partial": partial(fn.accuracy, batch_size=2), "own": lambda *args: 7}
    loss = fn.softmax_cross_entropy(ignore=ignore) >> SAME
    entry = trained(SAME, loss, data, validation=data, metrics=metrics)
    assert entry.metrics == {"plain": 2 / 3, "partial": 2 / 3, "own": 7}


@pytest.mark.slow
@pytest.mark.parametrize("loss", [fn.sigmoid_cross_entropy(), fn.categorical_cross_entropy()], ids=repr)
def test_check_draws_targets_that_a_cross_entropy_takes(loss):
    like = jax.ShapeDtypeStruct((4, 3), np.float32)
    assert fn.check(loss, (like, like)).ok
