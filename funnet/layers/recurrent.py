"""Recurrent layers, and backpropagation through time.

The backward pass walks the steps last to first. The gradient of a step's `h` is its own `dy` plus
what the next step sent back. The cell turns that into the gradients `da` and `db` of its two products
(see `cells.py`), and `db @ hidden_kernelᵀ` goes on to the step before. Nothing else needs the loop:

    dx = da @ input_kernelᵀ      dinput_kernel = Σₜ xᵀ da      dhidden_kernel = Σₜ hₜ₋₁ᵀ db

are each one large product over all steps. The state is float32 or wider inside the loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core.arguments import require_flag, whole_number
from funnet.core.gradients import ShapeTree, as_gradient, in_dtypes_of
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key
from funnet.core.types import Cache, Tree, Weights
from funnet.kernels.precision import wide
from funnet.kernels.products import product, summed_outer, times_transposed
from funnet.layers.cells import GRU, LSTM, RNN, Arrays, Cell
from funnet.layers.shared import affine
from funnet.layers.shared.carrying import real_rows, sequence_and_state, starting_state, swap_time, where_real
from funnet.layers.shared.checks import require_weights
from funnet.layers.shared.masks import SEQUENCE, Mask, float_values_of, padded, unpadded, unpadded_gradient


def rnn(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    hidden_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """`hₜ = tanh(xₜ @ input_kernel + hₜ₋₁ @ hidden_kernel + bias)`, from `(batch, time, in)` to every `hₜ`.

    Weights: `input_kernel (in, features)`, `hidden_kernel (features, features)` and `bias`. With
    `carry`, the layer maps `(x, h)` to `(y, h)`, and the first `h` has a gradient. `None` is zeros.

    Going back, the sum inside the tanh gets `da = dh × (1 − h²)`, and the step before gets
    `da @ hidden_kernelᵀ`, which is added to its own `dy`.
    """
    return _recurrent("rnn", RNN, features, carry, kernel_init, hidden_init, bias_init)


def lstm(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    hidden_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """As `rnn`, with the state `(h, c)` and four gates, whose columns are in the order `i f g o`.

        cₜ = σ(f) × cₜ₋₁ + σ(i) × tanh(g)        hₜ = σ(o) × tanh(cₜ)

    Going back, `dc` gains `dh × σ(o) × (1 − tanh² c)`, each gate gets `dc` or `dh` times its partner
    in the product, and the step before gets `dc × σ(f)`: a way back that no kernel shrinks.
    """
    return _recurrent("lstm", LSTM, features, carry, kernel_init, hidden_init, bias_init)


def gru(
    features: int,
    carry: bool = False,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    hidden_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """As `rnn`, with three gates in the order `r z n`, and a `hidden_bias (features,)` for `n`.

    With `a = x @ input_kernel + bias` and `b = hₜ₋₁ @ hidden_kernel`:

        r, z = σ(a + b)        n = tanh(aₙ + r × (bₙ + hidden_bias))        hₜ = (1 − z) × n + z × hₜ₋₁

    Going back, `n` gets `dh × (1 − z)`, `z` gets `dh × (hₜ₋₁ − n)`, and the step before `dh × z`.
    """
    return _recurrent("gru", GRU, features, carry, kernel_init, hidden_init, bias_init)


def _recurrent(
    name: str,
    cell: Cell,
    features: int,
    carry: bool,
    kernel_init: Initializer,
    hidden_init: Initializer,
    bias_init: Initializer,
) -> Layer:
    features = whole_number(features, f"{name}'s features")
    require_flag(carry, f"{name}'s carry")
    affine.require_options(name, kernel_init=kernel_init, hidden_init=hidden_init, bias_init=bias_init)
    width = cell.gates * features

    def shapes(x: Any) -> dict[str, tuple[int, ...]]:
        kernels = {"input_kernel": (x.shape[-1], width), "hidden_kernel": (features, width)}
        return {**kernels, "bias": (width,), **({"hidden_bias": (features,)} if cell.hidden_bias else {})}

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        x = float_values_of(sequence_and_state(x, carry)[0], SEQUENCE)
        ways = kernel_init, hidden_init, bias_init, bias_init
        drawn = zip(shapes(x).items(), ways, jax.random.split(key, 4), strict=False)
        return {at: affine.draw(way, key, shape, x.dtype) for (at, shape), way, key in drawn}

    def enter(weights: Weights, x: Tree) -> tuple[jax.Array, Mask, Arrays]:
        x, state = sequence_and_state(x, carry)
        x, mask = unpadded(x, SEQUENCE)
        require_weights(weights, shapes(x), x)
        zeros = (jnp.zeros((len(x), features), wide(x.dtype)),) * cell.states
        first = starting_state(state, zeros if cell.states > 1 else zeros[0])
        return swap_time(x), mask, tuple(jax.tree.leaves(first))

    def leave(hs: jax.Array, last: Arrays, mask: Mask) -> Tree:
        y, last = padded(swap_time(hs), mask), tuple(part.astype(hs.dtype) for part in last)
        return (y, last if cell.states > 1 else last[0]) if carry else y

    def advance(
        weights: Weights, a: jax.Array, b: jax.Array, state: Arrays, real: Mask
    ) -> tuple[Arrays, Arrays]:
        """One step, from the two products without their biases."""
        if cell.hidden_bias:
            b += jnp.pad(jnp.asarray(weights["hidden_bias"], b.dtype), (width - features, 0))[None]
        new, kept = cell.step(affine.add_bias(a, weights), b, state)
        return where_real(real, new, state), kept

    def plain(weights: Weights, x: Tree, mode: Mode) -> Tree:
        x, mask, first = enter(weights, x)

        def step(state: Arrays, now: Tree) -> tuple[Arrays, jax.Array]:
            a, b = (
                product(now[0], weights["input_kernel"], x.dtype),
                product(state[0], weights["hidden_kernel"], x.dtype),
            )
            new, _ = advance(weights, a, b, state, now[1])
            return new, new[0].astype(x.dtype)

        last, hs = jax.lax.scan(step, first, (x, swap_time(mask)))
        return leave(hs, last, mask)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        steps, mask, first = enter(weights, x)
        dtype = steps.dtype
        turned = weights["hidden_kernel"].astype(dtype).T

        def step(state: Arrays, now: Tree) -> tuple[Arrays, Tree]:
            new, kept = advance(
                weights, now[0], times_transposed(state[0].astype(dtype), turned), state, now[1]
            )
            return new, (state, kept)

        each = product(steps, weights["input_kernel"], dtype), swap_time(mask)
        last, (states, kept) = jax.lax.scan(step, first, each)
        y = leave(jnp.concatenate([states[0], last[0][None]])[1:].astype(dtype), last, mask)
        return y, (steps, mask, states, kept, ShapeTree.of(x), ShapeTree.of(y))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        steps, mask, states, kept, x, y = cache
        dtype, (dy, dlast) = steps.dtype, sequence_and_state(as_gradient(dy, y.tree), carry)
        zeros = tuple(jnp.zeros(state.shape[1:], state.dtype) for state in states)

        def step_back(dnew: Arrays, now: Tree) -> tuple[Arrays, Arrays]:
            state, kept, dy, real = now
            dnew = (dnew[0] + dy, *dnew[1:])
            dproducts, (dh, *others) = cell.step_back(state, kept, dnew)
            dh += times_transposed(dproducts[-1].astype(dtype), weights["hidden_kernel"].astype(dtype))
            return where_real(real, (dh, *others), dnew), real_rows(real, dproducts)

        dlast = starting_state(tuple(jax.tree.leaves(dlast)) or None, zeros)
        each = states, kept, *swap_time((unpadded_gradient(dy, mask), mask))
        dfirst, dproducts = jax.lax.scan(step_back, dlast, each, reverse=True)
        da, db = dproducts[0], dproducts[-1]
        grads = {
            "input_kernel": summed_outer(steps, da.astype(dtype)),
            "hidden_kernel": summed_outer(states[0].astype(dtype), db.astype(dtype)),
            "bias": da.sum((0, 1)),
            **({"hidden_bias": db[..., -features:].sum((0, 1))} if cell.hidden_bias else {}),
        }
        dx = swap_time(product(da, weights["input_kernel"].T, dtype))
        return x.gradient([dx, *dfirst]), in_dtypes_of(weights, grads)

    return Layer(init, forward, backward, name=name, plain=plain)
