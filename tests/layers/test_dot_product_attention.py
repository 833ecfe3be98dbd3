"""`dot_product_attention` against JAX's own, and what it costs and refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
import oracles
from cases import heads
from funnet.utils.jaxprs import operations_in, shapes_in
from support import KEY, MODES, arguments, assert_same, by_autodiff, by_hand

FORMS = {"XLA": lambda net: net, "native": fn.native}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, 70), (False, 5)])
def test_it_agrees_with_jax_s_own(form, causal, window):
    layer = fn.dot_product_attention(causal=causal, window=window, scale=0.3)
    given = arguments(layer, heads((3, 290, 4, 8), (3, 290, 2, 8), (1, 4, 290, 290)))
    reach = window and (window - 1, window - 1)

    def theirs(weights, x, mode):
        return jax.nn.dot_product_attention(*x, scale=0.3, is_causal=causal, local_window_size=reach)

    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(by_autodiff(theirs, fn.INFERENCE))(*given)
    assert_same(jax.jit(by_hand(FORMS[form](layer), fn.INFERENCE))(*given), expected, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_window_counts_only_real_steps_however_long_the_gaps(form):
    rng, layer = np.random.default_rng(0), fn.dot_product_attention(causal=True, window=20)
    mask = rng.random((2, 700)) < np.array([[0.9], [0.4]])
    mask[0, 100:400] = False
    _, (*arrays, bias), dy = arguments(layer, heads((2, 700, 1, 4), (2, 700, 1, 4), (700,)))
    x = *(fn.Padded(each, mask) for each in arrays), bias
    y, dx, _ = jax.jit(by_hand(FORMS[form](layer), fn.INFERENCE))((), x, fn.Padded(dy, None))
    alone, dbias = (
        by_autodiff(oracles.dot_product_attention(causal=True, window=20), fn.INFERENCE),
        np.zeros(700),
    )
    for at, real in enumerate(mask):
        own_y, own_dx, _ = alone(
            (), (*(each[at, real][None] for each in arrays), bias[real]), dy[at, real][None]
        )
        found = [each.values[at, real][None] for each in (y, *dx[:3])]
        assert_same(found, [own_y, *own_dx[:3]], 2e-5)
        dbias[real] += own_dx[3]
    np.testing.assert_allclose(dx[3], dbias, atol=2e-5)


@pytest.mark.parametrize("form", FORMS)
def test_minus_infinity_hides_a_key_and_a_query_that_sees_none_gives_zeros(form):
    layer = fn.dot_product_attention()
    _, (q, k, v), dy = arguments(layer, heads((1, 2, 1, 4), (1, 3, 1, 4)))
    bias = jnp.array([[-np.inf, 0, -np.inf], [-np.inf] * 3])
    y, dx, _ = jax.jit(by_hand(FORMS[form](layer), fn.INFERENCE))((), (q, k, v, bias), dy)
    assert_same(y, jnp.stack([v[:, 1], 0 * v[:, 1]], axis=1), 1e-6)
    assert all(np.isfinite(each).all() for each in dx)


def test_no_array_has_every_pair_and_a_window_s_products_grow_only_with_the_length():
    def program(time, window):
        q, bias = (
            jax.ShapeDtypeStruct((1, time, 2, 8), "float32"),
            jax.ShapeDtypeStruct((2, 1, time), "float32"),
        )
        run = by_hand(fn.dot_product_attention(causal=True, window=window), MODES["training"])
        return jax.make_jaxpr(run)((), (q, q, q, bias), q).jaxpr

    assert not any(shape.count(8192) > 1 for shape in shapes_in(program(8192, None)))
    products = (
        each for each in operations_in(program(8192, 100), "cpu") if each.primitive.name == "dot_general"
    )
    assert max(max(operand.aval.shape) for each in products for operand in each.invars) == 256 + 99


Q = np.ones((2, 5, 4, 3), np.float32)
MISTAKES = {
    r"must be \(q, k, v\) or": (Q, Q),
    r"\(batch, time, heads, width\)": (Q[0], Q[0], Q[0]),
    "k and v must have one shape": (Q, Q, Q[:, :4]),
    "with the batch size": (Q, Q[:1], Q[:1]),
    "heads that divides": (Q, Q[:, :, :3], Q[:, :, :3]),
    r"\(2, 5, 5\), which does not broadcast to .* \(2, 4, 5, 5\)": (Q, Q, Q, np.ones((2, 5, 5), np.float32)),
    r"for a mask, use where\(mask, 0, -inf\)": (Q, Q, Q, np.ones((5, 5), bool)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_input_is_refused_with_the_path(message):
    with pytest.raises(fn.LayerError, match=rf"layer mix \(dot_product_attention\): .*{message}"):
        fn.connect(mix=fn.dot_product_attention()).init(KEY, MISTAKES[message])


@pytest.mark.parametrize("option", [{"window": 0}, {"window": 2.5}, {"scale": 0}, {"causal": 1}])
def test_a_bad_setting_is_refused(option):
    for make in fn.dot_product_attention, lambda **options: fn.attention(2, **options):
        with pytest.raises((TypeError, ValueError), match=f"attention's {next(iter(option))}"):
            make(**option)
