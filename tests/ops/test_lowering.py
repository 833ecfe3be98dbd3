"""What the compiler is given, for the CPU and for CUDA. No GPU is needed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import funnet as fn
import oracles
from funnet.ops.backend import backend
from funnet.trainer.passes import Recipe
from funnet.trainer.steps import Carry, steps
from support import KEY, arguments, assert_same, by_autodiff, by_hand

NET, LOSS = fn.models.build("paper-cnn"), fn.softmax_cross_entropy()
X, LABELS = jax.ShapeDtypeStruct((128, 28, 28, 1), jnp.float32), jax.ShapeDtypeStruct((128,), jnp.int32)


def lowered(function, platform, *args):
    return jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()


def calls(operation, text):
    return len(re.findall(rf"stablehlo\.{operation}\b\"?[ (]", text))


RECIPE = Recipe(NET, LOSS, optax.sgd(0.1))


def first_carry():
    weights = jax.eval_shape(NET.init, KEY, X)
    return Carry(weights, RECIPE.optimizer.init(weights), jnp.int32(0))


def training_step(platform):
    def step(carry, batch, key):
        return steps(
            RECIPE, carry, None, jax.tree.map(lambda leaf: leaf[None], batch), 0, 1, key, looped=False
        )

    return lowered(step, platform, first_carry(), (X, LABELS), KEY)


def test_cuda_gets_convolutions_and_selections():
    text = training_step("cuda")
    # Two outputs, two kernel gradients, and one input gradient: the first layer's is not needed.
    assert calls("convolution", text) == 5
    assert calls("dot_general", text) == 6
    assert calls("reduce_window", text) == calls("select_and_scatter", text) == 0


@pytest.mark.parametrize("size", [3, 9])
def test_no_window_reduction_has_several_operands(size):
    text = lowered(lambda x: fn.max_pool2d(size, 2).forward((), x, fn.INFERENCE), "cuda", X)
    assert "xi8>" in text and not re.search(r':\d+ = "stablehlo.reduce_window', text)


def test_the_gpu_s_kernel_gradient_is_not_rounded_to_bfloat16():
    conv, x = fn.conv1d(1, 1, bias=False), jnp.ones((1, 257, 1), jnp.bfloat16)
    with backend("gpu"):
        grads = by_hand(conv, fn.INFERENCE)({"kernel": jnp.ones((1, 1, 1))}, x, x)[2]
    assert grads["kernel"].item() == 257  # The nearest in bfloat16 is 256.


def test_check_asks_for_full_precision_in_products():
    precisions = set()

    def backward(weights, cache, dy):
        precisions.add(jax.config.jax_default_matmul_precision)
        return dy, ()

    assert fn.check(fn.identity().replace(backward=backward), jnp.ones((1, 2))).faults == ()
    assert precisions == {"highest"}


def test_the_cpu_gets_products_with_patches_and_selections():
    text = training_step("cpu")
    assert calls("convolution", text) == 0
    assert calls("dot_general", text) == 6 + 5
    assert calls("reduce_window", text) == calls("select_and_scatter", text) == 0


def test_a_back_end_that_is_asked_for_holds_on_any_platform_and_at_any_size():
    net, x = fn.conv2d(4, 3) >> fn.avg_pool2d(2), jnp.ones((1, 6, 6, 1))
    weights = jax.eval_shape(net.init, KEY, x)

    def counts():
        text = lowered(net, "cpu", weights, x)
        return calls("convolution", text), calls("reduce_window", text)

    assert counts() == (1, 0)
    with backend("cpu"):
        assert counts() == (0, 0)
    with backend("gpu"):
        assert counts() == (1, 1)
    assert counts() == (1, 0)


def test_the_loop_lowers_for_both_without_the_first_input_gradient():
    stacked = jax.eval_shape(lambda x, labels: (x[None], labels[None]), X, LABELS)
    traced = steps.trace(RECIPE, first_carry(), None, stacked, 0, 1, KEY)
    assert calls("dot_general", traced.lower(lowering_platforms=("cuda",)).as_text()) == 6
    assert calls("dot_general", traced.lower(lowering_platforms=("cpu",)).as_text()) == 6 + 5


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_inference_computes_no_cache(platform):
    net = fn.conv2d(2, 3) >> fn.max_pool2d(2)
    weights = jax.eval_shape(net.init, KEY, X)
    assert "xi8>" in lowered(lambda w, x: net.forward(w, x, fn.INFERENCE), platform, weights, X)
    assert "xi8>" not in lowered(net, platform, weights, X)


def test_caches_hold_no_keys():
    net = fn.models.build("cnn")
    _, cache = jax.eval_shape(net.forward, jax.eval_shape(net.init, KEY, X), X, fn.training(KEY))
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(cache)} == {"float32", "int8", "bool"}


@pytest.mark.slow
def test_a_batch_sharded_over_devices_gives_the_same_gradients(float64):
    net = fn.conv2d(3, 3) >> fn.max_pool2d(3, 2) >> fn.dropout(0.5) >> fn.flatten() >> fn.dense(4)
    batch = np.random.default_rng(0).normal(size=(4, 9, 8, 2)), np.arange(4)
    weights = net.init(KEY, batch[0])
    grads = jax.jit(lambda x, labels: fn.backprop(net, LOSS)(weights, x, labels, fn.training(KEY)).grads)
    sharded = jax.device_put(
        batch, NamedSharding(Mesh(jax.devices("cpu")[:2], "data"), PartitionSpec("data"))
    )
    assert len(sharded[0].devices()) == 2
    assert_same(grads(*sharded), grads(*batch))


def test_the_tuned_convolutions_gather_nothing_from_other_devices():
    net = (
        fn.conv2d(32, 3, 2, "same")
        >> fn.conv2d(32, 3, groups=32)
        >> fn.conv2d(24, 3, 2)
        >> fn.global_avg_pool()
    )
    sharding = NamedSharding(Mesh(jax.devices("cpu"), "data"), PartitionSpec("data"))
    batch = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in (X, LABELS)]
    grads = jax.jit(lambda *args: fn.backprop(net, LOSS)(*args, fn.INFERENCE).grads)
    compiled = grads.lower(jax.eval_shape(net.init, KEY, X), *batch).compile().as_text()
    assert "all-reduce" in compiled
    assert "all-gather" not in compiled


@pytest.mark.parametrize(("batch", "devices"), [(8, 4), pytest.param(6, 3, marks=pytest.mark.slow)])
def test_attention_gathers_nothing_from_other_devices(batch, devices):
    net, x = fn.attention(2), np.random.default_rng(0).normal(size=(batch, 256, 4)).astype(np.float32)
    weights, _, dy = arguments(net, lambda rng: x, gain=0.3)
    sharded = jax.device_put(
        (x, dy), NamedSharding(Mesh(jax.devices("cpu")[:devices], "data"), jax.P("data"))
    )
    compiled = jax.jit(by_hand(net, fn.INFERENCE)).lower(weights, *sharded).compile()
    assert "all-gather" not in compiled.as_text() and "all-to-all" not in compiled.as_text()
    expected = jax.jit(by_autodiff(oracles.attention(2), fn.INFERENCE))(weights, x, dy)
    assert_same(compiled(weights, *sharded), expected, 1e-4)


def test_a_loss_over_many_classes_needs_less_scratch_than_autodiff():
    net, x = fn.dense(50_000), jax.ShapeDtypeStruct((2000, 64), jnp.float32)
    args = jax.eval_shape(net.init, KEY, x), x, jax.ShapeDtypeStruct((2000,), jnp.int32)

    def hand(weights, x, labels):
        found = fn.backprop(net, LOSS)(weights, x, labels, fn.INFERENCE)
        return found.loss, found.grads

    def mean_loss(weights, x, labels):
        logits = x @ weights["kernel"] + weights["bias"][None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    ours, theirs = (
        jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes
        for f in (hand, jax.value_and_grad(mean_loss))
    )
    assert ours < 0.6 * theirs
