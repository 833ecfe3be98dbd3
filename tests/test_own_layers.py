"""The layer and the combinator of `examples/own_layers.py` in each feature, against plain JAX."""

import runpy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from support import KEY, ROOT, assert_identical, assert_same, random_like

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "own_layers.py"))
gated_recurrence, highway = EXAMPLE["gated_recurrence"], EXAMPLE["highway"]
BLOCK = highway(gated_recurrence(4) >> fn.dense(4), fn.dense(4) >> fn.sigmoid())
NET = fn.connect(embed=fn.embedding(7, 4), block=BLOCK, head=fn.dense(7))
LOSS, TRAINING = fn.softmax_cross_entropy(), fn.training(KEY)
ROWS = [[1, 2, 3, 6], [4, 0], [5, 1, 1]]
MASK = np.array([[1, 1, 1, 1, 0], [0, 1, 0, 1, 0], [0, 0, 1, 1, 1]], bool)
X = fn.Padded(np.array([[1, 2, 3, 6, 9], [9, 4, 9, 0, 9], [9, 9, 5, 1, 1]]), MASK)
TARGET = fn.Padded((X.values + 1) % 7, MASK)


def logits_of(weights, ids, before_head=0):
    """One sequence alone, a step at a time."""
    (recurrent, top), (gate, _) = weights["block"]["body"], weights["block"]["gate"]
    h, ys = jnp.zeros(4), []
    for x in weights["embed"]["table"][np.array(ids)]:
        z = 1 / (1 + jnp.exp(-x @ recurrent["gate_kernel"]))
        h = (1 - z) * h + z * (x @ recurrent["kernel"])
        t = 1 / (1 + jnp.exp(-x @ gate["kernel"] - gate["bias"]))
        y = t * (h @ top["kernel"] + top["bias"]) + (1 - t) * x + before_head
        ys.append(y @ weights["head"]["kernel"] + weights["head"]["bias"])
    return jnp.stack(ys)


def loss_of(weights, ids, **options):
    log_p = jax.nn.log_softmax(logits_of(weights, ids, **options))
    return -log_p[np.arange(len(ids)), (np.array(ids) + 1) % 7].sum()


def mean_loss_of(weights):
    return sum(loss_of(weights, row) for row in ROWS) / len(ROWS)


@pytest.fixture
def weights(float64):
    like = jax.tree.map(lambda a: a.update(dtype=np.float64), jax.eval_shape(NET.init, KEY, X))
    return random_like(np.random.default_rng(0), like)


def test_a_padded_batch_gives_what_its_sequences_give_alone(weights):
    found = jax.jit(fn.backprop(NET, LOSS))(weights, X, TARGET, TRAINING)
    assert_same(found.output.values[MASK], jnp.concatenate([logits_of(weights, row) for row in ROWS]))
    assert_same((found.loss, found.grads), jax.jit(jax.value_and_grad(mean_loss_of))(weights))
    assert NET.independent == "examples" and BLOCK["gate"].independent == "steps"


@pytest.mark.slow
def test_check_passes_them_and_names_a_planted_fault():
    x = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
    assert repr(fn.check(BLOCK, fn.Padded(x, MASK))) == "No fault in 7 layers."
    forgetful = gated_recurrence(4).replace(decode=lambda w, x, state, at: (gated_recurrence(4)(w, x), ()))
    faults = fn.check(highway(forgetful, fn.sigmoid()), x).faults
    assert [(fault.path, fault.where) for fault in faults] == [("body", "decode")]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 2.0])
def test_training_with_and_without_clipping(weights, limit):
    each = jax.jit(lambda weights: [jax.grad(loss_of)(weights, row) for row in ROWS])(weights)
    scales = [1 if limit is None else min(1, limit / optax.tree.norm(grads)) for grads in each]
    step = lambda w, *grads: w - 0.1 * sum(s * g for s, g in zip(scales, grads, strict=True)) / 3  # noqa: E731
    recipe = dict(loss=LOSS, optimizer=optax.sgd(0.1), batch_size=3, epochs=1, key=KEY, clip_examples=limit)
    assert_same(fn.train(NET, weights, (X, TARGET), **recipe).weights, jax.tree.map(step, weights, *each))


@pytest.mark.slow
def test_statistics_leave_the_padding_out(weights):
    found = jax.jit(fn.statistics(NET, LOSS))(weights, X, TARGET, TRAINING)
    each = jax.jit(lambda weights: [jax.grad(loss_of)(weights, row) for row in ROWS])(weights)
    assert_same(found.norms, jnp.stack([optax.tree.norm(grads) for grads in each]))
    assert_same(found.squares, jax.tree.map(lambda *grads: sum(g**2 for g in grads) / 3, *each))
    inputs = weights["embed"]["table"][np.concatenate(ROWS)]
    for path in "block/body/0/kernel", "block/gate/0/kernel":
        assert_same(found.factors[path].inputs, inputs.T @ inputs / len(inputs))


@pytest.mark.slow
def test_adapters_get_the_gradient_of_the_merged_kernels(weights):
    tuned, first = fn.lora(NET, weights, rank=2, key=KEY, path="block")
    adapters = random_like(np.random.default_rng(1), first["adapters"])
    assert len(adapters) == 4

    def merged(adapters):
        def add(keys, weight):
            own = adapters.get(jax.tree_util.keystr(keys, simple=True, separator="/"))
            return weight if own is None else weight + own["down"] @ own["up"]

        return jax.tree.map_with_path(add, weights)

    both = {"base": weights, "adapters": adapters}
    found = jax.jit(fn.backprop(tuned, LOSS))(both, X, TARGET, TRAINING).grads["adapters"]
    assert_same(found, jax.jit(jax.grad(lambda adapters: mean_loss_of(merged(adapters))))(adapters))
    assert fn.generate(tuned, both, ROWS, steps=4).tolist() == [greedy(merged(adapters), r) for r in ROWS]


@pytest.mark.slow
def test_taps_come_out_of_the_combinator_and_off_it(weights):
    watched = fn.tap(NET, lambda w, seen, dy: dy.values.sum(axis=1), path="block")
    watched = fn.tap(watched, lambda w, seen, dy: seen.x.values[MASK], name="gated_recurrence")
    taps = jax.jit(fn.backprop(watched, LOSS))(weights, X, TARGET, TRAINING).taps
    shifts = [jax.grad(lambda d, row=row: loss_of(weights, row, before_head=d))(jnp.zeros(4)) for row in ROWS]
    assert_same(taps["block"][0], jnp.stack(shifts) / 3)
    assert_same(taps["block/body/0"][0], weights["embed"]["table"][np.concatenate(ROWS)])


def greedy(weights, prompt):
    ids = list(prompt)
    for _ in range(4):
        ids.append(int(logits_of(weights, ids)[-1].argmax()))
    return ids[-4:]


def test_generate_gives_the_tokens_of_rerunning_each_prompt(weights):
    assert fn.generate(NET, weights, ROWS, steps=4).tolist() == [greedy(weights, row) for row in ROWS]


def test_saving_and_errors_go_by_path(tmp_path):
    weights = NET.init(KEY, X)
    fn.save(tmp_path / "weights", weights)
    assert_identical(fn.load(tmp_path / "weights", weights), weights)
    weights["block"]["body"][0]["kernel"] = jnp.zeros((5, 4))
    for x in X, X.values % 7:
        with pytest.raises(
            fn.LayerError, match=r"layer block/body/0 \(gated_recurrence\): .*kernel has shape"
        ):
            NET(weights, x)


@pytest.mark.parametrize("is_padded", [False, True])
def test_the_built_ins_inside_run_on_the_kernels(is_padded):
    if fn.native(BLOCK) is BLOCK:
        pytest.skip("there are no kernels")
    x = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
    x = fn.Padded(x, MASK) if is_padded else x
    weights = BLOCK.init(KEY, x)
    assert jax.jit(fn.native(BLOCK)).lower(weights, x).as_text().count('kernel = "dense"') == 2
    assert_same(*(jax.jit(partial(net, weights))(x) for net in (fn.native(BLOCK), BLOCK)), 1e-5)
