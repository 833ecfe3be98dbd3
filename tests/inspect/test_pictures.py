"""Listings, and the pictures of graphs and networks."""

import re
import shutil
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from funnet import graph
from support import arrows, fan, rows, skip, stack

X = jax.ShapeDtypeStruct((8, 3), jnp.float32)
HOSTILE = 'a"] b -> c \\N &lt; <b>|{é}\\'
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def test_the_listing():
    assert (
        graph.trace(lambda a: 2 * a + 3, 5).listing()
        == "+  13  1\n  *  10  1\n    const  2  0\n    a  5  2\n  const  3  0"
    )


def test_a_shared_subtree_is_listed_once():
    a = graph.input("a", np.array([1, 2]))
    s = a + 3
    assert graph.Graph(s @ s).listing().splitlines() == [
        "@  41  1",
        "  +  [4 5]  [8 10]  (#2)",
        "    a  [1 2]  [8 10]",
        "    const  3  0",
        "  +  [4 5]  [8 10]  (#2, as above)",
    ]


def test_a_table_prints_each_nodes_formula():
    assert [
        line.split() for line in repr(graph.trace(lambda a: np.exp(1 - a), 1).forward("a")).splitlines()
    ] == [
        ["node", "is", "value", "∂·/∂a"],
        ["a", "input", "1", "1"],
        ["#1", "const", "1", "0"],
        ["#2", "#1", "-", "a", "0", "-1"],
        ["#3", "exp(#2)", "1", "-1"],
        ["2", "operations"],
    ]


def test_a_graphs_picture_has_values_derivatives_and_every_edge():
    g = graph.trace(lambda a: a * a / 2, 3)
    square, half = "#1 = a * a", "#3 = #1 / 2"
    assert arrows(g.picture()) == [
        (square, half, "operand 1"),
        ("#2:  const", half, "operand 2"),
        ("a", square, ""),
        ("a", square, ""),
    ]
    assert 'a * a\\n9\\n∂#3/∂#1 = 0.5"' in g.picture().dot
    assert 'a * a\\n9\\n∂#1/∂a = 6"' in g.picture(g.forward("a")).dot


def test_a_diagram_shows_a_graphs_parameters():
    layer = graph.trace(lambda x: x * graph.parameter("gain", np.ones(3)), 0).layer()
    picture = fn.diagram(fn.connect(layer), X)
    assert picture.dot.count("3 weights") == 1 and ("gain", "0/#2  multiply", "(3,)") in arrows(picture)


def gated(x, gate, value):
    return x + graph.sigmoid(gate(x)).named("open") * value(x)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net,
        lambda net: net.replace(name="block"),
        lambda net: fn.tap(net, lambda weights, seen, dy: dy, path=""),
        lambda net: fn.repeat(net, 2),
    ],
    ids=["as made", "renamed", "tapped", "in a scan"],
)
def test_a_wires_operations_have_boxes(edit):
    net = edit(fn.wire(gated, gate=fn.dense(3), value=fn.dense(3)))
    assert [arrow[:2] for arrow in arrows(fn.diagram(net, X))] == [
        ("add", "output"),
        ("gate  dense", "open = sigmoid"),
        ("input", "add"),
        ("input", "gate  dense"),
        ("input", "value  dense"),
        ("multiply", "add"),
        ("open = sigmoid", "multiply"),
        ("value  dense", "multiply"),
    ]
    assert "funnet" not in jax.jit(net).lower(net.init(jax.random.key(0), X), X).as_text()  # No mark stays.


def test_a_wire_within_a_wire_has_a_frame_and_may_have_no_layer():
    scaled = fn.wire(lambda x: x * graph.parameter("gain", 2.0))
    padded = fn.Padded(X, jax.ShapeDtypeStruct(X.shape, bool))
    for x in X, padded:
        picture = fn.diagram(fn.wire(lambda x, inner: np.exp(inner(x)), inner=scaled), x)
        assert [arrow[:2] for arrow in arrows(picture)] == [
            ("exp", "output"),
            ("gain", "multiply"),
            ("input", "multiply"),
            ("multiply", "exp"),
        ]
        frame = re.search(r"subgraph.*?}", picture.dot, re.DOTALL)[0]
        assert re.findall(r'label="(.*?)"', frame) == ["inner  wire", "gain\\n1 weight", "multiply"]


def test_a_path_is_shown_once_unless_its_calls_are_numbered():
    twice = fn.wire(lambda x, f: f(f(x)), f=fn.dense(3))
    dot = fn.diagram(fn.connect(a=fn.residual(fn.frozen(fn.tanh())), b=twice), X).dot
    assert [label for label in re.findall(r'label="(.*?)"', dot) if re.match(r"[ab]\b", label)] == [
        "a  residual",
        "b  wire",
        "b/f  dense\\ncall 1 of 2\\n12 shared weights",
        "b/f  dense\\ncall 2 of 2\\n12 shared weights",
    ]


def test_a_diagram_follows_the_data_through_a_users_combinators():
    net = fn.connect(block=skip(fn.tanh()), both=fan(a=stack(fn.dense(3), 2), b=fn.relu()), head=fn.dense(2))
    assert arrows(fn.diagram(net, X)) == [
        ("both/b  relu", "output of fan", "(8, 3)"),
        ("dense", "output of fan", "(8, 3)"),
        ("head  dense", "output", "(8, 2)"),
        ("input", "output of skip", "(8, 3)"),
        ("input", "tanh", "(8, 3)"),
        ("output of fan", "head  dense", "(8, 3)"),
        ("output of skip", "both/b  relu", "(8, 3)"),
        ("output of skip", "dense", "(8, 3)"),
        ("tanh", "output of skip", "(8, 3)"),
    ]


def test_a_diagram_of_one_layer_of_integers_and_of_vmap():
    pair = X, jax.ShapeDtypeStruct((8,), jnp.int32)
    name = "softmax_cross_entropy"
    assert arrows(fn.diagram(fn.softmax_cross_entropy(), pair)) == [
        ("input", name, "(8, 3)"),
        ("input", name, "(8,)"),
        (name, "output", "(8,)"),
    ]
    assert [arrow[:2] for arrow in arrows(fn.diagram(rows(fn.relu()), X))] == [
        ("input", "relu"),
        ("output of rows", "output"),
        ("relu", "output of rows"),
    ]
    with pytest.raises(fn.LayerError, match=r"layer 1 \(conv2d\)"):
        fn.diagram(fn.relu() >> fn.conv2d(2, 3), X)


@needs_dot
def test_names_stay_text_when_rendered(tmp_path):
    pictures = graph.Graph(-graph.input(HOSTILE, 1)).picture(), fn.diagram(fn.relu().replace(name=HOSTILE), X)
    for picture in pictures:
        picture.save(tmp_path / "picture.svg")
        assert HOSTILE in [
            text.text for text in ElementTree.parse(tmp_path / "picture.svg").findall(".//{*}text")
        ]
        assert "<svg" in picture._repr_svg_()


def test_dot_text_needs_nothing_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    picture = graph.Graph(graph.input(HOSTILE, 1)).picture()
    picture.save(tmp_path / "picture.dot")
    assert r'"a\"] b -> c \\N &amp;lt; <b>|{é}\\\n1' in (tmp_path / "picture.dot").read_text("utf-8")
    assert picture._repr_svg_() is None
    with pytest.raises(FileNotFoundError, match="install it, or save as"):
        picture.save(tmp_path / "picture.png")
    with pytest.raises(ValueError, match="must end in"):
        picture.save(tmp_path / "picture.bmp")
    assert [path.name for path in tmp_path.iterdir()] == ["picture.dot"]


def test_a_wire_with_a_rule_is_one_box():
    net = fn.wire(gated, gate=fn.dense(3), value=fn.dense(3))
    ruled = fn.swap_backward(net, lambda weights, seen, dy: seen.backward(weights, dy), path="")
    assert [arrow[:2] for arrow in arrows(fn.diagram(ruled, X))] == [("input", "wire"), ("wire", "output")]
