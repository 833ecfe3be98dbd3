"""`wire`: what its function may do, and what it is told when it may not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from cases import normal
from support import KEY, MODES, arguments, assert_identical, assert_same, by_autodiff, by_hand
from table_combined import NUMPY
from table_padded import MASK, alone, padded

X = jax.random.normal(KEY, (5, 4))
SEQUENCES = padded(normal, 4)
MATRIX = np.arange(8.0).reshape(4, 2)


def test_a_layer_called_twice_has_one_set_of_weights_and_both_gradients():
    net = fn.wire(lambda x, double: double(double(x)), double=fn.dense(1, bias=False))
    weights, x = {"double": {"kernel": jnp.array([[3.0]])}}, jnp.array([[2.0]])
    assert jax.tree.structure(net.init(KEY, x)) == jax.tree.structure(weights)
    y, dx, grads = by_hand(net, fn.INFERENCE)(weights, x, jnp.ones((1, 1)))
    assert (y.item(), dx.item(), grads["double"]["kernel"].item()) == (18, 9, 12)


def test_what_no_output_uses_gets_zeros():
    def function(x, used, idle):
        idle(x["a"])
        return {"y": used(x["a"])[0], "same": x["ids"]}

    net = fn.wire(function, used=fn.branch(fn.dense(2), fn.dense(2)), idle=fn.dense(2))
    x = {"a": X, "b": X, "ids": jnp.arange(5)}
    _, dx, grads = by_hand(net, fn.INFERENCE)(net.init(KEY, x), x, {"y": X[:, :2], "same": None})
    assert dx["ids"] is None and dx["a"].any() and grads["used"][0]["kernel"].any()
    assert not any(leaf.any() for leaf in jax.tree.leaves((dx["b"], grads["idle"], grads["used"][1])))


def test_the_function_sees_each_input_s_own_shape():
    net = fn.wire(lambda x: x.reshape(len(x), 2, x.shape[1] // 2).sum(axis=0) / len(x))
    for x in X, X[:3, :2]:
        assert_same(net((), x), x.mean(0).reshape(2, -1), 1e-6)


@pytest.mark.slow
def test_a_long_graph_runs_each_layer_once_a_call():
    calls = []
    counted = fn.identity().replace(forward=lambda w, x, mode: (calls.append(1) or x, ()))

    def doublings(x, step):
        for _ in range(600):
            x = step(x + x) / 2
        return x

    y, dx, _ = by_hand(fn.wire(doublings, step=counted), fn.INFERENCE)({"step": ()}, X, X)
    assert_identical((y, dx), (X, X))
    assert len(calls) == 600


def test_caches_of_equal_shapes_share_compiled_code_and_leak_nothing(compilations):
    net = fn.wire(lambda x, f: (f(x) + jnp.ones(4)).sum(axis=1), f=fn.dense(4))
    weights, backward, dy = net.init(KEY, X), jax.jit(net.backward), X[:, 0]
    backward(weights, net.forward(weights, X, fn.INFERENCE)[1], dy)
    compilations.clear()
    backward(weights, net.forward(weights, X, fn.INFERENCE)[1], dy)
    assert not compilations
    with jax.checking_leaks():
        jax.jit(net.forward)(weights, X, fn.INFERENCE)


def test_constants_keep_the_input_s_dtype():
    net = fn.wire(lambda x, cell: cell(x * np.ones(4), np.zeros((5, 2)))[0] ** 2, cell=fn.gru(2, carry=True))
    x = X[:, None].astype(jnp.bfloat16)
    assert net(net.init(KEY, x), x).dtype == jnp.bfloat16


def test_astype_sets_the_dtype_and_the_gradient_comes_back_in_the_input_s():
    net = fn.wire(lambda x: (3 * x).astype(jnp.bfloat16))
    y, dx, _ = by_hand(net, fn.INFERENCE)((), X, jnp.ones(X.shape, jnp.bfloat16))
    assert_identical((y, dx), ((3 * X).astype(jnp.bfloat16), jnp.full(X.shape, 3, X.dtype)))


def test_ids_may_be_made_with_astype_and_stay_ids_when_they_are_moved():
    def function(x, embed):
        return embed(np.pad(np.split(x.astype(int), 2, axis=1)[1].repeat(2, 1), ((0, 0), (1, 0))))

    net, x = fn.wire(function, embed=fn.embedding(3, 2)), jnp.array([[1.5, 2.5]])
    weights = net.init(KEY, x)
    y, dx, _ = by_hand(net, fn.INFERENCE)(weights, x, jnp.ones((1, 3, 2)))
    assert_identical((y, dx), (weights["embed"]["table"][np.array([[0, 2, 2]])], jnp.zeros((1, 2))))


ON_IDS = {
    "t - 1": lambda t, x, np: t - 1,
    "a sum and a product": lambda t, x, np: 2 * t + 1,
    "signs": lambda t, x, np: abs(-t) * np.sign(t),
    "bounds": lambda t, x, np: np.maximum(np.clip(t - 2, -1, 1), 0),
    "digits": lambda t, x, np: (t + 2**24 + 1) % 7 + t // 2,
    "reductions": lambda t, x, np: (
        t.max(1, keepdims=True) - t.sum(1, keepdims=True) // 4 + t @ np.eye(3, dtype=int)
    ),
    "tests of ids": lambda t, x, np: np.where((t > 1) & (t != 4), t - 1, 0) + (t == 1),
    "tests of floats": lambda t, x, np: np.where(x > 0, t, 0) + t * (x < 1),
    "floats": lambda t, x, np: t / 2 + t * 0.5 + t.mean() + np.exp(t) + t.astype(float) * x,
    "a float constant": lambda t, x, np: t - 1.0,
}


@pytest.mark.parametrize("kind", ["wire", "graph"])
@pytest.mark.parametrize("name", ON_IDS)
def test_arithmetic_on_ids_has_jax_s_dtype_and_value(name, kind):
    def function(pair):
        return ON_IDS[name](*pair, np)

    given = jnp.array([[1, 2, 3], [4, 1, 2]]), X[:2, :3]
    layer = fn.wire(function) if kind == "wire" else fn.graph.trace(function, given).layer()
    y, expected = layer((), given), ON_IDS[name](*given, jnp)
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(y, expected, 1e-6)


def test_shifted_ids_train_an_embedding_with_or_without_padding():
    net, ids = fn.wire(lambda t, f: f(t - 1), f=fn.embedding(3, 1)), np.array([[1, 3, 3], [2, 1, 1]])
    weights, ones = net.init(KEY, ids), np.ones((2, 3, 1), "float32")
    y, dx, grads = by_hand(net, fn.INFERENCE)(weights, ids, ones)
    assert dx is None and grads["f"]["table"].ravel().tolist() == [3, 1, 2]
    assert_identical(y, weights["f"]["table"][ids - 1])
    _, _, grads = by_hand(net, fn.INFERENCE)(
        weights, fn.Padded.stack([[1, 3, 3], [2]]), fn.Padded(ones, None)
    )
    assert grads["f"]["table"].ravel().tolist() == [1, 1, 2]


def test_bytes_and_booleans_count_without_wrapping():
    pixels = np.array([[0, 200]], np.uint8)
    assert fn.wire(lambda x: (x - 128) / 128)((), pixels).tolist() == [[-1, 0.5625]]
    assert fn.wire(lambda x: (x > 0) + (x > 1) - (x == 0))((), pixels).tolist() == [[-1, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
def test_check_finds_no_fault_in_a_cast(dtype):
    fn.check(fn.wire(lambda x, f: f(x).astype(dtype) * x, f=fn.dense(4)), X).assert_ok()
    fn.check(fn.graph.trace(lambda x: x.astype(dtype) * x, X).layer(), X).assert_ok()


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", NUMPY)
def test_statistics_pass_through_numpy_s_functions(name):
    net, oracle, draw, gain = NUMPY[name]
    weights, x, target = arguments(net, draw, gain=gain)

    def length(x, target):
        def loss(weights):
            return ((oracle(weights, x[None], fn.INFERENCE) - target[None]) ** 2).sum() / 2

        return jnp.sqrt(sum((grad**2).sum() for grad in jax.tree.leaves(jax.grad(loss)(weights))))

    found = jax.jit(fn.statistics(net, fn.sum_of_squares()))(weights, x, target, fn.INFERENCE)
    assert_same(found.norms, jax.jit(jax.vmap(length))(x, target))


@pytest.mark.slow
def test_a_mask_may_be_made_in_the_function():
    net = fn.wire(lambda ids, f: f(fn.Padded(ids, ids != 0)), f=fn.embedding(3, 2) >> fn.last_step())
    ids = np.array([[1, 2, 0], [1, 0, 0]])
    weights = net.init(KEY, ids)
    assert_identical(net(weights, ids), weights["f"][0]["table"][np.array([2, 1])])
    assert fn.check(net, ids).ok


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, np: np.log(x * x) / np.sqrt(x**2),
        lambda x, np: x @ MATRIX - np.max(x, axis=2, keepdims=True),
        lambda x, np: np.concatenate([x[..., ::-1], np.where(x > 0, x, 2 * x)], axis=-1),
        lambda x, np: np.transpose(np.stack([x, -x], axis=2), (0, 1, 3, 2))[:, :, 1],
        lambda x, np: x.reshape(*x.shape[:2], 2, 2).mean(axis=-1),
        lambda x, np: np.exp(x).sum(axis=1),
        lambda x, np: np.einsum("...i,io,...j->...oj", x, MATRIX, x).swapaxes(2, 3).transpose(0, 1, 3, 2),
        lambda x, np: np.einsum("btii,bti->bt", x.reshape(*x.shape[:2], 2, 2), x[..., :2])[..., None],
        lambda x, np: np.split(x, 2, axis=-1)[1] / np.split(x, [2], axis=2)[0],
        lambda x, np: np.pad(x.repeat(2, axis=2), ((0, 0), (0, 0), (1, 2)), constant_values=3),
        lambda x, np: np.pad(np.repeat(x, MATRIX[:, 0].astype(int), -1), ((0, 0), (0, 0), (2, 0)), "reflect"),
        lambda x, np: np.broadcast_to(np.expand_dims(x, 2), (*x.shape[:2], 3, 4))[:, :, :1].squeeze(2),
        lambda x, np: x / x.std(axis=-1, keepdims=True) + np.var(x, 2, keepdims=True),
        lambda x, np: (x > 0).astype(float) * x.astype(float) + (3 * x).astype("int32"),
    ],
)
def test_operators_on_padded_give_each_sequence_what_it_gets_alone(function):
    net, oracle = fn.wire(lambda x: function(x, np)), alone(lambda weights, x, mode: function(x, jnp))
    args = arguments(net, SEQUENCES)
    found = jax.jit(by_hand(net, MODES["training"]))(*args)
    assert_same(found, jax.jit(by_autodiff(oracle, fn.INFERENCE))(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(axis=1),
        lambda x: x - x.sum(axis=0, keepdims=True),
        lambda x: x[:, ::-1],
        lambda x: x[::-1],
        lambda x: x[..., ::-1, :],
        lambda x: np.transpose(x, (1, 0, 2)),
        lambda x: np.ones((5, 5)) @ x,
        lambda x: x.reshape(5, 20),
        lambda x: x.sum(axis=-1) * np.ones((5, 5, 5)),
        lambda x: np.einsum("btf,bsf->bts", x, x),
        lambda x: np.einsum("btf,ts->bsf", x, np.ones((5, 5))),
        lambda x: np.einsum("btf->tbf", x),
        lambda x: np.einsum("btt->bt", np.concatenate([x, x[..., :1]], -1)),
        lambda x: np.einsum("...f,n...f->n...", x, np.ones((5, 5, 5, 4))),
        lambda x: x.swapaxes(0, 1),
        lambda x: x.transpose(),
        lambda x: np.split(x, 5, axis=1),
        lambda x: np.split(x, [2], axis=-2),
        lambda x: x.repeat([2, 0, 1, 1, 1], axis=1),
        lambda x: np.pad(x, ((0, 0), (1, 0), (0, 0))),
        lambda x: np.broadcast_to(x, (5, 5, 5, 4)),
        lambda x: np.expand_dims(x, 1),
        lambda x: x.var(axis=1),
        lambda x: x.std(axis=0),
    ],
)
def test_operators_that_would_mix_steps_are_refused(function):
    with pytest.raises(fn.LayerError, match="would mix steps"):
        fn.wire(function)((), fn.Padded(np.ones((5, 5, 4)), MASK))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, f: x, "never calls f"),
        (lambda x, f: None, "must return its output"),
        (lambda x, f: fn.relu()(f(x)), "only the layers that wire is given"),
        (lambda x, f: jnp.tanh(f(x)), "jax.numpy cannot take"),
        (lambda x, f: f(x) if x.sum() > 0 else x, "neither true nor false"),
        (lambda x, f: f(x) + x, r"shapes \(5, 2\), \(5, 4\)"),
        (lambda x, f: f(f(x)), r"layer f \(dense\): .* its calls share one set of weights"),
        (lambda x, f: f(x) * fn.graph.parameter("f", 1.0), "share the name f"),
        (lambda x, f: f(fn.graph.input("z", X)), "z is from another graph"),
        (lambda x, g: g(x), "unexpected keyword argument 'f'"),
    ],
)
def test_a_mistake_in_the_function_is_named(function, words):
    with pytest.raises(fn.LayerError, match=words):
        fn.wire(function, f=fn.dense(2)).init(KEY, X)


def test_weights_of_another_network_are_refused():
    net = fn.wire(lambda x, f: f(x), f=fn.tanh())
    for weights, words in ((), "an entry for f"), ({"f": (), "g": ()}, r"only the keys \['f'\]"):
        with pytest.raises(fn.LayerError, match=words):
            net(weights, X)


def test_a_layer_that_is_called_at_two_widths_is_told_to_take_two_names():
    net = fn.connect(body=fn.wire(lambda x, step: step(step(x)), step=fn.dense(4)))
    with pytest.raises(fn.LayerError, match=r"\(2, 3\) and then on float32\(2, 4\).*two names") as caught:
        net.init(KEY, jnp.ones((2, 3)))
    assert (caught.value.path, caught.value.name) == ("body/step", "dense")


def test_a_large_unsigned_integer_keeps_its_value():
    hashes, net = np.uint32([[3_000_000_007]]), fn.wire(lambda x: (x % 1000, x > 5))
    assert [each.item() for each in net(net.init(KEY, hashes), hashes)] == [7, True]
