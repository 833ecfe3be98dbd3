"""`swap_cache` and `compress`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
import runs
from cases import normal
from funnet.ops.native import choice, using_kernels, using_xla
from funnet.ops.quantize import quantized
from support import KEY, MODES, arguments, assert_identical, assert_same, by_hand, scale

FORMS = {"XLA": lambda net: net, "native": fn.native}
MLP, LOSS = fn.dense(300) >> fn.relu() >> fn.dropout(0.2) >> fn.dense(70) >> fn.relu() >> scale(), runs.LOSS


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def error(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(flat(expected))


def halved(cache):
    return jax.tree.map(lambda a: a.astype("bfloat16") if a.dtype == "float32" else a, cache)


def same(cache):
    return cache


def rounded(x, bits, context=using_xla):
    """`x` after 2,000 seeds."""
    with context():
        return np.asarray(
            jax.lax.map(lambda seed: quantized(x, seed, bits).restored(()), jnp.arange(2000, dtype="uint32"))
        )


@pytest.mark.parametrize("context", [using_xla, using_kernels])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_rounding_is_unbiased_and_keeps_a_relu_s_zeros_apart(bits, context):
    signed = np.random.default_rng(0).normal(size=300).astype(np.float32)
    x = jnp.stack([signed, np.maximum(signed, 0) ** 3, 1000 + signed, 0 * signed, 0 * signed + 3])
    found, step = rounded(x, bits, context), np.ptp(x, axis=1, keepdims=True) / (2**bits - 2)
    assert (abs(found - np.asarray(x)) <= step + 1e-4).all()
    assert (abs(found.mean(axis=0, dtype=float) - x) <= 5 * step / 2 / 2000**0.5 + 1e-4).all()
    assert ((found[:, 1] > 0) == (signed > 0)).all()


@pytest.mark.parametrize("context", [using_xla, using_kernels])
@pytest.mark.parametrize("spoiler", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_not_hidden_and_spoils_no_other_example(spoiler, context):
    found = rounded(jnp.ones((2, 64)).at[0, 5].set(spoiler), 4, context)
    assert np.isnan(found[:, 0, 5]).all() and (found[:, 1] == 1).all()


@pytest.mark.parametrize("form", FORMS)
def test_the_mean_of_many_gradients_is_the_true_one_where_the_backward_is_linear_in_the_cache(form):
    net = fn.dense(300) >> fn.relu() >> fn.dense(70) >> fn.relu() >> scale()
    given, small = arguments(net, normal(4, 90), gain=0.1), FORMS[form](fn.compress(net, 2))
    y, dx, grads = jax.jit(by_hand(net, fn.INFERENCE))(*given)
    ys, dxs, each = jax.lax.map(
        lambda key: by_hand(small, fn.training(key))(*given), jax.random.split(KEY, 900)
    )
    assert_same((ys[0], dxs[0]), (y, dx), 1e-5)
    assert error(jax.tree.map(lambda a: a[0], each), grads) > 0.1
    assert error(jax.tree.map(lambda a: a.mean(axis=0), each), grads) < 0.025


NETWORKS = {
    "dropout and a user's layer": (MLP, (4, 90)),
    "fused": (
        fn.conv2d(8, 3)
        >> fn.relu()
        >> fn.max_pool2d(2)
        >> fn.batch_norm()
        >> fn.relu()
        >> fn.group_norm(2)
        >> fn.silu(),
        (4, 12, 12, 3),
    ),
    "stacks": (
        fn.repeat(fn.residual(fn.layer_norm() >> fn.attention(2, True, rotary=9.0)), 2) >> fn.gru(40),
        (2, 9, 16),
    ),
    "lifted, recomputed and frozen": (
        fn.lift(jnp.sin) >> fn.recompute(MLP) >> fn.frozen(fn.tanh() >> fn.dense(9)),
        (4, 90),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_and_state_stay_and_gradients_are_close(name, form):
    net, shape = NETWORKS[name]
    weights, x, _ = given = arguments(net, normal(*shape), gain=0.2)
    mode, (plain, small) = MODES["training"], (FORMS[form](each) for each in (net, fn.compress(net)))
    expected, found = (jax.jit(by_hand(each, mode))(*given) for each in (plain, small))
    assert_same(found[0], expected[0], 1e-5)
    assert 1e-5 < error(found[1:], expected[1:]) < 0.03
    assert_same(
        *(fn.update_state(weights, each.forward(weights, x, mode)[1]) for each in (plain, small)), 1e-5
    )
    assert not fn.check(fn.compress(net), x).faults


@pytest.mark.parametrize("form", FORMS)
def test_masks_of_minus_infinity_stay_exact(form):
    net = fn.dot_product_attention() >> fn.log_softmax()
    q, bias = jax.random.normal(KEY, (2, 40, 1, 8)), jnp.where(np.tri(40)[None, None], 0, -np.inf)
    given = ((), ()), (q, q[::-1], q, jnp.tile(bias, (2, 1, 1, 1))), q
    found, expected = (
        jax.jit(by_hand(FORMS[form](n), MODES["training"]))(*given) for n in (fn.compress(net), net)
    )
    assert error(found, expected) < 0.02


@pytest.mark.parametrize("in_a_stack", [False, True])
def test_an_array_that_several_layers_keep_is_kept_once(in_a_stack):
    block = fn.tanh() >> fn.branch(scale(), fn.dense(512), fn.dense(512)) >> fn.add()
    net, x = fn.compress(fn.repeat(block, 1) if in_a_stack else block, 4), jnp.ones((8, 512))
    cache = net.forward(net.init(KEY, x), x, MODES["training"])[1]
    assert sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(cache)}.values()) == 8 * (256 + 2 * 8)


def scratch(net, shape):
    x, run = jax.ShapeDtypeStruct(shape, "float32"), fn.backprop(fn.native(net), fn.sum_of_squares())
    gradient = jax.jit(lambda weights, x: run(weights, x, x, MODES["training"]).grads)
    return gradient.lower(jax.eval_shape(net.init, KEY, x), x).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_the_compiled_step_needs_less_memory():
    if choice().instruction_set is None:
        pytest.skip("needs the kernels")
    block, shape = (
        fn.residual(fn.group_norm(8) >> fn.silu() >> fn.conv2d(32, 3, padding="same")),
        (32, 16, 16, 32),
    )
    stack, chain = fn.repeat(block, 48), fn.connect(*[block] * 12)
    assert scratch(fn.compress(stack, 8), shape) < scratch(stack, shape) / 3
    assert scratch(fn.compress(stack, 2), shape) < scratch(stack, shape) / 8
    assert scratch(fn.compress(chain, 8), shape) < scratch(chain, shape) / 2
    assert scratch(fn.swap_cache(chain, halved, same, name="conv2d"), shape) < scratch(chain, shape) * 0.9


def test_a_large_head_s_logits_still_come_in_blocks():
    net, x = fn.compress(fn.tanh() >> fn.dense(9000)), jax.ShapeDtypeStruct((32768, 64), "float32")
    run, labels = fn.backprop(net, LOSS), jax.ShapeDtypeStruct((32768,), "int32")
    step = jax.jit(lambda *given: run(*given, MODES["training"]).grads)
    compiled = step.lower(jax.eval_shape(net.init, KEY, x), x, labels).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32768 * 9000 * 4


def test_the_backward_gets_what_unpack_gives_and_only_in_the_chosen_layers():
    net = fn.connect(first=fn.dense(3), second=fn.dense(2))
    weights, x, dy = given = arguments(net, normal(5, 4))
    swapped = fn.swap_cache(net, halved, same, path="first")
    _, dx, grads = by_hand(swapped, fn.INFERENCE)(*given)
    _, true_dx, true_grads = by_hand(net, fn.INFERENCE)(*given)
    assert_identical((dx, grads["second"]), (true_dx, true_grads["second"]))
    expected = halved(x).astype("float32").T @ dy @ weights["second"]["kernel"].T
    assert_same(grads["first"]["kernel"], expected, 1e-5)
    assert [leaf.dtype for leaf in jax.tree.leaves(swapped.forward(weights, x, fn.INFERENCE)[1])] == [
        jnp.bfloat16,
        "float32",
    ]


def test_each_call_s_pack_gets_a_key_of_its_own():
    net = fn.repeat(fn.relu() >> fn.relu(), 2)
    swapped = fn.swap_cache(net, lambda cache, key: jax.random.normal(key), same, name="relu", with_key=True)
    assert len(set(flat(swapped.forward(((), ()), jnp.ones((1, 2)), MODES["training"])[1]))) == 4


def test_penalties_taps_and_state_come_through_a_cache_that_is_swapped():
    net = fn.tap(
        fn.batch_norm() >> fn.penalty(lambda h: (h**4).sum(1)) >> fn.dense(3), lambda w, seen, dy: dy, path=0
    )
    weights, x, _ = arguments(net, normal(5, 4))
    found, expected = (
        fn.backprop(each, LOSS)(weights, x, np.arange(5) % 3, MODES["training"])
        for each in (fn.swap_cache(net, lambda cache: [cache], lambda kept: kept[0], path=""), net)
    )
    assert_identical(
        *((f.loss, f.grads, f.taps, fn.update_state(weights, f.cache)) for f in (found, expected))
    )


def test_mistakes_are_named():
    x, net = jnp.ones((2, 3)), fn.connect(body=fn.dense(3))
    lossy = fn.swap_cache(net, jax.tree.leaves, same, path="body")
    with pytest.raises(fn.LayerError, match=r"layer body \(swap_cache\): unpack must give back"):
        by_hand(lossy, fn.INFERENCE)(net.init(KEY, x), x, x)
    lossy = fn.swap_cache(net, lambda cache: jax.tree.map(jnp.round, cache), same, path="body", exact=True)
    assert [fault.path for fault in fn.check(lossy, x / 7).faults] == ["body"]
    with pytest.raises(ValueError, match="bits must be 8, 4 or 2, not 3"):
        fn.compress(net, 3)
    with pytest.raises(ValueError, match="no layer has the path 'head'"):
        fn.compress(net, path="head")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(compute_dtype="bfloat16"),
        dict(clip_examples=5.0),
        dict(update_in_backward=True),
        dict(microbatch_size=4),
    ],
)
def test_training_follows_that_of_the_plain_network(options):
    net = (
        fn.conv2d(16, 3)
        >> fn.relu()
        >> fn.repeat(fn.dense(16) >> fn.tanh(), 2)
        >> fn.flatten()
        >> fn.dense(3)
    )
    plain, small = (
        runs.train(net=each, optimizer=optax.sgd(0.05), **options) for each in (net, fn.compress(net))
    )
    assert 0 < error(small.weights, plain.weights) < 0.01


def test_what_autodiff_keeps_is_not_rounded_since_it_may_be_a_divisor():
    net = fn.relu() >> fn.lift(lambda x: jnp.log(x + 1e-4))
    given = arguments(net, normal(4, 90))
    assert_identical(*(by_hand(each, MODES["training"])(*given) for each in (fn.compress(net, 2), net)))


def test_of_two_calls_of_compress_the_later_one_counts():
    given, twice = arguments(MLP, normal(4, 90)), fn.compress(fn.compress(MLP, 8), 2)
    assert_identical(*(by_hand(each, MODES["training"])(*given) for each in (twice, fn.compress(MLP, 2))))
