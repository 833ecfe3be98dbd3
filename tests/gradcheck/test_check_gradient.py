"""`check_gradient` on JAX functions and NumPy pairs."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from slips import LABELS, OTHER, ROWS

X, GAIN, BIAS = ROWS.astype(float), OTHER[0].astype(float), OTHER[1].astype(float)


def found(f, *args, **constants):
    report = fn.check_gradient(f, *args, **constants)
    assert not report.unverified, report
    return [(fault.where, fault.kind) for fault in report.faults]


def pair(f, derivative):
    return lambda x: (f(x), x), lambda dy, x: dy * derivative(x)


def batchnorm_forward(x, gamma, beta, bn_param):
    std = np.sqrt(x.var(0) + bn_param.get("eps", 1e-5))
    bn_param["running_mean"] = 0.9 * bn_param.get("running_mean", 0) + 0.1 * x.mean(0)
    z = (x - x.mean(0)) / std
    return gamma * z + beta, (z, std, gamma)


def batchnorm_backward(dout, cache, mean=1):
    z, std, gamma = cache
    dx = gamma / std * (dout - mean * dout.mean(0) - z * (dout * z).mean(0))
    return dx, (dout * z).sum(0), dout.sum(0)


@pytest.mark.parametrize("settings", [{"mode": "train"}, {"eps": 1e-3, "running_mean": np.zeros(5)}])
def test_an_assignment_s_batch_norm_needs_no_adapter(settings):
    before = dict(settings)
    report = fn.check_gradient((batchnorm_forward, batchnorm_backward), X, GAIN, BIAS, settings)
    assert repr(report) == "No fault in dx, dgamma, dbeta." and report.verdict == "right"
    wrong = batchnorm_forward, partial(batchnorm_backward, mean=0)
    assert found(wrong, X, GAIN, BIAS, settings) == [("dx", "term")]
    np.testing.assert_equal(settings, before)


@pytest.mark.parametrize(
    ("backward", "faults"),
    [
        (lambda dy, c: (dy * c[1], (dy * c[0]).sum()), []),
        (lambda dy, c: (dy * c[1], (dy * c[0]).mean()), [("dscale", "factor")]),
        (lambda dy, c: dy * c[1], []),
        (lambda dy, c: (dy * c[1], None), []),
        (lambda dy, c: (None, None), [("dx", "structure")]),
        (lambda dy, c: (dy, dy, dy), [("backward", "structure")]),
        (lambda dy, c: dy.T, [("dx", "transposed")]),
        (lambda dy, c: c[2], [("backward", "error")]),
    ],
)
def test_a_python_number_has_a_gradient_if_the_backward_gives_one(backward, faults):
    assert found((lambda x, scale: (x * scale, (x, scale)), backward), X, 1.5) == faults


def test_outputs_may_come_one_by_one_before_the_cache():
    def forward(h, c):
        return h * c, np.sin(c), (h, c)

    def backward(dh, dc, cache, share=1):
        return dh * cache[1], dh * cache[0] + share * dc * np.cos(cache[1])

    assert found((forward, backward), X, OTHER) == []
    assert found((forward, partial(backward, share=0)), X, OTHER) == [("dc", "zero")]


def test_a_gradient_for_integers_is_not_passed_in_silence():
    product = lambda x, w: (x * w, (x, w)), lambda dy, cache: (-dy * cache[1], dy * cache[0])
    report = fn.check_gradient(product, np.arange(5), GAIN)
    assert [(each.where, "integers" in each.cause) for each in report.unverified] == [("dx", True)]


def test_a_coarse_quantiser_is_not_taken_for_rounding():
    assert not fn.check_gradient(pair(lambda x: np.round(4 * x) / 4, np.ones_like), X)


def test_integers_trees_keywords_and_several_outputs():
    def forward(p, ids, *, power):
        return (p["table"][ids] ** power, ids, p["gain"].sum()), (p, ids)

    def backward(dy, cache, add=np.add.at):
        (p, ids), dtable = cache, np.zeros_like(cache[0]["table"])
        add(dtable, ids, dy[0] * 3 * p["table"][ids] ** 2)
        return {"table": dtable, "gain": dy[2] + 0 * p["gain"]}

    args = {"table": X.T, "gain": GAIN}, LABELS
    assert fn.check_gradient((forward, backward), *args, power=3).gradients == ("dp/gain", "dp/table")
    assert found((forward, backward), *args, power=3) == []
    overwriting = partial(backward, add=np.ndarray.__setitem__)
    [fault] = fn.check_gradient((forward, overwriting), *args, power=3).faults
    assert (fault.where, fault.kind) == ("dp/table", "overwritten") and "y/0" in fault.cause


RIGHT = {
    "a wave far from zero": (pair(np.sin, np.cos), 1e5 + X),
    "a large offset": (pair(lambda x: 1e6 + np.sin(x), np.cos), X),
    "tiny values": (pair(lambda x: 1e-20 * x * x, lambda x: 2e-20 * x), X),
    "a root near its edge": (pair(np.sqrt, lambda x: 0.5 / np.sqrt(x)), np.exp(6 * X)),
    "a shifted domain": (pair(lambda x: np.log(x - 1), lambda x: 1 / (x - 1)), np.array([1.1, 1.2, 1.5])),
    "jumps": (pair(lambda x: x + np.floor(x), np.ones_like), 2 * X),
    "float16": (pair(lambda x: np.tanh(x.astype("float16")), lambda x: 1 - np.tanh(x) ** 2), X),
    "a narrow branch": (pair(lambda x: x + np.sin(x.astype(jnp.bfloat16)), lambda x: 1 + np.cos(x)), X),
    "a narrow kink": (pair(lambda x: abs(x.astype("float16")).astype(float), np.sign), X),
    "complex": (pair(lambda z: z * z, lambda z: 2 * z), X + 1j * OTHER),
    "written with jnp": (pair(lambda x: x.at[:].multiply(x), lambda x: 2 * x), X),
}


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_hard_for_differences(name):
    (forward, backward), x = RIGHT[name]
    assert found((forward, backward), x) == []
    [fault] = fn.check_gradient((forward, lambda dy, x: 0.8 * backward(dy, x)), x).faults
    assert fault.relative_error == pytest.approx(0.2, abs=0.02)


def test_a_narrow_branch_is_not_taken_for_a_flat_one():
    assert found(pair(lambda x: x + np.sin(x.astype(jnp.bfloat16)), np.ones_like), X)


def test_what_rounding_hides_is_not_verified():
    report = fn.check_gradient(pair(lambda x: (1000 + x).astype(jnp.bfloat16), np.ones_like), X / 10)
    assert (report.verdict, report.ok, bool(report)) == ("not verified", False, False)
    assert "rounds too coarsely" in repr(report) and "No fault" not in repr(report)


def test_a_backward_that_spoils_its_cache_gets_a_note():
    def backward(dy, cache):
        cache *= dy
        return cache

    report = fn.check_gradient((lambda x: (np.sin(x), np.cos(x)), backward), X)
    assert report.ok and [(note.where, note.kind) for note in report.notes] == [("cache", "writes")]


def scaled_power(factor):
    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def f(power, x, w, ids):
        return x[ids] ** power * w, ids

    def backward(power, cache, dy):
        x, w, ids = cache
        dx = jnp.zeros_like(x).at[ids].add(dy[0] * w * power * x[ids] ** (power - 1))
        return dx, factor * (dy[0] * x[ids] ** power).sum(0, keepdims=True), None

    f.defvjp(lambda power, *args: (f(power, *args), args), backward)
    return f


@pytest.mark.parametrize(("factor", "faults"), [(1, []), (-1, [("dw", "sign")])])
def test_a_custom_vjp_with_settings_and_integers(factor, faults):
    assert found(scaled_power(factor), 3, jnp.asarray(ROWS), OTHER[:1], LABELS[:2]) == faults


@pytest.mark.parametrize(("rule", "faults"), [(jnp.cos, []), (lambda x: -jnp.cos(x), [("dx", "sign")])])
def test_a_custom_jvp_on_a_python_number(rule, faults):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvps(lambda dx, y, x: dx * rule(x))
    assert found(f, 0.3) == faults


@pytest.mark.parametrize(("factor", "faults"), [(2, []), (3, [("dx", "factor")])])
def test_a_rule_that_cannot_be_traced(factor, faults):
    f = jax.custom_vjp(lambda x: x * x)
    f.defvjp(lambda x: (x * x, x), lambda x, dy: (factor * np.asarray(x) * dy,))
    assert found(f, ROWS) == faults and not jax.config.jax_enable_x64


def test_a_forward_rule_must_give_the_function_s_output():
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.cos(x), x), lambda x, dy: (dy * jnp.cos(x),))
    assert found(f, ROWS) == [("y", "value")]


@pytest.mark.parametrize(
    ("f", "where", "words"),
    [
        ((lambda x: x.square(), np.add), "forward", "AttributeError"),
        ((np.sin, np.add), "forward", "must return (y, cache)"),
        ((lambda x: (x > 0, x), np.add), "forward", "no floats"),
        (np.sin, "backward", "pass the pair"),
        (scaled_power(1), "forward", "TypeError"),
    ],
)
def test_code_that_cannot_run_is_a_fault_and_no_traceback(f, where, words):
    [fault] = fn.check_gradient(f, X).faults
    assert fault.where == where and words in fault.cause, fault


@pytest.mark.parametrize(
    ("f", "x", "words"),
    [
        (fn.relu(), X, "needs check"),
        (3, X, "takes a function"),
        (jnp.sin, LABELS, "float array"),
        (jnp.sin, X * np.nan, "NaN"),
    ],
)
def test_bad_arguments(f, x, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fn.check_gradient(f, x)


@pytest.mark.slow
def test_pytorch_is_not_imported_without_tensors():
    script = "import sys, funnet; assert funnet.check_gradient(abs, 1.0) and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
