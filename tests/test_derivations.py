"""The derivations that have no code on their page, run by that page's `holds`: also on ties and zeros."""

import re

import jax
import numpy as np
import pytest
from scipy.special import expit as sigmoid

import funnet as fn
from support import KEY, ROOT

PAGE = (ROOT / "docs" / "derivations.md").read_text("utf-8")
NAMES = {}
exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], NAMES)
holds, rows, steps, images = (NAMES[name] for name in ("holds", "rows", "steps", "images"))
TRAINING = fn.training(KEY)
pytestmark = pytest.mark.slow


def test_a_max_pool_that_gives_every_maximum_the_whole_gradient_does_not_hold():
    def grown(a):
        return a.repeat(2, 1).repeat(2, 2)

    with pytest.raises(AssertionError):
        holds(fn.max_pool2d(2), images, lambda w, x, y, dy: (grown(dy) * np.isclose(x, grown(y)), ()))


def approximate_gelu(w, x, y, dy):
    root = np.sqrt(2 / np.pi)
    t = np.tanh(root * (x + 0.044715 * x**3))
    return dy * ((1 + t) / 2 + x * (1 - t**2) / 2 * root * (1 + 3 * 0.044715 * x**2)), ()


def norm(groups, centred=True):
    def rule(w, x, y, dy):
        def mean(a):
            return a.reshape(len(a), groups, -1).mean(-1).repeat(a.shape[1] // groups, 1)

        c = x - centred * mean(x)
        s = np.sqrt(mean(c**2) + 1e-5)
        z, dz = c / s, dy * w["scale"]
        grads = {"scale": (dy * z).sum(0), "bias": dy.sum(0)}
        return (dz - centred * mean(dz) - z * mean(dz * z)) / s, {name: grads[name] for name in w}

    return rule


def first_maximum(w, x, y, dy):
    return (np.arange(x.shape[1])[:, None] == x.argmax(1)[:, None]) * dy[:, None], ()


def one_step(t):
    return lambda w, x, y, dy: ((np.arange(x.shape[1]) == t)[:, None] * dy[:, None], ())


def lstm(w, x, h, dy):
    before = np.concatenate([0 * h[:, :1], h[:, :-1]], 1)
    i, f, g, o = np.split(x @ w["input_kernel"] + before @ w["hidden_kernel"] + w["bias"], 4, -1)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    c = [0]
    for t in range(x.shape[1]):
        c.append(f[:, t] * c[-1] + i[:, t] * g[:, t])
    da, sent, dc_sent = np.zeros((*h.shape[:2], 4 * h.shape[2])), 0, 0
    for t in reversed(range(x.shape[1])):
        dh, it, ft, gt, ot = dy[:, t] + sent, i[:, t], f[:, t], g[:, t], o[:, t]
        dc = dh * ot * (1 - np.tanh(c[t + 1]) ** 2) + dc_sent
        gates = dc * gt * it * (1 - it), dc * c[t] * ft * (1 - ft), dc * it * (1 - gt**2)
        da[:, t] = np.concatenate([*gates, dh * np.tanh(c[t + 1]) * ot * (1 - ot)], -1)
        sent, dc_sent = da[:, t] @ w["hidden_kernel"].T, dc * ft
    return da @ w["input_kernel"].T, kernels(x, before, da, da)


def gru(w, x, h, dy):
    before = np.concatenate([0 * h[:, :1], h[:, :-1]], 1)
    a, b = x @ w["input_kernel"] + w["bias"], before @ w["hidden_kernel"]
    da, db, sent = np.zeros_like(a), np.zeros_like(a), 0
    for t in reversed(range(x.shape[1])):
        (a_r, a_z, a_n), (b_r, b_z, b_n) = np.split(a[:, t], 3, -1), np.split(b[:, t], 3, -1)
        dh, b_n, r, z = dy[:, t] + sent, b_n + w["hidden_bias"], sigmoid(a_r + b_r), sigmoid(a_z + b_z)
        n = np.tanh(a_n + r * b_n)
        da_n = dh * (1 - z) * (1 - n**2)
        both = da_n * b_n * r * (1 - r), dh * (before[:, t] - n) * z * (1 - z)
        da[:, t], db[:, t] = np.concatenate([*both, da_n], -1), np.concatenate([*both, da_n * r], -1)
        sent = dh * z + db[:, t] @ w["hidden_kernel"].T
    hidden_bias = np.split(db.sum((0, 1)), 3)[2]
    return da @ w["input_kernel"].T, kernels(x, before, da, db) | {"hidden_bias": hidden_bias}


def kernels(x, before, da, db):
    dinput, dhidden = np.einsum("nti,nto->io", x, da), np.einsum("nti,nto->io", before, db)
    return {"input_kernel": dinput, "hidden_kernel": dhidden, "bias": da.sum((0, 1))}


def of_error(derivative):
    def rule(w, x, y, dy):
        dprediction = dy[:, None] * derivative(x[0] - x[1])
        return (dprediction, -dprediction), ()

    return rule


def of_label(derivative):
    return lambda w, x, y, dy: ((dy[:, None] * derivative(x[0], np.eye(6)[x[1]]), None), ())


def categorical(w, x, y, dy):
    p, t = x[0], np.eye(6)[x[1]]
    return (dy[:, None] * np.where(p > 0, -t / np.maximum(p, 1e-30), 0), None), ()


def tied(w, x, y, dy):
    table = w["embedding"]["table"]
    dh = (dy @ table) * (table[x] > 0)
    return None, w | {"embedding": {"table": dy.T @ np.maximum(table[x], 0) + np.eye(6)[x].T @ dh}}


def reversible(w, x, y, dy):
    (a, b), (da, db) = np.split(y, 2, 1), np.split(dy, 2, 1)
    b, da = b - np.maximum(a, 0), da + db * (a > 0)
    return np.concatenate([da, db + da * (b > 1e-6)], 1), w


def running_sum(x):
    return x[0] + x[1], x[0] + x[1]


MASK = np.asarray(fn.dropout(0.25)((), np.ones((4, 6)), TRAINING)) > 0
PAIR, LABELS = (rows, rows[::-1]), np.array([0, 5, 2, 2])
YES_OR_NO = np.eye(6, dtype=int)[LABELS]
RELU = fn.relu()
RULES = {
    "identity": (fn.identity(), rows, lambda w, x, y, dy: (dy, ())),
    "stop_gradient": (fn.stop_gradient(), rows, lambda w, x, y, dy: (0 * dy, ())),
    "approximate gelu": (fn.gelu(), rows, approximate_gelu),
    "dropout": (fn.dropout(0.25), rows, lambda w, x, y, dy: (dy * MASK / 0.75, ()), TRAINING),
    "flatten": (fn.flatten(), steps, lambda w, x, y, dy: (dy.reshape(x.shape), ())),
    "concat": (fn.concat(), PAIR, lambda w, x, y, dy: ((dy[:, :6], dy[:, 6:]), ())),
    "add": (fn.add(), PAIR, lambda w, x, y, dy: ((dy, dy), ())),
    "first_step": (fn.first_step(), steps, one_step(0)),
    "last_step": (fn.last_step(), steps, one_step(4)),
    "embedding": (fn.embedding(6, 3), LABELS, lambda w, x, y, dy: (None, {"table": np.eye(6)[x].T @ dy})),
    "position_embedding": (fn.position_embedding(5), steps, lambda w, x, y, dy: (dy, {"table": dy.sum(0)})),
    "class_token": (fn.class_token(), steps, lambda w, x, y, dy: (dy[:, 1:], {"token": dy[:, :1].sum(0)})),
    "upsample1d": (fn.upsample1d(2), steps, lambda w, x, y, dy: (dy[:, ::2] + dy[:, 1::2], ())),
    "global_avg_pool": (fn.global_avg_pool(), steps, lambda w, x, y, dy: (dy[:, None].repeat(5, 1) / 5, ())),
    "global_max_pool": (fn.global_max_pool(), steps, first_maximum),
    "max_pool1d": (fn.max_pool1d(5), steps, lambda w, x, y, dy: first_maximum(w, x, y, dy[:, 0])),
    "rms_norm": (fn.rms_norm(), rows, norm(1, centred=False)),
    "group_norm": (fn.group_norm(2), rows, norm(2)),
    "lstm": (fn.lstm(3), steps, lstm),
    "gru": (fn.gru(3), steps, gru),
    "sum_of_squares": (fn.sum_of_squares(), PAIR, of_error(lambda e: e)),
    "absolute_error": (fn.absolute_error(), PAIR, of_error(np.sign)),
    "huber": (fn.huber(1), PAIR, of_error(lambda e: e.clip(-1, 1))),
    "softmax_cross_entropy": (
        fn.softmax_cross_entropy(),
        (rows, LABELS),
        of_label(lambda z, t: np.exp(z) / np.exp(z).sum(1, keepdims=True) - t),
    ),
    "sigmoid_cross_entropy": (
        fn.sigmoid_cross_entropy(),
        (rows, YES_OR_NO),
        lambda w, x, y, dy: ((dy[:, None] * (sigmoid(x[0]) - x[1]), None), ()),
    ),
    "residual": (fn.residual(RELU), rows, lambda w, x, y, dy: (dy + dy * (x > 0), ())),
    "recompute": (fn.recompute(RELU), rows, lambda w, x, y, dy: (dy * (x > 0), ())),
    "branch": (
        fn.branch(RELU, fn.identity()) >> fn.add(),
        rows,
        lambda w, x, y, dy: (dy * (x > 0) + dy, (((), ()), ())),
    ),
    "wire": (
        fn.wire(lambda x: x * x + abs(x)),
        rows,
        lambda w, x, y, dy: (dy * (2 * x + np.sign(x)), w),
    ),
    "categorical_cross_entropy": (fn.categorical_cross_entropy(), (sigmoid(rows), LABELS), categorical),
    "repeat": (fn.repeat(fn.residual(RELU), 2), rows, lambda w, x, y, dy: (dy * np.where(x > 0, 4, 1), w)),
    "parallel": (
        fn.parallel(RELU, fn.identity()) >> fn.add(),
        PAIR,
        lambda w, x, y, dy: ((dy * (x[0] > 0), dy), w),
    ),
    "bidirectional": (
        fn.bidirectional(fn.first_step()),
        steps,
        lambda w, x, y, dy: (one_step(0)(w, x, y, dy[:, :6])[0] + one_step(4)(w, x, y, dy[:, 6:])[0], w),
    ),
    "recurrence": (
        fn.recurrence(fn.wire(running_sum), 6),
        steps,
        lambda w, x, y, dy: (dy[:, ::-1].cumsum(1)[:, ::-1], w),
    ),
    "tied": (fn.tied(fn.embedding(6, 3), RELU), LABELS, tied),
    "reversible": (fn.reversible(RELU, RELU, 1), rows, reversible),
    "compress": (fn.compress(RELU), images, lambda w, x, y, dy: (dy * (x > 0), ()), TRAINING),
    "einsum": (
        fn.wire(lambda x: np.einsum("ij,kj->ik", *x)),
        PAIR,
        lambda w, x, y, dy: ((np.einsum("ik,kj->ij", dy, x[1]), np.einsum("ij,ik->kj", x[0], dy)), w),
    ),
    "var": (
        fn.wire(lambda x: x.var(1)),
        rows,
        lambda w, x, y, dy: (dy[:, None] * 2 * (x - x.mean(1, keepdims=True)) / 6, w),
    ),
    "frozen": (
        fn.frozen(fn.dense(3)),
        rows,
        lambda w, x, y, dy: (dy @ w["kernel"].T, jax.tree.map(np.zeros_like, w)),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_derivation_holds(name):
    with jax.numpy_rank_promotion("allow"):
        holds(*RULES[name])
