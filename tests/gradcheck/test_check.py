"""Whom `check` blames, what it lets pass, and how it reports."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
import mutants
from support import KEY, centre, counter, fan, held, rows, scale, skip, stack
from table import CASES

X = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
FLIPPED = fn.activation(jnp.cos, jnp.sin, name="flipped")


def blamed(net, x=X, **options):
    return {(fault.path, fault.name, fault.kind) for fault in fn.check(net, x, **options).faults}


def misrouted(combinator, spoil):
    """`combinator`, still with parts, but with `spoil(dx, dy)` for its `dx`."""

    def backward(weights, cache, dy):
        dx, grads = combinator.backward(weights, cache, dy)
        return spoil(dx, dy), grads

    def rebuild(parts):
        return misrouted(combinator.rebuild(parts), spoil)

    return fn.Layer(
        *list(combinator)[:2], backward, name="misrouted", parts=combinator.parts, rebuild=rebuild
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["identity", "connect", "conv groups", "softmax loss, one-hot", "squares, labels"]
)
def test_built_ins_pass(name):
    report = fn.check(CASES[name].layer, CASES[name].draw(np.random.default_rng(0)))
    assert (report.faults, report.inexact, report.notes) == ((), (), ())


@pytest.mark.slow
def test_the_paper_cnn_passes():
    report = fn.check(fn.models.build("paper-cnn"), fn.datasets.mnist_sample()[1][0][:2])
    assert repr(report) == "No fault in 10 layers."


@pytest.mark.slow
def test_a_combinator_is_named_when_its_parts_are_right():
    [fault] = fn.check(fn.tanh() >> misrouted(skip(fn.dense(6)), lambda dx, dy: dx - dy), X).faults
    assert (fault.path, fault.name, fault.where, fault.kind) == ("1", "misrouted", "dx", "sum")


def test_a_combinator_and_its_part_are_both_named_when_both_are_wrong():
    net = misrouted(fan(a=FLIPPED, b=scale()), lambda dx, dy: dx / 2)
    assert blamed(net) == {("a", "flipped", "sign"), ("", "misrouted", "factor")}


@pytest.mark.slow
def test_a_scan_that_runs_backward_in_the_wrong_order():
    def unreversed(layer):
        def backward(weights, cache, dy):
            return jax.lax.scan(lambda dy, step: layer.backward(*step, dy), dy, (weights, cache))

        init, forward, _ = stack(layer, 3)
        return fn.Layer(
            init, forward, backward, name="loop", parts={"": layer}, rebuild=lambda p: unreversed(p[""])
        )

    assert {fault[:2] for fault in blamed(unreversed(fn.dense(6) >> fn.tanh()))} == {("", "loop")}


def test_two_bugs_that_cancel_are_both_found():
    assert blamed(FLIPPED >> FLIPPED) == {("0", "flipped", "sign"), ("1", "flipped", "sign")}


@pytest.mark.slow
@pytest.mark.parametrize("around", [lambda layer: stack(layer, 6), rows], ids=["scan", "vmap"])
def test_every_call_is_checked_on_its_real_input(around):
    wrong_past_five = fn.activation(lambda x: x + 1, lambda x: 1.0 + (x > 5), name="late")
    x = np.float32([[0, -1]] * 6) + (np.arange(6)[:, None] if around is rows else 0)
    assert blamed(around(wrong_past_five), x - 1) == set()
    assert {fault[:2] for fault in blamed(around(wrong_past_five), x + 0.5)} == {("", "late")}


def test_a_gain_of_one_hides_nothing():
    forgetful = scale().replace(backward=lambda w, x, dy: (dy, {"gain": (dy * x).sum(0)}))
    assert blamed(forgetful, weights=forgetful.init(KEY, X)) == {("", "scale", "unchanged")}


@pytest.mark.slow
def test_the_layer_that_makes_a_nan_is_named_and_not_those_it_reaches():
    log = fn.activation(jnp.log, lambda x: 1 / x, name="log")
    assert blamed(log >> fn.connect(fn.dense(2), fn.tanh())) == {("0", "log", "nan")}


@pytest.mark.parametrize(("factor", "faults"), [(0.5, []), (1, ["factor"])])
def test_differences_take_over_where_autodiff_alone_gives_nan(factor, faults):
    root = fn.activation(
        lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), lambda x: jnp.where(x > 0, factor / jnp.sqrt(x), 0)
    )
    report = fn.check(root, X)
    assert [fault.kind for fault in report.faults] == faults and report.notes[0].kind == "differences"


@pytest.mark.slow
def test_an_overflow_that_float64_would_hide():
    naive = fn.activation(lambda x: jnp.log1p(jnp.exp(x)), jax.nn.sigmoid, name="softplus")
    assert blamed(naive >> fn.dense(2), X + 100) == {("0", "softplus", "nan")}


@pytest.mark.slow
def test_a_mask_of_minus_infinity_is_no_fault():
    mask = fn.lift(lambda x: jnp.where(jnp.arange(6)[None] < 4, x, -jnp.inf))
    assert blamed(mask >> fn.softmax()) == set()


@pytest.mark.slow
def test_another_side_of_a_tie_is_noted_and_passes():
    report = fn.check(
        fn.connect(mutants.pool("last tie wins"), fn.flatten()), np.zeros((2, 4, 4, 1), np.float32)
    )
    assert report.ok
    assert [(note.path, note.kind) for note in report.notes] == [("0", "kink")]


def test_a_bug_at_zero_alone_is_no_kink():
    guarded = mutants.elementwise(jnp.sin, lambda x, y, dy: jnp.where(x == 0, 0, dy * jnp.cos(x)))
    assert blamed(guarded, np.maximum(X, 0)) == {("", "copy", "special")}


@pytest.mark.slow
def test_an_inexact_rule_is_reported_as_such():
    through = fn.activation(jnp.sign, jnp.ones_like, name="sign")
    assert blamed(through) == {("", "sign", "nonzero")}
    report = fn.check(fn.dense(4) >> skip(through.replace(exact=False)) >> fn.dense(2), X)
    assert report.ok
    assert [(found.path, found.name, found.where) for found in report.inexact] == [("1", "sign", "dx")]
    assert "inexact in layer 1 (sign): dx: the true gradient is zero" in repr(report)


def test_an_inexact_rule_must_still_have_the_right_shapes():
    assert blamed(mutants.dense("bias not summed").replace(exact=False)) == {("", "copy", "sum")}


@pytest.mark.slow
def test_state_and_frozen_weights_are_constants():
    assert blamed(centre() >> held(fn.dense(6)) >> counter()) == set()
    learning = centre().replace(
        backward=lambda w, c, dy: (centre().backward(w, c, dy)[0], {"mean": fn.State(-dy[:1])})
    )
    assert blamed(learning) == {("", "centre", "nonzero")}


def test_a_state_without_a_next_value():
    assert blamed(fn.connect(counter().replace(forward=lambda w, x, mode: (x, ())))) == {
        ("0", "counter", "state")
    }


def test_integers_have_no_gradient():
    rounded = fn.Layer(mutants.NO_WEIGHTS, lambda w, x, mode: (x.astype("int32"), ()), lambda *_: 1 / 0)
    halved = fn.Layer(mutants.NO_WEIGHTS, lambda w, x, mode: (x / 2, ()), lambda w, cache, dy: (None, ()))
    assert blamed(rounded >> halved) == set()
    assert blamed(rounded >> halved.replace(backward=lambda w, cache, dy: (dy, ()))) == {
        ("1", "layer", "structure")
    }


def test_a_backward_that_raises_or_smuggles():
    assert blamed(fn.tanh() >> scale().replace(backward=lambda *_: 1 / 0)) == {("1", "scale", "error")}
    stash = []
    smuggler = fn.Layer(
        mutants.NO_WEIGHTS,
        lambda w, x, mode: (stash.append(x) or x * x, ()),
        lambda w, cache, dy: (2 * stash[-1] * dy, ()),
    )
    assert blamed(smuggler) == {("", "layer", "cache")}


def test_differences_catch_a_stopped_gradient_that_autodiff_trusts():
    [fault] = fn.check(fn.lift(lambda x: x * jax.lax.stop_gradient(x)), X).faults
    assert fault.kind == "numeric" and "0.5 times" in fault.cause and "stop_gradient" in fault.cause


def step(sign):
    """A step function, whose plain definition has a sigmoid's slope."""

    def plain(weights, x, mode):
        smooth = jax.nn.sigmoid(x)
        return smooth + jax.lax.stop_gradient((x > 0) - smooth)

    def slope(x):
        return sign * jax.nn.sigmoid(x) * jax.nn.sigmoid(-x)

    return fn.activation(lambda x: (x > 0).astype(x.dtype), slope, name="step").replace(plain=plain)


@pytest.mark.slow
def test_a_surrogate_slope_is_held_to_the_plain_definition():
    def around(layer):
        return fn.dense(6) >> fn.wire(lambda x, f: x * f(x), f=layer) >> fn.dense(2)

    report = fn.check(around(step(1)), X)
    assert report.ok
    assert [(note.path, note.kind) for note in report.notes] == [("1/f", "surrogate")]
    assert blamed(around(step(-1))) == {("1/f", "step", "sign")}


@pytest.mark.slow
def test_a_stopped_gradient_is_a_note_unless_the_layer_says_so():
    def notes(layer):
        report = fn.check(fn.dense(6) >> fn.residual(layer), X)
        assert report.ok
        return [(note.path, note.kind) for note in report.notes]

    assert notes(fn.lift(jax.lax.stop_gradient)) == [("1", "constant")]
    assert notes(fn.stop_gradient()) == []


def test_differences_clear_a_backward_when_autodiff_is_wrong():
    report = fn.check(fn.connect(fn.activation(lambda x: x * jax.lax.stop_gradient(x), lambda x: 2 * x)), X)
    assert report.ok
    assert [(note.path, note.kind) for note in report.notes] == [("0", "oracle")]


def root(x):
    return jax.lax.while_loop(
        lambda y: abs(y * y - x).max() > 64 * jnp.finfo(x.dtype).eps, lambda y: (y + x / y) / 2, x
    )


@pytest.mark.parametrize(("slope", "faults"), [(0.5, set()), (0.501, {("1", "root", "factor")})])
def test_differences_alone_judge_a_while_loop(slope, faults):
    assert blamed(fn.sigmoid() >> fn.activation(root, lambda x: slope / jnp.sqrt(x), name="root")) == faults


def test_differences_explain_a_slip_in_a_while_loop():
    [fault] = fn.check(fn.activation(root, lambda x: 1 / (2 * x)), abs(X) + 0.1).faults
    assert (fault.kind, fault.expected) == ("input", None) and fault.numeric != fault.found


def test_a_while_loop_that_stops_at_a_tolerance_passes():
    def fixed_point(x):
        def step(y):
            return jnp.tanh(x + y / 2)

        return jax.lax.while_loop(lambda y: abs(step(y) - y).max() > 1e-5, step, 0 * x)

    assert blamed(mutants.elementwise(fixed_point, lambda x, y, dy: dy / (1 / (1 - y * y) - 0.5))) == set()


def test_a_callback_may_differ_between_the_modes():
    def backward(weights, training, dy):
        factor = 2 if training.value else 1
        like = jax.ShapeDtypeStruct(dy.shape, jnp.float32)
        dx = jax.pure_callback(lambda dy: factor * np.asarray(dy), like, dy.astype(jnp.float32))
        return dx.astype(dy.dtype), ()

    layer = fn.Layer(mutants.NO_WEIGHTS, lambda w, x, mode: (x, fn.Static(mode.training)), backward)
    assert [(fault.kind, fault.modes) for fault in fn.check(layer, X).faults] == [("factor", ("training",))]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_layer_that_drops_precision_inside_passes(dtype):
    assert blamed(fn.lift(lambda x: x + jnp.tanh(x.astype(dtype)).astype(x.dtype)) >> fn.dense(2)) == set()


def test_a_layer_that_refuses_float64_is_checked_as_given():
    def strict(factor):
        return fn.activation(lambda x: jax.lax.mul(x, np.float32(2)), lambda x: factor)

    assert {note.kind for note in fn.check(strict(2), X).notes} == {"precision"}
    assert blamed(strict(2.002)) == {("", "activation", "factor")}


def test_jaxs_settings_and_the_callers_arrays_stay_as_they_were():
    before, x = dict(jax.config.values), X.copy()
    assert not fn.check(FLIPPED, x)
    with pytest.raises(fn.LayerError):
        fn.check(fn.max_pool2d(2), x)
    assert dict(jax.config.values) == before
    assert jnp.ones(1).dtype == jnp.float32
    np.testing.assert_array_equal(x, X)


@pytest.mark.slow
def test_with_float64_enabled_and_only_a_shape(float64):
    assert blamed(fn.dense(3) >> FLIPPED, jax.ShapeDtypeStruct((2, 4), jnp.float64)) == {
        ("1", "flipped", "sign")
    }


def test_the_assertion_form_shows_the_report():
    report = fn.check(fn.connect(body=FLIPPED), X)
    with pytest.raises(AssertionError) as caught:
        report.assert_ok()
    lines = str(caught.value).splitlines()
    assert lines[0] == "FAULT in layer body (flipped): dx: the sign is flipped"
    assert re.fullmatch(r"    dx\[\d, \d\] is \S+, by autodiff \S+, by central differences \S+", lines[1])
    assert lines[2:] == ["    relative error 2", "1 fault in 2 layers."]


@pytest.mark.parametrize(
    ("layer", "x", "options", "cause"),
    [
        (fn.relu, X, {}, "did you mean relu()?"),
        (fn.relu(), (5, 6), {}, "jax.ShapeDtypeStruct"),
        (fn.relu(), X * np.nan, {}, "x holds NaN"),
        (fn.relu(), X[:0], {}, "x is empty"),
        (fn.relu(), X, {"key": 0}, "jax.random.key(0)"),
        (fn.relu() >> fn.conv2d(2, 3), X, {}, "layer 1 (conv2d): the input must have the axes"),
        (fn.relu() >> fn.dense(2), X, {"weights": ((), ())}, "layer 1 (dense): the weights do not fit"),
    ],
)
@pytest.mark.parametrize("analyse", [fn.check, fn.compare])
def test_bad_input(analyse, layer, x, options, cause):
    with pytest.raises((TypeError, ValueError), match=re.escape(cause)):
        analyse(layer, x, **options)


@pytest.mark.parametrize(
    ("first", "second", "ok"),
    [
        (jnp.greater_equal, jnp.less_equal, False),
        (jnp.greater, jnp.less, False),
        (jnp.greater, jnp.less_equal, True),
    ],
)
def test_a_tie_between_two_inputs(first, second, ok):
    larger = mutants.elementwise(
        lambda x: jnp.maximum(*x), lambda x, y, dy: (dy * first(*x), dy * second(*x))
    )
    assert blamed(larger, (X, X)) == (set() if ok else {("", "copy", "ties")})


@pytest.mark.parametrize(("at_zero", "ok"), [(0, False), (0.2, True), (0.5, True), (1, True), (1.2, False)])
def test_a_slope_at_a_kink_must_lie_between_its_sides(at_zero, ok):
    leaky = fn.activation(
        lambda x: jnp.maximum(x, 0.2 * x), lambda x: jnp.where(x == 0, at_zero, 0.2 + 0.8 * (x > 0))
    )
    assert blamed(leaky, X * (abs(X) > 0.5)) == (set() if ok else {("", "activation", "special")})


def test_several_kinks_in_one_entry_are_no_fault():
    half = fn.activation(lambda x: jnp.maximum(x, 0), lambda x: x > 0)
    block = fn.dense(8, bias=False) >> half >> fn.dense(3)
    assert blamed(block.replace(backward=block.backward), 0 * X) == set()


@pytest.mark.parametrize(("factor", "faults"), [(1, []), (0.9, ["factor"])])
def test_a_wrong_factor_shows_through_bfloat16(factor, faults):
    coarse = mutants.elementwise(
        lambda x: jnp.tanh(x).astype(jnp.bfloat16),
        lambda x, y, dy: (factor * dy * (1 - y * y)).astype(x.dtype),
    )
    report = fn.check(coarse, X)
    assert [fault.kind for fault in report.faults] == faults
    assert faults or "rounding may hide an error of 3.1%" in report.notes[0].cause


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_bug_behind_one_toss_of_a_coin(seed):
    def forward(weights, x, mode):
        return x * jax.random.bernoulli(mode.key, 0.8) if mode.training else x, ()

    [fault] = fn.check(fn.connect(fn.identity().replace(forward=forward)), X, key=jax.random.key(seed)).faults
    assert (fault.path, fault.modes) == ("0", ("training",))


def test_a_rebuild_that_ignores_its_parts():
    with pytest.raises(fn.LayerError, match=r"layer 0 \(skip\): its rebuild must use the parts"):
        fn.check(fn.connect(skip(FLIPPED).replace(rebuild=lambda parts: skip(FLIPPED))), X)


def test_a_rebuild_that_exchanges_its_parts():
    net = fn.connect(fn.dense(6), fn.tanh()).replace(rebuild=lambda parts: fn.connect(parts[1], parts[0]))
    with pytest.raises(fn.LayerError, match=r"layer 0 \(connect\): its rebuild must leave each part under"):
        fn.check(fn.connect(net), X)


def forgetful(layer, gain=1.0):
    def forward(weights, x, mode):
        return layer.forward(weights, gain * x, mode)

    def backward(weights, cache, dy):
        dx, grads = layer.backward(weights, cache, dy)
        return gain * dx, grads

    return fn.Layer(layer.init, forward, backward, parts={"": layer}, rebuild=lambda p: forgetful(p[""]))


@pytest.mark.parametrize(
    "layer",
    [forgetful(scale(), 0.5), fn.repeat(scale(), 3).replace(rebuild=lambda parts: fn.repeat(parts[""], 2))],
    ids=["one that changes values", "one that changes the weights"],
)
def test_a_rebuild_that_forgets_a_setting(layer):
    assert blamed(fn.connect(layer)) == {("0", layer.name, "rebuild")}


def test_a_layer_that_was_not_checked_is_not_ok():
    def idle(parts):
        return fn.Layer(*fn.identity(), parts=parts, rebuild=idle)

    report = fn.check(idle({0: FLIPPED}), X)
    assert (report.verdict, report.ok, report.faults) == ("not verified", False, ())
    with pytest.raises(AssertionError, match=r"NOT VERIFIED in layer 0 \(flipped\): y: it did not run"):
        report.assert_ok()
    assert repr(report).endswith("Not verified in 2 layers.")


def test_an_error_in_a_backward_has_its_line():
    [fault] = fn.check(scale().replace(backward=lambda *_: 1 / 0), X).faults
    assert re.search(r"ZeroDivisionError: .*, at test_check.py:\d+$", fault.cause)


def test_a_kink_hides_no_other_bug():
    clipped = mutants.elementwise(
        lambda x: jnp.maximum(x, 0), lambda x, y, dy: jnp.clip(dy, -10, 10) * (x > 0)
    )
    assert blamed(clipped, X * (abs(X) > 0.5)) == {("", "copy", "nonlinear")}
