"""`generate`, against running the network on each whole sequence again."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from cases import labels
from support import KEY, arguments, fan, stack

VOCABULARY, WIDTH = 23, 8
PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]
TABLE = np.random.default_rng(0).normal(size=(200, WIDTH))
CAUSAL = fn.attention(2, causal=True)
LLAMA = fn.attention(4, True, False, kv_heads=2, head_features=4, rotary=100.0, dropout=0.5)
GATED = fn.wire(lambda x, a, b: np.tanh(a(x)) * b(x), a=fn.dense(WIDTH), b=fn.dense(WIDTH))


def language(*body):
    return fn.connect(
        embed=fn.embedding(VOCABULARY, WIDTH), body=fn.connect(*body), head=fn.dense(VOCABULARY)
    )


BIGRAM, POSITIONS = fn.embedding(5, 5), language(fn.position_embedding(10))


def weights_of(net, seed=0):
    return arguments(net, labels(VOCABULARY, 1, 4), seed, gain=0.7)[0]


def rerun(net, weights, prompts, steps):
    """Each prompt alone, with no padding and no cache."""
    run, rows = jax.jit(net), []
    for prompt in prompts:
        row = list(prompt)
        for _ in range(steps):
            row.append(int(np.asarray(run(weights, np.array([row]))).reshape(-1, VOCABULARY)[-1].argmax()))
        rows.append(row[len(prompt) :])
    return np.array(rows)


def in_one_pass(run, weights, prompt, tokens):
    """What a causal network would choose at each step, with no padding and no cache, after these tokens."""
    logits = np.asarray(run(weights, np.array([[*prompt, *tokens[:-1]]])))
    return logits[0, -len(tokens) :].argmax(-1).tolist()


def cell(x, mix):
    h = np.tanh(mix(np.concatenate(x, axis=-1)))
    return h, h


def best_two(x):
    return x * jnp.take_along_axis(x, jax.lax.top_k(x, 2)[1], axis=-1).sum(axis=-1, keepdims=True)


def with_a_rule(net):
    def rule(weights, seen, dy):
        return *seen.backward(weights, dy), seen.state

    return fn.swap_backward(net, rule, name=["attention", "tanh"], init=lambda key, w, x: jnp.ones(2))


def adapted(net):
    return fn.lora(net, weights_of(net), rank=2, key=KEY)[0]


BLOCK = fn.residual(fn.rms_norm() >> LLAMA) >> fn.residual(fn.layer_norm() >> GATED)
LINEAR = fn.dense(WIDTH, bias=False)
TRANSPOSED = LINEAR.replace(
    forward=lambda w, x, mode: (jax.linear_transpose(partial(LINEAR, w), x)(x)[0], ())
)
QUICK = {
    "llama": fn.tied(fn.embedding(VOCABULARY, WIDTH), fn.repeat(BLOCK, 2) >> fn.dense(WIDTH)),
    "recurrent": language(fn.lstm(WIDTH), fn.last_step(), fn.lift(jnp.sin)),
}
OTHERS = {
    "gpt": language(fn.position_embedding(10), fn.recompute(fn.residual(CAUSAL)), fn.batch_norm(), fn.gelu()),
    "stacks in stacks": language(fn.repeat(fn.repeat(fn.residual(CAUSAL >> fn.gru(WIDTH)), 2) >> GATED, 2)),
    "convolutions": language(fn.repeat(fn.conv1d(WIDTH, 3, 1, (4, 0), 2) >> fn.tanh(), 2), fn.conv1d(5, 1)),
    "a cell": language(fn.recurrence(fn.wire(cell, mix=fn.dense(4)), 4), fn.rnn(6)),
    "reversible": language(fn.reversible(CAUSAL, fn.dense(4) >> fn.tanh(), 2)),
    "one layer called twice": language(fn.repeat(fn.wire(lambda x, f: x + f(np.tanh(f(x))), f=CAUSAL), 2)),
    "a parameter": language(
        fn.repeat(fn.wire(lambda x: np.tanh(x @ fn.graph.parameter("kernel", np.eye(WIDTH)))), 2), CAUSAL
    ),
    "side by side": language(fn.branch(CAUSAL, fn.frozen(fn.gru(3))), fn.concat(), fn.dropout(0.5)),
    "a user's combinator": language(
        fn.repeat(fan(a=CAUSAL, b=fn.dense(WIDTH)), 2), stack(fn.dense(WIDTH), 2)
    ),
    "a rule with state": with_a_rule(
        language(fn.residual(CAUSAL), fn.tanh(), fn.penalty(lambda x: x.sum(axis=(1, 2))))
    ),
    "adapters": adapted(language(fn.repeat(BLOCK, 2))),
    "adapters in a stack": language(
        fn.repeat(fn.lora(CAUSAL, CAUSAL.init(KEY, TABLE[None]), rank=2, key=KEY)[0], 2)
    ),
    "experts": language(
        CAUSAL, fn.lift(best_two), fn.lift(lambda x: jnp.sort(x.reshape(-1, 4, 2)).reshape(x.shape))
    ),
    "time elsewhere": language(
        CAUSAL,
        fn.lift(lambda x: x.swapaxes(0, 1).reshape(-1, WIDTH).reshape(-1, len(x), WIDTH).swapaxes(0, 1)),
        fn.lift(lambda x: jax.vmap(jax.vmap(lambda row: row[::-1] / jnp.linalg.norm(row)))(x)),
    ),
    "code that JAX traces otherwise for one step": language(
        fn.lift(jnp.vectorize(lambda value: jnp.sin(2 * value))),
        fn.lift(lambda x: x + jnp.tile(TABLE[0], (*x.shape[:2], 1))),
        CAUSAL,
    ),
    "a transposed layer": language(CAUSAL, TRANSPOSED),
    "automatic": fn.automatic(language(fn.residual(LLAMA))),
    "native": fn.native(language(fn.conv1d(WIDTH, 2, padding=(1, 0)), fn.relu(), fn.residual(LLAMA))),
}
NETS = QUICK | OTHERS


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_the_tokens_are_those_of_rerunning_each_prompt_alone(name):
    """Each length is a compilation, so the slow rows take one pass a prompt, which shows every choice."""
    net, run, seen = NETS[name], jax.jit(NETS[name]), set()
    for weights in (weights_of(net, seed) for seed in range(4)):
        found = fn.generate(net, weights, PROMPTS, steps=6).tolist()
        assert np.shape(found) == (3, 6)
        if name in QUICK:
            assert found == rerun(net, weights, PROMPTS, 6).tolist()
        else:
            assert found == [in_one_pass(run, weights, *pair) for pair in zip(PROMPTS, found, strict=True)]
        seen |= set(map(tuple, found))
    assert len(seen) > 8, "a network that ignores its prompt would show little"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["on XLA", "in float64", "under jit", "padded anywhere", "long"])
def test_other_ways_give_the_same_tokens(way, monkeypatch):
    net, ids, steps = NETS["llama"], fn.Padded.stack(PROMPTS), 70 if way == "long" else 6
    weights, run = weights_of(net), lambda weights, ids: fn.generate(net, weights, ids, steps=steps)
    if way == "on XLA":
        monkeypatch.setenv("FUNNET_NATIVE", "0")
    if way == "padded anywhere":
        values = np.array([[3, 1, -9, 4, 1, 5], [99, 99, 9, 0, 0, 0], [0, 2, 0, 6, 5, 0]])
        ids = fn.Padded(values, (values > 0) & (values < VOCABULARY))
    with jax.enable_x64(way == "in float64"):
        weights = jax.tree.map(lambda w: w.astype(float), weights)
        found = np.asarray((jax.jit(run) if way == "under jit" else run)(weights, ids))
    assert found.shape == (3, steps)
    for prompt, row in zip(PROMPTS, found.tolist(), strict=True):
        assert in_one_pass(jax.jit(net), weights_of(net), prompt, row) == row


@pytest.mark.slow
def test_a_stop_token_ends_its_own_row_and_similar_calls_compile_once(monkeypatch):
    net, weights = NETS["llama"], weights_of(NETS["llama"])
    free = np.asarray(fn.generate(net, weights, PROMPTS, steps=9))
    for stops in [free[0, 2], free[1, 4]], free[:, 1].tolist():
        expected = free.copy()
        for row in expected:
            if (ends := np.flatnonzero(np.isin(row, stops))).size:
                row[ends[0] :] = row[ends[0]]
        assert fn.generate(net, weights, PROMPTS, steps=9, stop=stops).tolist() == expected.tolist()
    traces = []
    monkeypatch.setattr("funnet.transforms.generate.require_decodable", lambda *_: traces.append(1))
    shorter = fn.generate(net, weights, [[*row, *free[at, :2]] for at, row in enumerate(PROMPTS)], steps=4)
    assert (shorter.tolist(), traces) == (free[:, 2:6].tolist(), [])


CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(temperature=0.5), CHANCES**2),
        (dict(temperature=1, top_k=3), [0, 0.4, 0, 0.3, 0.15]),
        (dict(temperature=1, top_p=0.6), [0, 0.4, 0, 0.3, 0]),
        (dict(temperature=1, top_p=0.01), [0, 1, 0, 0, 0]),
        (dict(temperature=1, top_k=3, top_p=0.8), [0, 0.4, 0, 0.3, 0]),
        (dict(temperature=1, top_k=99, top_p=1), CHANCES),
    ],
)
def test_draws_follow_the_distribution_and_are_independent(options, expected):
    net, weights, expected = (
        BIGRAM,
        {"table": np.tile(np.log(CHANCES), (5, 1))},
        np.divide(expected, sum(expected)),
    )
    tokens = np.asarray(fn.generate(net, weights, np.zeros((400, 1), int), steps=50, key=KEY, **options))
    shares = np.bincount(tokens.ravel(), minlength=5) / tokens.size
    assert np.array_equal(shares > 0, expected > 0) and abs(shares - expected).max() < 0.015
    for pairs in tokens[:, 1:] == tokens[:, :-1], tokens[1:] == tokens[:-1]:
        assert pairs.mean() == pytest.approx((expected**2).sum(), abs=0.02)


def in_the_second_turn(x):
    def turn(pair, _):
        return (pair[1], pair[1] / x.max(axis=1, keepdims=True)), None

    return jax.lax.scan(turn, (x, x), length=2)[0][0]


def at_most_64_steps(x):
    assert x.shape[1] <= 64
    return x


REFUSED = {
    "causal=True": fn.attention(2),
    "from a memory": fn.branch(fn.identity(), fn.tanh()) >> CAUSAL,
    r"padding=\(2, 0\)": fn.conv1d(WIDTH, 3, padding="same"),
    "reduce_sum works across the steps": fn.group_norm(2),
    "read in one direction": fn.bidirectional(fn.gru(2)),
    "cumsum works": fn.lift(lambda x: jnp.cumsum(x, axis=1)),
    "sum works across the steps": fn.wire(lambda x, f: f(x - x.mean(axis=1, keepdims=True)), f=CAUSAL),
    "reduce_sum works across the examples": fn.lift(lambda x: x - x.mean(axis=0, keepdims=True)),
    "a constant for each of the steps": fn.wire(lambda x: x + TABLE[None, : x.shape[1]]),
    "constant for each": fn.lift(lambda x: jnp.where(x > 100, 1e-9 * TABLE[None, : x.shape[1]], x)),
    "slice works": fn.lift(lambda w, x, mode: x + w[None, : x.shape[1]], lambda key, x: jnp.asarray(TABLE)),
    "traced on .. prompts": fn.wire(lambda x: x + TABLE[None, :9][:, : x.shape[1]]),
    "uses the number of the steps": fn.lift(lambda x: x / x.shape[1] ** 0.5),
    "number of the": fn.lift(lambda x: x if x.shape[1] > 1 else -x),
    "or of the examples": fn.lift(lambda x: x if len(x) == 1 else -x),
    "the number of the steps or": fn.lift(lambda x: -x if 1 < x.shape[1] < 6 else x),
    "number of the steps or of": fn.lift(lambda x: -x if x.shape[1] > 70 else x),
    r"AssertionError.* \(traced on": fn.lift(at_most_64_steps),
    "uses the number": fn.lift(lambda x: x * np.full((1, 1, WIDTH), len(x), "float32")),
    "cumsum works across": fn.lift(lambda x: jnp.cumsum(x, axis=1).at[..., 0].set(-1e9)),
    "cumsum works across the steps": fn.lift(lambda x: x + jnp.cumsum(x > 100, axis=1)),
    "reduce_max works across the steps": fn.lift(lambda x: x / jnp.maximum(x.max(axis=1, keepdims=True), 99)),
    "has a constant for each": fn.lift(
        lambda x: jnp.where(x > 100, jnp.arange(x.shape[1])[None, :, None], x)
    ),
    "across the examples": fn.lift(lambda x: jnp.where(x.sum(axis=0, keepdims=True) > 1000, 0, x)),
    "(slice|gather) works": fn.lift(lambda x: x[:, -1:]),
    "pad works": fn.lift(lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)])),
    "gather works": fn.lift(lambda x: jnp.take_along_axis(x, (x > 0).astype(int), axis=1)),
    "scatter works": fn.lift(lambda x: x.at[:, 0].set(0)),
    "reshape works": fn.lift(lambda x: x.reshape(len(x), WIDTH, -1).mT),
    "reshape works across": fn.lift(lambda x: x.reshape(-1, WIDTH).reshape(-1, len(x), WIDTH).swapaxes(0, 1)),
    "reduce_window_max works": fn.max_pool1d(60, 1, "same"),
    "reduce_max works": fn.activation(in_the_second_turn, jnp.cos),
    "max works": fn.lift(lambda x: jax.lax.cond(x.max() > 100, jnp.sin, jnp.cos, x)),
    "pure_callback works": fn.activation(lambda x: jax.pure_callback(np.flip, jax.typeof(x), x), jnp.cos),
    "plain array.* AttributeError": fn.lift(lambda x: fn.Padded(2 * x.values, x.mask)),
    "is given Padded": fn.wire(lambda x: fn.Padded(x, x[..., 0] != 0)) >> CAUSAL >> fn.last_step(),
    "not the prompts and the steps": fn.connect(fn.last_step() >> fn.lift(lambda x: x[:, None]), fn.gru(3)),
    "sum works across the examples": fn.recurrence(fn.lift(lambda x: (x[0] - x[0].mean(0)[None], x[1])), 2),
    "inside a scan": stack(CAUSAL, 2),
    "(add|broadcast_in_dim) works across the steps": fn.branch(fn.identity(), fn.last_step())
    >> fn.wire(lambda x: x[0] + x[1][:, None]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_layer_that_cannot_go_step_by_step_is_refused_by_path(reason):
    net = language(fn.tanh(), fn.connect(culprit=REFUSED[reason]))
    ids = fn.Padded.stack(PROMPTS) if "AttributeError" in reason else np.zeros((1, 4), int)
    weights = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), jax.eval_shape(net.init, KEY, ids))
    with pytest.raises(fn.LayerError, match=reason) as caught:
        fn.generate(net, weights, PROMPTS, steps=3)
    assert caught.value.path.removesuffix("/1") == "body/1/culprit"


@pytest.mark.parametrize("width", [37, 41, 37 * 41, 1009])
@pytest.mark.slow
def test_no_width_is_taken_for_the_steps(width):
    net = language(fn.dense(width), fn.lift(lambda x: x - x.mean(-1, keepdims=True)))
    found = fn.generate(net, weights := weights_of(net), PROMPTS, steps=3).tolist()
    assert found == [in_one_pass(jax.jit(net), weights, *pair) for pair in zip(PROMPTS, found, strict=True)]


def test_a_layer_that_puts_time_last_is_refused():
    net = fn.embedding(VOCABULARY, WIDTH) >> fn.lift(lambda x: x.mT)
    with pytest.raises(fn.LayerError, match="moves the steps to another axis"):
        fn.generate(net, weights_of(net), PROMPTS, steps=3)


def test_the_innermost_layer_takes_the_blame():
    net = language(fn.repeat(fn.wire(lambda x, f: f(x), f=fn.tanh() >> fn.lift(lambda x: x[:, ::-1])), 2))
    with pytest.raises(fn.LayerError, match=r"layer body/0/f/1 \(lift\)"):
        fn.generate(net, weights_of(net), PROMPTS, steps=3)


@pytest.mark.parametrize(
    ("message", "ids", "options"),
    [
        (r"body/0 \(position_embedding\).* 11 steps, but there are only 10", PROMPTS, dict(steps=7)),
        ("prompt 1 is empty", [[1], []], {}),
        (r"write one prompt as \[ids\]", [1, 2], {}),
        ("must be integer ids", np.ones((1, 2)), {}),
        ("the id 23 is out of range", [[1, 23]], {}),
        ("steps must be a whole number", PROMPTS, dict(steps=0)),
        ("needs a key", PROMPTS, dict(temperature=1)),
        ("temperature must be 0 or more", PROMPTS, dict(temperature=-1)),
        ("need a temperature", PROMPTS, dict(top_k=3)),
        ("top_p must be from 0 to 1", PROMPTS, dict(temperature=1, key=KEY, top_p=90)),
        ("a stop token's id", PROMPTS, dict(stop="</s>")),
        ("a stop token's id", PROMPTS, dict(stop=-1)),
        ("stop id 23 can never come.* 0 to 22", PROMPTS, dict(stop=23)),
        ("stop id 4294967297 can never come", PROMPTS, dict(stop=[2, 2**32 + 1])),
        ("the id -1 is out of range", [[-1, 2]], {}),
        ("the id 23 is out of range", [[23, 1]], {}),
        ("the id 4294967297 is out of range", np.array([[2**32 + 1]]), {}),
        ("masked", np.ma.masked_equal([[1, 2]], 2), {}),
        ("masked", [[3], np.ma.masked_equal([1, 2], 2)], {}),
    ],
)
def test_bad_arguments_are_named(message, ids, options):
    with pytest.raises((ValueError, TypeError), match=message):
        fn.generate(POSITIONS, weights_of(POSITIONS), ids, **{"steps": 2} | options)


@pytest.mark.parametrize("way", [{}, dict(top_k=3), dict(top_p=0.9)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_extreme_temperatures_and_logits_give_the_limit(way, dtype):
    def drawn(logits, temperature):
        weights, ids = {"table": jnp.tile(jnp.array(logits, dtype), (5, 1))}, np.zeros((50, 1), int)
        tokens = fn.generate(BIGRAM, weights, ids, steps=4, key=KEY, temperature=temperature, **way)
        return np.unique(tokens).tolist()

    for temperature in 1e-30, 1e-40, 1e-300:
        assert drawn([0, 1, 2, 30, 4], temperature) == [3]
    for temperature in 1e-40, 1, 1e300:
        assert drawn([0, 1, np.inf, 3, -np.inf], temperature) == [2]
        assert drawn([0, np.inf, 2, 3, np.inf], temperature) == [1, 4]
    assert drawn([-np.inf, 0, 1e-3, 2e-3, 3e-3], 1e300) == ([2, 3, 4] if "top_k" in way else [1, 2, 3, 4])


def test_a_prompt_may_be_big_endian_or_hold_an_id_that_is_only_read():
    net = fn.embedding(6, 5)
    weights = {"table": np.eye(5, dtype="float32")[[1, 2, 3, 4, 0, 2]]}
    assert fn.generate(net, weights, np.array([[5], [3]], ">i4"), steps=2).tolist() == [[2, 3], [4, 0]]


@pytest.mark.parametrize("logits", [[np.nan] * 5, [0, 1, np.nan, np.inf, 2], [-np.inf] * 5])
@pytest.mark.parametrize("way", [{}, dict(temperature=1, top_k=2, key=KEY)])
def test_nan_chances_are_refused_and_not_read_as_a_token(logits, way):
    def run(table):
        return fn.generate(BIGRAM, {"table": table}, [[1]], steps=2, **way)

    with pytest.raises(ValueError, match="logits hold NaN"):
        run(np.tile(logits, (5, 1)))
    assert jax.jit(run)(np.tile(logits, (5, 1))).tolist() == [[-1, -1]]


def test_a_faint_position_code_is_found_in_bfloat16_too():
    faint = fn.lift(lambda x: x + (0.03 * TABLE[None, : x.shape[1]]).astype(x.dtype))
    net = fn.embedding(VOCABULARY, WIDTH, jnp.bfloat16) >> faint >> fn.dense(VOCABULARY)
    with pytest.raises(fn.LayerError, match="a constant for each of the steps"):
        fn.generate(net, weights_of(net), PROMPTS, steps=3)


@pytest.mark.slow
def test_it_exports_on_xla(monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", "0")
    net, ids = NETS["llama"], np.array([[3, 1, 4]], np.int32)
    run = jax.jit(lambda ids: fn.generate(net, weights, ids, steps=4))
    weights = weights_of(net)
    exported = jax.export.deserialize(jax.export.export(run)(ids).serialize())
    assert exported.call(ids).tolist() == rerun(net, weights, ids, 4).tolist()
