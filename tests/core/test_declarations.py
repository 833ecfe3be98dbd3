"""What a layer states of itself: how features use it, how `check` tests it, and what happens without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funnet as fn
from funnet.transforms.per_example.separable import _require_apart
from support import KEY, arguments, assert_same, by_autodiff, by_hand, scale, skip, stack
from table import CASES, SHARED_BIAS

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
MASK = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
TRAINING = fn.training(KEY)


def own(function, **fields):
    """A layer whose gain is applied after `function`."""
    lifted = fn.lift(lambda w, x, mode: function(x) * w[None, None], lambda key, x: jnp.ones(x.shape[-1]))
    return fn.Layer(*lifted, name="own", **fields)


def test_a_combinator_is_no_more_independent_than_its_parts():
    ends = fn.dense(2), fn.lstm(2), fn.lift(jnp.sin), fn.lift(jnp.sin, independent="steps")
    assert [fn.residual(fn.relu() >> end).independent for end in ends] == ["steps", "examples", None, "steps"]
    assert skip(fn.relu()).independent is None
    assert skip(fn.gru(2)).replace(independent="steps").independent == "examples"
    edited = fn.lstm(2).replace(backward=fn.lstm(2).backward)
    assert edited.independent is None and edited.decode and not edited.replace(forward=edited.forward).decode
    with pytest.raises(ValueError, match="independent must be one of"):
        fn.lift(jnp.sin, independent=True)


def test_independent_steps_take_padding_that_is_outside_their_domain(float64):
    def normalised(x):
        return x / x.std(axis=-1, keepdims=True)

    layer, x = own(normalised, independent="steps"), np.where(MASK[..., None], np.float64(X), np.nan)[::2]
    weights, mask, dy = jnp.arange(4.0), MASK[::2], np.float64(X[::2] ** 2)
    y, dx, grads = by_hand(layer, TRAINING)(weights, fn.Padded(x, mask), fn.Padded(dy, None))
    alone = by_autodiff(lambda w, x, mode: normalised(x) * w[None], TRAINING)(weights, x[mask], dy[mask])
    assert_same((y.values[mask], dx.values[mask], grads), alone)
    assert not y.values[~mask].any() and not dx.values[~mask].any()


@pytest.mark.slow
def test_a_stepwise_combinator_hands_the_mask_to_its_parts(float64):
    x = fn.Padded(np.float64(X), MASK)
    mine, built_in = skip(fn.gru(4)).replace(independent="steps"), fn.residual(fn.gru(4))
    given = arguments(built_in, lambda rng: x)
    assert_same(*(jax.jit(by_hand(layer, TRAINING))(*given) for layer in (mine, built_in)))
    with pytest.raises(fn.LayerError, match=r"its parts must keep the axes \(3, 5\).*takes_padded=True"):
        skip(fn.last_step()).replace(independent="steps")((), x)
    with pytest.raises(fn.LayerError, match=r"must keep the axes \(3, 5\)"):
        fn.lift(lambda x: x.sum(axis=1), independent="steps")((), x)


def test_a_combinator_that_routes_may_have_weights_of_its_own(float64):
    def gated(part):
        def forward(weights, x, mode):
            y, cache = part.forward(weights["part"], x, mode)
            return weights["gain"] * y, {"part": cache, "y": y}

        def backward(weights, cache, dy):
            dx, grads = part.backward(weights["part"], cache["part"], weights["gain"] * dy)
            return dx, {"part": grads, "gain": jnp.vdot(dy, cache["y"])}

        def init(key, x):
            return {"part": part.init(key, x), "gain": jnp.ones((), x.dtype)}

        fields = dict(parts={"part": part}, independent="steps", routing="once")
        return fn.Layer(init, forward, backward, rebuild=lambda parts: gated(**parts), **fields)

    def loss(weights, x):
        return jnp.sum((weights["gain"] * (x @ weights["part"]["kernel"])) ** 2) / 2

    net = gated(fn.dense(2, bias=False))
    weights, x, dy = arguments(net, lambda rng: np.float64(X))
    each = jax.vmap(jax.grad(loss), (None, 0))(weights, x)
    found = jax.jit(fn.statistics(net, fn.sum_of_squares()))(weights, x, 0 * dy, TRAINING)
    assert_same(found.squares, jax.tree.map(lambda grads: (grads**2).mean(0), each))


def test_a_stepwise_combinator_never_guesses_which_mask_a_part_needs():
    def crossing(part):
        def forward(weights, x, mode):
            y, cache = part.forward(weights, x, mode)
            return x[0] + y, cache

        fields = dict(parts={"": part}, rebuild=lambda parts: crossing(parts[""]), independent="steps")
        return fn.Layer(part.init, forward, part.backward, **fields)

    layer, x = crossing(fn.attention(2)), fn.Padded(X, MASK)
    for memory in X, fn.Padded(X, MASK[::-1]):
        with pytest.raises(fn.LayerError, match="takes_padded=True"):
            layer(layer.init(KEY, (x, memory)), (x, memory))


def test_mistakes_about_padding_and_steps_are_named():
    with pytest.raises(fn.LayerError, match=r'layer 1 \(scale\): .*independent="steps"'):
        (fn.dense(2) >> scale()).init(KEY, fn.Padded(X, MASK))
    with pytest.raises(ValueError, match="has a decode, so its steps are not independent"):
        own(jnp.sin, independent="steps", decode=running_sum)
    growing = own(jnp.sin, decode=lambda w, x, old, at: (x, x if old is None else jnp.hstack([old, x])))
    net = fn.embedding(11, 4) >> growing
    with pytest.raises(fn.LayerError, match=r"layer 1 \(own\): .*fn.Appended"):
        fn.generate(net, net.init(KEY, MASK.astype(int)), [[1]], steps=2)


def test_a_new_backward_of_independent_steps_gets_plain_arrays_too():
    bare = fn.Layer(lambda key, x: (), lambda w, x, mode: (x**2, x), print, independent="steps")
    layer = bare.replace(backward=lambda w, x, dy: (2 * x * dy, ()), independent="steps")
    _, dx, _ = by_hand(layer, TRAINING)((), fn.Padded(X, MASK), fn.Padded(X, None))
    assert_same(dx.values, np.where(MASK[..., None], 2 * X * X, 0), 1e-6)


def running_sum(weights, x, total, at):
    y = jnp.where(at.mask[..., None], x, 0).cumsum(axis=1) + (0 if total is None else total)
    return y * weights[None, None], y[:, -1:]


def careless_sum(weights, x, total, at):
    return running_sum(weights, x, total, fn.Cursor(abs(at.positions)))


def mean_of_the_earlier(weights, x, earlier, at):
    """It keeps every step, as attention does."""
    x = jnp.where(at.mask[..., None], x, 0)
    total = x.cumsum(axis=1) + (0 if earlier is None else earlier.values.sum(axis=1, keepdims=True))
    return total / jnp.maximum(at.positions + 1, 1)[..., None] * weights[None, None], fn.Appended(x)


def cumulative(x):
    return x.cumsum(axis=1)


def mean_so_far(x):
    return cumulative(x) / jnp.arange(1, x.shape[1] + 1)[None, :, None]


def each_gain(weights, cache, dy):
    return own(jnp.sin).backward(weights, cache, dy)[0], dy.sum(axis=1)


def twice(layer):
    chain = layer >> layer
    return fn.Layer(
        layer.init,
        lambda w, x, mode: chain.forward((w, w), x, mode),
        lambda w, cache, dy: (chain.backward((w, w), cache, dy)[0], ()),
        parts={"": layer},
        rebuild=lambda parts: twice(parts[""]),
        routing="once",
    )


def plus_running_sum(layer):
    def forward(weights, x, mode):
        y, cache = layer.forward(weights, x, mode)
        return y + cumulative(x), cache

    def backward(weights, cache, dy):
        dx, grads = layer.backward(weights, cache, dy)
        return dx + jax.lax.cumsum(dy, axis=1, reverse=True), grads

    fields = dict(parts={"": layer}, rebuild=lambda parts: plus_running_sum(parts[""]), independent="steps")
    return fn.Layer(layer.init, forward, backward, **fields)


def squashing_weights(layer):
    lifted = fn.lift(lambda w, x, mode: layer(jax.tree.map(jnp.tanh, w), x, mode), layer.init)
    return fn.Layer(*lifted, parts={"": layer}, rebuild=lambda p: squashing_weights(p[""]), routing="once")


SHIFT = fn.lift(lambda w, x, mode: x + w * jnp.roll(x, 1, axis=1), lambda key, x: jnp.zeros(()))
FALSE = {
    "of one step depend": SHIFT.replace(independent="steps"),
    "give other outputs": plus_running_sum(fn.gru(4)),
    "on its own weights": squashing_weights(fn.dense(4)),
    "one example depend": own(lambda x: x - x.mean(axis=0, keepdims=True), independent="examples"),
    "one step depend": own(cumulative, independent="steps"),
    "last step gives another": own(lambda x: x / x.shape[1], independent="steps"),
    "last example gives another": own(
        lambda x: x + jnp.arange(len(x))[:, None, None], independent="examples"
    ),
    "other outputs than forward": own(cumulative, decode=careless_sum),
    "it fails with ValueError": own(cumulative, decode=lambda w, x, state, at: (x, int("a"))),
    "must return the pair": own(cumulative, decode=lambda w, x, state, at: x),
    "grads disagrees": own(jnp.sin, products=each_gain),
    'routing="once"': twice(fn.tanh()),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", FALSE)
def test_check_finds_a_false_declaration_and_blames_no_other_layer(cause):
    [fault] = fn.check(fn.connect(first=fn.tanh(), culprit=FALSE[cause]), X).faults
    assert (fault.path, fault.kind) == ("culprit", "declaration") and cause in fault.cause


@pytest.mark.slow
def test_check_finds_a_formula_that_counts_the_padding():
    def decay(weights, x, mode, mask=None):
        return lifted.forward(weights, x, mode)

    lifted = fn.lift(lambda x: x + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1])
    bare, x = fn.Layer(lifted.init, decay, lifted.backward, independent="examples"), fn.Padded(X, MASK)
    [fault] = fn.check(fn.guarded(bare, padding=fn.validation.with_mask), x).faults
    assert fault.where == "takes_padded"
    assert fn.check(fn.guarded(bare, padding=fn.validation.from_the_first_step), x).ok


def by_expert(x):
    """No analysis can follow the sort, which is undone at the end."""
    rows = x.reshape(-1, x.shape[-1])
    order = jnp.argsort(rows.argmax(axis=-1))
    return jnp.zeros_like(rows).at[order].set(jnp.sin(3 * rows[order])).reshape(x.shape)


def own_entry(x):
    rows = x.reshape(-1, x.shape[-1])
    return x * rows[jnp.arange(len(rows)), rows.argmax(axis=-1)].reshape(*x.shape[:2], 1)


def scanning(layer):
    """`support.stack`, which must decode for itself since it calls its part in a scan."""

    def decode(weights, x, states, at):
        return jax.lax.scan(
            lambda x, each: fn.Part(layer).decode(each[0], x, each[1], at), x, (weights, states)
        )

    return fn.Layer(*stack(layer, 2), parts={"": layer}, rebuild=lambda p: scanning(p[""]), decode=decode)


TRUE = {
    "a running sum": own(cumulative, decode=running_sum, independent="examples"),
    "an appended state": fn.repeat(own(mean_so_far, decode=mean_of_the_earlier), 2),
    "experts": skip(fn.lift(by_expert, independent="steps")),
    "an index that counts": own(own_entry),
    "a scanning combinator": scanning(fn.residual(fn.attention(2, causal=True))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUE)
def test_a_true_declaration_passes_and_generates_what_rerunning_does(name):
    assert fn.check(TRUE[name], X).ok
    net, prompts = fn.embedding(11, 4) >> TRUE[name] >> fn.dense(11), [[3, 1, 4], [5]]
    weights, _, _ = arguments(net, lambda rng: np.zeros((1, 2), int))
    for prompt, row in zip(prompts, fn.generate(net, weights, prompts, steps=5).tolist(), strict=True):
        assert jax.jit(net)(weights, np.array([prompt + row[:-1]]))[0, -5:].argmax(-1).tolist() == row


def test_an_unsure_analysis_refuses_and_names_the_declaration():
    net = fn.embedding(11, 4) >> fn.lift(by_expert) >> fn.dense(11)
    weights, ids = jax.eval_shape(net.init, KEY, MASK.astype(int)), MASK.astype(int)
    with pytest.raises(fn.LayerError, match=r'layer 1 \(lift\): .*independent="steps"'):
        jax.eval_shape(lambda weights: fn.generate(net, weights, ids, steps=2), weights)
    with pytest.raises(fn.LayerError, match=r'layer 1 \(lift\): .*independent="examples"'):
        jax.eval_shape(fn.statistics(net, fn.softmax_cross_entropy()), weights, ids, ids, TRAINING)


def examined(layer, x):
    loss = fn.lift(lambda pair: sum(a.reshape(len(a), -1).sum(1) for a in jax.tree.leaves(pair[0])) * 1.0)
    run, weights = fn.statistics(layer, loss), jax.eval_shape(layer.init, KEY, x)
    return jax.eval_shape(run, weights, x, jax.tree.leaves(x)[0], TRAINING).norms.shape


def labels(x):
    return (x[:, 0, 0] > 0).astype(int)


APART = {
    "arange": lambda x: x[jnp.arange(len(x)), labels(x)],
    "NumPy's arange": lambda x: x[np.arange(len(x)), 1, labels(x)],
    "a scatter": lambda x: x.at[jnp.arange(len(x)), labels(x)].add(x[:, 0]),
    "a constant": lambda x: x + np.zeros(x.shape, "float32"),
    "noise": lambda x: (
        x * jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(jax.random.split(KEY, len(x)))
    ),
    "a scan": lambda x: jax.lax.scan(lambda h, row: (jnp.tanh(h + row), None), x[:, 0], x.swapaxes(0, 1))[0],
}
MIXED = {
    "rarely": lambda x: x + jax.nn.relu(x - 1e6).sum(axis=0, keepdims=True),
    "in small batches": lambda x: x - x.mean(axis=0, keepdims=True) if len(x) < 5 else x,
    "a shifted index": lambda x: x[jnp.arange(len(x)) - 1, labels(x)],
    "an index in the wrong place": lambda x: x[labels(x), jnp.arange(len(x)) % 5],
    "swapped indices": lambda x: x[labels(x), jnp.arange(len(x))],
    "a constant matrix": lambda x: np.tri(len(x), dtype="float32") @ x[:, 0],
    "a shuffle": lambda x: x + x[jax.random.permutation(KEY, len(x))],
    "a loop's end": lambda x: (
        x * jax.lax.while_loop(lambda n: n < jax.lax.stop_gradient(x).max(), jnp.exp, 0.0)
    ),
}


@pytest.mark.parametrize("name", APART)
def test_usual_code_needs_no_declaration(name):
    assert examined(fn.lift(APART[name]), X) == (3,)


@pytest.mark.parametrize("name", MIXED)
def test_mixing_is_refused_whatever_the_values(name):
    with pytest.raises(fn.LayerError, match="no gradient of its own"):
        examined(fn.connect(fn.lift(MIXED[name])), X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        at
        for at, case in CASES.items()
        if case.layer.independent and "revers" not in at and at not in SHARED_BIAS
    ],
)
def test_the_analysis_bears_out_what_a_built_in_states(name):
    """It meets one that a user's layer calls. `reversible` does look at the whole batch, to measure drift."""
    layer, _, draw, _ = CASES[name]
    x = jax.tree.map(jnp.asarray, draw(np.random.default_rng(0)))
    _require_apart(fn.Layer(*layer), jax.eval_shape(layer.init, KEY, x), x, True)
