"""`guarded`, on bare triples that no built-in is like."""

import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from support import KEY, assert_identical, by_hand, scale

X = jnp.array([[-2.0, 3.0]])


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_cache_in_another_dtype_leaves_dx_in_the_input_s(dtype):
    def forward(weights, x, mode):
        return abs(x), jnp.sign(x).astype(dtype)

    layer = fn.guarded(fn.Layer(lambda key, x: (), forward, lambda weights, sign, dy: (dy * sign, ())))
    assert_identical(by_hand(layer, fn.INFERENCE)((), X, X)[1], abs(X))


def test_several_outputs_are_each_rounded_to_the_input_s_dtype():
    bare = fn.Layer(
        lambda key, x: (), lambda w, x, mode: ((x, 2 * x), ()), lambda w, c, dy: (dy[0] + 2 * dy[1], ())
    )
    x = X.astype(jnp.bfloat16)
    y, dx, _ = by_hand(fn.guarded(bare, precision="wide"), fn.INFERENCE)((), x, (x, x))
    assert_identical((y, dx), ((x, 2 * x), 3 * x))


def test_the_shapes_of_the_weights_are_those_of_init_and_padding_needs_a_rule():
    layer = fn.guarded(scale())
    with pytest.raises(fn.LayerError, match=r"has shape \(2,\) instead of \(1,\)"):
        layer(layer.init(KEY, X), X[:, :1])
    with pytest.raises(fn.LayerError, match="cannot take Padded"):
        layer(layer.init(KEY, X), fn.Padded(X[None], np.ones((1, 1), bool)))


@pytest.mark.parametrize("layer", [fn.flatten(), fn.last_step()], ids=repr)
def test_integers_go_back_as_none(layer):
    assert by_hand(layer, fn.INFERENCE)((), np.ones((2, 3), np.int32), None)[1:] == (None, ())
