"""Each form of layer and combinator works with `check`, `probe`, `summary`, `save` and `train`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from support import KEY, MODES, assert_identical, assert_same, by_hand, is_float, random_like
from table import CASES

# The layers share their guards, so these are the combinators and one of each form of input and cache.
NAMES = [
    *("conv", "pool ties", "gelu", "concat", "batch_norm", "embedding", "lstm carried", "attention across"),
    *("dropout", "automatic", "lift", "swap_backward", "graph", "graph operator", "softmax loss, soft"),
    *("residual of a pair", "recompute", "frozen", "parallel", "repeat with state", "reversible"),
    *("tied and frozen", "wire with a parameter", "padded conv, strided", "padded recurrence"),
]


def squares():
    """Half the sum of the squares of all that an example gives, whatever the target."""

    def loss(pair):
        return sum((y**2).reshape(len(y), -1).sum(1) for y in jax.tree.leaves(pair[0]) if is_float(y)) / 2

    return fn.lift(loss)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_layer_works_with_everything(name, tmp_path):
    net, rng = CASES[name].layer, np.random.default_rng(0)
    x, mode = jax.tree.map(jnp.asarray, CASES[name].draw(rng)), MODES["training"]
    report = fn.check(net, x)
    assert report.ok and {note.kind for note in report.notes} <= {"kink"}, report

    weights, table = net.init(KEY, x), fn.summary(net, x)
    assert table.weights + table.state == sum(leaf.size for leaf in jax.tree.leaves(weights))
    assert f"{net.name}" in fn.diagram(fn.connect(net), x).dot

    dy = random_like(rng, table.rows[0].output)
    probed, (y, dx, grads) = fn.probe(net, weights, x, dy, mode), jax.jit(by_hand(net, mode))(weights, x, dy)
    assert_same((probed[""].y, probed[""].dx, probed[""].grads), (y, dx, grads), 1e-5)
    assert {(row.path, row.name) for row in probed.rows} == {(row.path, row.name) for row in table.rows}

    size = len(jax.tree.leaves(x)[0])
    recipe = dict(loss=squares(), optimizer=optax.sgd(1e-3), batch_size=size, epochs=1, key=KEY)
    trained = fn.train(net, weights, (x, np.zeros(size)), **recipe).weights
    moved = any((a != b).any() for a, b in zip(*map(jax.tree.leaves, (weights, trained)), strict=True))
    assert moved == (bool(table.weights) and net.name != "frozen")
    fn.save(tmp_path / "weights", trained)
    assert_identical(fn.load(tmp_path / "weights", weights), trained)


WRONG = fn.activation(jnp.sin, jnp.sin, name="wrong")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "path"),
    [
        (fn.repeat(fn.residual(fn.recompute(fn.dense(4) >> WRONG)), 2), "1"),
        (fn.reversible(fn.dense(2), WRONG, 2), "g"),
        (fn.bidirectional(fn.rnn(2), fn.frozen(WRONG)), "backward"),
        (fn.recurrence(fn.parallel(row=WRONG, state=fn.dense(2)), 2), "row"),
        (fn.wire(lambda x, f, g: f(g(x)) * f(x), f=fn.dense(4), g=fn.branch(WRONG) >> fn.add()), "g/0/0"),
    ],
    ids=repr,
)
def test_check_finds_a_fault_through_each_combinator(net, path):
    faults = fn.check(net, jax.random.normal(KEY, (2, 3, 4))).faults
    assert {(fault.path, fault.name) for fault in faults} == {(path, "wrong")}


@pytest.mark.slow
def test_probe_has_a_reading_for_each_call_under_jit():
    net = fn.repeat(fn.wire(lambda x, f: f(f(x)), f=fn.recompute(fn.dense(4))), 2) >> fn.reversible(
        fn.dense(2), fn.tanh(), 3
    )
    x = jax.random.normal(KEY, (5, 4))
    weights = net.init(KEY, x)
    eager, jitted = fn.probe(net, weights, x, x), jax.jit(lambda w: fn.probe(net, w, x, x))(weights)
    assert [row.path for row in eager.rows if row.name == "dense"] == ["0/f"] * 4 + ["1/f"] * 3
    assert all(row.dx is not None for row in eager.rows)
    assert_same(jitted.rows, eager.rows, 1e-5)
