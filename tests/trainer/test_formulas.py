"""Updates in place by formulas: optax's results, computed once, and never a spoiled weight."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from funnet.ops.native import choice, using_kernels
from funnet.trainer import formulas, stepper
from funnet.trainer.passes import Recipe
from funnet.trainer.steps import Carry, steps_in_place
from support import KEY, assert_identical, assert_same

pytestmark = pytest.mark.skipif(choice().instruction_set is None, reason="needs the kernels")

NET, LOSS = fn.frozen(fn.dense(131)) >> fn.dense(127) >> fn.tanh() >> fn.dense(3), fn.sum_of_squares()
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((24, 130), np.float32), RNG.standard_normal((24, 3), np.float32)
WITH_FORMULAS = {
    "adamw": optax.adamw(optax.linear_schedule(1e-3, 1e-4, 5), eps=1e-3, weight_decay=0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.clip(0.01), optax.sgd(0.1, 0.9, True)),
    "lamb": optax.lamb(1e-3, eps=1e-3),
    "rmsprop": optax.rmsprop(1e-3, eps=1e-4, centered=True),
    "lion": optax.lion(1e-3),
    "adamax": optax.inject_hyperparams(optax.adamax)(1e-3, eps=1e-3),
}
WITHOUT = {"adagrad": optax.adagrad(0.01), "adafactor": optax.adafactor(0.01)}


@pytest.fixture(autouse=True)
def in_place(monkeypatch):
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", 0)
    with jax.numpy_rank_promotion("allow"):
        yield


def train(optimizer, weights=None, **options):
    weights = NET.init(KEY, X) if weights is None else weights
    recipe = dict(loss=LOSS, optimizer=optimizer, batch_size=4, steps=6, key=KEY, shuffle=False)
    return fn.train(NET, weights, (X, Y), **recipe | options)


def lowered(optimizer):
    weights = jax.eval_shape(NET.init, KEY, X)
    carry = Carry(weights, jax.eval_shape(optimizer.init, weights), jnp.int32(0))
    recipe = Recipe(NET, LOSS, optimizer, kernels=choice().instruction_set)
    return steps_in_place.lower(recipe, carry, None, (X[None], Y[None]), 0, 1, KEY, in_place=True)


@pytest.mark.parametrize(
    "name", [pytest.param(at, marks=[pytest.mark.slow] * (at != "adamw")) for at in WITH_FORMULAS | WITHOUT]
)
def test_the_run_is_that_of_optax_in_a_plain_loop(name):
    optimizer, first = (WITH_FORMULAS | WITHOUT)[name], NET.init(KEY, X)

    @jax.jit
    def step(weights, state, x, y):
        grads = jax.grad(lambda weights: LOSS((), (NET(weights, x), y)).mean())(weights)
        updates, state = optimizer.update(grads, state, weights)
        return (first[0], *optax.apply_updates(weights, updates)[1:]), state

    expected = first, optimizer.init(first)
    for batch in zip(np.split(X, 6), np.split(Y, 6), strict=True):
        expected = step(*expected, *batch)
    run = train(optimizer)
    assert_same((run.weights, run.optimizer_state), expected, 2e-5)
    assert ('kernel = "formula"' in lowered(optimizer).as_text()) == (name in WITH_FORMULAS)


def test_xla_computes_nothing_of_the_size_of_a_weight_with_a_formula():
    text = lowered(WITH_FORMULAS["adamw"]).compile().as_text()
    assert set(re.findall(r"= f32\[131,127\]\S* ([\w-]+)\(", text)) <= {"parameter", "get-tuple-element"}


@pytest.mark.parametrize("name", ["adamw", "clipped", "lion"])
def test_bounds_alone_show_that_an_update_is_finite(name):
    """The arrays are NaN, so only a kernel that goes by their bounds can say that they spoil nothing."""
    optimizer, ones = WITH_FORMULAS[name], {"w": jnp.ones((128, 128))}

    @jax.jit
    def is_spoiled(weights, state, grads, low):
        def update():
            updates, new = optimizer.update(grads, state, weights)
            return optax.apply_updates(weights, updates), new

        with using_kernels():
            fused = formulas.FusedUpdate(update, (weights, state))
            return fused.faults([jnp.array([low, 10.0])] * len(jax.tree.leaves((weights, state))))[0]

    arguments = {"w": ones["w"] * np.nan}, optimizer.init(ones), ones
    assert not is_spoiled(*arguments, 0.0) and is_spoiled(*arguments, np.nan)


def rate_that_turns(to):
    return lambda count: jnp.where(count == 3, to, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(rate_that_turns(jnp.nan)),
        optax.chain(optax.scale_by_schedule(rate_that_turns(1e30)), optax.sgd(rate_that_turns(1e30), 0.9)),
    ],
    ids=["NaN", "overflow"],
)
def test_an_update_that_finite_gradients_spoil_leaves_the_run_before_it(optimizer):
    mask = jax.tree.map(lambda weight: weight.shape == (131, 127), NET.init(KEY, X))
    only_the_large = optax.partition({True: optimizer, False: optax.sgd(0.01)}, mask)
    with pytest.raises(fn.Diverged, match=r"step 4.*the update to 1/kernel") as caught:
        train(only_the_large)
    run, before = caught.value.run, train(only_the_large, steps=3)
    assert_identical((run.weights, run.optimizer_state), (before.weights, before.optimizer_state))


@pytest.mark.slow
def test_zero_over_zero_in_one_row_is_found_and_an_old_infinity_is_no_fault():
    net, ids = fn.embedding(300, 64) >> fn.flatten(), np.arange(299).reshape(1, -1)
    weights, data = net.init(KEY, ids), (ids, np.ones((1, 299 * 64), np.float32))
    recipe = dict(loss=LOSS, batch_size=1, epochs=2, key=KEY)
    with pytest.raises(fn.Diverged, match="step 1") as caught:
        fn.train(net, weights, data, optimizer=optax.adam(1e-3, eps=0), **recipe)
    assert_identical(caught.value.run.weights, weights)
    weights = {"table": weights[0]["table"].at[299].set(-jnp.inf)}, ()
    assert fn.train(net, weights, data, optimizer=optax.adam(1e-3), **recipe).steps == 2


@pytest.mark.slow
@pytest.mark.parametrize("dy", [np.nan, 1e38])
def test_a_table_s_gradient_that_is_not_read_is_still_found_to_spoil_it(dy):
    """The loss is finite. So is each row at 1e38, but not their sum."""
    table = fn.embedding(300, 64)
    net = table >> fn.identity().replace(backward=lambda weights, cache, given: (given * 0 + dy, ()))
    weights, data = net.init(KEY, ids := np.full((1, 8), 7)), (ids, np.ones((1, 8, 64), np.float32))
    with pytest.raises(fn.Diverged, match="step 1") as caught:
        fn.train(net, weights, data, loss=LOSS, optimizer=optax.sgd(1e-3), batch_size=1, epochs=1, key=KEY)
    assert_identical(caught.value.run.weights, weights)


@pytest.mark.slow
@pytest.mark.parametrize("is_traceable", [True, False])
def test_a_state_that_starts_as_the_weights_does_not_use_them_up(is_traceable):
    def init(weights):
        return weights if is_traceable or float(jax.tree.leaves(weights)[0].sum()) < 1e9 else None

    weights = NET.init(KEY, X)
    run = train(
        optax.GradientTransformation(init, lambda grads, state, _: (optax.tree.scale(-0.01, grads), state)),
        weights,
    )
    assert_identical((weights, run.optimizer_state), (NET.init(KEY, X),) * 2)
