"""Formulas for any array library: `xp` is NumPy for graph nodes, and `jax.numpy` for the oracle."""

import jax
import jax.numpy as jnp
import numpy as np

from funnet import graph

V, M, T = (3,), (2, 3), (2, 3, 4)


def relu(xp):
    return graph.relu if xp is np else jax.nn.relu


def sigmoid(xp):
    return graph.sigmoid if xp is np else jax.nn.sigmoid


def unpacked(xp, x):
    a, b = x
    return a * b


def in_place(xp, a, b):
    total = a
    total += b
    total *= a
    return total


def einsum(subscripts, *shapes):
    return lambda xp, *operands: xp.einsum(subscripts, *operands), *shapes


def joined(pieces):
    """Each piece with a factor of its own, so that a cut in the wrong place shows."""
    return sum((at + 1) * (piece**2).sum() for at, piece in enumerate(pieces))


# Each is the formula and its arguments' shapes. Values are from 0.5 to 2.5. These run on plain NumPy too.
ARRAY_FORMULAS = {
    **{
        f"einsum {subscripts} of {shapes}": einsum(subscripts, *shapes)
        for subscripts, *shapes in [
            ("ij, jk -> ki", M, (3, 4)),
            ("kj,jB", M, (3, 4)),
            ("...ij,...j", (2, 1, 2, 3), (4, 3)),
            ("i...k,k...->...i", T, (4, 2, 1)),
            ("ij->...j", M),
            ("bi,ioj,bj->bo", M, (3, 2, 4), (2, 4)),
            ("ijk,l->j", T, (2,)),
            ("ii", (3, 3)),
            ("iji,ik->ki", (3, 2, 3), (3, 2)),
            ("iii,j->ij", (2, 2, 2), V),
            ("ij,ij->i", (2, 1), M),
            ("ij,ij->j", (1, 3), (2, 1)),
            ("ii,i->i", (1, 1), V),
            (",i", (), V),
        ]
    },
    "einsum of one node twice": (
        lambda xp, a: xp.einsum("ij,kj,k->ik", a, a, np.arange(2.0), optimize=True),
        M,
    ),
    "swapaxes": (lambda xp, a: xp.swapaxes(a, 0, -1) * a.swapaxes(1, 1).swapaxes(2, 0), T),
    "transpose, as a method": (
        lambda xp, a: a.transpose(2, 0, 1) * a.transpose((-1, 0, 1)) + a.transpose().transpose([0, 2, 1]),
        T,
    ),
    "expand_dims": (lambda xp, a: xp.expand_dims(a, 1) * xp.expand_dims(a, (0, -2)), M),
    "squeeze": (lambda xp, a: xp.squeeze(a, 0) * a.squeeze() + a.squeeze((0, -1)), (1, 3, 1)),
    "split equally": (lambda xp, a: joined(xp.split(a, 2, -1) + xp.split(a, 3, 1) + xp.split(a, 1)), T),
    "split at indices": (lambda xp, a: joined(xp.split(a, [1, 3, 4], axis=2) + xp.split(a, (2, 2), -2)), T),
    "broadcast_to": (lambda xp, a, b: xp.broadcast_to(a, T) * xp.broadcast_to(b, 4), (3, 1), ()),
    "repeat": (lambda xp, a: xp.repeat(a, 2, axis=0).repeat(3, -1), M),
    "repeat of all entries": (lambda xp, a: a.repeat(2), M),
    "repeat by counts": (lambda xp, a: xp.repeat(a, np.array([2, 0, 3]), 1), M),
    "pad": (lambda xp, a: xp.pad(a, 1) * xp.pad(a, ((0, 2), (2, 0)), constant_values=1.5), M),
    **{
        f"pad, {mode}": (lambda xp, a, mode=mode: xp.pad(a, ((1, 0), (2, 7)), mode), M)
        for mode in ["edge", "reflect", "symmetric", "wrap"]
    },
    "var": (lambda xp, a: xp.var(a) * a.var((0, 2), ddof=1, keepdims=True), T),
    "std": (lambda xp, a: xp.std(a, -1, ddof=1) * a.std(), T),
    "astype": (lambda xp, a: xp.astype(a, np.float64) * a.astype(int) * (a - 1).astype(int).astype(bool), T),
}
FORMULAS = {
    **ARRAY_FORMULAS,
    "add": (lambda xp, a, b: a + b, (2, 1), V),
    "subtract": (lambda xp, a, b: a - b, V, (2, 1, 1)),
    "multiply": (lambda xp, a, b: a * b, (), M),
    "divide": (lambda xp, a, b: a / b, M, (1, 3)),
    "power": (lambda xp, a, b: a**b, (2, 1), V),
    "remainder": (lambda xp, a, b: 5 * a % b + a // b, V, ()),
    "numbers on the left": (lambda xp, a: (2 + a) * (2 - a) * (2 * a) * (2 / a) * 2**a * (7 % a), V),
    "arrays on the left": (
        lambda xp, a: np.arange(3.0) ** 2 * a + np.ones((2, 3)) @ a @ np.ones(2) - jnp.ones(3) / a,
        V,
    ),
    "NumPy scalar on the left": (lambda xp, a: np.float64(2) ** a + (np.float64(1.5) < a) * a, V),
    "in place": (in_place, V, V),
    "signs": (lambda xp, a: -a * +a * abs(a - 1.5), V),
    **{
        name: (lambda xp, a, name=name: getattr(xp, name)(a), M)
        for name in [
            "exp",
            "exp2",
            "log",
            "log1p",
            "log2",
            "tanh",
            "sqrt",
            "sin",
            "cos",
            "square",
            "negative",
            "floor",
            "ceil",
            "sign",
        ]
    },
    **{
        name: (lambda xp, a, b, name=name: getattr(xp, name)(a, b), (2, 1), V)
        for name in ["maximum", "minimum", "logaddexp", "less", "greater_equal", "not_equal"]
    },
    "relu": (lambda xp, a: relu(xp)(a - 1.5), M),
    "sigmoid": (lambda xp, a: sigmoid(xp)(a), M),
    "where": (lambda xp, a, b: xp.where((a > 1) & ~(b >= 2) | (a == b), a * b, b), M, V),
    "clip": (lambda xp, a: xp.clip(a, 1, 2), M),
    "sum": (lambda xp, a: xp.sum(a) + a.sum(-1) + xp.sum(a, axis=(0, 2), keepdims=True)[..., 0], T),
    "mean": (lambda xp, a: xp.mean(a, 1) * a.mean() + a.mean((1, 0), keepdims=True)[0], T),
    "max": (lambda xp, a: xp.max(a, (2, 0)) * a.min() + a.max(-1, keepdims=True)[..., 0], T),
    "matrix by matrix": (lambda xp, a, b: a @ b, M, (3, 4)),
    "vector by matrices": (lambda xp, a, b: xp.matmul(a, b), V, T),
    "matrices by vector": (lambda xp, a, b: a @ b, T, (4,)),
    "vector by vector": (lambda xp, a, b: xp.dot(a, b) * xp.dot(2, a), V, V),
    "broadcast matrices": (lambda xp, a, b: a @ b, (3, 1, 2, 3), T),
    "slices": (lambda xp, a: a[1, ::-2, None, 1:] * a[..., -1].sum(), T),
    "repeated indices": (lambda xp, a: a[np.array([2, 0, 2, 2])], V),
    "mask": (lambda xp, a: a[:, np.array([True, False, True])], M),
    "unpack": (unpacked, M),
    "reshape": (lambda xp, a: xp.reshape(a, (4, -1)) * a.reshape(4, 6) + xp.ravel(a)[:6], T),
    "transpose": (lambda xp, a: xp.transpose(a, (1, -1, 0)) * a.T[0, :, 0][:, None, None], T),
    "concatenate": (lambda xp, a, b: xp.concatenate([a, np.ones((2, 2)), b, a], axis=-1), M, (2, 1)),
    "stack": (lambda xp, a, b: xp.stack([a, b, a * b], axis=1), (2,), (2,)),
}

UNARY = [
    lambda xp, a: xp.tanh(a),
    lambda xp, a: xp.sin(a),
    lambda xp, a: xp.exp(xp.cos(a)),
    lambda xp, a: xp.log(1 + a * a),
    lambda xp, a: xp.sqrt(2 + abs(a + 0.3)),
    lambda xp, a: relu(xp)(a + 0.1),
    lambda xp, a: -(sigmoid(xp)(a) ** 3),
    lambda xp, a: xp.mean(a),
    lambda xp, a: xp.sum(a, -1, keepdims=True) if a.ndim else a,
    lambda xp, a: a[-1] if a.ndim else a,
]
BINARY = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b / 2,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / (2 + xp.cos(b)),
    lambda xp, a, b: (2 + xp.sin(a)) ** xp.tanh(b),
    lambda xp, a, b: xp.maximum(a, b + 0.01),
    lambda xp, a, b: xp.tanh((a * np.ones((3, 3))) @ (b * np.ones(3))),
]


def random_formula(seed):
    """A formula of two outputs whose steps share nodes freely, and its arguments."""
    rng = np.random.default_rng(seed)
    args = [rng.normal(size=[(), (3,), (3, 1), (3, 3)][rng.integers(4)]) for _ in range(rng.integers(1, 4))]
    steps = []
    for count in range(len(args), len(args) + rng.integers(4, 11)):
        table = BINARY if rng.random() < 0.6 else UNARY
        steps.append(
            (
                table[rng.integers(len(table))],
                rng.integers(max(0, count - 4), count, 2 if table is BINARY else 1),
            )
        )

    def formula(xp, *values):
        values = list(values)
        for step, operands in steps:
            values.append(step(xp, *(values[at] for at in operands)))
        return xp.sum(values[-1]) + xp.sum(values[-3]), values[-2]

    return formula, args
