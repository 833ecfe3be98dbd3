"""`penalty` and `stop_gradient`, against a loss that is written out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import normal
from support import KEY, MODES, arguments, assert_identical, assert_same, skip, stack

TRAINING, SQUARES = MODES["training"], fn.sum_of_squares()


def cubes(h):
    return (h**3).reshape(len(h), -1).sum(axis=1)


BLOCK = fn.dense(4) >> fn.tanh() >> fn.penalty(cubes, name="cubes")


def block(weights, x):
    h = jnp.tanh(x @ weights[0]["kernel"] + weights[0]["bias"][None])
    return h, cubes(h)


def two_blocks(first, second, x):
    h, one = block(first, x)
    h, other = block(second, h)
    return h, one + other


def stacked(weights, x):
    return two_blocks(*(jax.tree.map(lambda w, at=at: w[at], weights) for at in (0, 1)), x)


def reversible(weights, x):
    a, b = jnp.split(x, 2, axis=1)
    change, cost = block(jax.tree.map(lambda w: w[0], weights["f"]), b)
    return jnp.concatenate([a + change, b + a + change], axis=1), cost


def own(weights, seen, dy):
    return seen.backward(weights, dy)


AROUND = {
    "chain": (BLOCK, block),
    "a layer": (
        BLOCK[0] >> BLOCK[1] >> fn.penalty(fn.wire(lambda h: (h**3).sum(axis=1)), name="cubes"),
        block,
    ),
    "repeat": (fn.repeat(BLOCK, 2), stacked),
    "recompute": (fn.recompute(fn.repeat(fn.recompute(BLOCK), 2)), stacked),
    "wire": (fn.wire(lambda x, f: f(f(x)), f=BLOCK), lambda w, x: two_blocks(w["f"], w["f"], x)),
    "reversible": (fn.reversible(BLOCK, fn.identity(), 1), reversible),
    "frozen": (fn.frozen(BLOCK), lambda w, x: block(jax.lax.stop_gradient(w), x)),
    "a twin": (fn.automatic(fn.repeat(fn.recompute(BLOCK), 2)), stacked),
    "a rule": (fn.swap_backward(BLOCK, own, path=""), block),
    "a rule's twin": (fn.automatic(fn.swap_backward(BLOCK, own, path="")), block),
    "a user's": (stack(BLOCK, 2), stacked),
}


def agree(net, plain, weights, x, target):
    def losses(weights, x):
        y, cost = plain(weights, x)
        return ((y - target) ** 2).reshape(len(y), -1).sum(axis=1) / 2 + cost, cost.mean()

    @jax.jit
    def expected(weights, x):
        values, cost = losses(weights, x)
        each, dx = jax.jacrev(lambda *args: losses(*args)[0], (0, 1))(weights, x)
        mean = jax.tree.map(lambda grad: grad.mean(axis=0), (each, dx))
        return values.mean(), {"cubes": cost}, *mean, jax.vmap(optax.tree.norm)(each)

    return expected(weights, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", AROUND)
def test_a_penalty_is_part_of_each_example_s_loss(name, float64):
    net, plain = AROUND[name]
    weights, x, target = arguments(net, normal(3, 8 if name == "reversible" else 4))
    *expected, norms = agree(net, plain, weights, x, target)
    for run in fn.backprop, fn.statistics:
        found = jax.jit(run(net, SQUARES))(weights, x, target, TRAINING)
        assert_same([found.loss, found.penalties, found.grads, found.dx], expected)
    assert_same(found.norms, norms)
    assert fn.mean_loss(net, weights, (x, target), SQUARES) == pytest.approx(float(expected[0]), 1e-12)


@pytest.mark.slow
def test_a_penalty_in_a_cell_leaves_out_the_padding(float64):
    net = fn.recurrence(fn.wire(lambda x, f: (f(x[0] + x[1]), x[0]), f=BLOCK), 4)
    weights, x, target = arguments(net, normal(1, 3, 4))
    mask = np.array([[False, True, True, False, True]])
    long_x, long_target = (jnp.full((1, 5, 4), 9.0).at[mask].set(each[0]) for each in (x, target))
    run = jax.jit(fn.backprop(net, SQUARES))
    short, long = (
        run(weights, x, target, TRAINING),
        run(weights, fn.Padded(long_x, mask), long_target, TRAINING),
    )
    assert_same((long.loss, long.penalties, long.grads), (short.loss, short.penalties, short.grads))


@pytest.mark.slow
def test_outside_a_loss_a_penalty_is_the_identity():
    assert fn.check(skip(BLOCK), normal(3, 4)(np.random.default_rng(0))).ok


@pytest.mark.slow
def test_the_history_has_each_penalty_by_name_and_resumes_with_it(tmp_path, capsys):
    net = BLOCK >> fn.penalty(lambda h: jnp.ones(len(h)), name="one") >> fn.dense(3)
    weights, x, _ = arguments(net, normal(10, 4))
    data = x, np.arange(10) % 3
    recipe = dict(
        loss=fn.softmax_cross_entropy(), optimizer=optax.sgd(0.0), batch_size=4, key=KEY, microbatch_size=3
    )
    fn.train(net, weights, data, epochs=1, checkpoints=tmp_path, **recipe)
    run = fn.train(
        net, weights, data, epochs=2, checkpoints=tmp_path, progress=True, validation=data, **recipe
    )
    expected = {"cubes": pytest.approx(float(block(weights, x)[1].mean()), abs=1e-6), "one": pytest.approx(1)}
    assert [epoch.penalties for epoch in run.history] == [expected] * 2
    assert run.history[1].loss == pytest.approx(run.history[1].validation_loss)
    assert "one 1.0000" in capsys.readouterr().err
    assert fn.accuracy(net, weights, data) == np.mean(net(weights, x).argmax(axis=1) == data[1])


def forgetful(layer):
    """A wrapper that keeps only its input."""

    def backward(weights, x, dy):
        return layer.backward(weights, layer.forward(weights, x, fn.INFERENCE)[1], dy)

    forward = lambda weights, x, mode: (layer(weights, x, mode), x)  # noqa: E731
    return fn.Layer(
        layer.init, forward, backward, parts={"": layer}, rebuild=lambda parts: forgetful(parts[""])
    )


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (fn.penalty(jnp.sum), "one float an example"),
        (fn.penalty(jnp.abs), "one float an example"),
        (fn.penalty(fn.dense(1)), "cannot have weights"),
        (forgetful(fn.penalty(cubes)), "does not reach the loss"),
        (fn.swap_backward(fn.penalty(cubes), lambda w, seen, dy: (dy, ()), path=""), "gives no gradient"),
    ],
)
def test_a_penalty_that_cannot_be_added_names_its_path(layer, cause):
    net = fn.connect(top=layer)
    with pytest.raises(fn.LayerError, match=rf"layer top \(penalty\): .*{cause}"):
        fn.backprop(net, SQUARES)(*arguments(net, normal(3, 4)), TRAINING)


def test_a_penalty_that_is_not_finite_is_named_when_training_diverges():
    net = fn.dense(2) >> fn.penalty(lambda h: jnp.full(len(h), jnp.inf), name="huge")
    weights, x, target = arguments(net, normal(4, 3))
    with pytest.raises(fn.Diverged, match="the penalty named 'huge'"):
        fn.train(
            net, weights, (x, target), loss=SQUARES, optimizer=optax.sgd(0.1), batch_size=4, epochs=1, key=KEY
        )


@pytest.mark.slow
def test_only_a_penalty_trains_the_layers_before_a_stop():
    net = BLOCK >> fn.stop_gradient() >> fn.dense(2)
    weights, x, target = arguments(net, normal(3, 4))
    found = fn.backprop(net, SQUARES)(weights, x, target, TRAINING)
    assert_same(found.grads[:3], jax.grad(lambda w: block(w, x)[1].mean())(weights[:3]), 1e-5)
    assert found.grads[4]["kernel"].all()
    assert_identical(found.output, fn.dense(2)(weights[4], BLOCK(weights[:3], x)))


def test_probe_goes_back_from_a_loss_with_its_penalties():
    weights, x, target = arguments(BLOCK, normal(3, 4))
    expected = agree(BLOCK, block, weights, x, target)[2:4]
    for run in lambda f: f, jax.jit:
        whole = run(lambda w: fn.probe(BLOCK, w, x, loss=SQUARES, target=target)[""])(weights)
        assert_same((whole.grads, whole.dx), expected, 1e-5)
    with pytest.raises(TypeError, match="pass loss= and target="):
        fn.probe(BLOCK, weights, x, SQUARES)
    with pytest.raises(ValueError, match="both loss= and target="):
        fn.probe(BLOCK, weights, x, loss=SQUARES)
