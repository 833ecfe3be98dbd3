"""`rnn`, `lstm` and `gru` on the kernels of `native/recurrent.cc`. Time is the first axis."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE
from funnet.core.types import Cache, Tree, Weights
from funnet.cpu import dense
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_rows, like_rows_of
from funnet.layers.through_time import Arrays, Cell, Terms, back_in_time, forward_in_time, steps_back
from funnet.padding.masks import Mask, where_real

# Each thread reads the whole hidden kernel at every step. If that is too large for the cache, it takes many
# sequences to repay the reading. With fewer, XLA is faster, since its threads share the kernel.
_CACHED_WEIGHTS = 2**19
_WEIGHTS_A_SEQUENCE = 2**15


@kernel
def time_loop(
    hidden_kernel: jax.Array,
    real: jax.Array,
    hidden_bias: jax.Array,
    a: jax.Array,
    first: Arrays,
    *,
    cell: Cell,
) -> tuple[Arrays, tuple[Arrays, Cache]]:
    """The last state, the state before each step, and each step's cache."""

    def step(state: Arrays, now: Tree) -> tuple[Arrays, Tree]:
        a, real = now
        new, cache = cell.step(a, state[0] @ hidden_kernel + hidden_bias[None], state)
        return where_real(real, new, state), (state, cache)

    return jax.lax.scan(step, first, (a, real))


@kernel
def time_loop_gradients(
    hidden_kernel: jax.Array, real: jax.Array, steps: Tree, dy: jax.Array, dlast: Arrays, *, cell: Cell
) -> tuple[Arrays, tuple[jax.Array, jax.Array | None]]:
    return steps_back(cell, hidden_kernel, real, steps, dy, dlast)


class _Cache(NamedTuple):
    x: jax.Array
    real: jax.Array
    states: Arrays
    steps: Cache


def _forward_in_time(cell: Cell, weights: Weights, x: jax.Array, first: Arrays, mask: Mask) -> Tree:
    if weights["hidden_kernel"].size > max(_CACHED_WEIGHTS, _WEIGHTS_A_SEQUENCE * x.shape[1]):
        return forward_in_time(cell, weights, x, first, mask)
    real = jnp.ones(x.shape[:2], bool) if mask is None else mask
    a, _ = dense.forward({"kernel": weights["input_kernel"], "bias": weights["bias"]}, x, INFERENCE)
    own_bias = weights["hidden_bias"] if cell.hidden_bias else jnp.zeros(0, x.dtype)
    hidden_bias = jnp.pad(own_bias, (a.shape[-1] - len(own_bias), 0))
    last, (states, steps) = time_loop(weights["hidden_kernel"], real, hidden_bias, a, first, cell=cell)
    return jnp.concatenate([states[0], last[0][None]])[1:], last, _Cache(x, real, states, steps)


def _back_in_time(cell: Cell, weights: Weights, cache: Cache, dy: jax.Array, dlast: Arrays) -> Tree:
    if not isinstance(cache, _Cache):
        return back_in_time(cell, weights, cache, dy, dlast)
    steps = cache.states, cache.steps
    dfirst, (da, db) = time_loop_gradients(weights["hidden_kernel"], cache.real, steps, dy, dlast, cell=cell)
    dx = like_rows_of(da, dense.dense_input_gradient(as_rows(da), weights["input_kernel"]))
    return dx, dfirst, Terms(cache.x, cache.states[0], da, da if db is None else db)


def _summed(terms: Terms) -> Weights:
    x, h, da, db = map(as_rows, terms)
    (dinput, dbias), (dhidden, db_sum) = (
        dense.dense_weight_gradients(x, da),
        dense.dense_weight_gradients(h, db),
    )
    grads = {"input_kernel": dinput, "hidden_kernel": dhidden, "bias": dbias}
    return grads | {"hidden_bias": db_sum[-h.shape[-1] :]}


def formula(bare: Layer) -> Layer:
    """A recurrent layer, whose own functions take the loops to run."""
    forward = partial(bare.forward, loop=_forward_in_time)  # type: ignore[call-arg]
    backward = partial(bare.backward, loop=_back_in_time, finish=_summed)  # type: ignore[call-arg]
    products = partial(bare.products, loop=_back_in_time)  # type: ignore[call-arg, arg-type, misc]
    return bare.replace(forward=forward, backward=backward, products=products)
