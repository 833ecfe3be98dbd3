"""A dense head and its cross-entropy in blocks of rows: the same results, without all the logits."""

from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from funnet.trainer import stepper
from funnet.transforms import head
from support import KEY, assert_same

WORDS, MODE = 1030, fn.training(KEY)
RNG = np.random.default_rng(0)
IDS, LABELS = RNG.integers(WORDS, size=(2, 3, 7))
REAL = np.arange(7) < np.array([[7], [2], [5]])
BODY, LOSS = fn.embedding(WORDS, 6) >> fn.tanh(), fn.softmax_cross_entropy()
PLAIN = BODY >> fn.dense(WORDS)
TIED = fn.tied(fn.embedding(WORDS, 6), fn.dense(6))
CASES = {
    "plain": (PLAIN, LOSS, IDS, LABELS),
    "one row an example": (PLAIN, LOSS, IDS.ravel(), LABELS.ravel()),
    "nested, with no bias": (fn.connect(a=BODY, b=fn.connect(fn.dense(WORDS, False))), LOSS, IDS, LABELS),
    "tied": (TIED, LOSS, IDS, LABELS),
    "frozen": (BODY >> fn.frozen(fn.dense(WORDS)), LOSS, IDS, LABELS),
    "ignored": (PLAIN, fn.softmax_cross_entropy(ignore=-100), IDS, np.where(REAL, LABELS, -100)),
    "smoothed": (PLAIN, fn.softmax_cross_entropy(smoothing=0.1), IDS, LABELS),
    "padded input": (PLAIN, LOSS, fn.Padded(IDS, REAL), np.where(REAL, LABELS, -5)),
    "padded target": (PLAIN, LOSS, IDS, fn.Padded(np.where(REAL, LABELS, -5), REAL)),
    "tied and padded": (TIED, LOSS, fn.Padded(IDS, REAL), fn.Padded(LABELS, REAL[::-1])),
}


@pytest.fixture(autouse=True)
def blocks_of_four_rows(monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_A_BLOCK", 1)
    monkeypatch.setattr(head, "_LEAST_ROWS", 4)


def loss_and_grads(net, loss):
    def run(weights, x, target):
        found = fn.backprop(net, loss)(weights, x, target, MODE)
        return found.loss, found.grads

    return jax.jit(run)


def holds_all_logits(function, *arguments):
    text = function.lower(*arguments).compile().as_text()
    return f"[3,7,{WORDS}]" in text or f"[21,{WORDS}]" in text


@pytest.mark.parametrize(
    "on", [lambda net: net, pytest.param(fn.native, marks=pytest.mark.slow)], ids=["XLA", "native"]
)
@pytest.mark.parametrize("name", CASES)
def test_blocks_give_what_autodiff_does_of_the_whole(name, on):
    net, loss, x, target = CASES[name]
    weights, run = net.init(KEY, x), loss_and_grads(on(net), loss)
    expected = jax.jit(jax.value_and_grad(lambda weights: loss((), (net(weights, x, MODE), target)).mean()))(
        weights
    )
    assert_same(run(weights, x, target), expected, 1e-5)
    assert not holds_all_logits(run, weights, x, target)


def test_a_rule_on_the_head_still_decides_its_gradients():
    def doubled(weights, seen, dy):
        return seen.backward(jax.tree.map(lambda weight: 2 * weight, weights), dy)

    weights = PLAIN.init(KEY, IDS)
    _, (table, _, own) = loss_and_grads(PLAIN, LOSS)(weights, IDS, LABELS)
    _, found = loss_and_grads(fn.swap_backward(PLAIN, doubled, path="2"), LOSS)(weights, IDS, LABELS)
    assert_same(found, ({"table": 2 * table["table"]}, (), own), 1e-5)


def test_the_output_is_there_for_whoever_asks_and_a_bad_label_gives_nan():
    weights = PLAIN.init(KEY, IDS)
    found = jax.jit(fn.backprop(PLAIN, LOSS))(weights, IDS, LABELS + WORDS * ~REAL, MODE)
    assert_same(found.output, PLAIN(weights, IDS), 1e-5)
    assert np.isnan(found.loss)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "tied and padded"])
def test_training_in_bfloat16_goes_in_blocks_too(name, monkeypatch):
    net, loss, x, target = CASES[name]
    weights, steps = net.init(KEY, x), stepper.steps
    monkeypatch.setattr(stepper, "steps", watched := Mock(wraps=steps))
    options = dict(
        loss=loss, optimizer=optax.sgd(1.0), batch_size=3, epochs=1, key=KEY, compute_dtype="bfloat16"
    )
    run = fn.train(net, weights, (x, target), **options)
    assert not holds_all_logits(steps.trace(*watched.call_args.args))
    assert_same(optax.tree.sub(weights, run.weights), loss_and_grads(net, loss)(weights, x, target)[1], 3e-2)


@pytest.mark.slow
def test_at_32_000_words_the_scratch_is_a_small_part_of_the_logits(monkeypatch):
    monkeypatch.undo()
    net, x = fn.dense(32_000), jax.ShapeDtypeStruct((8, 512, 64), jnp.float32)
    arguments = jax.eval_shape(net.init, KEY, x), x, jax.ShapeDtypeStruct((8, 512), jnp.int32)
    scratch = (
        loss_and_grads(fn.native(net), LOSS).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    )
    assert scratch < 0.2 * 8 * 512 * 32_000 * 4
