"""`check(..., numpy=True)` on layers with loops, branches and in-place writes, which JAX cannot trace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from slips import IMAGES, LABELS, ROWS, STEPS, layer_of, slips
from support import rows, skip

SLIPS = slips(np)
TIED = np.round(IMAGES)


def check(layer, x, **options):
    return fn.check(layer, x, numpy=True, **options)


def blamed(layer, x, **options):
    return [(fault.path, fault.where, fault.kind) for fault in check(layer, x, **options).faults]


def dense(bug=None, features=3):
    def init(key, x):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return {"kernel": rng.normal(size=(x.shape[-1], features)), "bias": np.zeros(features)}

    def forward(weights, x, mode):
        y = np.dot(x, weights["kernel"])
        return y if bug == "no bias" else y + weights["bias"], x

    def backward(weights, x, dy):
        dkernel, dbias = np.dot(x.T, dy), {"mean": dy.mean(0), "no sum": dy}.get(bug, dy.sum(0))
        if bug == "one entry":
            dkernel[2, 1] += 5
        grads = {"kernel": {"half": dkernel / 2, "turned": dkernel.T}.get(bug, dkernel), "bias": dbias}
        return np.dot(dy, weights["kernel"].T), {} if bug == "no grads" else grads

    return fn.Layer(init, forward, backward, name="dense", plain=fn.dense(features))


def conv(bug=None):
    def windows(x):
        return [(i, j, np.s_[:, i : i + 2, j : j + 2]) for i, j in np.ndindex(x.shape[1] - 1, x.shape[2] - 1)]

    def forward(kernel, x, mode):
        y = np.zeros((len(x), x.shape[1] - 1, x.shape[2] - 1, 3))
        for i, j, seen in windows(x):
            y[:, i, j] = np.tensordot(x[seen], kernel, 3)
        return y, x

    def backward(kernel, x, dy):
        dx, dkernel = np.zeros_like(x), np.zeros_like(kernel)
        for i, j, seen in windows(x):
            if bug == "overwritten":
                dx[seen] = 0
            dx[seen] += np.tensordot(dy[:, i, j], kernel[::-1, ::-1] if bug == "mirrored" else kernel, (1, 3))
            dkernel += np.tensordot(x[seen], dy[:, i, j], (0, 0))
        return dx, dkernel

    return fn.Layer(lambda key, x: jax.random.normal(key, (2, 2, x.shape[-1], 3)), forward, backward)


def pool(every_tie=False):
    def rule(x, y, dy):
        dx = np.zeros_like(x)
        for n, i, j, c in np.ndindex(y.shape):
            for at in np.ndindex(2, 2):
                if x[(at := (n, 2 * i + at[0], 2 * j + at[1], c))] == y[n, i, j, c]:
                    dx[at] += dy[n, i, j, c]
                    if not every_tie:
                        break
        return dx

    return layer_of(lambda x: np.asarray(x).reshape(len(x), 2, 2, 2, 2, -1).max((2, 4)), rule)


def relu_in_place():
    def forward(weights, x, mode):
        x[x < 0] = 0
        return x, x

    def backward(weights, y, dy):
        dy[y <= 0] = 0
        return dy, ()

    return fn.Layer(lambda key, x: (), forward, backward)


def dropout(draw, scale=2):
    def forward(weights, x, mode):
        mask = 2.0 * (draw(x.shape) < 0.5) if mode.training else None
        return np.asarray(x) if mask is None else np.asarray(x) * mask, mask

    return fn.Layer(
        lambda key, x: (), forward, lambda w, m, dy: (dy if m is None else dy * m / 2 * scale, ())
    )


def cross_entropy():
    def probabilities(logits):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    def rule(x, y, dy):
        p = probabilities(x[0])
        p[np.arange(len(p)), x[1]] -= 1
        return dy * p / len(p), None

    return layer_of(lambda x: float(-np.log(probabilities(x[0])[np.arange(4), x[1]]).mean()), rule)


def normalised(x):
    return (x - np.mean(x, 0)) / np.sqrt(np.var(x, 0) + 1e-5)


def batch_norm_rule(x, y, dy):
    return (dy - dy.mean(0) - y * (dy * y).mean(0)) / np.sqrt(x.var(0) + 1e-5)


TANH = layer_of(np.tanh, lambda x, y, dy: dy * (1 - y * y))
RELU = fn.activation(lambda x: np.maximum(x, 0), lambda x: np.where(x > 0, 1, 0))
RIGHT = {
    "dense": (dense(), ROWS),
    "conv": (conv(), IMAGES),
    "pool": (pool(), IMAGES),
    "pool with ties": (pool(), TIED),
    "pool of zeros": (pool(), 0 * TIED),
    "relu at zero": (RELU, TIED),
    "saturated": (TANH, 30 * ROWS),
    "tiny": (TANH, 1e-6 * ROWS),
    "a scalar": (TANH, np.float32(0.3)),
    "log": (layer_of(np.log, lambda x, y, dy: dy / x), np.exp(4 * ROWS)),
    "a step": (layer_of(np.floor, lambda x, y, dy: 0 * dy), TIED),
    "batch norm": (layer_of(normalised, batch_norm_rule), ROWS + 100),
    "loss": (cross_entropy(), (ROWS, LABELS)),
    "dropout": (dropout(np.random.random), ROWS),
    "a shape in the cache": (
        fn.Layer(lambda k, x: (), lambda w, x, m: (x.ravel(), x.shape), lambda w, s, dy: (dy.reshape(s), ())),
        ROWS,
    ),
    "a forward in JAX": (
        layer_of(lambda x: x.at[0].multiply(2), lambda x, y, dy: np.vstack([2 * dy[:1], dy[1:]])),
        ROWS,
    ),
    "an integer output": (layer_of(np.argsort, lambda *args: 1 / 0), ROWS),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_layer_passes_with_one_note(name):
    report = check(*RIGHT[name], by_hand=True)
    assert report.ok and [note.kind for note in report.notes] == ["numpy"], report


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_explained_as_in_jax(name):
    f, rule, x, kind, words = SLIPS[name]
    report = check(layer_of(f, rule), x)
    fault = report.faults[0]
    assert fault.kind == kind and words in fault.cause, fault
    assert fault.expected is None and fault.numeric != fault.found and report.notes[0].kind == "numpy"


@pytest.mark.parametrize(
    ("layer", "x", "where", "kind"),
    [
        (dense("mean"), ROWS, "grads/bias", "batch"),
        (dense("no sum"), ROWS, "grads/bias", "sum"),
        (dense("turned"), ROWS, "grads/kernel", "transposed"),
        (dense("no grads"), ROWS, "grads", "structure"),
        (dense("no bias"), ROWS, "y", "value"),
        (conv("overwritten"), IMAGES, "dx", "overwritten"),
        (conv("mirrored"), IMAGES, "dx", "transposed"),
        (pool(every_tie=True), TIED, "dx", "ties"),
        (dropout(np.random.random, scale=1), ROWS, "dx", "factor"),
        (layer_of(np.abs, lambda x, y, dy: dy * y / x), TIED, "dx", "nan"),
        (layer_of(np.abs, lambda x, y, dy: dy[9]), ROWS, "backward", "error"),
    ],
)
def test_a_bug(layer, x, where, kind):
    assert blamed(layer, x) == [("", where, kind)]


def test_the_region_and_the_relative_error():
    def rule(x, y, dy):
        dy = dy * np.cos(x)
        dy[:, 0] *= x[:, 0]
        return dy

    assert check(layer_of(np.sin, rule), STEPS).faults[0].region == "only in the first step, dx[:, 0]"
    assert check(dense("half"), ROWS).faults[0].relative_error == pytest.approx(0.5)


def test_the_callers_arrays_and_numpys_generator_are_unharmed():
    x, state = ROWS.astype(np.float64), np.random.get_state()
    report = check(relu_in_place() >> dropout(np.random.random), x)
    assert report.ok and [note.where for note in report.notes if note.kind == "writes"] == ["dy", "x"]
    np.testing.assert_array_equal(x, ROWS)
    np.testing.assert_equal(np.random.get_state(), state)


def test_a_forward_that_never_repeats_is_not_judged():
    report = check(dropout(np.random.default_rng(0).random), ROWS)
    assert report.verdict == "not verified" and [each.modes for each in report.unverified] == [("training",)]
    assert "a Generator cannot" in str(report)


def test_in_grading_a_layer_that_cannot_be_checked_does_not_pass():
    wrong = dropout(np.random.default_rng(0).random, scale=1)
    assert blamed(wrong, ROWS, by_hand=True) == [("", "y", "unchecked")]


def masking(multiply):
    def forward(weights, x, mode):
        mask = np.float32(np.random.rand(*x.shape) < 0.5 if mode.training else np.ones(x.shape))
        return multiply(x, mask), mask

    return fn.Layer(lambda key, x: (), forward, lambda w, mask, dy: (dy * mask, ()))


@pytest.mark.parametrize("multiply", [lambda x, mask: x * mask, jnp.multiply])
def test_numpys_random_numbers_need_the_flag(multiply):
    [fault] = fn.check(masking(multiply) >> fn.tanh(), ROWS).faults
    assert (fault.path, fault.kind, fault.modes) == ("0", "unrepeatable", ("training",))
    assert all(words in fault.cause for words in ("from call to call", "mode.key", "numpy=True"))
    assert check(masking(multiply), ROWS).ok


def watched(seen, with_key=False):
    """A centring with a running mean. JAX could trace all of it. `seen` collects every argument."""
    state = {"mean": 0.0}

    def init(key, x):
        seen.append(key)
        return ()

    def forward(weights, x, mode):
        seen.append(x)
        if not mode.training:
            return x - state["mean"], 0
        state["mean"] = 0.9 * state["mean"] + 0.1 * np.mean(x, axis=0)
        return x - np.mean(x, axis=0) + (jax.random.normal(mode.key) if with_key else 0), 1

    def backward(weights, share, dy):
        seen.append(dy)
        return dy - share * dy.mean(0), ()

    return fn.Layer(init, forward, backward)


@pytest.mark.parametrize(
    "run",
    [
        lambda seen: check(watched(seen), ROWS),
        lambda seen: check(watched(seen), ROWS, weights=(), by_hand=True),
        lambda seen: check(watched(seen, with_key=True), ROWS),
        pytest.param(lambda seen: check(fn.dense(3) >> skip(watched(seen)), ROWS), marks=pytest.mark.slow),
        pytest.param(lambda seen: check(rows(watched(seen)), STEPS), marks=pytest.mark.slow),
    ],
    ids=["alone", "with weights", "with a key", "in combinators", "under vmap"],
)
def test_a_layer_with_python_state_is_never_traced(run):
    report = run(seen := [])
    assert report.ok and [note.kind for note in report.notes] == ["numpy"], report
    assert seen and not any(isinstance(value, jax.core.Tracer) for value in seen)


def test_a_layer_is_not_traced_to_explain_its_fault_or_its_error():
    layer = watched(seen := [])
    assert not check(layer.replace(backward=lambda w, c, dy: (dy * np.sin(np.arange(dy.shape[1])), ())), ROWS)
    with pytest.raises(fn.LayerError, match="reshape"):
        check(layer.replace(forward=lambda w, x, mode: (layer(w, x, mode).reshape(7), ())), ROWS)
    assert seen and not any(isinstance(value, jax.core.Tracer) for value in seen)


def test_a_jax_layer_keeps_its_usual_check():
    [fault] = (report := check(layer_of(jnp.cos, lambda x, y, dy: dy * jnp.sin(x)), ROWS)).faults
    assert fault.kind == "sign" and fault.expected is not None and not report.notes


def buffered(factor=1, keep=0, dot=np.dot):
    """A square dense layer that returns the same gradient array from every call."""
    buffer = np.zeros(2 * ROWS.shape[1:])

    def backward(kernel, x, dy):
        buffer[...] = keep * buffer + factor * (x.T @ dy)
        return dy @ kernel.T, buffer

    return fn.Layer(
        lambda key, x: jax.random.normal(key, buffer.shape), lambda w, x, mode: (dot(x, w), x), backward
    )


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, []),
        ({"factor": -1}, ["sign"]),
        ({"factor": 1 / 4}, ["factor"]),
        ({"keep": 1}, ["accumulates"]),
        ({"keep": 1, "dot": jnp.dot}, ["accumulates"]),
        ({"keep": 0.5}, ["unrepeatable"]),
    ],
)
def test_a_gradient_buffer(options, kinds):
    assert blamed(buffered(**options), ROWS) == [("", "grads", kind) for kind in kinds]


def test_a_gradient_buffer_cannot_serve_two_uses():
    layer = buffered()
    assert blamed(layer >> layer, ROWS) == [("0", "grads", "reused"), ("1", "grads", "reused")]


def test_an_output_buffer():
    out = np.zeros(ROWS.shape)
    assert check(layer_of(lambda x: np.sin(x, out=out), lambda x, y, dy: dy * np.cos(x)), ROWS).ok


def remembering(f, rule, take=lambda kept: kept[-1]):
    """A layer that keeps its inputs in a list, and has no cache."""
    kept = []

    def forward(weights, x, mode):
        kept.append(x)
        return f(x), None

    return fn.Layer(lambda key, x: (), forward, lambda w, cache, dy: (rule(take(kept), dy), ()))


@pytest.mark.parametrize(
    ("f", "rule"),
    [(np.sin, lambda x, dy: dy * np.cos(x)), (lambda x: np.maximum(x, 0), lambda x, dy: dy * (x > 0))],
)
def test_a_backward_that_reads_outside_its_cache(f, rule):
    layer = remembering(f, rule)
    report = check(layer, ROWS)
    assert report.ok and [note.kind for note in report.notes] == ["outside", "numpy"]
    assert blamed(layer >> layer, ROWS) == [("0", "cache", "cache"), ("1", "cache", "cache")]
    assert check(layer >> remembering(f, rule), ROWS).ok


def test_a_remembered_random_mask_is_outside_the_cache():
    kept = {}

    def forward(weights, x, mode):
        kept["mask"] = np.random.rand(*x.shape) < 0.5
        return x * kept["mask"], None

    layer = fn.Layer(lambda key, x: (), forward, lambda w, cache, dy: (dy * kept["mask"], ()))
    assert [note.kind for note in check(layer, ROWS).notes] == ["outside", "numpy"]


@pytest.mark.slow
def test_a_remembered_shape_is_a_fault_if_the_uses_differ_in_shape():
    layer = remembering(lambda x: np.asarray(x).sum(-1), lambda x, dy: dy[..., None] * np.ones(x.shape))
    assert blamed(layer >> layer, STEPS) == [("0", "cache", "cache"), ("1", "cache", "cache")]


def test_a_stack_of_inputs_serves_two_uses():
    layer = remembering(np.sin, lambda x, dy: dy * np.cos(x), take=list.pop)
    report = check(layer >> layer, ROWS)
    assert report.ok and "outside" not in {note.kind for note in report.notes}


@pytest.mark.parametrize(
    ("size", "is_advised"), [(6, False), pytest.param(3000, True, marks=pytest.mark.slow)]
)
def test_a_large_array_without_an_explanation_gets_advice(size, is_advised):
    x, noise = np.random.default_rng(0).normal(size=(2, 2, size))
    [fault] = check(layer_of(np.sin, lambda x, y, dy: dy * noise), x).faults
    assert (fault.kind, "a smaller input" in fault.cause) == (
        "value" if is_advised else "dependence",
        is_advised,
    )


@pytest.mark.parametrize("back", [np.float32, np.float64])
@pytest.mark.parametrize(("factor", "faults"), [(1, []), (1.1, ["factor"])])
def test_a_layer_that_rounds_to_float32(back, factor, faults):
    layer = layer_of(
        lambda x: np.tanh(np.float32(x)).astype(back), lambda x, y, dy: factor * dy * (1 - y * y)
    )
    report = check(layer, ROWS)
    assert [fault.kind for fault in report.faults] == faults and not report.unverified


@pytest.mark.slow
@pytest.mark.parametrize(("bug", "kinds"), [(None, []), ("half", ["factor"]), ("one entry", ["value"])])
def test_a_large_array_is_not_estimated_entry_by_entry(bug, kinds):
    layer, runs = dense(bug, features=100), []

    def forward(*args):
        runs.append(1)
        return layer.forward(*args)

    faults = check(layer.replace(forward=forward), np.random.default_rng(0).normal(size=(20, 400))).faults
    assert [fault.kind for fault in faults] == kinds and len(runs) < 2000
    assert bug != "one entry" or faults[0].index == (2, 1)
    assert bug != "half" or faults[0].relative_error == pytest.approx(0.5, rel=1e-3)


@pytest.mark.slow
def test_the_guilty_part_of_a_chain_is_named():
    def net(bug):
        body = conv() >> RELU >> fn.flatten() >> dense(bug) >> skip(TANH)
        return fn.connect(body=body, head=fn.dense(2))

    report = check(net(None), IMAGES)
    assert report.ok and {note.kind for note in report.notes} == {"numpy"}, report
    assert blamed(net("mean"), IMAGES) == [("body/3", "grads/bias", "batch")]


@pytest.mark.slow
@pytest.mark.parametrize("around", [lambda layer: fn.repeat(layer, 2), rows], ids=["scan", "vmap"])
def test_a_numpy_layer_under_a_transformation(around):
    report = check(around(TANH), ROWS)
    assert report.ok and [note.kind for note in report.notes] == ["numpy"], report
    assert [kind for *_, kind in blamed(around(layer_of(np.cos, lambda x, y, dy: dy * np.sin(x))), ROWS)] == [
        "sign"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("add", [np.add, jnp.add])
@pytest.mark.parametrize(("share", "faults"), [(1, []), (0, [("", "dx", "sum")])])
def test_a_combinator_around_a_numpy_layer(add, share, faults):
    def residual(part):
        def forward(weights, x, mode):
            y, cache = part.forward(weights, x, mode)
            return add(x, y), cache

        def backward(weights, cache, dy):
            dx, grads = part.backward(weights, cache, dy)
            return add(dx, share * dy), grads

        return fn.Layer(part.init, forward, backward, parts={"": part}, rebuild=lambda p: residual(p[""]))

    assert blamed(residual(TANH), ROWS) == faults


def test_a_complex_layer():
    def wave(sign):
        return layer_of(lambda x: np.exp(1j * x), lambda x, y, dy: sign * (1j * y * dy).real)

    report = check(wave(1), ROWS)
    assert report.ok and [note.kind for note in report.notes] == ["numpy"]
    assert blamed(wave(-1), ROWS) == [("", "dx", "sign")]


def test_an_inexact_rule():
    report = check(layer_of(np.tanh, lambda x, y, dy: dy).replace(exact=False), ROWS)
    assert report.ok and "cosine" in report.inexact[0].cause


def test_autodiff_inside_a_numpy_backward():
    slope = jax.jit(jax.grad(lambda x: jnp.sin(x).sum()))
    layer = layer_of(np.sin, lambda x, y, dy: np.multiply(dy, slope(x)))
    assert blamed(layer, ROWS, by_hand=True) == [("", "backward", "autodiff")]


def test_without_the_flag_the_user_is_told_of_jit_and_of_the_flag():
    with pytest.raises(fn.LayerError, match=r"(?s)layer 1 \(mine\).*cannot run under jit.*numpy=True"):
        fn.check(fn.relu() >> TANH, ROWS)
    with pytest.raises(fn.LayerError, match="numpy=True"):
        fn.check(relu_in_place(), ROWS)
    [fault] = fn.check(layer_of(jnp.sin, lambda x, y, dy: dy * np.cos(x)), ROWS).faults
    assert fault.kind == "error" and "cannot run under jit" in fault.cause and "numpy=True" in fault.cause


def test_a_forward_that_fails_is_an_error_with_its_path():
    with pytest.raises(fn.LayerError, match=r"layer 1 \(mine\).*cannot reshape"):
        check(TANH >> pool(), ROWS)
