"""`probe`, against values worked out by hand or by `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from funnet.inspect import recording
from support import KEY, assert_same, fan, held, rows, skip, stack

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), jnp.float32)
DY = jnp.asarray(np.random.default_rng(1).normal(size=(4, 3)), jnp.float32)
DOUBLE = fn.activation(lambda x: 2 * x, lambda x: 2, name="double")
both_ways = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


def probe(net, transform=lambda f: f, x=X, mode=fn.INFERENCE):
    return transform(lambda *args: fn.probe(net, *args))(net.init(KEY, x), x, DY, mode)


@both_ways
def test_each_layers_values_by_path(transform):
    net = fn.connect(body=fn.dense(5) >> fn.tanh(), head=fn.dense(3, bias=False))
    weights, found = net.init(KEY, X), probe(net, transform)
    z = X @ weights["body"][0]["kernel"]
    dz = jax.grad(lambda z: jnp.vdot(jnp.tanh(z) @ weights["head"]["kernel"], DY))(z)
    assert [row.path for row in found.rows] == ["", "body", "body/0", "body/1", "head"]
    first = found["body/0"]
    assert_same((first.x, first.y, first.dy), (X, z, dz), 1e-5)
    assert_same(first.grads, {"kernel": X.T @ dz, "bias": dz.sum(0)}, 1e-5)
    assert_same((found["head"].x, found["head"].dy, found["body/1"].dx), (jnp.tanh(z), DY, dz), 1e-5)
    with pytest.raises(KeyError, match="'body/1', 'head'"):
        found["neck"]


@both_ways
def test_each_call_in_a_scan_and_a_fan_has_its_row(transform):
    found = probe(fan(a=stack(fn.connect(DOUBLE), 3), b=skip(DOUBLE)), transform)
    assert [row.name for row in found.rows] == ["fan", "stack", *["connect", "double"] * 3, "skip", "double"]
    calls = [(row.x, row.dy) for row in found.rows if row.path == "a/0"]
    assert_same(calls, [(X, 4 * DY), (2 * X, 2 * DY), (4 * X, DY)])
    assert found["b"].name == "skip"


def test_calls_under_vmap_pair_with_their_own_gradients():
    calls = probe(rows(DOUBLE)).rows[1:]
    assert_same([(row.x[0], row.dy[0]) for row in calls], list(zip(X, DY, strict=True)))
    with pytest.raises(fn.LayerError, match="call it outside jit"):
        probe(rows(DOUBLE), jax.jit)


def test_a_recomputed_part_has_one_row():
    def again(layer):
        def backward(weights, x, dy):
            return layer.backward(weights, layer.forward(weights, x, fn.INFERENCE)[1], dy)

        return fn.Layer(
            layer.init,
            lambda w, x, mode: (layer(w, x), x),
            backward,
            parts={"": layer},
            rebuild=lambda p: again(p[""]),
        )

    _, part = probe(again(DOUBLE)).rows
    assert_same((part.x, part.dx), (X, 2 * DY))


def test_the_mode_is_the_networks_own():
    net, mode = fn.dropout(0.5) >> held(fn.dense(3)), fn.training(KEY)
    assert_same(probe(net, mode=mode)[""].y, net(net.init(KEY, X), X, mode), 1e-6)


def test_under_jit_with_everything_closed_over_and_under_vmap():
    net = fn.connect(DOUBLE)
    assert_same(jax.jit(lambda: fn.probe(net, ((),), X, DY)[0].dx)(), 2 * DY)
    assert_same(jax.vmap(lambda dy: fn.probe(net, ((),), X, dy)[0].dx)(DY[None]), 2 * DY[None])


def test_the_table_has_scales_and_dead_units():
    found = fn.probe(fn.relu(), (), jnp.array([[3.0, -1, -1, 0], [-1, -1, 3, -1]]), jnp.full((2, 4), 4.0))
    assert found[""].dead == 0.5
    assert repr(found).splitlines()[1].split()[-5:] == ["1.7", "1.5", "4", "2", "50%"]
    assert found.first_nan is None


@both_ways
@pytest.mark.parametrize(
    ("layer", "direction"),
    [
        (fn.activation(jnp.log, lambda x: 1 / x, name="bad"), "forward"),
        (fn.activation(jnp.abs, jnp.sqrt, name="bad"), "backward"),
    ],
)
def test_the_first_layer_that_makes_a_nan(transform, layer, direction):
    found = probe(
        fn.dense(3)
        >> fn.connect(block=skip(layer))
        >> layer.replace(name="later").replace(backward=lambda w, x, dy: (dy, ())),
        transform,
    )
    assert (found.first_nan.path, found.first_nan.name, found.first_nan.direction) == (
        "1/block",
        "bad",
        direction,
    )
    assert repr(found).endswith(f"The first NaN is made by layer 1/block (bad), going {direction}.")


def test_a_nan_in_the_input_is_no_layers():
    found = probe(fn.connect(DOUBLE), x=X.at[0, 0].set(jnp.nan))
    assert found.first_nan is None
    assert repr(found).endswith("The given x holds NaN.")


def from_loss(loss, x, target, transform=lambda f: f):
    return transform(lambda x, target: fn.probe(DOUBLE, (), x, loss=loss, target=target))(x, target)


def faults(found):
    return repr(found).split("every example.")[1].splitlines()[1:]


@both_ways
def test_a_label_out_of_range_is_the_losss_nan(transform):
    found = from_loss(fn.softmax_cross_entropy(ignore=-1), X, np.array([-1, 1, 5, 2]), transform)
    assert vars(found.first_nan) == dict(path="loss", name="softmax_cross_entropy", direction="forward")
    assert faults(found) == [
        "The first NaN is made by the loss (softmax_cross_entropy), going forward.",
        "The target holds 5. If that is a label, it is out of range: with 3 classes, a label is from 0 to 2.",
    ]


@pytest.mark.slow
def test_each_way_that_a_nan_comes_out_of_a_loss_is_told():
    norm, entropy = (
        fn.lift(lambda pair: jnp.sqrt(((pair[0] - pair[1]) ** 2).sum(-1))),
        fn.softmax_cross_entropy(),
    )
    assert faults(from_loss(norm, X, 2 * X)) == [
        f"The first NaN is made by the loss ({norm.name}), going backward."
    ]
    assert faults(from_loss(fn.sum_of_squares(), X, X * jnp.nan)) == ["The given target holds NaN."]
    assert from_loss(fn.sum_of_squares(), X * 1e30, X).first_infinity.path == "loss"
    assert faults(from_loss(entropy, X.at[0, 0].set(jnp.inf), np.zeros(4, int))) == [
        "The given x holds an infinity.",
        "The loss (softmax_cross_entropy) gets an infinity, and gives NaN.",
    ]
    binary = from_loss(fn.sigmoid_cross_entropy(), X[:, :1], np.array([0, 1, 2, 1]))
    assert "holds 2. If that is a label, it is out of range: with 2 classes" in faults(binary)[1]
    steps = fn.Padded(jnp.ones((2, 2, 3)), jnp.array([[True, False], [True, True]]))
    assert "holds 4." in faults(from_loss(entropy, steps, np.array([[0, 9], [1, 4]])))[1]


@both_ways
def test_only_an_output_of_integers_needs_neither_dy_nor_a_loss(transform):
    with pytest.raises(fn.LayerError, match=r"pass dy, .* or pass loss= and target="):
        transform(lambda x: fn.probe(DOUBLE, (), x))(X)
    found = transform(lambda x: fn.probe(fn.lift(lambda x: x.argmax(-1)), (), x))(X)
    assert np.array_equal(found[""].y, np.argmax(X, -1))


@both_ways
def test_bad_input_names_its_cause(transform):
    with pytest.raises(fn.LayerError, match=r"dy must be shaped like the output, float32\(4, 2\)"):
        probe(fn.connect(fn.dense(2)), transform)
    with pytest.raises(fn.LayerError, match=r"layer 0/0 \(dense\): the weights do not fit"):
        transform(lambda: fn.probe(fn.connect(fn.connect(fn.dense(3))), (((),),), X, DY))()


def test_the_first_infinity_is_named_too():
    found = probe(fn.connect(fn.activation(jnp.exp, jnp.exp, name="exp"), fn.dense(3)), x=abs(X) + 100)
    assert "The first infinity is made by layer 0 (exp), going forward." in repr(found)


def test_what_needs_values_says_so_under_jit():
    with pytest.raises(TypeError, match="return the probe from jit"):
        jax.jit(lambda x: fn.probe(DOUBLE, (), x, x).first_nan)(X)


def test_on_a_gpu_no_compiled_program_sends_and_the_readings_are_the_same(monkeypatch):
    """XLA for the GPU can abort on such a program."""
    net, x = fn.repeat(fn.dense(3) >> fn.tanh(), 2), jnp.ones((2, 3))
    weights, are_eager = net.init(jax.random.key(0), x), []
    expected = fn.probe(net, weights, x, dy=x)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(
        recording,
        "jit_quickly",
        lambda f: jax.jit(lambda *args: are_eager.append(jax.config.jax_disable_jit) or f(*args)),
    )
    found = fn.probe(net, weights, x, dy=x)
    assert are_eager == [True]
    assert [each.path for each in found.rows] == [each.path for each in expected.rows]
    for own, other in zip(found.rows, expected.rows, strict=True):
        np.testing.assert_allclose([own.y, own.dx], [other.y, other.dx], atol=1e-6)
