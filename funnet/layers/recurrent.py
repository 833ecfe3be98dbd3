"""Recurrent layers. Each is one step, forward and back, which `through_time.py` runs along a sequence.

A step sees the state before it and two products, `a = x @ input_kernel + bias` and `b = h @ hidden_kernel`.
Going back, it gives their gradients, and `db=None` says that `db` equals `da`. The loop sends `db` on to
the old `h`, so `dstate` has only what reaches the old state directly, which may be zeros.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core.builtin import builtin
from funnet.core.layer import Layer
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS
from funnet.layers.through_time import Arrays, Cell, StepGradients, recurrent_layer


@builtin
def rnn(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    hidden_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """`hₜ = tanh(xₜ @ input_kernel + hₜ₋₁ @ hidden_kernel + bias)`, from `(batch, time, in)` to every `hₜ`.

    Weights: `input_kernel (in, features)`, `hidden_kernel (features, features)` and `bias`. With
    `carry`, the layer maps `(x, h)` to `(y, h)`, and the first `h` has a gradient. `None` is zeros.

    Going back, the sum inside the tanh gets `da = dh × (1 − h²)`, and the step before gets
    `da @ hidden_kernelᵀ`, which is added to its own `dy`.
    """
    cell = Cell(_rnn_step, _rnn_step_back, gates=1)
    return recurrent_layer("rnn", cell, features, carry, kernel_init, hidden_init, bias_init)


def _rnn_step(a: jax.Array, b: jax.Array, state: Arrays) -> tuple[Arrays, jax.Array]:
    h = jnp.tanh(a + b)
    return (h,), h


def _rnn_step_back(state: Arrays, h: jax.Array, dnew: Arrays) -> StepGradients:
    [dh] = dnew
    return StepGradients(da=dh * (1 - h * h), db=None, dstate=(jnp.zeros_like(dh),))


class _LstmCache(NamedTuple):
    """The four gates after their activations, and `tanh(c)`."""

    i: jax.Array
    f: jax.Array
    g: jax.Array
    o: jax.Array
    tanh_c: jax.Array


@builtin
def lstm(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    hidden_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """As `rnn`, with the state `(h, c)` and four gates, whose columns are in the order `i f g o`.

        cₜ = σ(f) × cₜ₋₁ + σ(i) × tanh(g)        hₜ = σ(o) × tanh(cₜ)

    Going back, `dc` gains `dh × σ(o) × (1 − tanh² c)`, each gate gets `dc` or `dh` times its partner
    in the product, and the step before gets `dc × σ(f)`: a way back that no kernel shrinks.
    """
    cell = Cell(_lstm_step, _lstm_step_back, gates=4, states=2)
    return recurrent_layer("lstm", cell, features, carry, kernel_init, hidden_init, bias_init)


def _lstm_step(a: jax.Array, b: jax.Array, state: Arrays) -> tuple[Arrays, _LstmCache]:
    i, f, g, o = jnp.split(a + b, 4, axis=-1)
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    c = f * state[1] + i * g
    tanh_c = jnp.tanh(c)
    return (o * tanh_c, c), _LstmCache(i, f, g, o, tanh_c)


def _lstm_step_back(state: Arrays, cache: _LstmCache, dnew: Arrays) -> StepGradients:
    (i, f, g, o, tanh_c), (dh, dc) = cache, dnew
    dc = dc + dh * o * (1 - tanh_c * tanh_c)
    di, df, dg, do = dc * g, dc * state[1], dc * i, dh * tanh_c
    da = jnp.concatenate([di * i * (1 - i), df * f * (1 - f), dg * (1 - g * g), do * o * (1 - o)], axis=-1)
    return StepGradients(da, db=None, dstate=(jnp.zeros_like(dh), dc * f))


class _GruCache(NamedTuple):
    """The three gates after their activations, and the block of `b` that `r` multiplied."""

    r: jax.Array
    z: jax.Array
    n: jax.Array
    b_n: jax.Array


@builtin
def gru(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    hidden_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """As `rnn`, with three gates in the order `r z n`, and a `hidden_bias (features,)` for `n`.

    With `a = x @ input_kernel + bias` and `b = hₜ₋₁ @ hidden_kernel`:

        r, z = σ(a + b)        n = tanh(aₙ + r × (bₙ + hidden_bias))        hₜ = (1 − z) × n + z × hₜ₋₁

    Going back, `n` gets `dh × (1 − z)`, `z` gets `dh × (hₜ₋₁ − n)`, and the step before `dh × z`.
    """
    cell = Cell(_gru_step, _gru_step_back, gates=3, hidden_bias=True)
    return recurrent_layer("gru", cell, features, carry, kernel_init, hidden_init, bias_init)


def _gru_step(a: jax.Array, b: jax.Array, state: Arrays) -> tuple[Arrays, _GruCache]:
    (a_r, a_z, a_n), (b_r, b_z, b_n) = jnp.split(a, 3, axis=-1), jnp.split(b, 3, axis=-1)
    r, z = jax.nn.sigmoid(a_r + b_r), jax.nn.sigmoid(a_z + b_z)
    n = jnp.tanh(a_n + r * b_n)
    return ((1 - z) * n + z * state[0],), _GruCache(r, z, n, b_n)


def _gru_step_back(state: Arrays, cache: _GruCache, dnew: Arrays) -> StepGradients:
    (r, z, n, b_n), [dh] = cache, dnew
    da_n = dh * (1 - z) * (1 - n * n)
    da_r, da_z = da_n * b_n * r * (1 - r), dh * (state[0] - n) * z * (1 - z)
    da = jnp.concatenate([da_r, da_z, da_n], axis=-1)
    db = jnp.concatenate([da_r, da_z, da_n * r], axis=-1)
    return StepGradients(da, db, dstate=(dh * z,))
