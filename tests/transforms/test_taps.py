"""Taps, rules with state, and all that `seen` shows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import labels, normal
from support import KEY, MODES, arguments, assert_identical, assert_same, by_hand, held, rows, skip, stack

TRAINING, SQUARES = MODES["training"], fn.sum_of_squares()
BLOCK = fn.dense(4) >> fn.tanh()


def twice(x, f):
    return f(f(x))


def cell(x, f):
    h = f(x[0] + x[1])
    return h, h


def ends(weights, seen, dy):
    return seen.x, dy


def own(weights, seen, dy):
    return seen.backward(weights, dy)


AROUND = {
    "repeat": (fn.repeat(BLOCK, 3), "0", 3),
    "a stack of stacks": (fn.repeat(fn.repeat(BLOCK, 2), 3), "0", 6),
    "wire": (fn.wire(twice, f=BLOCK), "f/0", 2),
    "recurrence": (fn.recurrence(fn.wire(cell, f=BLOCK), 4), "f/0", 5),
    "recompute": (fn.repeat(fn.recompute(BLOCK), 2), "0", 2),
    "reversible": (fn.reversible(fn.dense(2), fn.tanh(), 3), "f", 3),
    "frozen": (fn.frozen(BLOCK), "0", 1),
    "a user's": (skip(stack(BLOCK, 2)), "0", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AROUND)
def test_a_tap_has_every_call_in_order_and_changes_nothing(name, float64):
    layer, path, calls = AROUND[name]
    tapped = fn.tap(layer, lambda weights, seen, dy: (seen.x, dy, seen.call), name="dense")
    net, untapped = fn.connect(top=tapped), fn.connect(top=layer)
    weights, x, target = arguments(net, normal(3, 5, 4))
    found, expected = (
        jax.jit(fn.backprop(each, SQUARES))(weights, x, target, TRAINING) for each in (net, untapped)
    )
    assert_same((found.grads, found.dx), (expected.grads, expected.dx))
    rows = fn.probe(untapped, weights, x, (found.output - target) / 3, TRAINING).rows
    xs, dys = (
        jnp.stack([getattr(row, field) for row in rows if row.name == "dense"]) for field in ("x", "dy")
    )
    assert_same(found.taps, {f"top/{path}": (xs, dys, jnp.arange(calls, dtype="int32"))})
    assert_same(by_hand(net, TRAINING)(weights, x, target), by_hand(untapped, TRAINING)(weights, x, target))


def test_a_stack_with_a_tap_and_a_rule_is_not_unrolled():
    def program(times):
        net = fn.swap_backward(fn.repeat(BLOCK, times), counting, init=no_count, name="tanh")
        net = fn.tap(net, ends, name="dense")
        return jax.make_jaxpr(fn.statistics(net, SQUARES))(*arguments(net, normal(3, 4)), TRAINING)

    assert str(program(2)).count("dot_general") == str(program(40)).count("dot_general")


@pytest.mark.slow
def test_seen_has_the_products_of_attention_and_of_a_recurrent_layer(float64):
    net = fn.tap(
        fn.embedding(5, 4, float) >> fn.attention(2) >> fn.lstm(3),
        lambda w, seen, dy: seen.products(dy),
        path=[0, 1, 2],
    )
    weights, x, target = arguments(net, labels(5, 3, 6))
    found = jax.jit(fn.backprop(net, SQUARES))(weights, x, target, TRAINING)
    plain = fn.automatic(net).plain
    true = jax.jit(jax.grad(lambda w: ((plain(w, x, TRAINING) - target) ** 2).sum() / 6))(weights)
    assert_same(jnp.einsum("cnpi,cnpo->io", *found.taps["1"]["key/kernel"]), true[1]["key"]["kernel"])
    assert_same(jnp.einsum("cnpi,cnpo->io", *found.taps["2"]["hidden_kernel"]), true[2]["hidden_kernel"])
    assert_same(found.taps["2"]["bias"].sum(axis=(0, 1)), true[2]["bias"])
    assert_identical(found.taps["0"]["table"][0], x[None])


def test_seen_has_the_mode_the_forward_and_the_settings():
    def again(weights, seen, dy):
        return seen.forward(weights, seen.x, seen.mode)[0] - seen.y, seen.settings["rate"]

    net = fn.tap(fn.dense(9) >> fn.dropout(0.5), again, name="dropout")
    difference, rate = fn.backprop(net, SQUARES)(*arguments(net, normal(3, 4)), TRAINING).taps["1"]
    assert not difference.any() and rate.tolist() == [0.5]


def test_a_rule_that_probes_its_own_pass_gets_the_same_masks():
    inner = fn.dense(9) >> fn.dropout(0.5) >> fn.dense(2)

    def to_length_one(weights, seen, dy):
        length = optax.tree.norm(fn.probe(inner, weights, seen.x, dy, seen.mode)[""].grads)
        return seen.backward(weights, dy / length)

    net = fn.connect(fn.swap_backward(inner, to_length_one, path=""))
    grads = jax.jit(fn.backprop(net, SQUARES))(*arguments(net, normal(3, 4)), TRAINING).grads
    assert optax.tree.norm(grads) == pytest.approx(1, 1e-5)


def test_calls_with_one_path_are_told_apart_in_any_backward():
    block = fn.swap_backward(fn.identity(), lambda w, seen, dy: (10 * dy + seen.call + 1, ()), path="")
    net = fn.connect(block, fn.recompute(fn.repeat(block, 2)), fn.tap(block, ends, path=""))
    x = jnp.zeros((1, 1))
    assert by_hand(net, TRAINING)(net.init(KEY, x), x, x)[1] == 4321


@pytest.mark.parametrize(
    "wrap",
    [fn.recompute, lambda block: fn.repeat(fn.recompute(block), 1), None],
    ids=["recompute", "in a stack", "reversible"],
)
def test_other_weights_change_only_the_way_back_where_a_part_runs_again(wrap, float64):
    def negated(weights, seen, dy):
        return seen.backward(jax.tree.map(lambda w: -2 * w, weights), dy)

    block = fn.dense(2) >> fn.tanh() >> fn.dense(2)
    if wrap is None:
        net = fn.reversible(block, fn.identity(), 1)
        expected = fn.reversible(fn.swap_backward(block, negated, path=""), fn.identity(), 1)
    else:
        net, expected = wrap(block), fn.repeat(block, 1) if wrap is not fn.recompute else block
        expected = fn.swap_backward(expected, negated, path="")
    args = arguments(net, normal(3, 4 if wrap is None else 2))
    assert_same(
        by_hand(fn.swap_backward(net, negated, path=""), TRAINING)(*args), by_hand(expected, TRAINING)(*args)
    )


def scaled_by(factor):
    return lambda weights, seen, dy: seen.backward(weights, factor * dy)


@pytest.mark.parametrize("choice", [{"name": "tanh"}, {"path": "block/1"}], ids=str)
def test_a_rule_on_a_combinator_and_one_on_its_part_combine_in_either_order(choice, float64):
    net = fn.connect(block=BLOCK)
    outer_first = fn.swap_backward(fn.swap_backward(net, scaled_by(2), path="block"), scaled_by(3), **choice)
    inner_first = fn.swap_backward(fn.swap_backward(net, scaled_by(3), **choice), scaled_by(2), path="block")
    args = arguments(net, normal(3, 4))
    true = fn.backprop(net, SQUARES)(*args, TRAINING).grads
    for edited in outer_first, inner_first:
        found = fn.backprop(fn.tap(edited, lambda w, seen, dy: dy.sum(0), name="dense"), SQUARES)(
            *args, TRAINING
        )
        assert_same(found.grads, optax.tree.scale(6, true))
        assert_same(found.taps, {"block/0": 6 * true["block"][0]["bias"][None]})
        assert not edited["block"].parts


def test_a_name_chooses_layers_both_inside_and_outside_a_combinator_with_a_rule(float64):
    """The gradient passes two tanh layers, and each triples it."""
    net = fn.connect(BLOCK, fn.tanh())
    edited = fn.swap_backward(fn.swap_backward(net, own, path=0), scaled_by(3), name="tanh")
    weights, x, target = arguments(net, normal(3, 4))
    true = jax.grad(lambda x: SQUARES((), (net(weights, x), target)).mean())(x)
    assert_same(fn.backprop(edited, SQUARES)(weights, x, target, TRAINING).dx, 9 * true)


def no_count(key, weights, x):
    return jnp.ones(())


def counting(weights, seen, dy):
    """Doubling is not a sum, so it shows that each call gets the state that the one before left."""
    return *seen.backward(weights, dy), 2 * seen.state


def counts_in(weights):
    return [
        leaf.value
        for leaf in jax.tree.leaves(weights, is_leaf=lambda w: isinstance(w, fn.State))
        if isinstance(leaf, fn.State)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("repeat", [2] * 3),
        ("wire", 4),
        ("recurrence", 32),
        ("recompute", [2] * 2),
        ("reversible", [2] * 3),
        ("frozen", 1),
        ("a user's", [2] * 2),
    ],
)
def test_a_rule_s_state_moves_on_with_every_call(name, count):
    layer = AROUND[name][0]
    net = fn.swap_backward(layer, counting, init=no_count, name="dense")
    _, x, target = arguments(layer, normal(3, 5, 4))
    weights = net.init(KEY, x)
    found = jax.jit(fn.backprop(net, SQUARES))(weights, x, target, TRAINING)
    assert [state.tolist() for state in counts_in(fn.update_state(weights, found.cache))] == [count]
    assert not counts_in(found.grads)[0].any()
    assert_same(found.dx, fn.backprop(layer, SQUARES)(layer.init(KEY, x), x, target, TRAINING).dx, 1e-5)
    at_inference = fn.backprop(net, SQUARES)(weights, x, target, fn.INFERENCE)
    assert_identical(fn.update_state(weights, at_inference.cache), weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 2),
        ({"microbatch_size": 3}, 4),
        ({"clip_examples": 1.0}, 2),
        ({"update_in_backward": True}, 2),
        ({"compute_dtype": "bfloat16"}, 2),
    ],
    ids=str,
)
def test_train_and_its_checkpoints_carry_a_rule_s_state(options, passes, tmp_path):
    net = fn.swap_backward(
        fn.connect(fn.repeat(BLOCK, 2), fn.dense(2)), counting, init=no_count, name=["tanh", "connect"]
    )
    _, x, target = arguments(net, normal(8, 4))
    recipe = dict(
        loss=SQUARES, optimizer=optax.adamw(0.01, weight_decay=1.0), batch_size=4, key=KEY, **options
    )
    whole = fn.train(net, net.init(KEY, x), (x, target), epochs=2, **recipe)
    for epochs in 1, 2:
        resumed = fn.train(net, net.init(KEY, x), (x, target), epochs=epochs, checkpoints=tmp_path, **recipe)
    assert_identical(resumed.weights, whole.weights)
    assert {float(n) for state in counts_in(whole.weights) for n in state.ravel()} == {2.0 ** (2 * passes)}


@pytest.mark.slow
def test_a_rule_with_state_passes_check_and_saves(tmp_path):
    net = fn.swap_backward(BLOCK, counting, init=no_count, name="dense", exact=True)
    weights = net.init(KEY, np.ones((2, 3), "float32"))
    fn.save(tmp_path / "weights", weights)
    assert_identical(fn.load(tmp_path / "weights", weights), weights)
    assert_identical(weights[0]["kernel"], BLOCK.init(KEY, np.ones((2, 3), "float32"))[0]["kernel"])
    assert fn.check(net, normal(2, 3)(np.random.default_rng(0))).ok


def zeroing(layer):
    def backward(weights, cache, dy):
        dx, grads = layer.backward(weights, cache, dy)
        return dx, jax.tree.map(jnp.zeros_like, grads)

    return fn.Layer(layer.init, layer.forward, backward, parts={"": layer}, rebuild=lambda p: zeroing(p[""]))


def with_state(rule, init=no_count):
    return fn.swap_backward(fn.dense(4), rule, init=init, path="")


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (
            rows(fn.tap(BLOCK, ends, path=0)),
            r" \(rows\): a tap's result or a rule's state cannot be brought out",
        ),
        (rows(with_state(counting)), r" \(rows\): a tap's result or a rule's state cannot be brought out"),
        (zeroing(fn.tap(BLOCK, ends, path=0)), r"/0 \(dense\): a combinator around it puts zeros"),
        (zeroing(with_state(counting)), r"/rule .*: a combinator around it puts zeros"),
        (fn.swap_backward(BLOCK, counting, path=0), r"/0 \(dense\): seen.state is only for a rule .* init="),
        (fn.tap(BLOCK, lambda w, seen, dy: "text", path=0), r"/0 \(dense\): its tap failed"),
        (held(fn.tap(BLOCK, ends, path=0)), r"/0 \(dense\): its tap gave no result"),
        (
            fn.wire(lambda x, f: f(x) + f(x[:, :1]), f=fn.tap(BLOCK, ends, path=0)),
            "/f/0 .* cannot be stacked",
        ),
        (fn.residual(fn.tap(BLOCK, lambda w, seen, dy: seen.products(dy), path="")), ".* no products"),
        (
            fn.tap(fn.identity(), ends, path="").replace(name="mine") >> with_state(own),
            r"/1 .* \(dx, grads, state\)",
        ),
        (with_state(lambda w, seen, dy: (*seen.backward(w, dy), dy)), ".* a state like the one"),
        (with_state(counting, lambda key, w, x: 0), ".* must be floats"),
        (with_state(counting, lambda key, w, x: None), ".* must return its state"),
        (fn.swap_backward(with_state(counting), counting, init=no_count, path=""), ".* already have"),
    ],
    ids=repr,
)
def test_a_request_that_cannot_be_met_names_the_layer(layer, cause):
    net = fn.connect(top=layer)
    with pytest.raises(fn.LayerError, match=f"layer top{cause}"):
        fn.backprop(net, SQUARES)(*arguments(net, normal(3, 5, 4)), TRAINING)


def test_weights_without_the_rule_s_state_and_two_taps_on_one_path():
    weights, x, _ = arguments(fn.connect(fn.dense(4)), normal(3, 4))
    with pytest.raises(fn.LayerError, match=r"layer 0 \(dense\): its rule has state, which is missing"):
        fn.connect(with_state(counting))(weights, x)
    with pytest.raises(fn.LayerError, match=r"layer 0 \(dense\): its path has two taps"):
        fn.tap(fn.tap(BLOCK, ends, path=0), ends, name="dense")
