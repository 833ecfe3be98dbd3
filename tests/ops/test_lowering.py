"""What the compiler is given, for the CPU and for CUDA. No GPU is needed."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import funnet as fn
import oracles
from funnet.ops.backend import backend
from funnet.trainer import stepper
from funnet.trainer.chunks import Rows
from funnet.trainer.devices import Devices
from funnet.trainer.passes import Recipe
from funnet.trainer.steps import Carry, steps
from funnet.utils.jaxprs import operations_in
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


def on_cuda(layer, x):
    """A pass forward and back."""
    weights = jax.eval_shape(layer.init, KEY, x)
    return lowered(by_hand(layer, fn.INFERENCE), "cuda", weights, x, jax.eval_shape(layer, weights, x))


def test_cuda_s_convolutions_all_take_and_give_bfloat16():
    text = on_cuda(fn.conv2d(8, 3, 2), jax.ShapeDtypeStruct((2, 9, 9, 4), jnp.bfloat16))
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(lines) == 3 and all(line.count("xbf16>") == 3 for line in lines)


@pytest.mark.parametrize("groups", [1, 2])
def test_cuda_s_input_gradient_convolves_with_a_reversed_kernel(groups):
    """XLA gives it to cuDNN as an input gradient only if nothing comes between the two."""
    text = on_cuda(fn.conv2d(8, 3, 2, groups=groups), jax.ShapeDtypeStruct((2, 9, 9, 4), jnp.float32))
    [(name, after)] = re.findall(r"(%\w+) = stablehlo.reverse .*\n(.*)", text)
    assert re.search(rf"stablehlo.convolution\(%\w+, {name}\)", after)


def test_cuda_s_attention_takes_whole_scores_and_no_loop():
    text = on_cuda(fn.attention(2, causal=True), jax.ShapeDtypeStruct((3, 1024, 8), jnp.float32))
    assert calls("while", text) == 0 and "3x2x1024x1024xf32" in text


def test_the_cpu_s_barriers_are_not_in_cuda_s_program():
    net, x = fn.attention(2, rotary=10.0) >> fn.flatten() >> fn.dense(3), jnp.ones((2, 4, 8))
    weights = jax.eval_shape(net.init, KEY, x)
    on_the_cpu = lowered(by_hand(net, fn.INFERENCE), "cpu", weights, x, jnp.ones((2, 3)))
    assert "optimization_barrier" in on_the_cpu and "optimization_barrier" not in on_cuda(net, x)


@pytest.mark.parametrize("in_place", [False, True])
def test_cuda_s_steps_go_in_scans_of_a_fixed_length_and_take_no_branch(in_place):
    stacked = jax.eval_shape(lambda x, labels: (x[None], labels[None]), X, LABELS)
    traced = steps.trace(RECIPE, first_carry(), None, stacked, 0, 1, KEY, in_place=in_place)
    operations = list(operations_in(traced.jaxpr, "cuda"))
    assert [each.params["length"] for each in operations if each.primitive.name == "scan"] == [16]
    assert all(each.params.get("branches_platforms") for each in operations if each.primitive.name == "cond")
    assert "stablehlo.while" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("most_bytes", [0, 2**27])
@pytest.mark.parametrize("bad_step", [None, 5, 35])
def test_the_gpu_s_loop_takes_the_same_steps_and_stops_at_the_same_one(most_bytes, bad_step, monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", "0")
    monkeypatch.setattr(stepper, "_MOST_BYTES_TO_COPY", most_bytes)
    monkeypatch.setattr(stepper.Stepper, "_steps_a_call", lambda self, _: 1 if self._suspect_until else 99)
    net, x = fn.dense(3), np.random.default_rng(0).standard_normal((37, 3), np.float32)
    target = np.where(np.arange(37)[:, None] == bad_step, np.float32("nan"), -x)

    def run():
        recipe = dict(loss=fn.sum_of_squares(), optimizer=optax.adam(0.01), batch_size=1, epochs=1, key=KEY)
        try:
            return fn.train(net, net.init(KEY, x), (x, target), **recipe, shuffle=False, average=0.9)
        except fn.Diverged as error:
            return error.run

    with backend("gpu"):
        found = run()
    expected = run()
    assert found.steps == expected.steps == (bad_step or 37)
    for name in "weights", "optimizer_state", "averaged_weights":
        assert_same(getattr(found, name), getattr(expected, name), 1e-5)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", "0")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.slow
def test_data_of_any_dtype_goes_to_a_gpu_once_for_all_epochs(as_if_on_a_gpu, monkeypatch):
    net, ids = fn.embedding(9, 4) >> fn.flatten() >> fn.dense(9), np.arange(60).reshape(20, 3) % 9
    recipe = dict(loss=LOSS, optimizer=optax.sgd(0.1), batch_size=5, epochs=3, key=KEY)
    weights, data = net.init(KEY, ids), (ids.astype(np.uint8), ids[:, 0])
    stacked = fn.train(net, weights, data, **recipe)
    monkeypatch.setattr(Devices, "room", lambda *_: 1e6)
    monkeypatch.setattr(Rows, "of", uploads := mock.Mock(wraps=Rows.of))
    monkeypatch.setattr(np, "take", None)
    assert_same(fn.train(net, weights, data, **recipe).weights, stacked.weights, 1e-6)
    assert uploads.call_count == 2


def test_on_a_gpu_compare_finds_its_differences_at_full_precision(as_if_on_a_gpu):
    def backward(weights, cache, dy):
        return dy * (1 if jax.config.jax_default_matmul_precision == "highest" else 1.001), ()

    assert (
        fn.compare(fn.identity().replace(backward=backward), jnp.ones((1, 2)), rounds=1).rows[0].difference
        == 0
    )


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
