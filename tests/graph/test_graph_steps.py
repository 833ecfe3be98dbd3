"""A graph's backward pass one edge at a time, its paths, and the names of its nodes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from funnet import graph
from funnet.graph.passes import Tape
from support import arrows, by_jax


def named(a):
    s = (a + 3).named("s")
    return ((s * s).named("p") + (4 * a).named("q")).named("f")


def words(record):
    return [" ".join(line.split()) for line in repr(record).splitlines()]


def test_the_steps_of_a_worked_example():
    steps = graph.trace(named, 5).steps()
    assert [(s.node, s.operand, s.position, s.upstream, s.local, s.contribution, s.total) for s in steps] == [
        ("f", "p", 0, 1, 1, 1, 1),
        ("f", "q", 1, 1, 1, 1, 1),
        ("q", "a", 1, 1, 4, 4, 4),
        ("p", "s", 0, 1, 8, 8, 8),
        ("p", "s", 1, 1, 8, 8, 16),
        ("s", "a", 0, 16, 1, 16, 20),
    ]
    assert words(steps[-2:]) == [
        "step from to upstream × local = contribution total",
        "5 p = s * s s 1 × 8 = 8 8 + 8 = 16",
        "6 s = a + 3 a 16 × 1 = 16 4 + 16 = 20",
        "2 of 6 steps",
    ]
    assert words(steps)[0] == words(steps[:2])[0] == "Start with ∂f/∂f = 1."
    assert steps[2:][1] is steps[3] and len(steps[:0]) == 0
    with pytest.raises(IndexError, match="among 6 steps"):
        steps[6]


def test_a_picture_shows_the_state_after_its_steps():
    g = graph.trace(named, 5)

    def derivatives(steps):
        return dict(re.findall(r'∂f/∂(\w) = (.*?)"', g.picture(steps).dot))

    assert derivatives(g.steps()[:0]) == dict(a="?", s="?", p="?", q="?", f="1")
    assert derivatives(g.steps()[:4]) == dict(a="4 so far", s="8 so far", p="1", q="1", f="1")
    assert derivatives(g.steps()) == dict(a="20", s="16", p="1", q="1", f="1")
    assert [arrow for arrow in arrows(g.picture(g.steps()[2:4])) if arrow[2].strip()] == [
        ("a", "q = 4 * a", "step 3:  1 × 4 = 4"),
        ("s = a + 3", "p = s * s", "step 4:  1 × 8 = 8"),
    ]
    with pytest.raises(TypeError, match="this very graph"):
        g.picture(g.at(a=1).steps())
    for not_a_slice in g.steps()[2], list(g.steps()):
        with pytest.raises(TypeError, match=r"such as steps\[:3\]"):
            g.picture(not_a_slice)


FORMULAS = {
    "scalars": (lambda xp, a, b: xp.tanh(a * b) / (a + xp.floor(b)), (), ()),
    "a scalar sink": (lambda xp, x, w, b: (xp.tanh(x @ w + b) * x).sum(), (2, 3), (3, 3), (3,)),
    "an array sink": (lambda xp, a, c: (a * c).T * a[::-1], (2, 2), ()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_steps_and_paths_multiply_out_and_add_up_to_autodiffs_derivatives(name):
    formula, *shapes = FORMULAS[name]
    rng = np.random.default_rng(0)
    args = [rng.uniform(0.5, 1.5, shape) for shape in shapes]
    g = graph.trace(partial(formula, np), *args)
    values, steps, close = g.evaluate(), g.steps(), partial(np.testing.assert_allclose, atol=1e-12)

    def times(upstream, local, node, operand):
        if np.shape(local) == values[node].shape + values[operand].shape:
            return np.tensordot(upstream, local, values[node].ndim)
        return upstream * local

    for step in steps:
        close(step.contribution, times(step.upstream, step.local, step.node, step.operand))
        assert not step.elementwise or step.local.shape == values[step.node].shape
    paths = g.paths().paths
    for path in paths:
        product = np.eye(g.value.size).reshape(g.value.shape * 2)
        for at in reversed(range(len(path.locals))):
            product = times(product, path.locals[at], path.nodes[at + 1], path.nodes[at])
        close(path.product, product)
    for node, expected in zip(g.inputs, by_jax(formula, args)[1], strict=True):
        close([step.total for step in steps if step.operand == node.name][-1], expected)
        close(sum(path.product for path in paths if path.nodes[0] == node.name), expected)
    assert len(steps) * g.value.size == g.backward().operations


def test_arrays_print_their_slopes_or_their_jacobian():
    g = graph.trace(lambda x: (x * x).named("y").sum().named("f"), np.array([2.0, 3]))
    assert words(g.steps())[2:] == [
        "1 f = sum(y) y 1 · [1 1] = [1 1] [1 1]",
        "2 y = x * x x [1 1] × [2 3] = [2 3] [2 3]",
        "3 y = x * x x [1 1] × [2 3] = [2 3] [2 3] + [2 3] = [4 6]",
        "At a ·, local is a Jacobian, and the product is summed over the node's entries.",
    ]


def test_a_large_jacobian_is_given_by_its_shape():
    g = graph.trace(lambda x: x.T.sum(), np.ones((40, 50)))
    step = g.steps()[1]
    assert step.local == jax.ShapeDtypeStruct((50, 40, 40, 50), np.float64) and (step.total == 1).all()
    assert "50×40×40×50 values" in repr(g.steps()) and "50×40×40×50 values" in repr(g.paths())


def test_the_paths_of_a_worked_example():
    table = graph.trace(lambda a, unused: named(a), 5, 0).paths()
    assert [(path.nodes, path.locals, path.product) for path in table.paths] == [
        (("a", "s", "p", "f"), (1, 8, 1), 8),
        (("a", "s", "p", "f"), (1, 8, 1), 8),
        (("a", "q", "f"), (4, 1), 4),
    ]
    assert table["a"] == 20 and table["s"] == 16
    assert words(table)[3:6] == [
        "a → q → f 4 × 1 4",
        "∂f/∂a the sum of 3 paths 20",
        "∂f/∂unused the sum of 0 paths 0",
    ]


def test_many_paths_and_long_ones_are_cut_only_in_print():
    node = graph.input("x", 1)
    for at in range(20):
        node = node + node if at < 4 else -node
    table = graph.Graph(node).paths()
    assert len(table.paths) == 16 and len(table.paths[0].nodes) == 21
    assert words(table)[11:13] == ["… and 6 more paths", "∂#20/∂x the sum of 16 paths 16"]
    assert words(table)[1].count("…") == 2


def test_printing_walks_only_the_paths_that_it_shows(monkeypatch):
    def doubled(a, b):
        for _ in range(8):
            a = a + a
        return a * b + np.floor(a)

    table, pulls, pull = graph.trace(doubled, 1, 3).paths(), [], Tape.pull
    monkeypatch.setattr(Tape, "pull", lambda *args: pulls.append(args) or pull(*args))
    lines = words(table)
    assert len(pulls) < 50  # A walk of all 256 paths would pull at 255 sums.
    assert all(line.endswith("3 × 1 3") for line in lines[1:11])
    assert lines[11:15] == [
        "… and 246 more paths",
        "∂#12/∂a the sum of 256 paths 768",
        "b → #10 → #12 256 × 1 256",
        "∂#12/∂b the sum of 1 path 256",
    ]
    assert "uses twice" in lines[15]
    assert "uses twice" not in repr(graph.trace(lambda a: np.floor(a * a) + a, 2).paths())


def test_arrays_print_with_fewer_digits_than_scalars():
    g = graph.trace(lambda x: np.exp(x).sum(), np.array([1.0, 2]))
    assert words(g.steps())[3].endswith("[1 1] × [2.718 7.389] = [2.718 7.389] [2.718 7.389]")
    assert words(g.paths())[1].endswith("[2.718 7.389], [1 1] [2.718 7.389]")
    assert words(graph.trace(np.exp, 1).steps())[2].endswith("= 2.7182818 2.7182818")


def test_an_error_shows_how_to_pass_one_of_several_outputs():
    g = graph.trace(lambda a: {"u": 2 * a, "v": 3 * a}, 1)
    with pytest.raises(ValueError, match=r"such as g.outputs\['u'\]"):
        g.steps()
    with pytest.raises(KeyError, match=r"pass g.outputs\['v'\]"):
        g.steps("v")
    assert g.steps(g.outputs["v"])[-1].total == 3
    with pytest.raises(KeyError, match=r"pass g.outputs\[1\]"):
        graph.trace(lambda a: (2 * a, 3 * a), 1).backward(1)


def test_a_sink_may_be_any_node():
    g = graph.trace(named, 5)
    assert [step.total for step in g.steps("p")] == [8, 16, 16]
    assert [path.nodes for path in g.paths("a").paths] == [("a",)]
    for sink, derivative in ("a", 1), ("#1", 0):
        assert words(g.steps(sink))[0].endswith(f"= {derivative}.") and not g.steps(sink)
    assert g.paths("#1").paths == ()


def test_a_name_is_a_label_and_moves_no_other():
    g = graph.trace(lambda a: np.exp((a + graph.constant(3).named("c")).named("s")), -3)
    assert [line.split()[0] for line in words(g.evaluate())[1:-1]] == ["a", "c", "s", "#3"]
    assert g.forward("s")["#3"] == 1 and g.at(a=0).evaluate()["s"] == 3
    assert g.listing().splitlines()[1] == "  +  0  1  (s)"
    assert list(g.layer().parts) == ["s", "#3"]
    with pytest.raises(KeyError, match=r"named nodes are \['c', 's'\]"):
        g.backward()["t"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: a.named("b"), "has a name already"),
        (lambda a: (-a).named(3), "must be a string"),
        (lambda a: (-a).named(""), "cannot be named"),
        (lambda a: (-a).named("#1"), "cannot be named"),
        (lambda a: (-a).named("x/y"), "cannot be named"),
        (lambda a: (-a).named("a"), "two nodes have the name 'a'"),
        (lambda a: (-(-a).named("s")).named("s"), "two nodes have the name 's'"),
    ],
)
def test_bad_names_are_refused(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        graph.trace(function, 1)


def test_a_wire_takes_names_on_operations_and_on_a_layers_outputs():
    def function(x, both):
        first, second = both(x)
        return (second.named("second") * second).named("square") + first

    net, x = fn.wire(function, both=fn.branch(fn.identity(), fn.tanh())), jnp.array([[0.5, -1]])
    weights = net.init(jax.random.key(0), x)
    dx, _ = net.backward(weights, net.forward(weights, x, fn.INFERENCE)[1], jnp.ones_like(x))
    np.testing.assert_allclose(dx, jax.grad(lambda x: (jnp.tanh(x) ** 2 + x).sum())(x), rtol=1e-6)
