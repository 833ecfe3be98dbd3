"""`statistics` and `clip_examples`, against each example's gradient by autodiff."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
import oracles
from cases import both, labels, normal
from networks import Networks, shared
from support import KEY, MODES, arguments, assert_same, centre, fan, held, rows, scale, skip, stack
from table_padded import MASK, alone, padded

TRAINING, SQUARES = MODES["training"], fn.sum_of_squares()
COVERING = [0, 2, 4, 5, 15, 18, 20, 22, 23, 31, 33, 35, 38, 45, 46]
SEEDS = range(int(os.environ["FUNNET_NETWORKS"])) if "FUNNET_NETWORKS" in os.environ else COVERING


def half_squares(y, target):
    if isinstance(y, fn.Padded):
        y = jnp.where(y.mask.reshape(*y.mask.shape, *(1,) * (y.values.ndim - 2)), y.values - target, 0)
        target = 0
    return ((y - target) ** 2).reshape(len(y), -1).sum(axis=1) / 2


def by_vmap(plain, weights, x, target, mode):
    """Each example runs alone."""

    def loss(weights, x, target):
        x, target = jax.tree.map(lambda leaf: leaf[None], (x, target))
        return half_squares(plain(weights, x, mode), target)[0]

    return jax.vmap(jax.grad(loss), (None, 0, 0))(weights, x, target)


def by_jacobian(plain, weights, x, target, mode):
    """The whole batch runs at once, so that dropout has the batch's masks."""
    return jax.jacrev(lambda weights: half_squares(plain(weights, x, mode), target))(weights)


def measured(each, share=0.9):
    """The norms, the mean squares, a length that cuts some examples, and the mean after cutting."""
    each = jax.device_get(each)
    norms = np.sqrt(sum((grad**2).reshape(len(grad), -1).sum(1) for grad in jax.tree.leaves(each)))
    length = max(share * float(np.median(norms)), 1e-3)
    scales = length / np.maximum(norms, length)
    clipped = jax.tree.map(lambda grad: np.tensordot(scales, grad, 1) / len(scales), each)
    return norms, jax.tree.map(lambda grad: (grad**2).mean(axis=0), each), length, clipped


def agree(net, draw, plain=None, mode=TRAINING, oracle=by_jacobian, tolerance=1e-9):
    weights, x, dy = arguments(net, draw, gain=0.5)
    target = dy.values if isinstance(dy, fn.Padded) else dy
    plain = plain or fn.automatic(net).plain
    if not jax.tree.leaves(weights):
        assert not fn.statistics(net, SQUARES)(weights, x, target, mode).norms.any()
        return None
    each = jax.device_get(jax.jit(lambda *args: oracle(plain, *args))(weights, x, target, mode))
    norms, squares, length, clipped = measured(each)

    def run(*args):
        found = fn.statistics(net, SQUARES)(*args)
        return found, fn.backprop(net, SQUARES, clip_examples=length)(*args).grads

    found, cut = jax.jit(run)(weights, x, target, mode)
    mean = jax.tree.map(lambda grad: grad.mean(axis=0), each)
    assert_same((found.norms, found.squares, found.grads, cut), (norms, squares, mean, clipped), tolerance)
    return found


def names_in(net):
    names = []
    fn.rewrite(net, lambda path, layer: names.append(layer.name) or layer)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network(seed, float64):
    made = Networks(seed)
    shape = 3, *[made.some(3, 6) for _ in range(made.one_of(1, 1, 2))], made.some(2, 4)
    (net, plain), draw = (
        (made.language(shape, 1), labels(5, *shape[:-1]))
        if seed % 3 == 0
        else (made.chain(shape, 2), normal(*shape))
    )
    names = names_in(net)
    mode = fn.INFERENCE if "batch_norm" in names else TRAINING
    agree(net, draw, plain, mode, by_jacobian if "dropout" in names else by_vmap)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(SEEDS) // 3))
def test_a_random_network_on_padded_sequences(seed, float64):
    mask = MASK[MASK.any(axis=1)]  # An empty sequence cannot be run alone.
    net, plain = Networks(seed, separable=True).chain((*mask.shape, 4), 1)
    agree(net, padded(normal, 4, mask=mask), alone(plain, mask))


def gain(x, f):
    return f(x) * fn.graph.parameter("gain", np.ones(4))


def positions(x, place, f):
    return f(x + place(np.arange(3)))


def time_first(x, f):
    return np.transpose(f(np.transpose(x, (1, 0, 2))), (1, 0, 2))


def cell(x, read, step):
    h = np.tanh(read(x[0]) + step(x[1]))
    return h, h


def dropping(layer):
    return layer >> fn.dropout(0.5) >> fn.dense(4)


def rule(weights, seen, dy):
    return seen.backward(weights, dy)


def signs(weights, seen, dy):
    dx, grads = seen.backward(weights, dy)
    return dx, jax.tree.map(jnp.sign, grads)


SEQUENCES, IDS = normal(3, 3, 4), labels(3, 3, 5)
NETWORKS = {
    "dense": (fn.dense(5) >> fn.tanh() >> fn.dense(2, False), normal(4, 3)),
    "few positions": (fn.dense(9) >> fn.tanh() >> fn.dense(9), normal(3, 2, 9)),
    "few pixels": (fn.conv2d(12, 2, groups=2) >> fn.conv2d(9, 2, 2, "same"), normal(3, 3, 2, 12)),
    "transposed": (fn.conv_transpose2d(2, 3, 2, 2) >> fn.group_norm(2), normal(2, 4, 3, 2)),
    "repeated ids": (fn.embedding(40, 3, float) >> fn.position_embedding(7), IDS),
    "a small table": (fn.embedding(3, 3, float), IDS),
    "a large tied table": (fn.tied(fn.embedding(40, 30, float), fn.dense(30)), IDS),
    "a small tied table": (fn.tied(fn.embedding(3, 2, float), fn.rms_norm()), IDS),
    "a frozen tied table": (fn.tied(fn.frozen(fn.embedding(3, 2, float)), fn.dense(2)), IDS),
    "a tied table with a rule": (
        fn.swap_backward(fn.tied(fn.embedding(9, 2, float), fn.dense(2)), rule, name="embedding"),
        IDS,
    ),
    "a Llama's attention, and bare norms": (
        fn.layer_norm(scale=False, bias=False)
        >> fn.attention(4, True, kv_heads=2, head_features=2, rotary=10.0, dropout=0.2)
        >> fn.upsample1d(2, "linear")
        >> fn.group_norm(2, scale=False),
        padded(normal, 4, mask=MASK),
    ),
    "shared": (fn.wire(shared, f=fn.dense(9), g=fn.layer_norm()), normal(3, 9)),
    "a shared stack": (fn.wire(shared, f=fn.repeat(fn.dense(4), 2), g=fn.gru(4)), SEQUENCES),
    "a stack in a cell": (
        fn.repeat(fn.recurrence(fn.wire(cell, read=fn.dense(4), step=fn.repeat(fn.dense(4), 3)), 4), 2),
        SEQUENCES,
    ),
    "a frozen batch norm": (fn.dense(4) >> fn.frozen(fn.batch_norm() >> fn.dense(2)), SEQUENCES),
    "a parameter in wire": (fn.wire(gain, f=dropping(fn.dense(4))), SEQUENCES),
    "as many positions as examples": (
        fn.wire(positions, place=fn.embedding(3, 4, float), f=fn.dense(2)),
        SEQUENCES,
    ),
    "time first": (fn.wire(time_first, f=fn.dense(2)), SEQUENCES),
    "a user's layer": (fn.dense(3) >> scale(), normal(4, 3)),
    "a user's combinators": (
        fan(a=skip(dropping(fn.dense(4))), b=stack(fn.dense(4), 2), c=held(fn.dense(4))),
        SEQUENCES,
    ),
    "a combinator that sums gradients": (rows(fn.dense(2)), SEQUENCES),
    "a twin with dropout": (fn.automatic(dropping(fn.dense(4))), SEQUENCES),
    "a tap": (fn.tap(dropping(fn.lstm(4)), lambda weights, seen, dy: dy, path=["", 0]), SEQUENCES),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_each_way_to_a_gradient(name, float64):
    assert agree(*NETWORKS[name]) is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "draw"),
    [
        (
            fn.conv2d(8, 3)
            >> fn.relu()
            >> fn.max_pool2d(2)
            >> fn.conv2d(24, 2)
            >> fn.flatten()
            >> fn.dense(3),
            normal(3, 8, 7, 9),
        ),
        (
            fn.conv1d(4, 2) >> fn.relu() >> fn.repeat(fn.layer_norm() >> fn.attention(2), 2) >> fn.gru(3),
            normal(3, 9, 4),
        ),
        (
            fn.dense(4) >> fn.batch_norm() >> fn.relu() >> fn.rms_norm() >> fn.lstm(2),
            padded(normal, 4, mask=MASK),
        ),
    ],
    ids=["images", "sequences", "padded"],
)
def test_the_native_kernels_give_the_same(net, draw):
    found = agree(fn.native(net), draw, fn.automatic(net).plain, fn.INFERENCE, tolerance=1e-4)
    weights, x, dy = arguments(net, draw, gain=0.5)
    on_xla = jax.jit(fn.statistics(net, SQUARES))(weights, x, getattr(dy, "values", dy), fn.INFERENCE)
    assert_same(found.factors, on_xla.factors, 1e-4)


@pytest.mark.slow
def test_the_factors_of_one_example_multiply_to_its_fisher_matrix(float64):
    net = fn.dense(3) >> fn.tanh() >> fn.dense(2)
    weights, x, target = arguments(net, normal(1, 4))
    found = jax.jit(fn.statistics(net, SQUARES))(weights, x, target, TRAINING)
    each = by_vmap(
        oracles.chain(dict(enumerate([oracles.dense, oracles.of(jnp.tanh), oracles.dense]))),
        weights,
        x,
        target,
        TRAINING,
    )
    assert list(found.factors) == ["0/kernel", "2/kernel"]
    for at in 0, 2:
        gradient = each[at]["kernel"].ravel()
        assert_same(jnp.kron(*found.factors[f"{at}/kernel"]), jnp.outer(gradient, gradient))


def test_a_convolution_s_factors_are_those_of_its_patches(float64):
    net = fn.conv1d(2, 2)
    weights, x, target = arguments(net, normal(3, 5, 4))
    found = jax.jit(fn.statistics(net, SQUARES))(weights, x, target, TRAINING)
    patches = np.concatenate([x[:, :-1], x[:, 1:]], axis=-1).reshape(12, 8)
    errors = (patches @ weights["kernel"].reshape(8, 2) + weights["bias"][None]) - target.reshape(12, 2)
    assert_same(tuple(found.factors["kernel"]), (patches.T @ patches / 12, errors.T @ errors / 3))


@pytest.mark.slow
def test_padding_is_no_part_of_the_factors(float64):
    step = fn.wire(cell, read=fn.dense(4), step=fn.dense(4))
    net = fn.connect(
        *(fn.embedding(5, 4, float), fn.conv1d(4, 2), fn.lstm(4), fn.recurrence(step, 4), fn.dense(4)),
        fn.branch(fn.conv1d(4, 2), fn.identity()) >> fn.attention(2) >> fn.global_avg_pool(),
    )
    weights, ids, target = arguments(net, labels(5, 1, 5))
    mask = np.array([[0, 1, 1, 0, 1, 1, 1, 0]], bool)
    spread = fn.Padded(jnp.zeros(mask.shape, int).at[mask].set(ids[0]), jnp.asarray(mask))
    short, long = (jax.jit(fn.statistics(net, SQUARES))(weights, x, target, TRAINING) for x in (ids, spread))
    assert_same(long.factors, short.factors)
    assert len(long.factors) == 12
    assert_same(long.factors["0/table"].inputs, jnp.bincount(ids[0], length=5) / 5.0)


def low_rank(products):
    def init(key, x):
        return {"kernel": jnp.ones((x.shape[-1], 2)), "shift": jnp.ones(2)}

    def forward(weights, x, mode):
        return 2 * x @ weights["kernel"] + weights["shift"][None], x

    def backward(weights, x, dy):
        return 2 * dy @ weights["kernel"].T, {"kernel": 2 * x.T @ dy, "shift": dy.sum(axis=0)}

    offered = lambda weights, x, dy: (backward(weights, x, dy)[0], products(x, dy))  # noqa: E731
    return fn.Layer(init, forward, backward, name="mine", products=offered)


@pytest.mark.slow
def test_a_user_s_layer_may_offer_its_products(float64):
    layer = low_rank(lambda x, dy: {"kernel": (2 * x, dy), "shift": dy})
    assert list(agree(fn.connect(layer), normal(4, 3)).factors) == ["0/kernel"]
    assert layer.replace(backward=layer.backward).products is None


@pytest.mark.parametrize(
    ("products", "cause"),
    [
        (lambda x, dy: {"kernel": (x, dy), "shift": dy}, "gradient of kernel .* products that disagree"),
        (lambda x, dy: {"kernel": (x, dy)}, "shift is missing"),
        (lambda x, dy: {"kernel": (dy, x), "shift": dy}, r"the products for kernel, of shape \(3, 2\)"),
        (lambda x, dy: {"kernel": (x, dy), "shift": dy.sum(0)}, "the products for shift"),
    ],
)
def test_products_of_the_wrong_form(products, cause):
    net = fn.connect(top=low_rank(products))
    with pytest.raises(fn.LayerError, match=rf"layer top \(mine\): .*{cause}"):
        jax.eval_shape(fn.statistics(net, SQUARES), *arguments(net, normal(4, 3)), TRAINING)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (fn.batch_norm(), "batch statistics"),
        (fn.native(fn.batch_norm() >> fn.relu()), "batch statistics"),
        (fn.swap_backward(fn.connect(fn.batch_norm()), rule, path=""), "batch statistics"),
        (centre(), "across the examples"),
        (fn.automatic(fn.batch_norm()), "across the examples"),
        (fn.lift(lambda x: jnp.cumsum(x, axis=0)), "across the examples"),
        (fn.wire(lambda x: x - x.mean(axis=0, keepdims=True)), "across the examples"),
        (fn.lift(lambda x: x + jax.nn.relu(-x).mean(0, keepdims=True)), "across the examples"),
        (fn.lift(lambda x: x + x[::-1]), "across the examples"),
        (fn.lift(lambda x: x + jnp.roll(x, 3, axis=0)), "across the examples"),
        (fn.lift(lambda x: x.reshape(5, 3) + x[:1]), "cannot tell whether it mixes"),
        (fn.wire(lambda x, f: f(x[::-1])[::-1], f=fn.dense(3)), "across the examples"),
        (fn.lift(lambda w, x, mode: x * w[None] / len(x), lambda key, x: jnp.ones(3)), "not the mean of the"),
        (fn.swap_backward(fn.dense(3), signs, path=""), "not the mean of the"),
        (fn.penalty(lambda x: (x @ x.T).sum(axis=1)), "across the examples"),
        (
            fn.swap_backward(fn.tanh(), lambda w, seen, dy: (dy / abs(dy).sum(), ()), path=""),
            "across the examples",
        ),
    ],
    ids=repr,
)
def test_a_layer_that_ties_examples_together_is_refused(layer, cause):
    net = fn.connect(first=fn.dense(3), middle=fn.repeat(layer, 2))
    for run in fn.statistics(net, SQUARES), fn.backprop(net, SQUARES, clip_examples=1):
        with pytest.raises(fn.LayerError, match=rf"layer middle(/0)? .*{cause}"):
            jax.eval_shape(run, *arguments(net, normal(5, 3)), TRAINING)


@pytest.mark.parametrize("steps", [4, 5, 7])
def test_the_batch_must_stay_first_outside_a_wire(steps):
    net = fn.connect(fn.lift(lambda x: x.swapaxes(0, 1)), fn.dense(2), fn.lift(lambda x: x.sum(axis=0)))
    with pytest.raises(fn.LayerError, match=r"layer 0 \(lift\): .*(not the batch|across the examples)"):
        jax.eval_shape(fn.statistics(net, SQUARES), *arguments(net, normal(4, steps, 3)), TRAINING)


@pytest.mark.slow
def test_a_rule_with_terms_that_do_not_depend_on_dy(float64):
    def hebbian(weights, seen, dy):
        return seen.backward(weights, dy)[0], {"kernel": weights["kernel"] - seen.x.T @ seen.y / len(dy)}

    net = fn.swap_backward(fn.dense(2, False), hebbian, path="")
    weights, x, target = arguments(net, normal(5, 3))
    each = {"kernel": weights["kernel"][None] - x[:, :, None] * (x @ weights["kernel"])[:, None, :]}
    norms, _, length, clipped = measured(each)
    assert_same(fn.statistics(net, SQUARES)(weights, x, target, TRAINING).norms, norms)
    assert_same(fn.backprop(net, SQUARES, clip_examples=length)(weights, x, target, TRAINING).grads, clipped)


@pytest.mark.parametrize("gap", [1e-1, 1e-3, 1e-4])
def test_norms_survive_uses_that_nearly_cancel(gap):
    net = fn.wire(lambda x, f: f(x[0]) - f(x[1]), f=fn.repeat(fn.dense(32, False), 1))
    weights, x, target = arguments(net, both(normal(4, 32), normal(4, 32)))
    x = x[0], x[0] + gap * x[1]
    difference = np.float64(x[0]) - np.float64(x[1])
    errors = difference @ np.float64(weights["f"]["kernel"][0]) - np.float64(target)
    true = np.linalg.norm(difference, axis=1) * np.linalg.norm(errors, axis=1)
    np.testing.assert_allclose(
        jax.jit(fn.statistics(net, SQUARES))(weights, x, target, TRAINING).norms, true, 1e-3
    )


EXTREMES = {
    "one position": (fn.dense(2), normal(3, 3)),
    "formed": (fn.dense(1, False), normal(3, 3)),
    "steps": (fn.dense(16, False), normal(3, 2, 16)),
    "a stack": (fn.repeat(fn.dense(4, False), 2), normal(3, 4)),
    "a cell": (fn.recurrence(fn.wire(lambda x, f: (f(x[0]), x[1]), f=fn.dense(8)), 2), normal(3, 2, 8)),
    "convolutions": (
        fn.native(fn.conv2d(4, 2, bias=False) >> fn.relu() >> fn.max_pool2d(2) >> fn.conv2d(2, 1, groups=2)),
        normal(3, 5, 5, 2),
    ),
    "a table": (
        fn.wire(lambda x, f: f((x > 0).astype(int)) * x[..., None], f=fn.embedding(20, 4)),
        normal(3, 3),
    ),
    "the fallback": (fn.automatic(fn.dense(2)), normal(3, 3)),
}


def in_float64(net, weights, x, target, limit):
    """Each example's norm and the clipped mean, from gradients whose squares are all in range."""
    with jax.enable_x64():
        weights, x, target = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (weights, x, target))
        each = jax.jit(lambda *args: by_vmap(net, *args, TRAINING))(weights, x, target)
        each = jax.tree.map(np.asarray, each)
    norms = np.sqrt(sum((grad**2).reshape(len(x), -1).sum(1) for grad in jax.tree.leaves(each)))
    scales = limit / np.maximum(norms, limit)
    return norms, jax.tree.map(lambda grad: np.tensordot(scales, grad, 1) / len(x), each)


def assert_extreme(net, weights, x, target, limit, tolerance=1e-4):
    norms, clipped = in_float64(net, weights, x, target, limit)

    def run(*args):
        return fn.statistics(net, SQUARES)(*args).norms, fn.backprop(net, SQUARES, clip_examples=limit)(
            *args
        ).grads

    found, cut = jax.jit(run)(weights, x, target, TRAINING)
    np.testing.assert_allclose(found, norms, tolerance)
    for ours, theirs in zip(jax.tree.leaves(cut), jax.tree.leaves(clipped), strict=True):
        np.testing.assert_allclose(np.float64(ours), theirs, 0, tolerance * min(limit, norms.max()))


@pytest.mark.parametrize(("size", "features"), [(1e10, 2), (1e30, 2), (1e30, 1)])
def test_an_example_whose_square_overflows_is_clipped_to_the_limit(size, features):
    net, x = fn.dense(features), np.array([[size, 1, 1]], "float32")
    run = jax.jit(fn.backprop(net, SQUARES, clip_examples=1.0))
    grads = run(net.init(KEY, x), x, np.zeros((1, features), "float32"), TRAINING).grads
    assert float(optax.tree.norm(grads)) == pytest.approx(1, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize(
    ("sizes", "limit"), [([1e18, 1e12, 1], 1), ([1e-12, 1e-14, 0], 1e-27), ([1e6, 1, 1], 1e-28)]
)
def test_huge_and_tiny_examples_have_their_norms_and_are_clipped(name, sizes, limit):
    net, draw = EXTREMES[name]
    weights, x, dy = arguments(net, draw)
    weights = jax.tree.map(lambda weight: weight * (weight.ndim > 1), weights)
    assert_extreme(net, weights, (np.asarray(x).T * np.float32(sizes)).T, 0 * dy, limit)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_huge_factor_beside_a_tiny_or_a_zero_one(dtype):
    net, tolerance = fn.dense(16, False), 1e-4 if dtype == "float32" else 2e-2
    weights, x, target = arguments(net, normal(2, 2, 16))
    for large, small in (1e18, 1e-21), (1e-21, 1e18), (1e30, 0):
        sizes = np.float32([[large, 1e-3], [1, 1]])[..., None], np.float32([[small, 1], [1, 1]])[..., None]
        given = 0 * weights["kernel"], x * sizes[0], target * sizes[1]
        kernel, *data = (jnp.asarray(array, dtype) for array in given)
        assert_extreme(net, {"kernel": kernel}, *data, 1e-3, tolerance)


@pytest.mark.slow
def test_microbatches_weigh_the_factors_by_their_real_positions():
    net = fn.connect(fn.dense(2), fn.global_avg_pool())
    weights, x, target = arguments(net, padded(normal, 3))

    def keep(grads, state, weights, *, factors, **others):
        return grads, factors["0/kernel"].inputs

    optimizer = optax.GradientTransformationExtraArgs(lambda weights: jnp.zeros((3, 3)), keep)
    recipe = dict(optimizer=optimizer, loss=SQUARES, batch_size=5, epochs=1, key=KEY, shuffle=False)
    run = fn.train(net, weights, (x, target), **recipe, statistics=True, microbatch_size=2)
    real = x.values[MASK]
    assert_same(run.optimizer_state, real.T @ real / len(real), 1e-5)
    with pytest.raises(TypeError, match="only with statistics=True"):
        fn.train(net, weights, (x, target), **recipe)


def test_a_loss_that_ties_examples_together_is_refused():
    loss = fn.lift(lambda pair: jax.nn.logsumexp(pair[0] @ pair[1].T, axis=1), name="contrastive")
    with pytest.raises(fn.LayerError, match=r"contrastive: .*across the examples"):
        jax.eval_shape(fn.statistics(fn.dense(3), loss), *arguments(fn.dense(3), normal(5, 3)), TRAINING)


def test_what_is_not_used_is_not_computed_and_no_large_gradient_is_formed():
    net = fn.embedding(700, 300) >> fn.dense(500) >> fn.relu() >> fn.dense(2)
    args = *arguments(net, labels(700, 7, 3)), TRAINING
    norms = jax.jit(lambda *args: fn.statistics(net, SQUARES)(*args).norms).lower(*args).as_text()
    clipped = (
        jax.jit(lambda *args: fn.backprop(net, SQUARES, clip_examples=1)(*args).grads).lower(*args).as_text()
    )
    for text in norms, clipped:
        assert "7x3x500x" in text
        assert not [shape for shape in ("300x300x", "7x300x500x", "7x700x300x") if shape in text]


@pytest.mark.parametrize("length", [0, -1.0, float("nan"), True, "1"])
def test_a_length_that_is_no_length(length):
    with pytest.raises(ValueError, match="clip_examples must be"):
        fn.backprop(fn.dense(2), SQUARES, clip_examples=length)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"microbatch_size": 3}, {"mesh": True}], ids=str)
def test_train_clips_each_example(options):
    net = fn.conv1d(4, 2) >> fn.tanh() >> fn.flatten() >> fn.dense(9) >> scale()
    weights, x, target = arguments(net, normal(8, 5, 3), gain=0.5)
    options = {"mesh": jax.make_mesh((4,), ("data",))} if "mesh" in options else options
    each = jax.jit(by_vmap, static_argnums=0)(fn.automatic(net).plain, weights, x, target, TRAINING)
    *_, length, clipped = measured(each)
    recipe = dict(loss=SQUARES, optimizer=optax.sgd(1.0), batch_size=8, epochs=1, key=KEY)
    run = fn.train(net, weights, (x, target), **recipe, clip_examples=length, **options)
    assert_same(run.weights, optax.tree.sub(weights, clipped), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 3])
def test_train_hands_the_statistics_to_the_optimizer(size):
    net = fn.tap(fn.connect(fn.dense(2)), lambda weights, seen, dy: seen.x.sum(), path=0)
    weights, x, target = arguments(net, normal(8, 3))

    def keep(grads, state, weights, *, factors, squares, taps, **others):
        return grads, (factors["0/kernel"].inputs, squares[0]["bias"], taps["0"].sum())

    zeros = jnp.zeros((3, 3)), jnp.zeros(2), jnp.zeros(())
    recipe = dict(optimizer=optax.GradientTransformationExtraArgs(lambda weights: zeros, keep), loss=SQUARES)
    run = fn.train(
        net,
        weights,
        (x, target),
        **recipe,
        batch_size=8,
        epochs=1,
        key=KEY,
        statistics=True,
        microbatch_size=size,
    )
    errors = x @ weights[0]["kernel"] + weights[0]["bias"][None] - target
    assert_same(run.optimizer_state, (x.T @ x / 8, (errors**2).mean(axis=0), x.sum()), 1e-5)
