"""Recurrent layers. Each is one step, forward and back, which `through_time.py` runs along a sequence.

A step sees the state before it and two products, `a = x @ input_kernel + bias` and `b = h @ hidden_kernel`.
Going back, it gives their gradients, and `db=None` says that `db` equals `da`. The loop sends `db` on to
the old `h`, so `dstate` has only what reaches the old state directly, which may be zeros.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core import Layer, builtin, formula
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS
from funnet.layers.through_time import Arrays, Cell, StepGradients, recurrent_layer


@builtin
@formula(
    "y[t] = tanh(x[t] @ input_kernel + y[t - 1] @ hidden_kernel + bias)",
    "da[t] = (dy[t] + da[t + 1] @ hidden_kernel.T) * (1 - y[t]**2)  # From the last step back.; "
    "dx[t] = da[t] @ input_kernel.T; dinput_kernel += x[t].T @ da[t]; "
    "dhidden_kernel += y[t - 1].T @ da[t]; dbias += sum(da[t], axis=0)",
)
def rnn(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    hidden_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """A simple recurrent layer: `hₜ = tanh(xₜ @ input_kernel + hₜ₋₁ @ hidden_kernel + bias)`.

    It maps `(batch, time, in)` to the state `hₜ` of every step, `(batch, time, features)`. Its weights are
    `input_kernel (in, features)`, `hidden_kernel (features, features)` and `bias (features,)`.

    In the backward pass, the sum inside the tanh gets the gradient `da = dh × (1 − h²)`. The step before gets
    `da @ hidden_kernelᵀ`, which is added to its own `dy`.

    Args:
        features: The width of the state `h`, which starts at zero.
        carry: If true, the layer takes `(x, first state)` and returns `(y, last state)`, so that you can
            continue a sequence. The first state gets a gradient too. Pass `None` for a state of zeros.
        kernel_init: The initialiser of `input_kernel`.
        hidden_init: The initialiser of `hidden_kernel`.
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
@formula(
    "a = x[t] @ input_kernel + y[t - 1] @ hidden_kernel + bias; "
    "i, f, g, o = sigmoid(a_i), sigmoid(a_f), tanh(a_g), sigmoid(a_o); c[t] = f * c[t - 1] + i * g; "
    "y[t] = o * tanh(c[t])",
    "dh = dy[t] + da[t + 1] @ hidden_kernel.T  # From the last step back.; "
    "dc[t] = dh * o * (1 - tanh(c[t])**2) + dc[t + 1] * f[t + 1]; "
    "di, df, dg, do = dc[t] * g, dc[t] * c[t - 1], dc[t] * i, dh * tanh(c[t]); "
    "da[t] = di * i * (1 - i), df * f * (1 - f), dg * (1 - g**2), do * o * (1 - o); "
    "dx[t] = da[t] @ input_kernel.T  # The weights' gradients are as in rnn.",
)
def lstm(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    hidden_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """A long short-term memory (LSTM) layer. It is used like `rnn`, but its state is the pair `(h, c)`.

    The weights are those of `rnn`, with four times as many columns. They give the input gate `i`, the forget
    gate `f`, the candidate `g` and the output gate `o`, in that order:

        cₜ = σ(f) × cₜ₋₁ + σ(i) × tanh(g)        hₜ = σ(o) × tanh(cₜ)

    In the backward pass, `dh × σ(o) × (1 − tanh² c)` is added to `dc`. Each gate gets `dc` or `dh`, times the
    other factor of its product. The step before gets `dc × σ(f)`. No kernel multiplies the gradient on that
    route, which helps it to last over many steps.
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
@formula(
    "a, b = x[t] @ input_kernel + bias, y[t - 1] @ hidden_kernel; "
    "r, z = sigmoid(a_r + b_r), sigmoid(a_z + b_z); n = tanh(a_n + r * (b_n + hidden_bias)); "
    "y[t] = (1 - z) * n + z * y[t - 1]",
    "dh[t] = dy[t] + dh[t + 1] * z[t + 1] + db[t + 1] @ hidden_kernel.T; "
    "da_n = dh[t] * (1 - z) * (1 - n**2); da_r = db_r = da_n * (b_n + hidden_bias) * r * (1 - r); "
    "da_z = db_z = dh[t] * (y[t - 1] - n) * z * (1 - z); db_n = da_n * r; dx[t] = da @ input_kernel.T",
)
def gru(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    hidden_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """A gated recurrent unit (GRU) layer. It is used like `rnn`.

    The weights are those of `rnn`, with three times as many columns. They give the reset gate `r`, the update
    gate `z` and the candidate `n`, in that order. There is also a `hidden_bias (features,)` for `n`. With
    `a = x @ input_kernel + bias` and `b = hₜ₋₁ @ hidden_kernel`:

        r, z = σ(a + b)        n = tanh(aₙ + r × (bₙ + hidden_bias))        hₜ = (1 − z) × n + z × hₜ₋₁

    In the backward pass, `n` gets `dh × (1 − z)` and `z` gets `dh × (hₜ₋₁ − n)`. The step before gets
    `dh × z`, as well as the gradient that comes back through `b`.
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
