"""`train` with `augment`, with no target, and with an optimiser that goes block by block."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import normal
from runs import LABELS, X, assert_same_run, train
from support import KEY, arguments, assert_same


def noisy(key, batch, size=0.5):
    return batch[0] + size * jax.random.normal(key, batch[0].shape), batch[1]


def test_a_step_trains_on_what_augment_returns():
    found = train((X[:, :, :, 0], X), augment=lambda key, batch: (-batch[1], batch[0][:, 0, :3].argmax(1)))
    expected = train((-X, LABELS))
    assert_same(found.weights, expected.weights, 1e-5)


def test_each_step_has_a_new_key_that_the_network_does_not_get():
    def draw(key, batch):
        return batch[0], jax.random.uniform(key, batch[0].shape)

    own = fn.lift(
        lambda w, x, mode: w + (jax.random.uniform(mode.key, x.shape) if mode.training else x),
        lambda key, x: jnp.zeros(()),
    )
    losses, recipe = [], dict(loss=fn.sum_of_squares(), optimizer=optax.sgd(0), augment=draw, epochs=2)
    train(
        (np.zeros((24, 1), np.float32), None),
        own,
        **recipe,
        log=lambda step, figures: losses.append(figures["loss"]),
    )
    assert len(set(losses)) == 6 and min(losses) > 0


@pytest.mark.parametrize(
    "options", [{}, pytest.param(dict(average=0.9, microbatch_size=4), marks=pytest.mark.slow)]
)
def test_a_resumed_run_repeats_the_noise(tmp_path, options):
    whole = train(augment=noisy, **options)
    train(augment=noisy, steps=8, checkpoints=tmp_path, **options)
    resumed = train(augment=noisy, checkpoints=tmp_path, **options)
    assert_same((resumed.weights, resumed.averaged_weights), (whole.weights, whole.averaged_weights), 0)
    assert_same_run(train(augment=noisy, resume=train(augment=noisy, epochs=1, **options), **options), whole)
    for other, message in (
        (None, "its augment is a function"),
        (lambda *given: noisy(*given, 0.3), "0.5, not 0.3"),
    ):
        with pytest.raises(ValueError, match=rf"different run: .*{message}.*allow_changes=\['augment'\]"):
            train(augment=other, epochs=4, checkpoints=tmp_path, **options)


def test_what_augment_gets_wrong_is_named():
    for wrong in lambda key, batch: batch[0], lambda key, batch: (batch[0], batch[1][:2]):
        with pytest.raises(TypeError, match=r"augment must return the pair \(x, target\)"):
            train(augment=wrong)
    with pytest.raises(fn.LayerError, match=r"the label \d+ is out of range"):
        train(augment=lambda key, batch: (batch[0], batch[1] + 3))
    with pytest.raises(fn.Diverged, match="the batch's input holds NaN"):
        train(augment=lambda key, batch: (jnp.log(batch[0]), batch[1]))


@pytest.mark.parametrize("as_batches", [False, True])
def test_training_needs_no_target(as_batches, tmp_path):
    net, x = fn.dense(2), X[:, 0, 0]
    data, loss = (
        [[x[:20], None], (x[20:], None)] if as_batches else (x, None),
        fn.loss(lambda y, _: (y - 1) ** 2 / 2),
    )
    ones, recipe = np.ones_like(x), dict(net=net, weights=net.init(KEY, x))
    with_target = [(x[:20], ones[:20]), (x[20:], ones[20:])] if as_batches else (x, ones)
    found = train(data, **recipe, loss=loss, validation=(x, None), checkpoints=tmp_path)
    expected = train(with_target, **recipe, loss=fn.sum_of_squares(), validation=(x, ones))
    assert_same(found.weights, expected.weights, 1e-6)
    assert found.history[-1].validation_loss == pytest.approx(expected.history[-1].validation_loss, rel=1e-5)


def test_a_loss_that_needs_a_target_says_so():
    with pytest.raises(fn.LayerError, match=r"the target is None; .*fn\.loss"):
        train((X, None))
    with pytest.raises(TypeError, match=r"with no target, pass \(x, None\)"):
        train(X)


BY_SHAPE = {
    "muon": lambda: optax.contrib.muon(0.05),
    "lamb": lambda: optax.lamb(0.05),
    "a mask": lambda: optax.adamw(
        0.05, weight_decay=1, mask=lambda tree: jax.tree.map(lambda w: w.ndim > 1, tree)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_SHAPE)
def test_by_block_gives_a_stack_the_updates_of_a_chain(name):
    block, x = fn.dense(6) >> fn.tanh(), X[:, 0, :, 0]
    stack, chain = fn.repeat(fn.repeat(block, 2), 2), fn.connect(*[block] * 4)
    weights = arguments(stack, normal(1, 6), gain=0.4)[0]

    def apart(weights):
        return tuple(jax.tree.map(lambda w, at=at: w[at], weights) for at in np.ndindex(2, 2))

    def trained(net, weights, optimizer):
        with jax.numpy_rank_promotion("allow"):
            return train(
                (x, x), net, weights, loss=fn.sum_of_squares(), optimizer=optimizer, epochs=1
            ).weights

    expected = trained(chain, apart(weights), BY_SHAPE[name]())
    assert_same(apart(trained(stack, weights, fn.by_block(stack, BY_SHAPE[name]()))), expected, 1e-4)
    mistaken = apart(trained(stack, weights, BY_SHAPE[name]()))
    assert max(jax.tree.leaves(jax.tree.map(lambda a, b: abs(a - b).max(), mistaken, expected))) > 0.01


def test_by_block_finds_the_blocks_of_adapters():
    base = fn.repeat(fn.dense(6), 3) >> fn.dense(4)
    net, weights = fn.lora(base, base.init(KEY, jnp.ones((1, 6))), rank=2, key=KEY)
    seen = fn.by_block(net, optax.GradientTransformation(lambda weights: weights, None)).init(weights)
    assert [leaf.shape for leaf in jax.tree.leaves(seen["adapters"])] == [(6, 2)] * 3 + [(2, 6)] * 3 + [
        (6, 2),
        (2, 4),
    ]
    with pytest.raises(ValueError, match="no stack at '0'; give by_block the network that you train"):
        fn.by_block(base, optax.lamb(0.1)).init(weights)


def test_data_with_no_target_can_be_held_out():
    (kept, none), (held, _) = fn.datasets.hold_out((X, None), 0.2)
    assert (
        none is None
        and sorted([*kept[:, 0, 0, 0], *held[:, 0, 0, 0]]) == sorted(X[:, 0, 0, 0])
        and len(held) == 9
    )
