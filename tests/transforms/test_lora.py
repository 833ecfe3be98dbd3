"""`lora`, against autodiff of the first network on kernels that the test adds up itself."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from cases import both, labels, normal, small
from support import KEY, MODES, arguments, assert_identical, assert_same, by_autodiff, by_hand, fan, stack
from table_padded import padded

LOSS = fn.sum_of_squares()
BLOCK = fn.connect(attend=fn.residual(fn.attention(2, True, kv_heads=1, rotary=10.0)), think=fn.dense(4))
TIED = fn.tied(fn.embedding(5, 4, float), fn.repeat(BLOCK, 2))


def cell(x, mix):
    return (np.tanh(mix(np.concatenate(x, axis=-1))),) * 2


def halved(weights, seen, dy):
    return seen.backward(weights, dy / 2)


OWN = fn.lift(lambda w, x, mode: x @ w["kernel"], lambda key, x: {"kernel": jnp.ones((x.shape[-1], 3))})
NETS = {
    "a stack": (fn.repeat(BLOCK, 2), small(3, 5, 4), None),
    "a stack of stacks, padded": (
        fn.repeat(fn.repeat(BLOCK, 2), 3),
        padded(small, 4),
        ["attend/key", "think"],
    ),
    "convolutions": (
        fn.conv2d(4, 3) >> fn.relu() >> fn.conv2d(6, 2, groups=2) >> fn.conv_transpose2d(2, 2, 2),
        normal(3, 6, 5, 2),
        None,
    ),
    "recurrent": (
        fn.bidirectional(fn.gru(3)) >> fn.recurrence(fn.wire(cell, mix=fn.dense(2)), 2),
        padded(small, 4),
        None,
    ),
    "across": (fn.attention(2), both(small(3, 2, 4), small(3, 5, 3)), None),
    "called twice": (fn.wire(lambda x, f: f(np.tanh(f(x))), f=fn.recompute(fn.dense(4))), small(3, 4), "f"),
    "reversible": (fn.reversible(fn.dense(2), fn.dense(2) >> fn.tanh(), 2), small(3, 4), None),
    "a table": (fn.embedding(5, 4, float) >> fn.dense(2), labels(5, 3, 6), "*/table"),
    "a tied table": (TIED, labels(5, 3, 6), ["embedding/table", "*/query"]),
    "users' code": (fan(a=OWN, b=fn.dense(3)) >> stack(fn.dense(3), 2), small(3, 4), None),
}
NAMES = [name if name == "a stack" else pytest.param(name, marks=pytest.mark.slow) for name in NETS]


def tuned(name):
    net, draw, path = NETS[name]
    adapted, _ = fn.lora(net, arguments(net, draw)[0], rank=2, alpha=3, path=path, key=KEY)
    return net, adapted, *arguments(adapted, draw, gain=0.4)


def added(weights):
    def kernel(path, base):
        if (
            adapter := weights["adapters"].get(jax.tree_util.keystr(path, simple=True, separator="/"))
        ) is None:
            return base
        blocks = "xy"[: adapter["up"].ndim - 2]
        return base + 1.5 * jnp.einsum(
            f"{blocks}...r,{blocks}ro->{blocks}...o", adapter["down"], adapter["up"]
        )

    return jax.tree.map_with_path(kernel, jax.lax.stop_gradient(weights["base"]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_backward_and_the_merge_are_those_of_the_added_kernels(name, float64):
    net, adapted, *args = tuned(name)
    oracle = by_autodiff(lambda weights, x, mode: net(added(weights), x, mode), MODES["training"])
    assert_same(jax.jit(by_hand(adapted, MODES["training"]))(*args), jax.jit(oracle)(*args))
    assert_same(fn.merge_lora(adapted, args[0]), jax.jit(added)(args[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_the_native_kernels_and_statistics_serve_adapters(name):
    net, adapted, weights, x, target = tuned(name)
    target = getattr(target, "values", target)

    def alone(weights, example):
        x, target = jax.tree.map(lambda leaf: leaf[None], example)
        return LOSS((), (net(added(weights), x), target))[0]

    each = jax.device_get(jax.jit(jax.vmap(jax.grad(alone), (None, 0)))(weights, (x, target)))
    norms = np.sqrt(sum((g**2).reshape(len(g), -1).sum(1) for g in jax.tree.leaves(each)))
    expected = norms, *(jax.tree.map(lambda g, n=n: (g**n).mean(0), each) for n in (1, 2))
    found = jax.jit(fn.statistics(fn.native(adapted), LOSS))(weights, x, target, fn.INFERENCE)
    for ours, theirs in zip(
        *map(jax.tree.leaves, ((found.norms, found.grads, found.squares), expected)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * max(1, abs(theirs).max()))


def as_dtype(tree, dtype):
    return jax.tree.map(lambda a: jnp.asarray(a, dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree)


def slightly_moved(net, base, path=None):
    adapted, weights = fn.lora(net, base, rank=4, alpha=6, path=path, key=KEY)
    return adapted, weights | {"adapters": jax.tree.map(lambda leaf: leaf + 1e-3, weights["adapters"])}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in NETS])
def test_a_bfloat16_base_gives_the_results_of_its_float32_copy(name):
    net, draw, path = NETS[name]
    base, x, dy = arguments(net, draw, gain=0.4)
    adapted, weights = slightly_moved(net, as_dtype(base, "bfloat16"), path)
    oracle = by_autodiff(lambda weights, x, mode: net(added(weights), x, mode), fn.INFERENCE)
    y, dx, grads = jax.jit(oracle)(as_dtype(weights, "float32"), x, dy)
    found = jax.jit(by_hand(adapted, fn.INFERENCE))(weights, x, dy)
    assert_same((*found[:2], found[2]["adapters"]), (y, dx, grads["adapters"]), 1e-5)
    assert_same(jax.jit(net)(fn.merge_lora(adapted, weights), x), y, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_small_change_is_not_rounded_into_a_bfloat16_base(dtype):
    x, base = jnp.ones((1, 2), dtype), {"kernel": jnp.array([[1, 2], [-1, -2]], "bfloat16")}  # It gives 0.
    adapted, weights = slightly_moved(fn.dense(2, False), base)
    down, up = (np.float64(weights["adapters"]["kernel"][at]) for at in ("down", "up"))
    y = adapted(weights, x)
    assert y.dtype == dtype
    np.testing.assert_allclose(np.float64(y), 1.5 * np.ones((1, 2)) @ down @ up, 2**-8)


@pytest.mark.slow
def test_training_in_bfloat16_sees_a_small_change():
    x, base = np.ones((1, 2), "float32"), {"kernel": np.float32([[1, 2], [-1, -2]])}
    adapted, weights = slightly_moved(fn.dense(2, False), base)
    recipe = dict(
        loss=LOSS, optimizer=optax.sgd(0), batch_size=1, epochs=1, key=KEY, compute_dtype="bfloat16"
    )
    loss = fn.train(adapted, weights, (x, 0 * x), **recipe).history[0].loss
    assert loss == pytest.approx(float(((x @ added(weights)["kernel"]) ** 2).sum() / 2), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [True, False])
def test_generate_sees_a_small_change_to_a_bfloat16_base(is_whole):
    embed, head = fn.embedding(3, 2), fn.dense(3, False)
    table, kernel = as_dtype(({"table": np.ones((3, 2))}, {"kernel": np.ones((2, 3))}), "bfloat16")
    net, weights = fn.lora(
        *((embed >> head, (table, kernel)) if is_whole else (head, kernel)), rank=1, key=KEY
    )
    [path] = weights["adapters"]
    weights["adapters"][path] = {"down": np.ones((2, 1), "float32"), "up": np.float32([[0, 0, 1e-3]])}
    net, weights = (net, weights) if is_whole else (embed >> net, (table, weights))
    assert fn.generate(net, weights, [[1]], steps=2).tolist() == [[2, 2]]


def test_no_product_has_the_shape_of_a_base_kernel():
    net, x = fn.repeat(fn.dense(7) >> fn.tanh() >> fn.dense(5), 3), np.ones((4, 5), "float32")
    net, weights = fn.lora(net, net.init(KEY, x), rank=2, path="0", key=KEY)
    run = jax.jit(lambda weights, x: fn.backprop(net, LOSS)(weights, x, x, fn.INFERENCE).grads)
    products = re.findall(r"dot_general.*: \((.*)\) -> tensor<(\w+)xf32>", run.lower(weights, x).as_text())
    of_a_kernel = {factors for factors, result in products if result in ("5x7", "7x5")}
    assert of_a_kernel == {"tensor<5x2xf32>, tensor<2x7xf32>"}  # Only down @ up.


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (dict(microbatch_size=3), dict(compute_dtype="bfloat16"), dict(clip_examples=1.0))
        ),
    ],
)
def test_training_leaves_the_base_bit_for_bit_and_gives_it_no_optimizer_state(options, tmp_path):
    x, y = (np.random.default_rng(seed).normal(size=(16, 4)).astype("float32") for seed in (0, 1))
    net = fn.dense(6) >> fn.batch_norm() >> fn.dropout(0.1) >> fn.dense(4)
    body, start = fn.lora(net, base := net.init(KEY, x), rank=2, key=KEY)
    assert_identical(body(start, x), net(base, x))
    whole, start = fn.connect(body=body, head=fn.dense(4)), {"body": start, "head": fn.dense(4).init(KEY, y)}
    recipe = dict(loss=LOSS, optimizer=optax.adamw(0.03, weight_decay=0.1), batch_size=8, key=KEY, **options)
    fn.train(whole, start, (x, y), **recipe, epochs=2, checkpoints=tmp_path)
    run = fn.train(whole, start, (x, y), **recipe, epochs=9, checkpoints=tmp_path)
    assert run.history[-1].loss < 0.7 * run.history[0].loss
    assert_identical(run.weights["body"]["base"], base)
    trained = sum(leaf.size for leaf in jax.tree.leaves(run.optimizer_state[0].mu))
    assert trained == 2 * (4 + 6) + 2 * (6 + 4) + 20 == fn.summary(whole, x).trainable
    assert "(60 trainable)" in str(fn.summary(whole, x))

    fn.save(tmp_path / "adapters", run.weights["body"]["adapters"])
    loaded = {"base": base, "adapters": fn.load(tmp_path / "adapters", start["body"]["adapters"])}
    merged = fn.merge_lora(whole, run.weights | {"body": loaded})
    assert_same(fn.connect(body=net, head=fn.dense(4))(merged, x), whole(run.weights, x), 1e-6)


@pytest.mark.slow
def test_the_reports_rules_and_taps_see_through_it():
    _, adapted, weights, x, dy = tuned("a stack")
    assert fn.check(adapted, x).ok
    true = jax.jit(by_hand(adapted, fn.INFERENCE))(weights, x, dy)
    assert_same(jax.jit(by_hand(fn.automatic(adapted), fn.INFERENCE))(weights, x, dy), true, 1e-5)
    ruled = fn.swap_backward(adapted, halved, path="base")
    assert_same(jax.jit(by_hand(ruled, fn.INFERENCE))(weights, x, 2 * dy), true, 1e-5)
    tapped = fn.tap(adapted, lambda weights, seen, dy: weights["kernel"], path="base/think")
    found = jax.jit(fn.backprop(tapped, LOSS))(weights, x, dy, fn.INFERENCE)
    assert_same(found.taps["base/think"], added(weights)["think"]["kernel"], 1e-6)


def test_paths_choose_kernels_and_leave_out_frozen_ones():
    net = fn.connect(body=TIED, old=fn.frozen(fn.dense(2)), new=fn.gru(2))
    weights = jax.eval_shape(net.init, KEY, np.zeros((1, 3), int))

    def chosen(path):
        return {
            at.removeprefix("body/body/")
            for at in fn.lora(net, weights, rank=1, path=path, key=KEY)[1]["adapters"]
        }

    attention = {f"attend/{at}/kernel" for at in ("query", "key", "value", "out")}
    assert (
        chosen(None) == chosen("*") == {*attention, "think/kernel", "new/input_kernel", "new/hidden_kernel"}
    )
    assert chosen("body/body/attend") == attention
    assert chosen(["*/key", "new/hidden_kernel"]) == {"attend/key/kernel", "new/hidden_kernel"}
    for path, message in (
        ("query", "'query' matches no kernel.*body/attend/key/kernel"),
        ("old", "only frozen"),
        ([], "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            chosen(path)


def test_the_wrong_network_or_weights_are_named():
    net, x = fn.dense(3), np.ones((2, 4), "float32")
    adapted, weights = fn.lora(net, net.init(KEY, x), rank=2, key=KEY)
    other = fn.lora(net, weights["base"], rank=1, key=KEY)[1]
    for call, message in [
        (lambda: adapted(weights["base"], x), "the weights that lora returned"),
        (lambda: adapted(other, x), r"another rank: kernel/down has shape \(4, 1\) instead of \(4, 2\)"),
        (lambda: fn.merge_lora(net, weights), "pass the network that lora returned"),
        (lambda: fn.lora(adapted, weights, rank=2, key=KEY), "merge_lora first"),
        (lambda: fn.lora(net, weights["base"], rank=0, key=KEY), "rank must be a whole number"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
