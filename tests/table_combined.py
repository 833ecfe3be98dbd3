"""The combinators' rows of the test table."""

import jax
import jax.numpy as jnp
import numpy as np

import funnet as fn
import oracles
from cases import Case, both, labels, normal, small


def block(width):
    """A layer with weights and randomness, and its definition."""
    plains = oracles.dense, oracles.tanh, oracles.dropout(0.25)
    return fn.dense(width) >> fn.tanh() >> fn.dropout(0.25), oracles.chain(dict(enumerate(plains)))


def normed(width):
    """A layer with state, and its definition."""
    return fn.batch_norm() >> fn.dense(width), oracles.chain({0: oracles.batch_norm(), 1: oracles.dense})


def twins(x, tower, head):
    left, right = x
    gap = tower(left) - tower(right)
    return head(gap * gap + 0.5 * left[:, :1]), gap.sum(axis=1)


def shifted(ids, embed, mix):
    first, second = mix((embed(ids[:, :-1]), embed(ids[:, 1:])))
    return first * second


def leaky_cell(x, inner, outer):
    row, (fast, slow) = x
    fast = 0.5 * inner(row) + 0.25 * outer(slow)
    return fast * slow, (fast, 0.5 * (slow + fast))


def wired(function, **parts):
    layers, plains = ({name: part[side] for name, part in parts.items()} for side in (0, 1))
    return fn.wire(function, **layers), oracles.wire(function, **plains)


def around(name, part, *args):
    return getattr(fn, name)(part[0], *args), getattr(oracles, name)(part[1], *args)


def of_two(name, first, second, *args):
    return getattr(fn, name)(first[0], second[0], *args), getattr(oracles, name)(first[1], second[1], *args)


def with_parameter(x, inner):
    return np.tanh(inner(x) * fn.graph.parameter("gain", np.ones(3)))


def attend(x, project):
    """Causal attention with two heads."""
    batch, time, _ = x.shape
    q, k, v = (part.reshape(batch, time, 2, -1).swapaxes(1, 2) for part in np.split(project(x), 3, axis=-1))
    scores = np.einsum("...qw,...kw->...qk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(time, dtype=bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = np.einsum("bhqk,bhkw->bhqw", powers / powers.sum(axis=-1, keepdims=True), v)
    return mixed.transpose(0, 2, 1, 3).reshape(batch, time, -1)


def attend_plainly(weights, x, mode):
    qkv, heads = oracles.dense(weights["project"], x, mode), []
    for head in 0, 2:
        q, k, v = (qkv[..., start + head : start + head + 2] for start in (0, 4, 8))
        hidden = np.triu(np.full((1, x.shape[1], x.shape[1]), -np.inf), 1)
        heads.append(jax.nn.softmax(q @ k.mT / 2**0.5 + hidden) @ v)
    return jnp.concatenate(heads, axis=-1)


def bilinear(x, inner):
    """Three operands, a diagonal, an axis that is broadcast, and an index that only one operand has."""
    h, form = inner(x), fn.graph.parameter("form", np.ones((3, 3, 2)))
    return np.einsum("bti,iio,bts->bo", h, form, x[:, :1])


def bilinear_plainly(weights, x, mode):
    diagonal = jnp.stack([weights["form"][i, i] for i in range(3)])
    return oracles.dense(weights["inner"], x, mode).sum(1) @ diagonal * x[:, 0].sum(1, keepdims=True)


def copies(x, inner):
    first, rest = np.split(inner(x), [1], axis=1)
    wide = np.broadcast_to(np.expand_dims(first.squeeze(1), -1), (x.shape[0], 6))
    return wide * np.pad(rest.repeat(2, axis=1), ((0, 0), (1, 1)), constant_values=2) + np.pad(
        np.repeat(rest, [1, 2], axis=1), ((0, 0), (2, 1)), "reflect"
    )


def copies_plainly(weights, x, mode):
    a, b, c = oracles.dense(weights["inner"], x, mode).T
    return jnp.stack([2 * a + c, a * b + c, a * b + b, a * c + c, a * c + c, 2 * a + c], axis=1)


def spreads(x, inner):
    """A variance ignores a plain shift. Without the factor, most of the bias's gradient would cancel."""
    h = inner(x) * x[..., 1:]
    return h.var(axis=1, ddof=1) * (x[:, 0, :1] > 0).astype("int32") + np.std(h, axis=(1, 2))[:, None]


def spreads_plainly(weights, x, mode):
    h = oracles.dense(weights["inner"], x, mode) * x[..., 1:]
    variance = ((h**2).sum(1) - h.sum(1) ** 2 / 4) / 3
    deviation = jnp.sqrt((h**2).mean((1, 2)) - h.mean((1, 2)) ** 2)
    return jnp.where(x[:, 0, :1] > 0, variance, 0) + deviation[:, None]


def with_side(given, own, other):
    x, (memory, _) = given
    return own(x) * other(memory)


def side_inputs(rng):
    return small(5, 3)(rng), (normal(5, 2)(rng), labels(3, 5)(rng))


def tied_pair(weights, x, mode):
    table = weights["embedding"]["table"]
    return (
        oracles.dense(weights["body"]["mix"], table[x[0]].sum(1, keepdims=True) * table[x[1]], mode) @ table.T
    )


def negated(cache):
    return jax.tree.map(lambda a: ~a if a.dtype == bool else -a, cache)


SIDE = wired(with_side, own=block(3), other=normed(3))
DENSE, TANH = (fn.dense(3), oracles.dense), (fn.tanh(), oracles.tanh)
EMBEDDING = fn.embedding(5, 3, float), oracles.embedding
RNN, GRU = ((getattr(fn, name)(2), oracles.recurrent(name, 2)) for name in ("rnn", "gru"))
PAIR = fn.parallel(DENSE[0], TANH[0]), oracles.parallel({0: DENSE[1], 1: TANH[1]})

NUMPY = {
    "wire, attention by einsum": Case(
        fn.wire(attend, project=fn.dense(12)), attend_plainly, small(3, 5, 4), 0.5
    ),
    "wire, einsum of three": Case(fn.wire(bilinear, inner=fn.dense(3)), bilinear_plainly, normal(5, 4, 2)),
    "wire, copies": Case(fn.wire(copies, inner=fn.dense(3)), copies_plainly, normal(5, 2)),
    "wire, variances and a cast": Case(fn.wire(spreads, inner=fn.dense(3)), spreads_plainly, normal(5, 4, 2)),
}

COMBINED = {
    **NUMPY,
    "residual": Case(*around("residual", block(3)), small(5, 3)),
    "residual of a pair": Case(*around("residual", PAIR), both(normal(2, 3), normal(2, 5))),
    "recompute": Case(fn.recompute(block(4)[0]), block(4)[1], small(5, 3)),
    "frozen": Case(*around("frozen", normed(4)), normal(5, 3)),
    "parallel": Case(
        fn.parallel(z=block(4)[0], a=fn.identity()),
        oracles.parallel({"z": block(4)[1], "a": oracles.of(lambda x: x)}),
        both(small(5, 3), labels(4, 5)),
    ),
    "branch": Case(
        fn.branch(block(4)[0], fn.tanh(), fn.dense(2)),
        oracles.branch({0: block(4)[1], 1: oracles.tanh, 2: oracles.dense}),
        small(5, 3),
    ),
    "repeat": Case(*around("repeat", around("residual", block(3)), 2), small(5, 3)),
    "repeat with state": Case(*around("repeat", normed(3), 2), normal(7, 3)),
    "repeat with a side input": Case(
        fn.repeat(SIDE[0], 3, side=True), oracles.repeat_with_side(SIDE[1], 3), side_inputs, 0.5
    ),
    "swap_cache": Case(
        fn.swap_cache(normed(4)[0], negated, negated, path="", exact=True), normed(4)[1], normal(5, 3)
    ),
    "tied, with a context": Case(
        fn.tied(
            EMBEDDING[0],
            fn.wire(lambda x, mix: mix(x[0].sum(1, keepdims=True) * x[1]), mix=DENSE[0]),
            context=True,
        ),
        tied_pair,
        both(labels(5, 2, 3), labels(5, 2, 4)),
    ),
    "reversible": Case(*of_two("reversible", block(3), TANH, 2), small(5, 6)),
    "recurrence": Case(
        *around("recurrence", wired(leaky_cell, inner=block(3), outer=DENSE), (3, 3), True),
        both(small(2, 3, 4), both(small(2, 3), small(2, 3))),
    ),
    "bidirectional": Case(*of_two("bidirectional", RNN, GRU), small(2, 3, 4)),
    "tied": Case(*of_two("tied", EMBEDDING, DENSE), labels(5, 2, 4)),
    "tied and frozen": Case(
        fn.tied(fn.frozen(EMBEDDING[0]), DENSE[0]),
        oracles.tied(oracles.frozen(oracles.embedding), oracles.dense, True),
        labels(5, 2, 4),
    ),
    "wire, a layer called twice": Case(
        *wired(twins, tower=block(4), head=DENSE), both(small(5, 3), small(5, 3))
    ),
    "wire on ids": Case(*wired(shifted, embed=EMBEDDING, mix=PAIR), labels(5, 2, 4)),
    "wire with a parameter": Case(
        fn.wire(with_parameter, inner=fn.dense(3)),
        lambda weights, x, mode: jnp.tanh(oracles.dense(weights["inner"], x, mode) * weights["gain"][None]),
        small(5, 2),
        gain=0.5,
    ),
}
