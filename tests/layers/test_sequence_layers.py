"""Known values, traps and refusals of the layers for sequences and normalisation."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
import oracles
from funnet.ops.backend import backend
from support import KEY, MODES, arguments, assert_identical, assert_same, by_autodiff, by_hand

TRAINING = MODES["training"]
X = jax.random.normal(KEY, (3, 5, 4))


def ones_back(layer, x, weights=None, mode=fn.INFERENCE):
    weights = layer.init(KEY, x) if weights is None else weights
    y, cache = layer.forward(weights, x, mode)
    return y, *layer.backward(weights, cache, jax.tree.map(jnp.ones_like, y))


def column(*values):
    return jnp.array(values, jnp.float32).reshape(1, -1, 1)


def test_a_stride_with_a_remainder_and_same_padding():
    x, weights = column(1, 2, 3, 4, 5, 6), {"kernel": column(1, 10, 100).reshape(3, 1, 1)}
    _, dx, grads = ones_back(fn.conv1d(1, 3, 2, bias=False), x, weights)
    assert (dx.ravel().tolist(), grads["kernel"].ravel().tolist()) == ([1, 10, 101, 10, 100, 0], [4, 6, 8])
    y, dx, _ = ones_back(fn.conv1d(1, 3, 2, "same", bias=False), x, weights)
    assert (y.ravel().tolist(), dx.ravel().tolist()) == ([321, 543, 65], [1, 10, 101, 10, 101, 10])


def test_pools_overlap_and_leave_padding_out():
    assert ones_back(fn.max_pool1d(2, 1), column(1, 9, 2, 3))[1].ravel().tolist() == [0, 2, 0, 1]
    assert fn.max_pool1d(2, padding="same")((), column(-3, -1, -2)).ravel().tolist() == [-1, -2]
    assert fn.avg_pool1d(2, padding="same")((), column(1, 3, 8)).ravel().tolist() == [2, 8]


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("window", "stride"), [((3, 4), (2, 2)), ((2, 1), (3, 2))])
def test_flax_weights_port_to_the_transposed_convolution(window, stride, padding):
    theirs, x = nn.ConvTranspose(2, window, stride, padding), jax.random.normal(KEY, (2, 3, 4, 5))
    weights = theirs.init(KEY, x)
    ours = fn.conv_transpose2d(2, window, stride, padding)
    assert_same(ours(weights["params"], x), theirs.apply(weights, x), 1e-5)


def test_flax_s_padding_in_numbers_is_counted_from_the_other_end():
    theirs, x = nn.ConvTranspose(2, (4, 4), 2, [(1, 3), (2, 2)]), jax.random.normal(KEY, (2, 3, 4, 5))
    y, weights = theirs.init_with_output(KEY, x)
    assert_same(fn.conv_transpose2d(2, 4, 2, [(2, 0), (1, 1)])(weights["params"], x), y, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "layer", [fn.gelu(), fn.gelu(False), fn.silu(), fn.elu(), fn.softplus(), fn.leaky_relu()], ids=repr
)
def test_activations_keep_their_limits_at_extremes(layer, dtype):
    x = jnp.array([[-1e30, -1000, 1000, 1e30]], dtype)
    y, dx, _ = ones_back(layer, x)
    assert np.isfinite(y.astype(float)).all() and (y[0, 2:] == x[0, 2:]).all()
    left = 0.01 if layer.name == "leaky_relu" else 0
    np.testing.assert_allclose(dx[0].astype(float), [left, left, 1, 1], rtol=0.01)


def test_log_softmax_of_extreme_logits():
    y, dx, _ = ones_back(fn.log_softmax(), jnp.array([[1e4, -1e4]]))
    assert (y.tolist(), dx.tolist()) == ([[0, -2e4]], [[-1, 1]])


def test_the_two_gelus_differ():
    slopes = [ones_back(fn.gelu(form), jnp.array([-2.0]))[1].item() for form in (True, False)]
    np.testing.assert_allclose(slopes, [-0.086099, -0.085232], atol=2e-6)


@pytest.mark.slow
def test_variance_does_not_cancel():
    x = jnp.array([10000, 10000.5, 10001, 10001.5])
    normal = np.array([-0.75, -0.25, 0.25, 0.75]) / np.sqrt(0.3125 + 1e-5)
    for layer, shape in (fn.layer_norm(), (1, 4)), (fn.group_norm(1), (1, 2, 2)), (fn.batch_norm(), (4, 1)):
        np.testing.assert_allclose(ones_back(layer, x.reshape(shape), mode=TRAINING)[0].ravel(), normal, 1e-6)
    weights = (norm := fn.batch_norm(momentum=0)).init(KEY, x[:, None])
    assert fn.update_state(weights, norm.forward(weights, x[:, None], TRAINING)[1])["var"].value == 0.3125


def test_running_statistics_move_as_in_flax_and_only_in_training():
    theirs, ours = nn.BatchNorm(False, momentum=0.8), fn.batch_norm(0.8)
    expected = theirs.apply(theirs.init(KEY, X), 2 * X + 1, mutable="batch_stats")[1]["batch_stats"]
    weights = ours.init(KEY, X)
    moved = fn.update_state(weights, ours.forward(weights, 2 * X + 1, TRAINING)[1])
    assert_same({name: moved[name].value for name in expected}, expected, 1e-6)
    assert_identical(fn.update_state(moved, ours.forward(moved, X, fn.INFERENCE)[1]), moved)


@pytest.mark.parametrize("real", [0, 1])
def test_a_batch_without_spread_leaves_the_statistics(real):
    norm = fn.batch_norm()
    for x in X[:1, 0], fn.Padded(X, np.arange(15).reshape(3, 5) < real):
        y, cache = norm.forward(weights := norm.init(KEY, x), x, TRAINING)
        assert_identical(fn.update_state(weights, cache), weights)
        assert_identical(y, norm(weights, x))


def test_repeated_ids_add_their_gradients():
    _, dx, grads = ones_back(fn.embedding(3, 1), jnp.array([2, 0, 2, 2]))
    assert dx is None and grads["table"].ravel().tolist() == [1, 0, 3]


def test_a_narrow_table_sums_its_gradient_widely():
    _, _, grads = ones_back(fn.embedding(1, 1, jnp.bfloat16), jnp.zeros(1024, jnp.int8))
    assert grads["table"].item() == 1024  # A sum in bfloat16 would stop at 256.


@pytest.mark.parametrize("wrong", [3, -1])
def test_an_id_out_of_range_never_wraps(wrong):
    net, ids = fn.embedding(3, 2) >> fn.global_avg_pool(), np.zeros((600, 2), np.int32)
    weights, ids[-1, 1] = net.init(KEY, ids), wrong
    assert np.isnan(jax.jit(net)(weights, ids)).any(axis=1).nonzero()[0].tolist() == [599]
    recipe = dict(loss=fn.sum_of_squares(), optimizer=optax.sgd(0.1), epochs=1, key=KEY)
    for use in (
        lambda: net(weights, ids),
        lambda: fn.predict(net, weights, ids),
        lambda: fn.train(net, weights, (ids, np.zeros((600, 2))), batch_size=50, shuffle=False, **recipe),
    ):
        with pytest.raises(fn.LayerError, match=rf"layer 0 \(embedding\): the id {wrong} is out of range"):
            use()


@pytest.mark.slow
@pytest.mark.parametrize("make", [fn.rnn, fn.lstm, fn.gru])
def test_a_carried_state_joins_two_halves_into_the_whole(make):
    whole, halves = make(3), make(3, carry=True)
    weights = whole.init(KEY, X)
    first, state = halves(weights, (X[:, :2], None))
    second, _ = halves(weights, (X[:, 2:], state))
    assert_same(jnp.concatenate([first, second], 1), whole(weights, X), 1e-6)
    assert fn.check(halves, (X, None)).ok


def test_causal_attention_never_sees_later_steps():
    layer = fn.attention(2, causal=True)
    weights = layer.init(KEY, X)
    assert_identical(layer(weights, X.at[:, 3:].add(100))[:, :3], layer(weights, X)[:, :3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_to_attend_to_gives_zeros(dtype):
    layer = fn.attention(2, bias_init=jax.nn.initializers.ones)
    empty = fn.Padded(X.astype(dtype).at[0].set(jnp.nan), np.arange(5) < np.array([[0], [2], [5]]))
    for x in empty, (X.astype(dtype), empty):
        y, dx, grads = ones_back(layer, x)
        assert not any(leaf[0].any() for leaf in jax.tree.leaves((y, dx)))
        assert all(np.isfinite(leaf.astype(float)).all() for leaf in jax.tree.leaves((y, dx, grads)))


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", [lambda layer: layer, fn.native], ids=["XLA", "native"])
def test_attention_drops_each_probability_on_its_own(rewrite):
    """Equal scores, and values that are one-hot rows, make the output the mask itself."""
    layer, time = rewrite(fn.attention(2, bias=False, kv_heads=1, head_features=300, dropout=0.3)), 300
    x, eye = np.tile(np.eye(time, dtype="float32"), (2, 1, 1)), np.eye(time, dtype="float32")
    kernels = {"query": np.zeros((time, 600)), "key": eye, "value": eye, "out": np.vstack([eye, 2 * eye])}
    weights = {at: {"kernel": kernel.astype("float32")} for at, kernel in kernels.items()}
    both_heads = np.asarray(layer(weights, x, TRAINING)) * time * 0.7
    np.testing.assert_allclose(both_heads, both_heads.round(), atol=1e-4)
    mask = np.stack(np.divmod(both_heads.round(), 2))
    assert mask.mean() == pytest.approx(0.7, abs=0.004)
    for axis in range(4):
        assert (mask * np.roll(mask, 1, axis)).mean() == pytest.approx(0.49, abs=0.005)
    np.testing.assert_allclose(layer(weights, x), 3 / time, rtol=1e-5)
    with pytest.raises(fn.LayerError, match="needs a key"):
        layer(weights, x, fn.Mode(training=True))


@pytest.mark.slow
def test_attention_memory_is_linear_in_length():
    def scratch(layer, time):
        x = jax.ShapeDtypeStruct((1, time, 16), jnp.float32)
        compiled = jax.jit(by_hand(layer, TRAINING)).lower(jax.eval_shape(layer.init, KEY, x), x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    layer = fn.attention(2, causal=True)
    assert scratch(layer, 4096) < 4.2 * scratch(layer, 1024)
    llama = fn.attention(2, causal=True, kv_heads=1, head_features=6, rotary=1e4, dropout=0.1)
    for each in llama, fn.native(llama):
        assert scratch(each, 4096) < 4.2 * scratch(each, 1024)
    assert scratch(fn.automatic(layer), 8192) > 14 * scratch(fn.automatic(layer), 2048)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fn.layer_norm(128), "epsilon must be between 0 and 1.*width is inferred"),
        (lambda: fn.batch_norm(64), "momentum must be from 0 to 1"),
        (lambda: fn.lstm(32, 64), "carry must be True or False.*width is inferred"),
        (lambda: fn.attention(128, 4), "causal must be True or False"),
        (lambda: fn.attention(4, kv_heads=3), r"kv_heads \(3\) must divide its heads \(4\)"),
        (lambda: fn.attention(4, head_features=5, rotary=1e4), "width must be even, not 5"),
        (lambda: fn.attention(4, rotary=True), "a base such as 10000.0"),
        (lambda: fn.attention(4, dropout=1), "dropout must be at least 0 and less than 1"),
        (lambda: fn.layer_norm(bias=None), "bias must be True or False"),
        (lambda: fn.upsample2d(1.5), "factor must be a whole number"),
        (lambda: fn.upsample2d(2, "cubic"), "'nearest' or 'bilinear'"),
        (lambda: fn.embedding(10, 4, jnp.int32), "dtype must be a float"),
        (lambda: fn.gelu("tanh"), "approximate must be True or False"),
        (lambda: fn.leaky_relu(float("nan")), "slope must be a finite number"),
        (lambda: fn.conv1d(4, (3, 3)), "window must be an int or 1 int"),
        (lambda: fn.avg_pool1d(2, padding=2), "must be smaller than its window"),
    ],
)
def test_a_wrong_argument_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize(
    ("layer", "x", "words"),
    [
        (fn.attention(3), X, r"heads \(3\) must divide the features"),
        (fn.attention(4, rotary=1e4), X, "width must be even, not 1"),
        (fn.attention(2), (X, X[:2]), "one batch size"),
        (fn.attention(2), (X, X, X), r"the pair \(x, memory\)"),
        (fn.group_norm(3), X, r"groups \(3\) must divide"),
        (fn.lstm(2), X[0], r"axes \(batch, time, features\)"),
        (fn.lstm(2), (X, None), "use carry=True"),
        (fn.gru(2, carry=True), X, r"the pair \(x, state\)"),
        (fn.lstm(2, carry=True), (X, jnp.zeros((3, 2))), r"state must be like \(float32\(3, 2\), float32"),
        (fn.embedding(4, 2), X, "must be integer ids"),
        (fn.position_embedding(4), X, "has 5 steps, but there are only 4"),
        (fn.add(), (X, X[:, :1]), "nothing is broadcast"),
        (fn.concat(), (X, X[:, :1]), "every axis but the last"),
        (fn.concat(), X, "must be a tuple"),
        (fn.conv_transpose2d(1, 2, padding=3), X[None], "crops the whole output"),
    ],
)
def test_a_wrong_input_is_named_with_its_path(layer, x, words):
    with pytest.raises(fn.LayerError, match=rf"layer 1 \({layer.name}\): .*{words}"):
        (fn.identity() >> layer).init(KEY, x)


@pytest.mark.parametrize("layer", [fn.dense(2), fn.batch_norm(), fn.gru(2), fn.attention(2)], ids=repr)
def test_numpy_s_float64_gives_float32_weights_without_a_warning(layer):
    assert {leaf.dtype.name for leaf in jax.tree.leaves(layer.init(KEY, np.ones((2, 3, 4))))} == {"float32"}


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("causal", "steps", "keys", "padded"),
    [(True, 1301, None, True), (False, 300, 70, True), (True, 600, 400, False), (True, 520, 700, True)],
)
def test_attention_in_bands_and_blocks_on_both_paths(causal, steps, keys, padded):
    rng, layer = np.random.default_rng(0), fn.attention(2, causal)
    masks = [rng.random(n) < (share if padded else 2) for n, share in ((steps, 0.9), (keys or 0, 0.5)) if n]

    def draw(rng):
        sides = [rng.normal(size=(1, len(mask), 4)) for mask in masks]
        sides = [
            fn.Padded(side, mask[None]) if padded else side for side, mask in zip(sides, masks, strict=True)
        ]
        return tuple(sides) if keys else sides[0]

    def alone(weights, x, mode):
        sides = [
            side.values[:, mask] if padded else side
            for side, mask in zip(x if keys else [x], masks, strict=True)
        ]
        y = oracles.attention(2, causal)(weights, tuple(sides) if keys else sides[0], mode)
        return fn.Padded(jnp.zeros((1, steps, 4)).at[:, masks[0]].set(y), masks[0][None]) if padded else y

    args = arguments(layer, draw)
    expected = jax.jit(by_autodiff(alone, TRAINING))(*args)
    assert_same(jax.jit(by_hand(layer, TRAINING))(*args), expected)
    with backend("gpu"):
        assert_same(jax.jit(by_hand(layer, TRAINING))(*args), expected)
