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
from support import fan, rows, skip, stack

X = jax.ShapeDtypeStruct((8, 3), jnp.float32)
HOSTILE = 'a"] b -> c \\N &lt; <b>|{é}\\'
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def arrows(picture):
    """Each arrow as (the first line of one box, that of the other, its label)."""
    names = dict(re.findall(r'(n\d+) \[label="(.*?)(?:\\n|", fill)', re.sub(r".*->.*", "", picture.dot)))
    found = re.findall(r'(n\d+) -> (n\d+)(?: \[label=" (.*?)  ")?', picture.dot)
    return sorted((names[start], names[end], label) for start, end, label in found)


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
        ["node", "is", "value", "Δ(a,", "·)"],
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
    assert 'a * a\\n9\\nΔ(#1, #3) = 0.5"' in g.picture().dot
    assert 'a * a\\n9\\nΔ(a, #1) = 6"' in g.picture(g.forward("a")).dot


def test_a_diagram_shows_a_graphs_parameters():
    layer = graph.trace(lambda x: x * graph.parameter("gain", np.ones(3)), 0).layer()
    assert fn.diagram(fn.connect(layer), X).dot.count("3 weights") == 1


def test_a_diagram_follows_the_data_through_a_users_combinators():
    net = fn.connect(block=skip(fn.tanh()), both=fan(a=stack(fn.dense(3), 2), b=fn.relu()), head=fn.dense(2))
    assert arrows(fn.diagram(net, X)) == [
        ("block  skip", "both/a  dense", "(8, 3)"),
        ("block  skip", "both/b  relu", "(8, 3)"),
        ("block  tanh", "block  skip", "(8, 3)"),
        ("both  fan", "head  dense", "(8, 3)"),
        ("both/a  dense", "both  fan", "(8, 3)"),
        ("both/b  relu", "both  fan", "(8, 3)"),
        ("head  dense", "output", "(8, 2)"),
        ("input", "block  skip", "(8, 3)"),
        ("input", "block  tanh", "(8, 3)"),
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
        ("relu", "rows"),
        ("rows", "output"),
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
