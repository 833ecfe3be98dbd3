"""`generate` with a context, a window or a bias, against running the network on each whole sequence again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from cases import both, labels
from funnet.utils.jaxprs import operations_in, programs_in, shapes_in
from support import KEY, arguments

WORDS, WIDTH, STEPS = 23, 8, 9
PROMPTS, SOURCES = [[3, 1, 4, 1, 5], [9], [2, 6, 5]], [[1, 2, 3], [4, 5, 6, 7, 8, 9, 10], [11]]


def between(weights, queries, keys):
    return weights["slopes"][None, :, None, None] * jnp.cos(queries[:, :, None] - keys[:, None])[:, None]


def bias_of(weights, x, mode):
    steps = jnp.arange(jax.tree.leaves(x)[0].shape[1])[None]
    return between(weights, steps, steps)


UNSAID = fn.lift(bias_of, lambda key, x: {"slopes": jnp.ones(2)})
BIAS = UNSAID.replace(decode=lambda w, x, state, at: (between(w, at.positions, at.key_positions), ()))


def opened(**options):
    def attend(given, query, key, value, mix):
        x, source, *bias = given
        q, k, v = (f(a).reshape(*a.shape[:2], -1, 4) for f, a in ((query, x), (key, source), (value, source)))
        return x + mix(q, k, v, *bias).reshape(x.shape)

    layers = dict(query=fn.dense(WIDTH), key=fn.dense(4), value=fn.dense(4))
    return fn.wire(attend, mix=fn.dot_product_attention(**options), **layers)


def biased(bias=BIAS, **options):
    block = fn.wire(lambda x, f: f(x[0], x[0], x[1]), f=opened(causal=True, **options))
    return fn.branch(fn.identity(), bias) >> fn.repeat(block, 2, side=True)


def language(body):
    return fn.connect(embed=fn.embedding(WORDS, WIDTH), body=body, head=fn.dense(WORDS))


def translator(read, encoder=None, stacked=True):
    def both_halves(x, encoder, decoder):
        return decoder(x[1], 2 * encoder(x[0]))

    causal = fn.residual(fn.attention(2, True, window=3))
    block = fn.wire(lambda x, own, read: np.tanh(read(own(x[0]), x[1]) + x[0]), own=causal, read=read)
    decoder = fn.repeat(block, 2, side=True) if stacked else block
    body = fn.wire(both_halves, encoder=encoder or fn.residual(fn.attention(2)), decoder=decoder)
    return fn.tied(fn.embedding(WORDS, WIDTH), body, context=True)


def conditioned(x, label, ids, rnn):
    return rnn(ids(x[1]) + label(x[0])[:, None])


def seq2seq(recurrent, peeks=False):
    def translate(x, embed, encoder, decoder, head):
        y, last = decoder(embed(x[1]), encoder(embed(x[0]), None)[1])
        return head(y + last[:, None] if peeks else y)

    return fn.wire(translate, embed=EMBEDDING, encoder=recurrent, decoder=recurrent, head=fn.dense(WORDS))


def one_layer_for_both(x, embed, attend, head):
    own = embed(x[1])
    return head(own + attend(attend(own), attend(embed(x[0]))))


CELL = fn.wire(lambda x, mix: (np.tanh(mix(np.concatenate(x, axis=-1))),) * 2, mix=fn.dense(WIDTH))
EMBEDDING = fn.embedding(WORDS, WIDTH)
ALONE = {
    "a window": language(fn.residual(fn.attention(2, True, window=4, rotary=10.0, scale=0.7))),
    "a window of one": language(fn.residual(fn.attention(2, True, window=1))),
    "a window longer than a prompt": language(fn.repeat(fn.attention(2, True, window=19), 2)),
    "a bias": language(biased()),
    "a bias in a window": language(biased(window=3, scale=1.0)),
    "compressed": fn.compress(language(fn.residual(fn.attention(2, True)))),
}
WITH_CONTEXT = {
    "attention": translator(fn.attention(2)),
    "attention, rotary, in a window": translator(
        fn.attention(4, kv_heads=2, rotary=9.0, window=4), stacked=False
    ),
    "its parts": translator(opened(), fn.bidirectional(fn.gru(4), fn.gru(4))),
    "an LSTM's state": seq2seq(fn.lstm(WIDTH, carry=True)),
    "a cell's state": seq2seq(fn.recurrence(CELL, WIDTH, carry=True)),
    "shared layers": fn.wire(
        one_layer_for_both, embed=EMBEDDING, attend=fn.attention(2, True), head=fn.dense(WORDS)
    ),
    "side by side": fn.parallel(EMBEDDING, EMBEDDING)
    >> fn.wire(lambda x, read: read(x[1], x[0]) + x[1], read=fn.attention(2))
    >> fn.dense(WORDS),
    "a vector": fn.wire(
        conditioned, label=EMBEDDING >> fn.global_avg_pool(), ids=EMBEDDING, rnn=fn.gru(WORDS)
    ),
}


def weights_of(net, has_context=True):
    return arguments(net, both(*[labels(WORDS, 1, 4)] * 2) if has_context else labels(WORDS, 1, 4), gain=0.7)[
        0
    ]


def assert_greedy(net, weights, tokens, sources=(None,) * 3):
    """Each row alone, with no padding and no cache, must choose each token after those before it."""
    for source, prompt, row in zip(sources, PROMPTS, tokens.tolist(), strict=True):
        ids = np.array([prompt + row[:-1]])
        logits = jax.jit(net)(weights, ids if source is None else (np.array([source]), ids))
        assert logits[0, -len(row) :].argmax(-1).tolist() == row
    assert len(np.unique(tokens)) > 2


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (at > 0)) for at, name in enumerate(names)]


@pytest.mark.parametrize("name", cases(ALONE))
def test_windows_and_biases_give_the_tokens_of_whole_sequences(name):
    net, weights = ALONE[name], weights_of(ALONE[name], has_context=False)
    assert_greedy(net, weights, fn.generate(net, weights, PROMPTS, steps=30))


@pytest.mark.parametrize("kernels", ["1", pytest.param("0", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases(WITH_CONTEXT))
def test_a_padded_context_gives_the_tokens_of_each_pair_alone(name, kernels, monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", kernels)
    net, weights = WITH_CONTEXT[name], weights_of(WITH_CONTEXT[name])
    assert_greedy(net, weights, fn.generate(net, weights, PROMPTS, context=SOURCES, steps=STEPS), SOURCES)


@pytest.mark.slow
def test_a_context_may_be_plain_or_padded_anywhere_and_the_network_adapted():
    net, weights = fn.lora(base := translator(opened()), weights_of(base), rank=2, key=KEY)
    weights, plain = jax.tree.map(lambda w: w + 0.1, weights), np.arange(12).reshape(3, 4)
    assert_greedy(net, weights, fn.generate(net, weights, PROMPTS, context=plain, steps=STEPS), plain)
    mask = plain % 3 != 0
    tokens = fn.generate(
        net, weights, PROMPTS, context=fn.Padded(np.where(mask, plain, -9), mask), steps=STEPS
    )
    assert_greedy(net, weights, tokens, [row[real] for row, real in zip(plain, mask, strict=True)])


def body_of_the_loop(net, weights, context, monkeypatch):
    monkeypatch.setenv("FUNNET_NATIVE", "0")
    program = jax.make_jaxpr(lambda w, c: fn.generate(net, w, PROMPTS, context=c, steps=60))(weights, context)
    [loop] = [each for each in operations_in(program.jaxpr) if each.primitive.name == "while"]
    return next(programs_in([loop.params["body_jaxpr"]]))


@pytest.mark.parametrize("read", [fn.attention(2), opened()])
def test_the_encoder_and_the_memory_s_projections_are_not_in_the_loop(read, monkeypatch):
    """The context has 29 steps, so an array of its features is `(3, 29, ...)`."""
    net = translator(read)
    body = body_of_the_loop(net, weights_of(net), np.ones((3, 29), int), monkeypatch)
    products = [each for each in operations_in(body) if each.primitive.name == "dot_general"]
    assert products and not any(each.outvars[0].aval.shape[:2] == (3, 29) for each in products)


def test_a_window_bounds_the_kv_cache(monkeypatch):
    net = ALONE["a window"]
    shapes = shapes_in(body_of_the_loop(net, weights_of(net, has_context=False), None, monkeypatch))
    assert (3, 2, 4, 4) in shapes and not any(16 + 64 in shape for shape in shapes)


def test_check_tests_a_bias_s_decode():
    x = jax.ShapeDtypeStruct((2, 5, WIDTH), "float32")
    shifted = UNSAID.replace(
        decode=lambda w, x, state, at: (between(w, at.positions + 1, at.key_positions), ())
    )
    assert not fn.check(BIAS, x).faults
    assert [fault.where for fault in fn.check(shifted, x).faults] == ["decode"]


def test_a_bias_that_cannot_take_one_step_is_refused():
    net = language(biased(UNSAID))
    with pytest.raises(fn.LayerError, match=r"layer body/0/1 \(lift\).*needs a decode"):
        fn.generate(net, weights_of(net, has_context=False), PROMPTS, steps=2)
    net = language(
        biased(UNSAID.replace(decode=lambda w, x, state, at: (between(w, *[at.positions] * 2), ())))
    )
    with pytest.raises(fn.LayerError, match=r"layer body/1/f/mix .*at\.key_positions"):
        fn.generate(net, weights_of(net, has_context=False), PROMPTS, steps=2)


BAD_CONTEXTS = {
    r"layer body/decoder/read \(attention\).*one batch size": SOURCES[:2],
    r"layer embedding \(embedding\): the id 99 is out of range": [[1], [99], [2]],
    r"with context=True, the input must be the pair": None,
    "the context must be arrays": "text",
}


@pytest.mark.parametrize("message", BAD_CONTEXTS)
def test_a_bad_context_is_refused(message):
    net = WITH_CONTEXT["attention"]
    with pytest.raises((fn.LayerError, TypeError), match=message):
        fn.generate(net, weights_of(net), PROMPTS, context=BAD_CONTEXTS[message], steps=STEPS)


def test_a_memory_that_is_made_of_the_steps_is_refused():
    def peeking(x, embed, read):
        return read(embed(x[1]), embed(x[0]) + embed(x[1]).sum(axis=1, keepdims=True))

    net = fn.wire(peeking, embed=fn.embedding(WORDS, WORDS + 1), read=fn.attention(2))
    with pytest.raises(fn.LayerError, match=r"layer read \(attention\).*does not come from context="):
        fn.generate(net, weights_of(net), PROMPTS, context=np.ones((3, 2), int), steps=2)


@pytest.mark.parametrize("recurrent", [fn.gru(WIDTH, carry=True), fn.recurrence(CELL, WIDTH, carry=True)])
def test_a_last_state_that_reaches_the_earlier_steps_is_refused(recurrent):
    net = seq2seq(recurrent, peeks=True)
    with pytest.raises(fn.LayerError, match="across the steps"):
        fn.generate(net, weights_of(net), PROMPTS, context=SOURCES, steps=2)


def test_a_context_that_is_joined_to_the_ids_is_refused():
    net = fn.wire(lambda x, body: body(np.concatenate(x, axis=1)), body=ALONE["a window"])
    with pytest.raises(fn.LayerError, match="cannot be joined to the ids"):
        fn.generate(net, weights_of(net), PROMPTS, context=np.ones((3, 2), int), steps=2)
