"""`check` says when a backward merely calls autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from slips import MATRIX, ROWS, layer_of
from support import skip


def pulled(x, y, dy):
    return jax.vjp(jnp.sin, x)[1](dy)[0]


def slope(x):
    return jax.grad(lambda x: jnp.sin(x).sum())(x)


def weightless(forward, backward):
    return fn.Layer(lambda key, x: (), lambda w, x, mode: forward(x), lambda w, c, dy: (backward(c, dy), ()))


AUTOMATIC = {
    "vjp": layer_of(jnp.sin, pulled),
    "under jit": layer_of(jnp.sin, jax.jit(pulled)),
    "under scan": layer_of(jnp.sin, lambda *args: jax.lax.map(lambda row: pulled(*row), args)),
    "jvp": layer_of(jnp.sin, lambda x, y, dy: jax.jvp(jnp.sin, (x,), (dy,))[1]),
    "jacobian": layer_of(jnp.sin, lambda x, y, dy: jnp.tensordot(dy, jax.jacobian(jnp.sin)(x), 2)),
    "transpose": layer_of(lambda x: 2 * x, lambda x, y, dy: jax.linear_transpose(lambda x: 2 * x, x)(dy)[0]),
    "pullback in the cache": weightless(lambda x: jax.vjp(jnp.sin, x), lambda pull, dy: pull(dy)[0]),
    "slope in the cache": weightless(jax.jit(lambda x: (jnp.sin(x), slope(x))), jnp.multiply),
    "activation": fn.activation(jnp.sin, slope),
    "primitive": fn.graph.primitive(slope)(jnp.sin),
}
BY_HAND = {
    "a forward with custom_jvp": layer_of(jax.nn.relu, lambda x, y, dy: dy * (x > 0)),
    "a backward with custom_jvp": fn.activation(lambda x: jax.nn.relu(x) ** 2, lambda x: 2 * jax.nn.relu(x)),
    "a forward that takes a derivative": layer_of(slope, lambda x, y, dy: -dy * jnp.sin(x)),
    "a solver": fn.dense(3)
    >> layer_of(
        lambda x: jnp.linalg.solve(MATRIX, x.T).T, lambda x, y, dy: jnp.linalg.solve(MATRIX.T, dy.T).T
    ),
    "built-ins": fn.dense(3) >> skip(fn.gelu()),
}


def kinds(findings):
    return [(finding.path, finding.kind) for finding in findings]


@pytest.mark.parametrize("name", AUTOMATIC)
def test_autodiff_is_a_note_or_a_fault(name):
    report, graded = (fn.check(AUTOMATIC[name], ROWS, by_hand=by_hand) for by_hand in (False, True))
    assert report.ok and kinds(report.notes) == [("", "autodiff")]
    assert kinds(graded.faults) == [("", "autodiff")] and not graded.notes


@pytest.mark.parametrize("name", BY_HAND)
def test_a_backward_by_hand_passes(name):
    report = fn.check(BY_HAND[name], ROWS, by_hand=True)
    assert report.ok and not report.notes


@pytest.mark.parametrize("part", [fn.lift(jnp.sin), fn.automatic(fn.tanh())])
def test_lift_and_automatic_count_only_when_grading_and_never_against_their_combinator(part):
    net = skip(fn.connect(part))
    assert not fn.check(net, ROWS).notes
    assert kinds(fn.check(net, ROWS, by_hand=True).faults) == [("0", "autodiff")]


def test_a_combinator_that_differentiates_its_part():
    def lazy(part):
        def backward(weights, x, dy):
            return jax.vjp(part, weights, x)[1](dy)[::-1]

        functions = part.init, lambda w, x, mode: (part(w, x, mode), x), backward
        return fn.Layer(*functions, name="lazy", parts={"": part}, rebuild=lambda parts: lazy(parts[""]))

    assert [(note.name, note.kind) for note in fn.check(lazy(fn.tanh()), ROWS).notes] == [
        ("lazy", "autodiff")
    ]


def test_a_wrong_backward_from_autodiff_is_both():
    report = fn.check(layer_of(jnp.sin, lambda x, y, dy: -pulled(x, y, dy)), ROWS, by_hand=True)
    assert [fault.kind for fault in report.faults] == ["sign", "autodiff"]


def blank(weights, x, mode):
    raise NotImplementedError("exercise 7")


@pytest.mark.parametrize(
    ("forward", "kind", "words"),
    [
        (blank, "unwritten", "it is not written yet (exercise 7)"),
        (lambda weights, x, mode: (x @ x, x), "error", "it raised TypeError"),
        (lambda weights, x, mode: (x.square(), x), "error", "it raised AttributeError"),
        (lambda weights, x, mode: (np.exp(x), x), "error", "numpy=True"),
        (lambda weights, x, mode: x, "error", "must return the pair"),
    ],
)
def test_a_forward_that_cannot_run_is_a_fault_only_in_grading(forward, kind, words):
    layer, x = fn.Layer(lambda key, x: (), forward, lambda w, x, dy: (dy, ()), name="mine"), jnp.ones((4, 3))
    for net, path in (layer, ""), (fn.dense(3) >> layer, "1"):
        [fault] = fn.check(net, x, by_hand=True).faults
        assert (fault.path, fault.name, fault.where, fault.kind) == (path, "mine", "forward", kind)
        assert words in fault.cause
        with pytest.raises((NotImplementedError, AttributeError, fn.LayerError)):
            fn.check(net, x)


def test_a_wrong_argument_is_an_error_in_grading_too():
    with pytest.raises((TypeError, ValueError), match="key"):
        fn.check(fn.relu(), jnp.ones((4, 3)), key="seed", by_hand=True)
