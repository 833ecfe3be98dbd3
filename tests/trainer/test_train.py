"""`backprop` and `train`."""

import os
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from funnet.trainer import stepper
from support import KEY, assert_identical, assert_same, counter, scale

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 4)).astype(np.float32)
LABELS = X[:, :3].argmax(1).astype(np.int32)
NET = fn.dense(8) >> fn.tanh() >> fn.dropout(0.1) >> fn.dense(3)
RECIPE = {
    "loss": fn.softmax_cross_entropy(),
    "optimizer": optax.adam(0.05),
    "batch_size": 5,
    "epochs": 2,
    "key": KEY,
}


def train(data=(X, LABELS), net=NET, weights=None, **options):
    return fn.train(net, net.init(KEY, X) if weights is None else weights, data, **RECIPE | options)


def in_batches(*arrays, size=5):
    return [tuple(array[i : i + size] for array in arrays) for i in range(0, len(arrays[0]), size)]


@pytest.mark.slow
def test_backprop_equals_jax_grad(float64):
    x, net = X.astype(float), fn.dense(5) >> fn.tanh() >> fn.dense(3)

    def plain(weights, x):
        logits = jnp.tanh(x @ weights[0]["kernel"] + weights[0]["bias"][None]) @ weights[2]["kernel"]
        logits += weights[2]["bias"][None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean(), logits

    weights = net.init(KEY, x)
    found = jax.jit(fn.backprop(net, RECIPE["loss"]))(weights, x, LABELS, fn.training(KEY))
    expected = jax.value_and_grad(plain, (0, 1), has_aux=True)(weights, x)
    assert_same(((found.loss, found.output), (found.grads, found.dx)), expected)


@pytest.mark.parametrize(("n", "batch_size"), [(23, 5), (20, 5), (3, 5), (601, 2)])
@pytest.mark.parametrize("form", ["pair", "batches"])
def test_train_equals_gradient_descent_in_numpy(float64, n, batch_size, form):
    x, t = np.random.default_rng(n).normal(size=(2, n, 4))
    net = fn.dense(4, bias=False)
    weights = net.init(KEY, x)
    kernel, means = np.array(weights["kernel"]), []
    for _ in range(2):
        means.append(0)
        for xb, tb in in_batches(x, t, size=batch_size):
            error = xb @ kernel - tb
            means[-1] += (error**2).sum() / 2 / n
            kernel -= 0.1 * xb.T @ error / len(xb)
    data = (x, t) if form == "pair" else in_batches(x, t, size=batch_size)
    options = {"loss": fn.sum_of_squares(), "optimizer": optax.sgd(0.1), "batch_size": batch_size}
    run = train(data, net, weights, shuffle=False, **options)
    assert_same(run.weights["kernel"], kernel)
    assert [epoch.loss for epoch in run.history] == pytest.approx(means, rel=1e-10)
    assert [(epoch.epoch, epoch.steps) for epoch in run.history] == [
        (i, i * -(-n // batch_size)) for i in (1, 2)
    ]


def spy(seen, what):
    def forward(weights, x, mode):
        jax.debug.callback(lambda value: seen.append(np.asarray(value).tolist()), what(x, mode), ordered=True)
        return x, ()

    return fn.identity().replace(forward=forward)


def test_every_epoch_has_every_example_once_in_a_new_order():
    seen, ids = [], np.arange(23.0, dtype=np.float32)[:, None]
    net = spy(seen, lambda x, mode: x[:, 0])
    run = train((ids, ids), net, (), loss=fn.sum_of_squares())
    first, second = ([i for batch in half for i in batch] for half in (seen[:5], seen[5:]))
    assert sorted(first) == sorted(second) == list(range(23))
    assert len({tuple(first), tuple(second), tuple(range(23))}) == 3
    assert [epoch.loss for epoch in run.history] == [0, 0]  # Each example kept its own target.


def test_every_step_has_its_own_key():
    seen = []
    net = spy(seen, lambda x, mode: jax.random.key_data(mode.key if mode.training else KEY))
    train((X, X), net, (), loss=fn.sum_of_squares())
    assert len({tuple(key) for key in seen}) == len(seen) == 10


@pytest.mark.slow
def test_the_key_alone_decides_the_result(monkeypatch):
    run = train()
    assert not np.array_equal(train(key=jax.random.key(1)).weights[0]["kernel"], run.weights[0]["kernel"])
    monkeypatch.setattr(stepper, "_SECONDS_A_CALL", 0)
    again = train()
    assert_identical(again.weights, run.weights)
    assert again.history == run.history


@pytest.mark.slow
def test_one_call_takes_many_steps(monkeypatch):
    spy = mock.Mock(wraps=stepper.steps)
    monkeypatch.setattr(stepper, "_SECONDS_A_CALL", 1e9)
    monkeypatch.setattr(stepper, "_SECONDS_A_STEP", {})
    monkeypatch.setattr(stepper, "steps", spy)

    def calls(*arguments, **options):
        spy.reset_mock()
        train(*arguments, **options)
        return [call.args[4:6] for call in spy.call_args_list]

    assert calls((X[:20], LABELS[:20])) == [(0, 1), (1, 4), (0, 4)]
    assert calls((X[:20], LABELS[:20])) == [(0, 4), (0, 4)]  # The same program's pace is known.
    assert calls((X[:20], LABELS[:20]), batch_size=10) == [(0, 1), (1, 2), (0, 2)]


def test_resuming_equals_an_unbroken_run_and_consumes_nothing():
    weights = NET.init(KEY, X)
    before = jax.tree.map(np.array, weights)
    whole, first = train(weights=weights, epochs=3), train(weights=weights, epochs=1)
    for _ in range(2):
        resumed = train(epochs=3, resume=first)
        assert_identical((resumed.weights, resumed.optimizer_state), (whole.weights, whole.optimizer_state))
        assert resumed.history == whole.history
    assert_identical(weights, before)
    with pytest.raises(ValueError, match="epochs counts the 1 already run"):
        train(epochs=1, resume=first)
    with pytest.raises(ValueError, match="another optimizer"):
        train(resume=first, optimizer=optax.sgd(0.1))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pair", "batches"])
def test_calling_again_compiles_nothing(compilations, form):
    net = fn.dense(6) >> fn.dropout(0.1) >> fn.dense(3)  # It is new, so no earlier test has compiled it.
    weights, data = net.init(KEY, X), (X, LABELS) if form == "pair" else in_batches(X, LABELS)

    def everything(weights, **options):
        weights = train(data, net, weights, validation=data, **options).weights
        (
            fn.predict(net, weights, X),
            fn.accuracy(net, weights, data),
            fn.mean_loss(net, weights, data, RECIPE["loss"]),
        )
        return weights

    other_key = jax.random.key(5)  # Making a key compiles too.
    compilations.clear()
    trained = everything(weights)
    assert compilations
    compilations.clear()
    everything(trained, key=other_key, epochs=3)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.2, momentum=0.9, nesterov=True),
        optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(0.1, 100))),
        optax.adafactor(0.2),
        optax.inject_hyperparams(optax.rmsprop)(0.03),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.apply_if_finite(optax.lion(0.03), 3),
        optax.polyak_sgd(),
        optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau()),
        optax.lbfgs(),
        optax.GradientTransformation(lambda w: (), lambda g, s, w: (jax.tree.map(lambda g: -g / 2, g), s)),
    ],
)
def test_any_optimiser_learns(optimizer):
    net = fn.dense(3) >> counter()
    with jax.numpy_rank_promotion("allow"):
        run = train(net=net, optimizer=optimizer, batch_size=23, epochs=40)
    assert run.history[-1].loss < run.history[0].loss / 2
    assert run.weights[1]["seen"].value == 40 * 23


def test_a_network_learns_through_softmax():
    net = fn.dense(3) >> fn.softmax()
    run = train(net=net, loss=fn.categorical_cross_entropy(), epochs=40)
    assert fn.accuracy(net, run.weights, (X, LABELS)) > 0.95


@pytest.mark.slow
def test_bfloat16_stays_bfloat16():
    x = X.astype(jnp.bfloat16)
    run = train((x, LABELS), weights=NET.init(KEY, x), epochs=10)
    assert {leaf.dtype for leaf in jax.tree.leaves(run.weights)} == {x.dtype}
    assert run.history[-1].loss < run.history[0].loss / 2


def test_inputs_may_be_any_pytree():
    def backward(weights, cache, dy):
        return {"a": dy, "b": dy}, ()

    net = fn.Layer(lambda key, x: (), lambda w, x, mode: (x["a"] + x["b"], ()), backward) >> scale()
    x = {"a": X, "b": jnp.asarray(X)}
    run = train(
        (x, 6 * X), net, net.init(KEY, x), loss=fn.sum_of_squares(), optimizer=optax.sgd(0.1), epochs=20
    )
    np.testing.assert_allclose(run.weights[1]["gain"], 3, rtol=1e-4)


def test_a_loader_may_reuse_its_buffers():
    class Loader:
        def __iter__(self):
            x, labels = X[:5].copy(), LABELS[:5].copy()
            for x[:], labels[:] in in_batches(X[:20], LABELS[:20]):
                yield x, labels

    assert_identical(train(Loader()).weights, train((X[:20], LABELS[:20]), shuffle=False).weights)


def test_validation_loss_is_recorded():
    run = train(validation=(X[:7], LABELS[:7]))
    expected = optax.softmax_cross_entropy_with_integer_labels(NET(run.weights, X[:7]), LABELS[:7]).mean()
    assert run.history[-1].validation_loss == pytest.approx(float(expected), rel=1e-5)


def test_a_generator_serves_one_epoch():
    assert train((batch for batch in in_batches(X, LABELS)), epochs=1).history[0].steps == 5


class OneShot:
    def __init__(self):
        self.batches = iter(in_batches(X, LABELS))

    def __iter__(self):
        return self.batches


WRONG = np.where(np.arange(23) == 17, 3, LABELS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": (X, LABELS[:20])}, "unequal numbers of examples and targets: 23 and 20"),
        ({"data": [(X[:5], LABELS[:4])]}, "unequal numbers of examples and targets: 5 and 4"),
        ({"data": (X[:0], LABELS[:0])}, "the data is empty"),
        ({"data": []}, "the data is empty"),
        ({"data": (batch for batch in ())}, "dry by the second epoch"),
        ({"data": OneShot()}, "dry by epoch 2"),
        ({"validation": iter([])}, "the validation data is a list_iterator"),
        ({"data": (X, WRONG)}, "label 3 is out of range"),
        ({"data": in_batches(X, WRONG)}, "label 3 is out of range"),
        ({"validation": (X, -WRONG)}, "label -3 is out of range"),
        ({"data": X}, "the pair (x, target)"),
        ({"data": (X, LABELS, LABELS)}, "not a pair"),
        ({"data": (X, LABELS.tolist())}, "must be arrays"),
        ({"data": (X, LABELS.astype(str))}, "must be numbers"),
        ({"data": (X[:, :2], LABELS)}, "layer 0 (dense)"),
        ({"weights": fn.connect(fn.dense(3)).init(KEY, X)}, "a tuple of 4"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": None}, "batch_size must be a whole number"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"loss": fn.softmax_cross_entropy}, "did you mean softmax_cross_entropy()?"),
        ({"optimizer": optax.adam}, "such as optax.adam(1e-3)"),
        ({"key": 0}, "jax.random.key(0)"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises((ValueError, TypeError), match=re.escape(cause)):
        train(**options)


def test_progress_is_silent_in_a_pipe_unless_asked_for(capsys):
    train()
    assert capsys.readouterr() == ("", "")
    train(progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(r"(epoch [12]/2  loss \d\.\d{4}  [\d.]+ s\n){2}", err)


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    ours, theirs = pytest.importorskip("pty").openpty()
    script = (
        "import funnet as fn, jax, optax; x = jax.numpy.ones((7, 1)); fn.train(fn.relu(), (), (x, x), "
        "loss=fn.sum_of_squares(), optimizer=optax.sgd(1), batch_size=1, epochs=1, key=jax.random.key(0))"
    )
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", "COLUMNS": "100"}
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        while b"epoch 1/1  loss" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0
    assert "━" in screen.decode()
    assert "7/7" in screen.decode()
