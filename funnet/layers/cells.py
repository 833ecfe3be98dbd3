"""One step of each recurrent layer, forward and back.

A step sees two products, `a = x @ input_kernel + bias` and `b = h @ hidden_kernel`, and the state
before it. Going back, it turns the gradient of the new state into those of `a` and `b`, and into
whatever reaches the old state by another way than `b`. A state is a tuple that starts with `h`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

Arrays = tuple[jax.Array, ...]


class Cell(NamedTuple):
    """The arithmetic of one kind of layer.

    Attributes:
        gates: How many blocks of `features` columns each kernel has.
        states: How many arrays the state has.
        step: `(a, b, state) -> (new state, kept)`.
        step_back: `(state, kept, dnew) -> ((da, db), dstate)`, with `(da,)` alone if `db` is the same.
        hidden_bias: Whether the last block of `b` has a bias of its own.
    """

    gates: int
    states: int
    step: Callable[[jax.Array, jax.Array, Arrays], tuple[Arrays, Arrays]]
    step_back: Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
    hidden_bias: bool = False


def _rnn(a: jax.Array, b: jax.Array, state: Arrays) -> tuple[Arrays, Arrays]:
    h = jnp.tanh(a + b)
    return (h,), (h,)


def _rnn_back(state: Arrays, kept: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    (h,), (dh,) = kept, dnew
    return (dh * (1 - h * h),), (jnp.zeros_like(dh),)


def _lstm(a: jax.Array, b: jax.Array, state: Arrays) -> tuple[Arrays, Arrays]:
    i, f, g, o = jnp.split(a + b, 4, axis=-1)
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    c = f * state[1] + i * g
    squashed = jnp.tanh(c)
    return (o * squashed, c), (i, f, g, o, squashed)


def _lstm_back(state: Arrays, kept: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    (i, f, g, o, squashed), (dh, dc) = kept, dnew
    dc = dc + dh * o * (1 - squashed * squashed)
    di, df, dg, do = dc * g, dc * state[1], dc * i, dh * squashed
    da = jnp.concatenate([di * i * (1 - i), df * f * (1 - f), dg * (1 - g * g), do * o * (1 - o)], axis=-1)
    return (da,), (jnp.zeros_like(dh), dc * f)


def _gru(a: jax.Array, b: jax.Array, state: Arrays) -> tuple[Arrays, Arrays]:
    (a_r, a_z, a_n), (b_r, b_z, b_n) = jnp.split(a, 3, axis=-1), jnp.split(b, 3, axis=-1)
    r, z = jax.nn.sigmoid(a_r + b_r), jax.nn.sigmoid(a_z + b_z)
    n = jnp.tanh(a_n + r * b_n)
    return ((1 - z) * n + z * state[0],), (r, z, n, b_n)


def _gru_back(state: Arrays, kept: Arrays, dnew: Arrays) -> tuple[Arrays, Arrays]:
    (r, z, n, b_n), (dh,) = kept, dnew
    da_n = dh * (1 - z) * (1 - n * n)
    da_r, da_z = da_n * b_n * r * (1 - r), dh * (state[0] - n) * z * (1 - z)
    da, db = (jnp.concatenate([da_r, da_z, last], axis=-1) for last in (da_n, da_n * r))
    return (da, db), (dh * z,)


RNN = Cell(1, 1, _rnn, _rnn_back)
LSTM = Cell(4, 2, _lstm, _lstm_back)
GRU = Cell(3, 1, _gru, _gru_back, hidden_bias=True)
