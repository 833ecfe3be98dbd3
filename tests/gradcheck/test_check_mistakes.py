"""`check` explains the usual slips, explains no others, and says where and how large the error is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from slips import IMAGES, MATRIX, OTHER, ROWS, STEPS, layer_of, slips, total

SLIPS = slips(jnp)


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_explained(name):
    f, rule, x, kind, words = SLIPS[name]
    fault = fn.check(layer_of(f, rule), x).faults[0]
    assert fault.kind == kind and words in fault.cause, fault
    assert 0 < fault.relative_error <= 2


def test_round_numbers_mislead_no_explanation():
    """At (2, 3), adding dy would also mend the first gradient. At ones, every error is a constant factor."""
    f, rule, *_ = SLIPS["own operand"]
    faults = fn.check(layer_of(f, rule), (np.float32(2), np.float32(3))).faults
    assert [fault.kind for fault in faults] == ["order", "order"]
    f, rule, *_ = SLIPS["tanh of x"]
    assert fn.check(layer_of(f, rule), np.full((4, 2), 2, np.float32)).faults[0].kind == "input"


@pytest.mark.parametrize(("slope", "kind"), [(lambda x: jnp.cos(3 * x), "factor"), (jnp.tan, "slope")])
def test_one_number_is_off_by_a_factor_only_if_it_is_so_elsewhere_too(slope, kind):
    [fault] = fn.check(fn.activation(lambda x: jnp.sin(3 * x), slope), np.float32(0.4)).faults
    assert fault.kind == kind


@pytest.mark.parametrize("xp", [jnp, np])
@pytest.mark.parametrize(
    ("rule", "kind"),
    [(lambda x, y, dy: dy * x, "factor"), (lambda x, y, dy: dy * 2 * x / len(x), "batch")],
)
def test_a_factor_is_blamed_on_the_batch_size_only_if_it_follows_it(xp, rule, kind):
    """With two examples, both rules give half of the gradient."""
    [fault] = fn.check(layer_of(lambda x: xp.square(xp.asarray(x)), rule), ROWS[:2], numpy=xp is np).faults
    assert fault.kind == kind


def test_two_gradients_that_have_changed_places():
    layer = layer_of(lambda x: x[0] / x[1], lambda x, y, dy: (-dy * y / x[1], dy / x[1]))
    assert fn.check(layer, (ROWS, ROWS + 5)).faults[0].cause == "it is the right value of dx/1"


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def norm_rule(of_mean, of_variance):
    def rule(x, y, dy):
        terms = of_mean * dy.mean(-1, keepdims=True) + of_variance * y * (dy * y).mean(-1, keepdims=True)
        return (dy - terms) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    return layer_of(normalised, rule)


GENERAL = {
    "norm without the mean": (norm_rule(0, 1), "term", "a term that stays the same along axis 1"),
    "norm without the variance": (norm_rule(1, 0), "term", "the path through the variance"),
    "norm that is not divided": (
        layer_of(normalised, lambda x, y, dy: dy - dy.mean(-1, keepdims=True) - y * total(dy * y) / 5),
        "dependence",
        "halving x multiplies the true gradient by 2,",
    ),
    "assigned, not added": (
        fn.activation(lambda x: jnp.sin(x) + jnp.tanh(x), jnp.cos),
        "path",
        "adding dy * (1 - tanh(x)**2) makes it right",
    ),
    "a factor for each row": (
        layer_of(jax.nn.softmax, lambda x, y, dy: y * (dy - total(dy * y)) * total(x * x)),
        "scale",
        "a factor that stays the same along axis 1",
    ),
}


@pytest.mark.parametrize("name", GENERAL)
def test_a_mistake_that_has_no_rule_is_described(name):
    layer, kind, words = GENERAL[name]
    [fault] = fn.check(layer, ROWS).faults
    assert fault.kind == kind and words in fault.cause, fault


def recurrent(xp, overwritten):
    """A recurrence whose backward sets one of its two gradients with `=`, where `+=` belongs."""

    def forward(weights, x, mode):
        states = [0 * x[:, 0]]
        for t in range(x.shape[1]):
            states.append(xp.tanh(x[:, t] @ weights["wx"] + states[t] @ weights["wh"]))
        return xp.stack(states[1:], 1), (x, states)

    def backward(weights, cache, dy):
        (x, states), dxs, grads, dh = cache, [], dict(wx=0, wh=0), 0
        for t in reversed(range(x.shape[1])):
            dz = (dy[:, t] + dh) * (1 - states[t + 1] ** 2)
            for name, read in ("wx", x[:, t]), ("wh", states[t]):
                grads[name] = read.T @ dz + (0 if name == overwritten else grads[name])
            dh, dxs = dz @ weights["wh"].T, [dz @ weights["wx"].T, *dxs]
        return xp.stack(dxs, 1), grads

    return fn.Layer(lambda key, x: dict(wx=MATRIX, wh=MATRIX.T), forward, backward)


@pytest.mark.parametrize("xp", [jnp, np])
@pytest.mark.parametrize(
    ("name", "words"),
    [("wx", "only one contribution is kept, that of x[:, 0]"), ("wh", "only the last contribution")],
)
def test_a_loop_that_assigns_where_it_should_add(xp, name, words):
    [fault] = fn.check(recurrent(xp, name), STEPS, numpy=xp is np).faults
    assert fault.where == f"grads/{name}" and words in fault.cause and "+=" in fault.cause, fault


def test_paths_that_are_multiplied_in_place_of_added():
    def rule(x, y, dy):
        ds, dp = dy * x[0] * x[1], dy * (x[0] + x[1])
        return ds * (dp * x[1]), ds + dp * x[0]

    [fault] = fn.check(layer_of(lambda x: (x[0] + x[1]) * x[0] * x[1], rule), (ROWS, OTHER)).faults
    assert (fault.where, fault.kind) == ("dx/0", "nonlinear")


def test_an_error_just_over_the_tolerance_is_a_factor_only_if_it_is_one():
    def off_by(*errors):
        factors = 1 + np.float64(errors)[:, None]
        layer = layer_of(jnp.sin, lambda x, y, dy: dy * jnp.cos(x) * factors.astype(x.dtype))
        return fn.check(layer, ROWS).faults[0].kind

    assert (off_by(2e-5, 2e-5, 2e-5, 2e-5), off_by(2e-5, 1e-5, 2e-5, 3e-6)) == ("factor", "value")


def spoilt_at(mask, x):
    """A sine whose slope is off by a random amount where `mask` is true."""
    noise = np.random.default_rng(2).uniform(0.5, 1, x.shape) * mask
    return layer_of(jnp.sin, lambda x, y, dy: dy * (jnp.cos(x) + noise.astype(x.dtype)))


def at(x, *index):
    mask = np.zeros(x.shape, bool)
    mask[index] = True
    return mask


ALL, INSIDE = slice(None), slice(1, -1)
REGIONS = {
    "only in the first step, dx[:, 0]": (STEPS, at(STEPS, ALL, 0)),
    "in all but the last step, dx[:, :-1]": (STEPS, ~at(STEPS, ALL, -1)),
    "only in the last example, dx[-1]": (ROWS, at(ROWS, -1)),
    "only in feature 2, dx[:, 2]": (ROWS, at(ROWS, ALL, 2)),
    "only in the last channel, dx[:, :, :, -1]": (IMAGES, at(IMAGES, ..., 1)),
    "only on the border of axes 1 and 2": (IMAGES, ~at(IMAGES, ALL, INSIDE, INSIDE)),
    "only inside the border of axes 1 and 2": (IMAGES, at(IMAGES, ALL, INSIDE, INSIDE)),
    "only where x < 0": (ROWS, ROWS < 0),
    "only where x > 0": (ROWS, ROWS > 0),
    "only where |x| > 0.75": (
        np.float32([0.1, -0.5, 1, -2, 0.3, 3, -1.5, 0.2]),
        np.bool_([0, 0, 1, 1, 0, 1, 1, 0]),
    ),
}


@pytest.mark.parametrize("region", REGIONS)
def test_the_wrong_entries_are_located(region):
    x, mask = REGIONS[region]
    [fault] = fn.check(spoilt_at(mask, x), x).faults
    assert (fault.kind, fault.region) == ("slope", region)
    assert str(fault).endswith(f"; it differs {region}")


@pytest.mark.parametrize("share", [0.2, 0.5, 1])
def test_scattered_entries_have_no_region(share):
    [fault] = fn.check(
        spoilt_at(np.random.default_rng(3).random(IMAGES.shape) < share, IMAGES), IMAGES
    ).faults
    assert (fault.kind, fault.region) == ("slope", None)


def test_a_batch_of_short_rows_has_no_border():
    x = ROWS[:, :3]
    assert fn.check(spoilt_at(~at(x, INSIDE, INSIDE), x), x).faults[0].region is None


def test_a_gradient_that_belongs_nowhere_is_located():
    keep = np.random.default_rng(4).random(ROWS.shape) < 0.5
    leaky = layer_of(lambda x: x * keep, lambda x, y, dy: dy * jnp.where(keep, 1, x * x))
    assert fn.check(leaky, ROWS).faults[0].region == "only where the true gradient is zero"


@pytest.mark.parametrize(("factor", "error"), [(-1, 2), (0, 1), (0.5, 0.5), (4, 0.75)])
def test_the_relative_error(factor, error):
    [fault] = fn.check(fn.activation(jnp.sin, lambda x: factor * jnp.cos(x)), ROWS).faults
    assert fault.relative_error == pytest.approx(error)


@pytest.mark.parametrize("name", [*SLIPS][::4])
def test_a_slip_with_a_random_error_on_top_gets_no_formula(name):
    """Each entry is off by up to 5% more, so only what is said of the Jacobian's zeros can stay true."""
    f, rule, x, *_ = SLIPS[name]

    def noisy(dx):
        return dx * np.random.default_rng(5).uniform(0.95, 1.05, dx.shape).astype(dx.dtype)

    faults = fn.check(layer_of(f, lambda *args: jax.tree.map(noisy, rule(*args))), x).faults
    exact = "multiplies dy by", "times the right value", "makes it right", "is missing", "formula is right"
    assert faults and not any(words in fault.cause for fault in faults for words in exact)


@pytest.mark.parametrize(
    ("f", "words"),
    [(jax.nn.softmax, "does not change with x"), (lambda x: x.cumsum(1), "the derivative there is about 0")],
)
def test_a_random_backward_gets_only_what_is_true_of_it(f, words):
    matrix = np.random.default_rng(6).normal(size=(5, 5)).astype(np.float32)
    assert words in fn.check(layer_of(f, lambda x, y, dy: dy @ matrix), ROWS).faults[0].cause


def test_a_weight_that_is_multiplied_by_itself():
    def backward(weights, x, dy):
        return dy * weights["gain"], {"gain": (dy * weights["gain"]).sum(0, keepdims=True)}

    layer = fn.Layer(
        lambda key, x: {"gain": jnp.ones((1, 5))}, lambda w, x, mode: (x * w["gain"], x), backward
    )
    [fault] = fn.check(layer, ROWS).faults
    assert (fault.where, fault.kind) == ("grads/gain", "product") and fault.cause.endswith(
        "the derivative is x"
    )


def test_repeated_indices_that_overwrite_each_other():
    def backward(table, ids, dy):
        return None, jnp.zeros_like(table).at[ids].set(dy)

    layer = fn.Layer(lambda key, x: jnp.asarray(ROWS), lambda table, ids, mode: (table[ids], ids), backward)
    assert [fault.kind for fault in fn.check(layer, np.int32([1, 3, 1, 0, 3])).faults] == ["overwritten"]


def test_a_backward_that_is_not_written_yet():
    def unwritten(*args):
        raise NotImplementedError("exercise 2")

    for layer in layer_of(jnp.sin, unwritten), fn.activation(jnp.sin, unwritten, name="mine"):
        report = fn.check(layer, ROWS)
        assert (
            repr(report) == "FAULT in mine: backward: it is not written yet (exercise 2)\n1 fault in 1 layer."
        )
        assert report.faults[0].kind == "unwritten"


def test_a_notebook_s_temporary_file_is_not_named():
    cell = {}
    exec(compile("def rule(x, y, dy):\n    return 1 / 0", "/tmp/ipykernel_7/1234567.py", "exec"), cell)
    [fault] = fn.check(layer_of(jnp.sin, cell["rule"]), ROWS).faults
    assert fault.cause.endswith("by zero, at line 2 of the cell that defines rule")
