"""The combinators' rows of the test table."""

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


DENSE, TANH = (fn.dense(3), oracles.dense), (fn.tanh(), oracles.tanh)
EMBEDDING = fn.embedding(5, 3, float), oracles.embedding
RNN, GRU = ((getattr(fn, name)(2), oracles.recurrent(name, 2)) for name in ("rnn", "gru"))
PAIR = fn.parallel(DENSE[0], TANH[0]), oracles.parallel({0: DENSE[1], 1: TANH[1]})

COMBINED = {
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
