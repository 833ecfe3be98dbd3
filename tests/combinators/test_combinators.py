"""What the combinators promise beyond their gradients: state, freezing, memory, size and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from support import KEY, MODES, arguments, assert_identical, assert_same, by_hand, counter

TRAINING = MODES["training"]
X = 3 + 2 * np.random.default_rng(0).normal(size=(6, 3, 4)).astype(np.float32)
NORM = fn.batch_norm(momentum=0.75)


def after_a_pass(net, x=X):
    weights = net.init(KEY, x)
    return fn.update_state(weights, jax.jit(net.forward)(weights, x, TRAINING)[1])


def running_mean(*batches):
    mean = 0
    for batch in batches:
        mean = 0.75 * mean + 0.25 * batch.reshape(-1, batch.shape[-1]).mean(0)
    return mean


def means(weights):
    found = jax.tree.leaves_with_path(weights)
    return np.concatenate([np.ravel(leaf) for path, leaf in found if "mean" in jax.tree_util.keystr(path)])


def twice(x, norm):
    return norm(x) + norm(2 * x)


def watching(x, norm):
    return norm(x[0]), x[1]


ONCE = running_mean(X)
STATEFUL = {
    "residual": (fn.residual(NORM), ONCE),
    "recompute": (fn.recompute(NORM), ONCE),
    "frozen": (fn.frozen(NORM), 0 * ONCE),
    "branch, parallel": (fn.branch(NORM, fn.identity()) >> fn.parallel(a=fn.tanh(), b=NORM), [ONCE, ONCE]),
    "repeat": (fn.repeat(NORM, 2), [ONCE, 0 * ONCE]),
    "reversible": (fn.reversible(NORM, fn.frozen(NORM), 1), [ONCE[2:], 0 * ONCE[2:]]),
    "bidirectional": (fn.bidirectional(NORM), [ONCE, ONCE]),
    "wire": (fn.wire(twice, norm=NORM), running_mean(X, 2 * X)),
    "wire, nested": (
        fn.recompute(fn.wire(twice, norm=fn.wire(twice, norm=NORM))),
        running_mean(X, 2 * X, 2 * X, 4 * X),
    ),
    "recurrence": (fn.recurrence(fn.wire(watching, norm=NORM), 1), running_mean(*X.swapaxes(0, 1))),
    "recurrence, frozen": (fn.recurrence(fn.wire(watching, norm=fn.frozen(NORM)), 1), 0 * ONCE),
}


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.slow
def test_running_statistics_stay_right(name):
    net, expected = STATEFUL[name]
    for twin in net, fn.automatic(net):
        np.testing.assert_allclose(means(after_a_pass(twin)), np.ravel(expected), atol=1e-5)


def test_running_statistics_in_a_tied_body():
    net, ids = fn.tied(fn.embedding(5, 4), NORM), np.array([[0, 3], [3, 4]])
    weights = after_a_pass(net, ids)
    np.testing.assert_allclose(means(weights), running_mean(weights["embedding"]["table"][ids]), atol=1e-6)


@pytest.mark.slow
def test_a_cell_s_statistics_leave_padding_out():
    mask = np.arange(3) < np.array([[2], [2], [1], [1], [0], [2]])
    x, net = fn.Padded(np.where(mask[..., None], X, np.nan), mask), STATEFUL["recurrence"][0]
    expected = running_mean(X[mask[:, 0], 0], X[mask[:, 1], 1])
    np.testing.assert_allclose(means(after_a_pass(net, x)), expected, atol=1e-5)
    assert fn.check(net, x).ok


def test_each_call_sees_the_state_that_the_last_left():
    assert (
        after_a_pass(fn.wire(lambda x, count: count(count(x)[:2]), count=counter()))["count"]["seen"].value
        == 8
    )


@pytest.mark.parametrize(
    "net",
    [
        fn.branch(fn.dropout(0.5), fn.dropout(0.5)),
        fn.wire(lambda x, drop: (drop(x), drop(x)), drop=fn.dropout(0.5)),
        fn.recurrence(fn.parallel(fn.dropout(0.5), fn.identity()), 1)
        >> fn.lift(lambda y: (y[:, 0], y[:, 1])),
    ],
    ids=repr,
)
def test_no_key_is_used_twice(net):
    x = jnp.ones((4, 2, 16))
    masks = [y.tobytes() for n in (0, 1, 0) for y in net(net.init(KEY, x), x, fn.training(jax.random.key(n)))]
    assert len(set(masks)) == 4 and masks[:2] == masks[4:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "around",
    [
        fn.connect,
        fn.residual,
        fn.recompute,
        lambda part: fn.repeat(part, 2),
        lambda part: fn.wire(twice, norm=part),
    ],
)
def test_freeze_train_thaw_reload(around, tmp_path):
    body = fn.dense(4) >> NORM >> fn.dropout(0.2)
    thawed, held = (fn.connect(body=around(part), head=fn.dense(4)) for part in (body, fn.frozen(body)))
    recipe = dict(loss=fn.sum_of_squares(), batch_size=4, epochs=2, key=KEY)
    recipe["optimizer"] = optax.adamw(0.1, weight_decay=0.5)

    def changed(before, after):
        return [bool((a != b).any()) for a, b in zip(*map(jax.tree.leaves, (before, after)), strict=True)]

    first = thawed.init(KEY, X)
    second = fn.train(held, first, (X, X), **recipe).weights
    assert_identical(second["body"], first["body"])
    assert all(changed(first["head"], second["head"]))
    fn.save(tmp_path / "held", second)
    assert_identical(reloaded := fn.load(tmp_path / "held", jax.eval_shape(thawed.init, KEY, X)), second)
    assert all(changed(reloaded, fn.train(thawed, reloaded, (X, X), **recipe).weights))


def lowered(net, x=jax.ShapeDtypeStruct((512, 64), jnp.float32)):  # noqa: B008
    return jax.jit(by_hand(net, TRAINING)).lower(jax.eval_shape(net.init, KEY, x), x, x)


def scratch(net):
    return lowered(net).compile().memory_analysis().temp_size_in_bytes


def block(width):
    return fn.dense(4 * width) >> fn.gelu() >> fn.dense(width)


@pytest.mark.parametrize(
    "stack", [lambda n: fn.repeat(block(64), n), lambda n: fn.reversible(block(32), block(32), n)]
)
def test_a_stack_s_program_does_not_grow_with_depth(stack):
    assert len({len(lowered(stack(n)).as_text().splitlines()) for n in (3, 300)}) == 1


@pytest.mark.slow
def test_a_reversible_stack_s_memory_is_flat_in_depth():
    shallow, deep = (scratch(fn.reversible(block(32), block(32), n)) for n in (4, 64))
    assert deep < 1.1 * shallow
    assert scratch(fn.repeat(block(64), 64)) > 10 * scratch(fn.repeat(block(64), 4))


def test_recompute_keeps_only_its_input():
    assert scratch(fn.repeat(fn.recompute(block(64)), 32)) < scratch(fn.repeat(block(64), 32)) / 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_deep_reversible_stack_rebuilds_its_activations(dtype):
    part = fn.layer_norm() >> fn.dense(16, kernel_init=jax.nn.initializers.normal(0.05)) >> fn.tanh()
    net, x = fn.reversible(part, part, 48), jax.random.normal(KEY, (8, 32), dtype)
    weights = net.init(KEY, x)
    rebuilt, kept = (jax.jit(by_hand(twin, TRAINING))(weights, x, x)[1] for twin in (net, fn.automatic(net)))
    gap = jnp.linalg.norm((rebuilt - kept).astype(float)) / jnp.linalg.norm(kept.astype(float))
    assert gap < {"float32": 1e-5, "bfloat16": 0.03}[dtype]


def unrolled(part, weights, x):
    """A reversible stack as plain JAX code, which autodiff goes back through with every activation kept."""

    def block(halves, own):
        a = halves[0] + part(own["f"], halves[1])
        return (a, halves[1] + part(own["g"], a)), None

    return jnp.concatenate(jax.lax.scan(block, tuple(jnp.split(x, 2, -1)), weights)[0], -1)


def assert_rows_close(found, expected, tolerance):
    """Each example's or each block's gradient, by its own length."""
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = (np.float64(each).reshape(len(each), -1) for each in (ours, theirs))
        assert (np.linalg.norm(ours - theirs, axis=1) <= tolerance * np.linalg.norm(theirs, axis=1)).all()


DRIFTING = {
    "tanh": (fn.dense(16) >> fn.tanh(), 300, np.ones(8), 32),
    "relu": (fn.dense(16) >> fn.relu() >> fn.dense(16), 100, np.ones(8), 32),
    "beside a huge example": (fn.dense(16) >> fn.tanh(), 300, np.array([1e6] + [1] * 7), 32),
    "one feature": (fn.dense(1, kernel_init=jax.nn.initializers.constant(3)), 8, np.ones(8), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRIFTING)
def test_a_reversible_stack_whose_inputs_drift_has_the_right_gradients(name):
    part, times, sizes, width = DRIFTING[name]
    net, dy = fn.reversible(part, part, times), jax.random.normal(KEY, (len(sizes), width))
    x = dy * np.float32(sizes)[:, None]
    weights = net.init(KEY, x)
    expected = jax.jit(jax.grad(lambda *args: (unrolled(part, *args) * dy).sum(), (0, 1)))(weights, x)
    dx, grads = jax.jit(lambda w, x: net.backward(w, net.forward(w, x, TRAINING)[1], dy))(weights, x)
    assert_rows_close((grads, dx), expected, 0.02)  # Saturated, float32's own tanh gradients are further off.


@pytest.mark.slow
def test_a_drifting_reversible_stack_has_second_derivatives_and_works_under_vmap():
    part = fn.dense(4, kernel_init=jax.nn.initializers.normal(3)) >> fn.silu()
    net, x = fn.reversible(part, part, 8), jax.random.normal(KEY, (2, 3, 8))
    weights = net.init(KEY, x[0])

    def by_hand(x):
        return net.backward(weights, net.forward(weights, x, TRAINING)[1], jnp.ones_like(x))[0]

    def with_curvature(gradient):
        return jax.jit(jax.vmap(lambda x: (gradient(x), jax.grad(lambda x: gradient(x).sum())(x))))(x)

    expected = with_curvature(jax.grad(lambda x: unrolled(part, weights, x).sum()))
    assert_rows_close(with_curvature(by_hand), expected, 1e-3)


@pytest.mark.slow
def test_probe_shows_each_call_of_a_drifting_reversible_stack_once():
    part, times, _, _ = DRIFTING["one feature"]
    net, x = fn.reversible(part, part, times), jax.random.normal(KEY, (4, 2))
    weights = net.init(KEY, x)
    expected = jax.grad(lambda weights: (unrolled(part, weights, x) * x).sum())(weights)

    def probed(x):
        return fn.probe(net, weights, x, dy=x)

    for found in probed(x), jax.jit(probed)(x):
        assert [row.path for row in found.rows] == ["", *"fg" * times]
        assert_rows_close(found[""].grads, expected, 1e-3)


def test_repeat_draws_each_layer_s_weights_apart():
    kernels = fn.repeat(fn.dense(4), 3).init(KEY, X)["kernel"]
    assert kernels.shape == (3, 4, 4) and len({kernel.tobytes() for kernel in np.asarray(kernels)}) == 3


def test_a_cell_of_one_s_own_is_the_built_in():
    cell = fn.concat() >> fn.dense(2) >> fn.tanh() >> fn.branch(fn.identity(), fn.identity())
    theirs = fn.rnn(2).init(KEY, X)
    dense = {
        "kernel": jnp.concatenate([theirs["input_kernel"], theirs["hidden_kernel"]]),
        "bias": theirs["bias"],
    }
    assert_same(fn.recurrence(cell, 2)(((), dense, (), ((), ())), X), fn.rnn(2)(theirs, X), 1e-5)


WRONG = fn.attention(3)


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (fn.residual(fn.dense(5)), r"a \(residual\): .*turns float32\(6, 3, 4\) into float32\(6, 3, 5\)"),
        (fn.repeat(fn.dense(5), 2), r"a \(repeat\): .*must keep its input's shape"),
        (fn.reversible(fn.dense(2), fn.dense(4), 2), r"a \(reversible\): .*must keep its input's shape"),
        (fn.dense(3) >> fn.reversible(fn.tanh(), fn.tanh(), 2), r"a/1 \(reversible\): .*must be even"),
        (fn.parallel(fn.tanh(), fn.tanh()), r"a \(parallel\): the input must be a tuple of 2"),
        (
            fn.recurrence(fn.concat() >> fn.dense(2), 2),
            r"a \(recurrence\): the cell must return \(y, state\)",
        ),
        (fn.tied(fn.dense(4), fn.tanh()), r"a \(tied\): its first part must be an embedding"),
        (fn.repeat(fn.frozen(fn.tanh() >> WRONG), 2), r"a/1 \(attention\)"),
        (fn.branch(b=fn.tanh(), c=fn.recompute(WRONG)), r"a/c \(attention\)"),
        (fn.bidirectional(fn.tanh(), WRONG), r"a/backward \(attention\)"),
        (fn.reversible(fn.tanh(), WRONG, 2), r"a/g \(attention\)"),
        (fn.wire(twice, norm=fn.tanh() >> WRONG), r"a/norm/1 \(attention\)"),
    ],
)
def test_a_mismatch_names_its_path(net, words):
    with pytest.raises(fn.LayerError, match=f"^layer {words}"):
        fn.connect(a=net).init(KEY, X)


def test_weights_of_another_depth_are_refused():
    with pytest.raises(fn.LayerError, match=r"stack of 3 on its first axis, but bias has shape \(2, 4\)"):
        fn.repeat(fn.dense(4), 3)(fn.repeat(fn.dense(4), 2).init(KEY, X), X)


@pytest.mark.parametrize(
    "make",
    [
        fn.residual,
        fn.recompute,
        fn.frozen,
        fn.branch,
        fn.parallel,
        fn.bidirectional,
        lambda f: fn.repeat(f, 2),
    ],
)
def test_a_layer_s_maker_is_not_a_layer(make):
    with pytest.raises(TypeError, match=r"did you mean relu\(\)"):
        make(fn.relu)


ONE_LENGTH = fn.lift(lambda w, x, mode: x + w.reshape(1, *x.shape[1:]), lambda key, x: x[0])


@pytest.mark.parametrize("steps", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("end", "has_time"),
    [
        (fn.last_step() >> fn.reshape((2, 2)), False),
        (fn.conv1d(2, 2, padding=(1, 1)), True),
        (fn.flatten() >> fn.dense(8) >> fn.reshape((4, 2)), False),
        (ONE_LENGTH >> fn.conv1d(2, 2, padding=(1, 1)), True),
    ],
    ids=["features", "more steps", "features, from one length", "more steps, from one length"],
)
def test_bidirectional_reverses_time_and_no_other_axis(end, has_time, steps):
    layer, x = fn.dense(4) >> end, X[:, :steps]
    net = fn.bidirectional(layer)
    weights, _, _ = arguments(net, lambda rng: x)

    def apart(weights, x):
        against = layer(weights["backward"], x[:, ::-1])
        return jnp.concatenate([layer(weights["forward"], x), against[:, ::-1] if has_time else against], -1)

    assert_same(*jax.jit(lambda weights, x: (net(weights, x), apart(weights, x)))(weights, x), 1e-6)
    paths = [row.path for row in fn.summary(net, x).rows]
    assert len(paths) == len(set(paths))  # Finding out makes no call that a report could see.


def test_a_rewrite_may_take_time_away_from_bidirectional():
    net = fn.bidirectional(fn.identity())
    net = fn.rewrite(net, lambda path, layer: fn.flatten() >> fn.reshape((3, 4)) if path else layer)
    fixed = fn.bidirectional(fn.identity(), fn.identity())
    fixed = fn.rewrite(fixed, lambda path, layer: fn.last_step() >> fn.reshape((2, 2)) if path else layer)
    assert_identical(fixed(fixed.init(KEY, X), X)[..., 2:], jnp.asarray(X[:, 0].reshape(6, 2, 2)))
    assert_identical(net(net.init(KEY, X), X)[..., 4:], jnp.asarray(X))


def test_a_rule_on_a_tied_embedding_governs_the_lookup_and_one_on_tied_both_uses():
    def no_learning(weights, seen, dy):
        dx, grads = seen.backward(weights, dy)
        return dx, jax.tree.map(jnp.zeros_like, grads)

    net, ids = fn.tied(fn.embedding(5, 4), fn.identity()), np.array([[0, 3]])
    weights, _, dy = arguments(net, lambda rng: ids)

    def table_gradient(path):
        rule = fn.swap_backward(net, no_learning, path=path)
        return jax.jit(by_hand(rule, TRAINING))(weights, ids, dy)[2]["embedding"]["table"]

    by_scores = np.asarray(dy[0]).T @ np.asarray(weights["embedding"]["table"])[ids[0]]
    np.testing.assert_allclose(table_gradient("embedding"), by_scores, atol=1e-6)
    assert not np.any(table_gradient(""))
