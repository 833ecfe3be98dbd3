"""`check` in the dtypes as given: it finds what only they show, and takes no rounding for a fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from support import scale, skip

X = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)


def only_in(dtype, layer, spoil):
    """`layer`, whose `dx` goes through `spoil` in this dtype alone."""

    def rule(weights, seen, dy):
        dx, grads = seen.backward(weights, dy)
        return spoil(dx, seen.x) if dx.dtype == dtype else dx, grads

    return fn.swap_backward(layer, rule, path="", exact=True)


SPOILT = {
    "twice too large": ("float32", fn.dense(3), lambda dx, x: 2 * dx, "factor"),
    "a thousandth too large": ("float32", fn.tanh(), lambda dx, x: 1.001 * dx, "factor"),
    "the last column left out": ("float32", fn.layer_norm(), lambda dx, x: dx.at[:, -1].set(0), "route"),
    "one entry 1% off": ("float32", fn.dense(3), lambda dx, x: dx.at[2, 5].multiply(1.01), "value"),
    "twice too large in bfloat16": ("bfloat16", fn.dense(3), lambda dx, x: 2 * dx, "factor"),
    "a tenth too large in bfloat16": ("bfloat16", fn.tanh(), lambda dx, x: 1.1 * dx, "factor"),
}


@pytest.mark.parametrize("name", SPOILT)
@pytest.mark.slow
def test_a_bug_in_one_dtype_is_a_fault_of_its_layer_alone(name):
    dtype, layer, spoil, kind = SPOILT[name]
    [fault] = fn.check(fn.connect(body=only_in(dtype, layer, spoil)), X.astype(jnp.dtype(dtype))).faults
    assert (fault.path, fault.where, fault.kind) == ("body", "dx", kind)
    assert "in the dtypes as given, though not in float64" in fault.cause


@pytest.mark.slow
def test_kinks_hide_no_such_bug():
    x = np.maximum(np.round(X), 0).reshape(3, 8, 2)
    for layer in fn.relu(), fn.max_pool1d(2):
        assert [f.kind for f in fn.check(only_in("float32", layer, lambda dx, x: 2 * dx), x).faults] == [
            "factor"
        ]


@pytest.mark.slow
def test_every_tied_input_taking_the_whole_gradient_in_float32_is_a_fault():
    def to_every_winner(dx, x):
        return jnp.where(x == x.max(1, keepdims=True), dx.sum(1, keepdims=True), 0)

    layer = only_in("float32", fn.global_max_pool(), to_every_winner)
    assert [fault.kind for fault in fn.check(layer, np.round(X).reshape(2, 12, 2)).faults] == ["ties"]


@pytest.mark.slow
def test_a_combinator_s_own_bug_in_float32_is_found():
    def doubled(part):
        sound = skip(part)

        def backward(weights, cache, dy):
            return sound.backward(weights, cache, 2 * dy if dy.dtype == "float32" else dy)

        return fn.Layer(*sound, parts=sound.parts, rebuild=lambda p: doubled(p[""])).replace(
            backward=backward, name="doubled", rebuild=lambda p: doubled(p[""])
        )

    assert {fault.name for fault in fn.check(doubled(fn.tanh()), X).faults} == {"doubled"}


@pytest.mark.slow
def test_a_gain_of_one_and_a_small_dy_hide_no_such_bug():
    def forgetful(weights, x, dy):
        dx, grads = scale().backward(weights, x, dy)
        return dy if x.dtype == "float32" else dx, grads

    clipped = only_in("float32", fn.identity(), lambda dx, x: jnp.clip(dx, -9, 9))
    for layer in scale().replace(backward=forgetful), clipped:
        assert [fault.where for fault in fn.check(layer, X).faults] == ["dx"]


def test_a_gross_error_is_a_fault_even_where_it_changes_quickly():
    layer = only_in("float32", fn.activation(jnp.sin, jnp.cos), lambda dx, x: -dx)
    assert [fault.kind for fault in fn.check(layer, 100 * X).faults] == ["sign"]


def test_an_output_that_depends_on_the_dtype_gets_a_note():
    report = fn.check(fn.activation(lambda x: x + 5 if x.dtype == "float32" else x, jnp.ones_like), X)
    assert report.ok and [(note.kind, note.where) for note in report.notes] == [("precision", "y")]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("plain", "where"), [(lambda w, x, mode: x, "y"), (None, "dx")])
def test_a_forward_that_is_wrong_in_one_dtype_alone(plain, where, dtype):
    def forward(weights, x, mode):
        return 2 * x if x.dtype == dtype else x, ()

    layer = fn.identity().replace(forward=forward, plain=plain)
    assert [fault.where for fault in fn.check(layer, X.astype(jnp.dtype(dtype))).faults] == [where]


def bernoulli_dropout():
    """Its mask is another in float64, since the draw follows JAX's default dtype."""

    def forward(weights, x, mode):
        mask = jax.random.bernoulli(mode.key, 0.5, x.shape) if mode.training else x == x
        return jnp.where(mask, x, 0), mask

    return fn.Layer(lambda key, x: (), forward, lambda w, mask, dy: (jnp.where(mask, dy, 0), ()))


ROUNDED = {
    "far from zero": (fn.layer_norm(), 1e5 + X),
    "saturated": (fn.activation(jax.nn.softplus, lambda x: 1 - jnp.exp(-jax.nn.softplus(x))), X - 20),
    "a kink that float32 moves": (
        fn.activation(lambda x: jnp.maximum(x, 0.1), lambda x: x > 0.1),
        0 * X + 0.1,
    ),
    "a gradient that cancels": (fn.dense(3) >> fn.batch_norm(), X),
    "other random numbers": (bernoulli_dropout(), X),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_is_no_fault(name, dtype):
    layer, x = ROUNDED[name]
    report = fn.check(layer, x.astype(jnp.dtype(dtype)))
    assert report.ok and {note.kind for note in report.notes} <= {
        "kink",
        *["precision"] * ("random" in name),
    }, report


def test_a_formula_that_loses_digits_gets_a_note():
    layer = fn.activation(jnp.square, lambda x: 2 * ((x + 1e4) - jnp.full_like(x, 1e4) * jnp.sign(x * x + 1)))
    report = fn.check(layer, X)
    assert report.ok and [(note.kind, note.where) for note in report.notes] == [("precision", "dx")]
