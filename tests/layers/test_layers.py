"""Values worked out by hand, at the places where such layers tend to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from funnet.ops.backend import backend
from support import KEY, assert_identical


@pytest.fixture(params=["cpu", "gpu"])
def either_path(request):
    with backend(request.param):
        yield


def row(*values):
    return jnp.array(values, jnp.float32).reshape(1, 1, -1, 1)


def passes(layer, x, weights=(), dy=None):
    y, cache = layer.forward(weights, x, fn.INFERENCE)
    dx, grads = layer.backward(weights, cache, jnp.ones_like(y) if dy is None else dy)
    return jax.tree.map(lambda a: a.ravel().tolist(), (y, dx, grads))


def test_convolution(either_path):
    x, weights = row(1, 2, 3, 4, 5, 6), {"kernel": row(1, 10, 100).reshape(1, 3, 1, 1)}
    valid, same = (fn.conv2d(1, (1, 3), 2, padding, bias=False) for padding in ("valid", "same"))
    assert passes(valid, x, weights) == ([321, 543], [1, 10, 101, 10, 100, 0], {"kernel": [4, 6, 8]})
    assert passes(same, x, weights) == ([321, 543, 65], [1, 10, 101, 10, 101, 10], {"kernel": [9, 12, 8]})


def test_max_pooling(either_path):
    assert passes(fn.max_pool2d((1, 2), 1), row(1, 9, 2, 3)) == ([9, 9, 3], [0, 2, 0, 1], ())
    assert passes(fn.max_pool2d(2), jnp.zeros((1, 2, 2, 1))) == ([0], [1, 0, 0, 0], ())
    assert passes(fn.max_pool2d((1, 2), padding="same"), row(-3, -1, -2)) == ([-1, -2], [0, 1, 1], ())


def test_max_pooling_hides_no_nan(either_path):
    y, dx, _ = passes(fn.max_pool2d((1, 2)), row(np.nan, 1, 1, np.nan, -np.inf, -np.inf))
    np.testing.assert_array_equal(y, [np.nan, np.nan, -np.inf])
    assert dx == [1, 0, 0, 1, 1, 0]


@pytest.mark.slow
def test_an_empty_batch_has_zero_gradients(either_path):
    net, x = fn.conv2d(2, 3) >> fn.max_pool2d(2, 1) >> fn.flatten() >> fn.dense(1), jnp.zeros((0, 4, 4, 1))
    y, dx, grads = passes(net, x, net.init(KEY, x))
    assert (y, dx, set(jax.tree.leaves(grads))) == ([], [], {0})


def test_relu_hides_no_nan():
    assert np.isnan(fn.relu()((), jnp.array([np.nan]))).all()


def test_softmax_has_a_full_jacobian():
    _, dx, _ = passes(fn.softmax(), jnp.array([[1.0, 2, 3]]), dy=jnp.array([[1.0, 0, 0]]))
    np.testing.assert_allclose(dx, [0.081925, -0.022033, -0.059892], atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "y"), [(fn.sigmoid(), [0, 1]), (fn.tanh(), [-1, 1]), (fn.softmax(), [0, 1])]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activations_at_extreme_inputs(layer, y, dtype):
    assert passes(layer, jnp.array([[-1e3, 1e4]], dtype)) == (y, [0, 0], ())


def test_dropout_keeps_the_mean_with_one_mask_for_every_dtype():
    def drop(dtype):
        return np.asarray(fn.dropout(0.75)((), jnp.ones((200, 200), dtype), fn.training(KEY)), float)

    assert set(np.unique(drop("float32"))) == {0, 4}
    assert drop("float32").mean() == pytest.approx(1, abs=0.03)
    single = drop("float32")
    np.testing.assert_array_equal(drop("bfloat16"), single)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(drop("float64"), single)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape", "fans"),
    [(fn.dense(200), (1, 100), 300), (fn.conv2d(40, (5, 3)), (1, 5, 5, 20), 15 * 60)],
)
def test_kernels_are_glorot_uniform_and_biases_zero(layer, shape, fans):
    weights, limit = layer.init(KEY, jnp.zeros(shape)), np.sqrt(6 / fans)
    assert 0.99 * limit < np.abs(weights["kernel"]).max() <= limit
    assert weights["kernel"].std() == pytest.approx(limit / np.sqrt(3), rel=0.02)
    assert not weights["bias"].any()


@pytest.mark.parametrize("make", [fn.dense, lambda n, **options: fn.conv2d(n, 1, **options)])
def test_initialisers_can_be_given(make):
    constant = jax.nn.initializers.constant
    weights = make(2, kernel_init=constant(3), bias_init=constant(5)).init(KEY, jnp.zeros((1, 1, 1, 1)))
    assert (weights["kernel"].ravel().tolist(), weights["bias"].tolist()) == ([3, 3], [5, 5])


@pytest.mark.parametrize("layer", [fn.dense(1), fn.conv2d(1, 1)])
def test_long_bfloat16_sums_do_not_stall(layer, either_path):
    x = jnp.ones((64, 32, 2, 1), jnp.bfloat16)
    assert passes(layer, x, layer.init(KEY, x))[2] == {"kernel": [4096], "bias": [4096]}


@pytest.mark.slow
def test_numpy_inputs_weights_and_gradients_are_taken():
    net, x = fn.conv2d(2, 2) >> fn.max_pool2d(2) >> fn.tanh() >> fn.dense(1), np.ones((1, 3, 3, 1))
    weights = net.init(KEY, x)
    on_host = jax.tree.map(lambda w: np.asarray(w, np.float64), weights)
    assert_identical(passes(net, x, on_host, np.ones((1, 1, 1, 1))), passes(net, jnp.asarray(x), weights))
