"""`train(update_in_backward=True)`, against a loop of `jax.grad` and optax."""

import jax
import jax.numpy as jnp
import optax
import pytest

import funnet as fn
from cases import normal
from funnet.ops.native import choice
from funnet.trainer.passes import Recipe
from funnet.trainer.steps import Carry, steps
from support import KEY, arguments, assert_same

SQUARES = fn.sum_of_squares()
BLOCK = fn.residual(fn.layer_norm() >> fn.dense(4) >> fn.tanh())
NET = fn.connect(first=fn.dense(4), body=fn.repeat(BLOCK, 3), last=fn.dense(2))


def by_size(grads, weights):
    return jax.tree.map(lambda grad: grad / len(grad), grads)


def by_block(grads, weights):
    return jax.tree.map(
        lambda grad: (grad.T * jnp.arange(len(grad)).reshape(*(1,) * (grad.ndim - 1), -1)).T, grads
    )


OPTIMIZERS = {
    "momentum": optax.sgd(lambda step: 0.5 ** (3 + step), momentum=0.9),
    "decay by rank": optax.adamw(
        0.01, weight_decay=1.0, mask=lambda w: jax.tree.map(lambda a: a.ndim > 2, w)
    ),
    "by path": optax.partition(
        {"a": optax.rmsprop(0.01), "b": optax.lion(0.01)}, {"first": "a", "body": "b", "last": "a"}
    ),
    "every other step": optax.MultiSteps(optax.adam(0.01), 2),
    "each weight's norm": optax.lamb(0.01),
    "factored": optax.adafactor(0.01, min_dim_size_to_factor=2),
    "noise": optax.noisy_sgd(0.01, key=0),
    "the loss": optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau(patience=1, rtol=0.99)),
    "by size": optax.chain(optax.stateless(by_size), optax.sgd(0.01)),
    "by block": optax.chain(optax.stateless(by_block), optax.sgd(0.01)),
}


@jax.jit
@jax.value_and_grad
def loss_and_grads(weights, x, target):
    return ((fn.automatic(NET).plain(weights, x, fn.INFERENCE) - target) ** 2).sum() / 8


def trained(net, weights, data, optimizer, **options):
    recipe = dict(
        loss=SQUARES, optimizer=optimizer, batch_size=len(data[0]), epochs=4, key=KEY, shuffle=False
    )
    run = fn.train(net, weights, data, **recipe, **options)
    return run.weights, run.optimizer_state


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_are_those_of_ordinary_steps(name, float64):
    optimizer = optax.with_extra_args_support(OPTIMIZERS[name])
    weights, x, target = arguments(NET, normal(4, 3), gain=0.5)

    @jax.jit
    def step(weights, state, loss, grads):
        updates, state = optimizer.update(grads, state, weights, value=loss)
        return optax.apply_updates(weights, updates), state

    expected = weights, optimizer.init(weights)
    for _ in range(4):
        expected = step(*expected, *loss_and_grads(expected[0], x, target))
    assert_same(trained(NET, weights, (x, target), optimizer, update_in_backward=True)[0], expected[0], 1e-9)


@pytest.mark.slow
def test_on_the_kernels_too():
    net = fn.conv1d(4, 2) >> fn.relu() >> fn.lstm(4) >> fn.attention(2) >> NET
    weights, *data = arguments(net, normal(4, 5, 3), gain=0.3)
    early, usual = (
        trained(net, weights, tuple(data), optax.sgd(0.01, 0.9), update_in_backward=flag)
        for flag in (True, False)
    )
    assert_same(early, usual, 1e-5)


def twice(x, f):
    return f(f(x))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mesh": True}, {"compute_dtype": "bfloat16"}], ids=str)
def test_state_dropout_penalties_and_shared_or_frozen_stacks(options):
    block = (
        fn.dense(4)
        >> fn.batch_norm()
        >> fn.dropout(0.2)
        >> fn.frozen(fn.dense(4))
        >> fn.penalty(lambda h: h[:, 0] ** 2)
    )
    net = fn.connect(
        fn.recompute(fn.repeat(fn.repeat(block, 2), 2)),
        fn.frozen(fn.repeat(BLOCK, 2)),
        fn.wire(twice, f=fn.repeat(BLOCK, 2)),
    )
    weights, *data = arguments(net, normal(8, 4), gain=0.5)
    options = {"mesh": jax.make_mesh((4,), ("data",))} if "mesh" in options else options
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.001, 0.9))
    early, usual = (
        trained(net, weights, tuple(data), optimizer, update_in_backward=flag, **options)
        for flag in (True, False)
    )
    assert_same(early, usual, 1e-4)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adamw(0.1)], ids=["sgd", "adamw"])
@pytest.mark.parametrize("form", ["repeat on XLA", "repeat", "connect"])
@pytest.mark.slow
def test_the_gradients_are_never_all_there(form, optimizer):
    block, x = fn.dense(128) >> fn.tanh(), jnp.ones((1, 4, 128))
    net = fn.connect(*[block] * 24) if form == "connect" else fn.repeat(block, 24)
    kernels = None if form == "repeat on XLA" else choice().instruction_set
    if form == "connect" and kernels is None:
        pytest.skip("on XLA alone, a chain's order of work is XLA's choice")
    weights = jax.eval_shape(net.init, KEY, x[0])
    carry = Carry(weights, jax.eval_shape(optimizer.init, weights), jnp.int32(0))
    compiled = steps.lower(
        Recipe(net, SQUARES, optimizer, kernels=kernels, update_in_backward=True),
        carry,
        None,
        (x, x),
        0,
        1,
        KEY,
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 24 * 128 * 128 * 4 / 2


@pytest.mark.parametrize(
    ("optimizer", "options", "cause"),
    [
        (
            optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)),
            {},
            "combines body/0/bias with .* global norm",
        ),
        (optax.apply_if_finite(optax.sgd(0.1), 3), {}, "treats each weight alone"),
        (optax.contrib.prodigy(), {}, "treats each weight alone"),
        (optax.lbfgs(), {}, "searches along a line"),
        (optax.sgd(0.1), {"microbatch_size": 2}, "cannot go with microbatch_size"),
        (optax.sgd(0.1), {"clip_examples": 1.0}, "cannot go with clip_examples"),
    ],
    ids=["global norm", "if finite", "prodigy", "lbfgs", "microbatches", "clipping"],
)
def test_what_needs_all_gradients_at_once_is_refused(optimizer, options, cause):
    weights, *data = arguments(NET, normal(4, 3))
    with pytest.raises(ValueError, match=cause):
        trained(NET, weights, tuple(data), optimizer, update_in_backward=True, **options)
