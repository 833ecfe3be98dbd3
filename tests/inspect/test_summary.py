"""`summary`."""

import jax
import jax.numpy as jnp
import pytest

import funnet as fn
from support import counter, fan, stack

X = jax.ShapeDtypeStruct((2, 3), jnp.float32)


@pytest.mark.parametrize(
    ("name", "weights"), [("paper-mlp", 269_322), ("paper-cnn", 1_669_002), ("cnn", 431_754)]
)
def test_the_models_have_their_published_sizes(name, weights):
    assert fn.summary(fn.models.build(name), jnp.zeros((1, 28, 28, 1))).weights == weights


def test_it_prints_as_a_table():
    assert str(
        fn.summary(fn.connect(body=fn.dense(1000) >> counter(), head=fn.dense(1)), X)
    ).splitlines() == [
        "path    layer    output            weights",
        "        input    float32(2, 3)",
        "body    connect  float32(2, 1000)    4,000",
        "body/0  dense    float32(2, 1000)    4,000",
        "body/1  counter  float32(2, 1000)        0",
        "head    dense    float32(2, 1)       1,001",
        "5,001 weights and 1 more as state, 20,008 bytes",
    ]


def test_it_works_through_a_users_combinators():
    report = fn.summary(fan(a=stack(fn.dense(3), 4), b=fn.relu()), X)
    rows = [(row.path, row.name, row.weights) for row in report.rows]
    assert rows == [("", "fan", 48), ("a", "stack", 48), ("a", "dense", 12), ("b", "relu", 0)]
    assert all(row.input == row.output == X for row in report.rows)


def test_it_allocates_nothing():
    assert fn.summary(fn.dense(10**6) >> fn.dense(10**6, bias=False), X).bytes == 4 * (10**12 + 4 * 10**6)


def test_names_stay_text():
    name = "[bold]x[/red] :smile: " + "long" * 60
    text = str(fn.summary(fn.connect(**{"[b]": fn.relu().replace(name=name + "\x1b[2J\n")}), X))
    assert f"[b]   {name}\\x1b[2J\\n" in text
