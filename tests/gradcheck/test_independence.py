"""`check` and `compare` take nothing on trust: no rule is its own oracle, and no point is the only one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from slips import ROWS, STEPS, layer_of
from support import scale


def sine(factor, dtype=None, kind="vjp"):
    """A sine with a custom rule, which is `factor` times the right one. It may compute in `dtype`."""

    def through(f, x):
        return f(x.astype(dtype or x.dtype)).astype(x.dtype)

    if kind == "jvp":
        f = jax.custom_jvp(lambda x: through(jnp.sin, x))
        f.defjvps(lambda dx, y, x: factor * dx * through(jnp.cos, x))
    else:
        f = jax.custom_vjp(lambda x: through(jnp.sin, x))
        f.defvjp(lambda x: (f(x), x), lambda x, dy: (factor * dy * through(jnp.cos, x),))
    return f


def kinds(layer, x=ROWS, **options):
    report = fn.check(layer, x, **options)
    assert not report.unverified, report
    return [(fault.path, fault.kind) for fault in report.faults]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("factor", "faults"), [(1, []), (-1, ["sign"]), (0, ["zero"]), (0.9, ["factor"])])
def test_a_lifted_custom_vjp_with_narrow_floats_inside(dtype, factor, faults):
    assert kinds(fn.lift(sine(factor, dtype))) == [("", kind) for kind in faults]


AROUND = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 1e9, f, jnp.cos, x),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
@pytest.mark.parametrize("around", AROUND)
def test_a_buried_rule_is_blamed_on_its_layer_alone(around, kind):
    assert kinds(fn.tanh() >> fn.lift(AROUND[around](sine(-1, kind=kind)))) == [("1", "sign")]


def through_a_callback(factor):
    f = jax.custom_vjp(lambda x: jax.pure_callback(np.sin, x, x))
    f.defvjp(lambda x: (f(x), x), lambda x, dy: (factor * dy * jnp.cos(x),))
    return fn.lift(lambda x: f(x.astype("float32")).astype(x.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "faults"), [(1, []), (1.02, [("1", "factor")])])
def test_differences_judge_a_rule_around_a_callback(factor, faults):
    report = fn.check(fn.tanh() >> through_a_callback(factor), ROWS)
    assert [(fault.path, fault.kind) for fault in report.faults] == faults and report.ok == (not faults)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
@pytest.mark.parametrize(("factor", "difference"), [(1, 0), (-1, 2)])
def test_compare_looks_inside_a_custom_rule(kind, factor, difference):
    [row] = fn.compare(fn.lift(sine(factor, kind=kind)), ROWS, rounds=1).rows
    assert row.relative_difference == pytest.approx(difference, abs=1e-6)


@pytest.mark.slow
def test_compare_keeps_jaxs_own_rules_and_says_when_it_has_no_reference():
    assert fn.compare(fn.lift(jax.nn.relu), 0 * ROWS, rounds=1).rows[0].difference == 0
    comparison = fn.compare(through_a_callback(-1), ROWS, rounds=1)
    assert np.isnan(comparison.rows[0].difference) and "autodiff cannot" in repr(comparison)


@pytest.mark.parametrize("xp", [jnp, np])
def test_a_backward_that_reads_a_global_in_place_of_its_cache(xp):
    layer = layer_of(xp.sin, lambda x, y, dy: dy * np.cos(ROWS))
    [fault] = fn.check(layer, ROWS, numpy=xp is np).faults
    assert fault.kind == "dependence" and "a global" in fault.cause


def test_a_backward_that_reads_the_first_weights_names_them():
    weights = {"gain": ROWS[0]}
    stale = scale().replace(backward=lambda w, x, dy: (dy * ROWS[:1], scale().backward(w, x, dy)[1]))
    [fault] = fn.check(stale, ROWS, weights=weights).faults
    assert fault.where == "dx" and "gain" in fault.cause


def test_a_mask_of_floats_and_rows_that_add_up_to_one_keep_their_form():
    masked = layer_of(lambda x: jnp.where(x[1] == 1, x[0], 0), lambda x, y, dy: (dy * x[1], 0 * dy))
    assert kinds(masked, (ROWS, np.float32(ROWS > 0))) == []
    loss = layer_of(
        lambda x: -(x[1] * jax.nn.log_softmax(x[0])).sum(-1, keepdims=True),
        lambda x, y, dy: (dy * (jax.nn.softmax(x[0]) - x[1]), -dy * jax.nn.log_softmax(x[0])),
    )
    assert kinds(loss, (ROWS, np.asarray(jax.nn.softmax(ROWS[::-1])))) == []


@pytest.mark.parametrize(("is_masked", "faults"), [(True, []), (False, [("", "declaration")])])
def test_a_result_that_depends_on_the_padding(is_masked, faults):
    def total(x):
        return jnp.where(x.mask[..., None] | (not is_masked), x.values, 0).sum(1)

    x = fn.Padded(STEPS, np.arange(4) < np.array([[4], [2]]))
    assert kinds(fn.Layer(*fn.lift(total)), x) == faults
    assert kinds(fn.lift(total), x) == faults


def test_products_that_are_doubled():
    dense = fn.dense(3)
    doubled = dense.replace(products=lambda *args: jax.tree.map(lambda a: 2 * a, dense.products(*args)))
    assert kinds(doubled) == [("", "declaration")]
