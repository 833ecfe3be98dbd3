"""The rows of the test table for `Padded`. Each oracle runs every sequence alone, and never sees padding."""

import jax
import jax.numpy as jnp
import numpy as np

import funnet as fn
import oracles
from cases import EVERY_OPTION, QUARTIC, Case, both, ignoring, labels, normal, small, tied, unit
from table_combined import DENSE, GRU, RNN, TANH, around, of_two, wired

# Padding after, before and among the steps; none; and nothing else.
MASK = np.array([[c == "x" for c in row] for row in ("xxx..", "..xxx", "x.x.x", "xxxxx", ".....")])
MEMORY = np.array([[c == "x" for c in row] for row in ("xx..", ".x.x", "....", "xxxx", "x...")])


def padded(draw, *step, mask=MASK, classes=None):
    """Sequences with NaN, or an id out of range, on their padding."""
    values = labels(classes, *mask.shape) if classes else draw(*mask.shape, *step)
    real = mask.reshape(mask.shape + (1,) * len(step))
    return lambda rng: fn.Padded(np.where(real, values(rng), -7 if classes else np.nan), mask)


def gathered(rows, mask, like):
    """Sequences put where `mask` is true, and zeros elsewhere."""
    values = jnp.zeros((*mask.shape, *like.shape[2:]), like.dtype)
    for at, row in rows.items():
        values = values.at[at, np.flatnonzero(mask[at])].set(row[0])
    return fn.Padded(values, jnp.asarray(mask))


def alone(oracle, mask=MASK):
    def plain(weights, x, mode):
        like = jax.eval_shape(lambda values: oracle(weights, values, mode), x.values)
        rows = {
            at: oracle(weights, x.values[at, real][None], mode) for at, real in enumerate(mask) if real.any()
        }
        if like.ndim == 2:
            return jnp.concatenate([rows.get(at, jnp.zeros_like(like)[:1]) for at in range(len(mask))])
        lengths = np.array([[rows[at].shape[1] if at in rows else 0] for at in range(len(mask))])
        return gathered(
            rows, mask if like.shape[1] == mask.shape[1] else np.arange(like.shape[1]) < lengths, like
        )

    return plain


def each(layer, oracle, draw=small, features=4):
    return Case(layer, alone(oracle), padded(draw, features))


def same(name, *args, draw=normal):
    return each(getattr(fn, name)(*args), getattr(oracles, name)(*args), draw)


def batch_norm(weights, x, mode):
    y = oracles.batch_norm()(weights, x.values[MASK], mode)
    return fn.Padded(jnp.zeros(x.values.shape).at[MASK].set(y), x.mask)


def across(weights, x, mode):
    pairs = {at: (x[0].values[at, MASK[at]][None], x[1].values[at, MEMORY[at]][None]) for at in (0, 1, 3)}
    rows = {at: oracles.attention(2, True)(weights, pair, mode) for at, pair in pairs.items()}
    return gathered(rows, MASK, x[0].values)


def biased(weights, x, mode):
    """The bias has entries for the padding too. Each sequence takes those of its real steps."""
    (q, k, v, bias), rows = x, {}
    for at in 0, 1, 3:
        own = (
            each.values[at, real][None] for each, real in ((q, MASK[at]), (k, MEMORY[at]), (v, MEMORY[at]))
        )
        own_bias = bias[:, MASK[at]][:, :, MEMORY[at]]
        rows[at] = oracles.dot_product_attention(window=2)((), (*own, own_bias), mode)
    return gathered(rows, MASK, q.values)


def four_inputs(rng):
    keys = padded(normal, 1, 3, mask=MEMORY)
    return padded(normal, 2, 3)(rng), keys(rng), keys(rng), rng.normal(size=(2, 5, 4))


def with_a_token(weights, x, mode):
    rows = {at: oracles.class_token(weights, x.values[at, real][None], mode) for at, real in enumerate(MASK)}
    return gathered(rows, np.pad(MASK, ((0, 0), (1, 0)), constant_values=True), x.values)


def carried(oracle):
    def plain(weights, x, mode):
        x, first = x
        rows, states = {}, []
        for at, real in enumerate(MASK):
            state = jax.tree.map(lambda leaf, at=at: leaf[at][None], first)
            if real.any():
                rows[at], state = oracle(weights, (x.values[at, real][None], state), mode)
            states.append(state)
        return gathered(rows, MASK, rows[0]), jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *states)

    return plain


def loss(name, prediction, target):
    return real_steps(getattr(fn, name)(), getattr(oracles, name), prediction, target)


def real_steps(layer, oracle, prediction, target):
    def plain(weights, x, mode):
        y, t = (side.values if isinstance(side, fn.Padded) else side for side in x)
        steps = oracle(weights, (y[MASK], t[MASK]), mode)
        return jnp.zeros(len(MASK)).at[np.nonzero(MASK)[0]].add(steps)

    return Case(layer, plain, both(prediction, target))


def gated(x, read, mix):
    h = x + read(x)
    return mix(h[..., :2] * h[:, :, 2:] / (1 + (h * h).mean(axis=-1, keepdims=True)))


def rejoined(x, there, back, again):
    return again(x[..., :2] - back(there(x)))


def simple_cell(x, inner, outer):
    h = 0.5 * (inner(x[0]) + outer(x[1]))
    return h, h


ATTENTION = fn.attention(2, causal=True), oracles.attention(2, True)
CONV = fn.conv1d(2, 3, padding="same"), oracles.conv1d(2, 3, padding="same")
SHRINK, GROW = (
    (fn.conv1d(2, 2, 1, padding), oracles.conv1d(2, 2, 1, padding)) for padding in ((0, 0), (1, 1))
)
MOVING = SHRINK[0] >> GROW[0], oracles.chain({0: SHRINK[1], 1: GROW[1]})
LAST = fn.gru(2) >> fn.last_step(), oracles.chain({0: GRU[1], 1: oracles.last_step})
CELL = around("recurrence", wired(simple_cell, inner=DENSE, outer=TANH), 3, True)
STEPWISE = (
    fn.dense(4) >> fn.sigmoid() >> fn.softmax(),
    oracles.chain({0: oracles.dense, 1: oracles.sigmoid, 2: oracles.softmax}),
)
MERGED = (
    fn.branch(fn.residual(fn.dense(4)), fn.tanh()) >> fn.concat(),
    oracles.chain(
        {0: oracles.branch({0: oracles.residual(oracles.dense), 1: oracles.tanh}), 1: oracles.concat}
    ),
)

PADDED = {
    f"padded {name}": case
    for name, case in {
        "stepwise layers": each(*STEPWISE),
        "merges": each(*MERGED),
        "merges of steps that moved": each(
            *wired(rejoined, there=SHRINK, back=GROW, again=around("residual", MOVING))
        ),
        "reversible of steps that moved": each(*of_two("reversible", MOVING, TANH, 1)),
        "embedding": Case(fn.embedding(4, 3, float), alone(oracles.embedding), padded(labels, classes=4)),
        "positions": each(fn.position_embedding(5), oracles.position_embedding),
        "layer_norm": same("layer_norm"),
        "group_norm": same("group_norm", 2),
        "batch_norm": Case(fn.batch_norm(), batch_norm, padded(normal, 4)),
        "conv, same": same("conv1d", 3, 2, 1, "same", 3),
        "conv, strided": same("conv1d", 3, 3, 2, (0, 1)),
        "max pool": same("max_pool1d", 2, 2, (1, 0), draw=tied),
        "average": same("avg_pool1d", 3, 1, "same"),
        "upsampling": same("upsample1d", 2, "linear"),
        "global average": each(fn.global_avg_pool(), oracles.global_avg_pool),
        "global maximum": each(fn.global_max_pool(), oracles.global_max_pool, tied),
        "lstm": Case(
            fn.lstm(2, carry=True),
            carried(oracles.recurrent("lstm", 2, True)),
            both(padded(small, 3), both(small(5, 2), small(5, 2))),
        ),
        "recurrence": Case(CELL[0], carried(CELL[1]), both(padded(small, 2), small(5, 3))),
        "bidirectional": each(*of_two("bidirectional", CONV, RNN))._replace(gain=0.5),
        "bidirectional, last steps": each(*of_two("bidirectional", LAST, LAST)),
        "attention": same("attention", 2, draw=small),
        "attention, rotary": each(
            fn.attention(2, True, kv_heads=1, rotary=10.0),
            oracles.attention(2, True, kv_heads=1, rotary=10.0),
        ),
        # Beside large biases, small inputs make keys so alike that their gradients cancel in float32.
        "attention across": Case(
            ATTENTION[0], across, both(padded(normal, 4), padded(normal, 3, mask=MEMORY)), gain=0.25
        ),
        "dot product": Case(fn.dot_product_attention(window=2), biased, four_inputs),
        "first_step": each(fn.first_step(), oracles.first_step),
        "class_token": Case(fn.class_token(), with_a_token, padded(normal, 3)),
        "reversible": each(*of_two("reversible", CONV, TANH, 2)),
        "wire": each(*wired(gated, read=ATTENTION, mix=DENSE)),
        "softmax loss": loss("softmax_cross_entropy", padded(normal, 3), padded(labels, classes=3)),
        "sigmoid loss, target alone": loss("sigmoid_cross_entropy", normal(5, 5, 1), padded(unit)),
        "squares, prediction alone": loss("sum_of_squares", padded(normal, 3), normal(5, 5, 3)),
        "softmax loss, every option": real_steps(
            *EVERY_OPTION, padded(normal, 3), ignoring(-100, labels(3, 5, 5))
        ),
        "absolute error": loss("absolute_error", padded(normal, 1), padded(normal)),
        "huber": real_steps(fn.huber(0.7), oracles.huber(0.7), normal(5, 5, 3), padded(normal, 3)),
        "own loss": real_steps(*QUARTIC, padded(normal, 1), padded(normal)),
    }.items()
}
