"""Formula graphs: the worked examples, and the three methods against each other, JAX and differences."""

import copy
import dataclasses
import math
import os
import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from formulas import ARRAY_FORMULAS, FORMULAS, random_formula
from funnet import graph
from support import by_jax

METHODS = ["backward", "forward", "paths"]
each_method = pytest.mark.parametrize("method", METHODS)


def assert_close(actual, expected, tolerance=1e-10):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)


def shared(a):
    s = a + 3
    return s * s + 4 * a**2


@each_method
@pytest.mark.parametrize(
    ("function", "args", "value", "partials"),
    [
        (lambda a: 2 * a + 3, (5,), 13, (2,)),
        (shared, (5,), 164, (56,)),
        (
            lambda x, t: x[2] + (x[0] + t[0] * x[1]) ** t[1],
            ((1, 2, 3), (0.5, 3)),
            11,
            ((12, 6, 1), (24, 5.545177)),
        ),
        (lambda z: 1 / (1 + np.exp(-z)), (1.5,), 0.817574, (0.149146,)),
        (lambda x, y: (x * y + np.exp(x) * np.exp(y)) / (4 * y), (3, 4), 69.289572, (68.789572, 51.404679)),
        (graph.multiply, (2, 0, 5, 3), 0, (0, 30, 0, 0)),
        (graph.multiply, (0, 4, 0), 0, (0, 0, 0)),
        (graph.add, (1, 2, 4), 7, (1, 1, 1)),
        (graph.maximum, (1, 7, 7, 2), 7, (0, 1, 0, 0)),
        (lambda x: graph.maximum(x, x), (3,), 3, (1,)),
        (lambda x: np.max(np.stack([x, x])), (3,), 3, (1,)),
        (lambda x: x**2, (-3,), 9, (-6,)),
        (lambda x: x ** -graph.constant(-2), (-3,), 9, (-6,)),
        (lambda x: x**0 + x**2 + x**1, (0,), 1, (1,)),
        (lambda n: 0**n, (2,), 0, (0,)),
        (graph.log, (4,), 1.386294, (0.25,)),
        (lambda x: graph.relu(x) + abs(x), (0,), 0, (0,)),
        (lambda x: graph.sigmoid(x) + graph.sigmoid(-x) + np.tanh(x), (1000,), 2, (0,)),
        (lambda x: np.floor(x) + np.sign(x) + (x > 1) + (x == 2.5) + (2 >= x), (2.5,), 5, (0,)),  # noqa: SIM300
        (lambda x: x * (np.log(x) < 1) + np.floor(np.sqrt(x) + 0.5), (0,), 0, (1,)),
        (lambda x: np.where(np.sqrt(x), 0, x) + np.sqrt(np.floor(x)), (0,), 0, (1,)),
        (lambda x, unused: x, (2, 3), 2, (1, 0)),
        (lambda x: 4, (2,), 4, (0,)),
    ],
)
def test_worked_examples(method, function, args, value, partials):
    found = jax.tree.map(
        lambda number: round(float(number), 6), graph.value_and_grad(function, method)(*args)
    )
    assert found == (value, partials)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_every_operator_against_jax(name):
    formula, *shapes = FORMULAS[name]
    args = [np.random.default_rng(at).uniform(0.5, 2.5, shape) for at, shape in enumerate(shapes)]
    traced, expected = graph.trace(partial(formula, np), *args), by_jax(formula, args)
    assert traced.outputs.shape == expected[0].shape
    for method in METHODS:
        found = traced.gradient(method)
        assert_close((found.value, found.partials), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARRAY_FORMULAS)
def test_an_array_function_has_numpy_s_value(name):
    formula, *shapes = ARRAY_FORMULAS[name]
    args = [np.random.default_rng(at).uniform(0.5, 2.5, shape) for at, shape in enumerate(shapes)]
    assert_close(graph.trace(partial(formula, np), *args).value, formula(np, *args))


def test_split_reads_its_indices_as_slices():
    pieces = graph.trace(lambda x: np.split(x, [3, -3, 9]), np.arange(4.0)).value
    assert [piece.tolist() for piece in pieces] == [[0, 1, 2], [], [1, 2, 3], []]


@each_method
def test_astype_rounds_and_the_graph_keeps_its_dtype(method):
    value, partials = graph.value_and_grad(lambda x: (x.astype("float16"), x.astype(int)), method)(1.1)
    assert value == (float(np.float16(1.1)), 1) and partials == ((1,), (0,))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((value, partials))} == {"float64"}


def test_array_functions_take_their_shapes_when_the_graph_runs():
    x = graph.input("x")
    left, right = np.split(np.pad(x, 1).swapaxes(0, -1), 2)
    g = graph.Graph(np.einsum("...i,...i", left, right).sum())
    assert (g.at(x=[1, 2, 3, 4]).value, g.at(x=[[1, 2, 3, 4], [5, 6, 7, 8]]).value) == (4, 44)
    assert "einsum[...i,...i->...](#" in repr(g.at(x=[1, 2]).evaluate())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUNNET_NETWORKS", "8"))))
def test_random_graphs_against_jax_and_differences(seed):
    formula, args = random_formula(seed)
    traced, expected = graph.trace(partial(formula, np), *args), by_jax(formula, args)
    for method in METHODS:
        found = traced.gradient(method)
        assert_close((found.value, found.partials), expected)
    for at, arg in enumerate(args):
        for index in np.ndindex(arg.shape):
            step, name = np.zeros(arg.shape), traced.inputs[at].name
            step[index] = 1e-6
            ahead, behind = (traced.at(**{name: arg + change}).value[0] for change in (step, -step))
            assert found.partials[0][at][index] == pytest.approx((ahead - behind) / 2e-6, abs=1e-6, rel=1e-6)
    sink, backward = traced.outputs[1], traced.backward(traced.outputs[1])
    assert_close(list(traced.paths(sink).values()), list(backward.values()))
    assert_close([traced.forward(node)[sink] for node in traced.nodes[::4]], list(backward.values())[::4])


def test_tables_by_node_or_label_with_parameters_and_new_values():
    x, w = graph.input("x"), graph.parameter("w", 2)
    product = w * x
    g = graph.Graph({"loss": (product - 1) ** 2, "product": product}).at(x=3)
    assert g.value == {"loss": 25, "product": 6}
    assert (g.backward(g.outputs["loss"])[product], g.forward("w")[product], g.forward(x)["w"]) == (10, 3, 0)
    assert g.gradient("forward").parameters == {"loss": {"w": 30}, "product": {"w": 3}}
    assert (g.at(w=1).evaluate()[product], g.evaluate()[product]) == (3, 6)


def test_nodes_are_immutable():
    values = np.ones(2)
    x = graph.input("x", values)
    values[0] = 5
    with pytest.raises(dataclasses.FrozenInstanceError):
        x.value = 2
    with pytest.raises(ValueError, match="read-only"):
        x.value[0] = 2
    assert graph.Graph(copy.deepcopy(x).sum()).value == 2


def test_precision_follows_the_arguments_and_jax_is_left_alone():
    f = graph.value_and_grad(lambda x: np.sum(x * np.float64(0.1)))
    assert [f(x)[0].dtype for x in (1, 1.0, np.ones(2), np.ones(2, np.float32))] == ["float64"] * 3 + [
        "float32"
    ]
    assert jnp.ones(1).dtype == "float32"


@each_method
def test_under_jit_and_vmap(method):
    value, (partials,) = jax.jit(jax.vmap(graph.value_and_grad(shared, method)))(jnp.array([5.0, 0]))
    assert (value.tolist(), partials.tolist()) == ([164, 9], [56, 6])


def counted_sum(calls):
    def tally(name, result):
        calls[name] += 1
        return result

    @graph.primitive(lambda a, b: tally("derivative", 1), lambda a, b: tally("derivative", 1))
    def plus(a, b):
        return tally("value", a + b)

    return plus


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "grow", "edges", "slope"),
    [(3000, lambda plus, x: plus(x, 1), 3000, 1), (60, lambda plus, x: plus(x, x), 120, 2**60)],
    ids=["a long chain", "doublings"],
)
def test_work_is_linear_in_the_edges(steps, grow, edges, slope):
    calls = Counter()
    plus, x = counted_sum(calls), graph.input("x", 1)
    for _ in range(steps):
        x = grow(plus, x)
    g = graph.Graph(x)
    calls.clear()
    assert g.evaluate().operations == calls["value"] == steps
    for method in "forward", "backward":
        calls.clear()
        found = g.gradient(method)
        assert (found.partials, found.operations, calls) == ((slope,), edges, {"derivative": 2 * steps})
    listing = g.listing()
    assert len(listing.splitlines()) == 2 * steps + 1
    assert len(listing) < 300 * steps


def test_the_path_sum_counts_first():
    calls = Counter()
    plus, nodes = counted_sum(calls), [graph.input("x", 1)]
    for _ in range(60):
        nodes.append(plus(nodes[-1], nodes[-1]))
    g = graph.Graph(nodes[-1])
    calls.clear()
    with pytest.raises(ValueError, match=f"{2**61 - 2:,} paths .* max_paths=100,000"):
        g.gradient("paths")
    with pytest.raises(ValueError, match="14 paths"):
        g.paths(nodes[3], max_paths=13)
    assert not calls
    table = g.paths(nodes[3], max_paths=14)
    assert (table["x"], table.operations) == (8, 14)


def test_an_array_takes_a_pass_for_each_entry():
    g = graph.trace(lambda x: np.sum(np.sin(x)), np.ones(5))
    assert [g.gradient(method).operations for method in METHODS] == [2, 10, 2]


@graph.primitive(lambda x, scale: scale * jax.nn.sigmoid(x), lambda x, scale: jax.nn.softplus(x))
def softplus(x, scale):
    """A smooth ReLU."""
    return scale * jax.nn.softplus(x)


@pytest.mark.slow
def test_a_primitive_is_a_function_an_operator_and_a_layer():
    assert (softplus.__name__, softplus.__doc__, softplus.name) == ("softplus", "A smooth ReLU.", "softplus")
    assert softplus(0, 2) == pytest.approx(2 * math.log(2))
    for method in METHODS:
        partials = graph.value_and_grad(lambda x, s: softplus(x, s).sum(), method)(np.zeros(3), 2)[1]
        assert_close(partials, (np.ones(3), 3 * math.log(2)))
    fn.check(softplus, (jnp.arange(6.0).reshape(2, 3), jnp.ones(3))).assert_ok()
    assert [fault.kind for fault in fn.check(graph.primitive(jnp.sin)(jnp.cos), jnp.arange(3.0)).faults] == [
        "sign"
    ]


@each_method
def test_a_primitive_may_give_a_scalar_or_have_no_derivative(method):
    norm = graph.primitive(lambda x: x / jnp.linalg.norm(x))(jnp.linalg.norm)
    rounded = graph.primitive(None)(jnp.round)
    found = graph.value_and_grad(lambda x: norm(x) + rounded(x)[0], method)(np.array([3.0, 4]))
    assert_close(found, (8.0, (np.array([0.6, 0.8]),)))


@each_method
def test_an_edited_operator_is_edited_for_every_method(method):
    through = graph.sign.replace(backward=lambda weights, cache, dy: ((dy,), ()))
    assert_close(
        graph.value_and_grad(lambda x: through(x) @ np.array([2, 3]), method)(np.ones(2))[1],
        (np.array([2, 3]),),
    )


X = graph.input("x", np.ones(3))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x: x if x[0] > 0 else -x, "np.where(condition, a, b)"),
        (lambda x: max(x[0], 0), "np.maximum"),
        *(
            (f, "graph.primitive")
            for f in (jnp.exp, jnp.sum, jnp.asarray, jax.nn.relu, jax.lax.sin, math.exp)
        ),
        (lambda x: jnp.maximum(x, 0), "graph.primitive"),
        (np.arctan, "np.arctan has no graph operator"),
        (np.cumsum, "graph.primitive"),
        *((f, "fn.lift") for f in (np.cumsum, np.arctan, jnp.cumsum, math.exp, np.asarray)),
        (lambda x: x.split(3), "try np.split(node)"),
        (lambda x: np.einsum(x, [0]), "subscripts first"),
        (lambda x: np.einsum("i..", x), "letters with at most one '...'"),
        (lambda x: np.einsum("i,j", x), "are for 2 operands, not 1"),
        (lambda x: np.einsum("i->j", x), "index j, which no operand has"),
        (lambda x: np.einsum("i->ii", x), "index i more than once"),
        (lambda x: np.einsum("ij", x), "'ij' do not fit an operand of rank 1"),
        (lambda x: np.einsum("...->", x), "needs '...' too"),
        (lambda x: np.einsum("i,i", x, x[:2]), "has the sizes 3 and 2"),
        (lambda x: np.einsum("ii", x[None]), "has the sizes 1 and 3"),
        (lambda x: np.split(x, 2), "size 3, which is no multiple of 2"),
        (lambda x: np.split(x, 0), "the number of pieces must be a whole number"),
        (lambda x: np.split(x, 1, axis=1), "axis 1 is out of bounds"),
        (lambda x: np.split(x, x), "must be fixed"),
        (lambda x: x.repeat(x), "must be fixed"),
        (lambda x: x.repeat(1.5), "must be whole numbers"),
        (lambda x: x.repeat([1, 2]), "repeat: it cannot take operands of the shapes (3,)"),
        (lambda x: np.pad(x, -1), "0 or more"),
        (lambda x: np.pad(x, [(1, 1), (1, 1)]), "a pair for each of 1 axes"),
        (lambda x: np.pad(x, 1, "median"), "the modes constant, edge"),
        (lambda x: np.pad(x, 1, "edge", constant_values=2), "goes with np.pad's mode 'constant'"),
        (lambda x: np.pad(x, 1, constant_values=x[0]), "must be fixed"),
        (lambda x: np.broadcast_to(x, (3, 2)), "broadcast_to: it cannot take operands"),
        (lambda x: x.squeeze(0), "squeeze: it cannot take operands"),
        (lambda x: x.swapaxes(0, 1), "axis 1 is out of bounds"),
        (lambda x: x.astype(complex), "cannot become complex128"),
        (np.add.reduce, "np.add.reduce has no graph operator"),
        (lambda x: np.array([x, x]), "np.stack"),
        (lambda x: np.sum(x, dtype=int), "takes only (x, axis, keepdims)"),
        (lambda x: np.zeros(3).__iadd__(x), "total = total + node"),
        (lambda x: x[x > 0], "an index must be fixed"),
        (lambda x: x & 1, "take comparisons and booleans"),
        (lambda x: x.__setitem__(0, 1), "immutable"),
        (lambda x: x.ravel(), "try np.ravel(node)"),
        (np.linalg.norm, "np.linalg.norm has no graph operator"),
        (lambda x: x + np.ma.masked_equal([1, 2, 3], 2), "masked array"),
        (lambda x: graph.Graph(x - graph.input("y")).at(y=1).layer(), "give their order"),
        (lambda x: graph.Graph(x).picture(graph.Graph(x).backward()), "this very graph"),
        (
            lambda x: graph.trace(lambda x: x.sum() / len(x), np.ones(2)).at(x=np.ones(4)).value,
            "another graph",
        ),
        (lambda x: x[3], "out of bounds"),
        (lambda x: x + np.ones(2), "add: it cannot take operands of the shapes (3,), (2,)"),
        (lambda x: x + "1", "must be a real number"),
        (lambda x: x * 1j, "must be a real number"),
        (lambda x: graph.exp(x, x), "exp takes 1 operand, not 2"),
        (lambda x: list(x[0]), "cannot be unpacked"),
        (lambda x: len(graph.input("y")), "example value"),
        (lambda x: graph.primitive(np.cos)(np.sin)(x), "must be written with jax.numpy"),
        (lambda x: graph.primitive(jnp.cos)(lambda x: x[:2])(x), "elementwise or a scalar"),
        (lambda x: graph.primitive(jnp.sin)(x), "derivatives in brackets"),
        (lambda x: graph.Graph(x + graph.parameter("x", 1)), "two nodes have the name 'x'"),
        (lambda x: graph.Graph(x, inputs=[]), "need 'x'"),
        (lambda x: graph.Graph(None), "needs an output"),
        (lambda x: graph.Graph(graph.input("y")).value, ".at(y=...)"),
        (lambda x: graph.Graph(x).at(y=1), "no input or parameter 'y'"),
        (lambda x: graph.Graph([*x]).at(x=np.ones(4)).value, "unpacks 3 values"),
        (lambda x: graph.Graph(x + np.ones(3)).at(x=np.ones(4)).value, "(4,)"),
        (lambda x: graph.Graph([x, -x]).backward(), "name the sink"),
        (lambda x: graph.Graph(x).forward("y"), "variables are ['x']"),
        (lambda x: graph.value_and_grad(np.sin, "reverse"), "'backward', 'forward', 'paths'"),
        (lambda x: graph.input(5), "the name comes first"),
    ],
)
def test_a_mistake_gets_advice(mistake, advice):
    with pytest.raises((TypeError, ValueError, KeyError, AttributeError), match=re.escape(advice)):
        mistake(X)
