"""Backpropagation through time: the one loop that `rnn`, `lstm` and `gru` share.

The backward pass walks the steps last to first. The gradient of a step's `h` is its own `dy` plus
what the next step sent back. The cell turns that into the gradients `da` and `db` of its two products,
and `db @ hidden_kernelᵀ` goes on to the step before. Nothing else needs the loop:

    dx = da @ input_kernelᵀ      dinput_kernel = Σₜ xᵀ da      dhidden_kernel = Σₜ hₜ₋₁ᵀ db

are each one large product over all steps. Products are in the input's dtype, and the state is float32
or wider.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core import Cache, Cursor, Layer, LayerError, Mode, Tree, Weights
from funnet.layers.initializers import draw_each, require_options
from funnet.ops.dense import affine, product, times_transposed, weight_gradients
from funnet.ops.native import kernel, runs_on_kernels
from funnet.ops.products import Each, Outer
from funnet.utils.arguments import require_flag, whole_number
from funnet.utils.gradients import wide
from funnet.utils.jit import scan
from funnet.utils.padded import Mask, masked, where_real
from funnet.validation.guarded import Shapes, cast_floats, guarded
from funnet.validation.inputs import floats, sequence_and_state, starting_state
from funnet.validation.padding import with_mask

Arrays = tuple[jax.Array, ...]


class Cell(NamedTuple):
    """One step of a recurrent layer, forward and back.

    The native loops are traced once for each cell, and JAX keeps those traces. So `step` and `step_back` are
    functions of a module, which all the layers of one kind share.

    Attributes:
        step: `(a, b, state) -> (new state, cache)`. A state is a tuple that starts with `h`.
        step_back: `(state, cache, dnew) -> StepGradients`.
        gates: How many blocks of `features` columns each kernel has.
        states: How many arrays the state has.
        hidden_bias: Whether the last block of `b` has a bias of its own.
    """

    step: Callable[[jax.Array, jax.Array, Arrays], tuple[Arrays, Cache]]
    step_back: Callable[[Arrays, Cache, Arrays], "StepGradients"]
    gates: int
    states: int = 1
    hidden_bias: bool = False

    @property
    def kernel_settings(self) -> dict[str, int]:
        return {"gates": self.gates}


class StepGradients(NamedTuple):
    """The gradients of `a`, of `b` unless it is the same, and of the old state by ways other than `b`."""

    da: jax.Array
    db: jax.Array | None
    dstate: Arrays


class Terms(NamedTuple):
    """What went into the two products at every step, and the gradients of what came out."""

    x: jax.Array
    h: jax.Array
    da: jax.Array
    db: jax.Array


class _LoopCache(NamedTuple):
    """Time is the first axis of each. `states` has the state before each step."""

    x: jax.Array
    mask: Mask
    states: Arrays
    steps: Cache


def _forward_in_time(cell: Cell, weights: Weights, x: jax.Array, first: Arrays, mask: Mask) -> Tree:
    """Every `h`, the last state and the cache."""
    a = affine(x, weights["input_kernel"].astype(x.dtype), weights["bias"].astype(wide(x.dtype)))
    real = jnp.ones(x.shape[:2], bool) if mask is None and runs_on_kernels(x) else mask
    hidden = weights["hidden_kernel"].astype(x.dtype)
    last, (states, steps) = _steps(hidden, real, _hidden_bias(weights, a), a, first, cell=cell)
    return jnp.concatenate([states[0], last[0][None]])[1:], last, _LoopCache(x, real, states, steps)


def _back_in_time(cell: Cell, weights: Weights, cache: _LoopCache, dy: jax.Array, dlast: Arrays) -> Tree:
    """The gradients of `x` and of the first state, and the terms of the weights' gradients."""
    dtype, steps = cache.x.dtype, (cache.states, cache.steps)
    hidden = weights["hidden_kernel"].astype(dtype)
    dfirst, (da, db) = _steps_back(hidden, cache.mask, steps, dy, dlast, cell=cell)
    dx = times_transposed(da.astype(dtype), weights["input_kernel"].astype(dtype))
    return dx, dfirst, Terms(cache.x, cache.states[0].astype(dtype), da, da if db is None else db)


def _loop_gains(hidden_kernel: jax.Array, mask: Mask, *others: Tree, cell: Cell) -> bool:
    """Each of the kernel's threads reads the whole `hidden_kernel` at every step.

    If that is too large for the cache, it takes many sequences to repay the reading. With fewer, XLA is
    faster, since its threads share the work.
    """
    return mask is not None and hidden_kernel.size <= max(2**19, 2**15 * mask.shape[1])


@kernel("time_loop", gains=_loop_gains)
def _steps(
    hidden_kernel: jax.Array, mask: Mask, bias: jax.Array, a: jax.Array, first: Arrays, *, cell: Cell
) -> Tree:
    """The last state, and each step's first state and cache. A step of padding leaves the state as it is."""
    transposed = hidden_kernel.T

    def step(state: Arrays, now: Tree) -> tuple[Arrays, Tree]:
        a, real = now
        b = times_transposed(state[0].astype(transposed.dtype), transposed) + bias
        new, cache = cell.step(a, b, state)
        return where_real(real, new, state), (state, cache)

    return scan(step, first, (a, mask))


@kernel("time_loop_gradients", gains=_loop_gains)
def _steps_back(
    hidden_kernel: jax.Array, mask: Mask, steps: Tree, dy: jax.Array, dlast: Arrays, *, cell: Cell
) -> Tree:
    """The gradients of the first state, of `a`, and of `b` unless it is the same."""

    def step_back(dnew: Arrays, now: Tree) -> tuple[Arrays, Tree]:
        (state, cache), dy, real = now
        dnew = (dnew[0] + dy, *dnew[1:])
        da, db, (dh, *others) = cell.step_back(state, cache, dnew)
        dh += times_transposed((da if db is None else db).astype(hidden_kernel.dtype), hidden_kernel)
        return where_real(real, (dh, *others), dnew), (masked(da, real), masked(db, real))

    return scan(step_back, dlast, (steps, dy, mask), reverse=True)


def _summed(terms: Terms) -> Weights:
    """The gradients of the weights."""
    x, h, da, db = terms
    (dinput, dbias), (dhidden, db_sum) = weight_gradients(x, da), weight_gradients(h, db)
    grads = {"input_kernel": dinput, "hidden_kernel": dhidden, "bias": dbias}
    return grads | {"hidden_bias": db_sum[-h.shape[-1] :]}


def _by_example(terms: Terms) -> Tree:
    """`_summed`, with the sums over the examples left undone."""
    x, h, da, db = swap_time(terms)
    return {
        "input_kernel": Outer.of(x, da.astype(x.dtype)),
        "hidden_kernel": Outer.of(h, db.astype(x.dtype)),
        "bias": Each.summing(da),
        "hidden_bias": Each.summing(db[..., -h.shape[-1] :]),
    }


def _plainly_in_time(cell: Cell, weights: Weights, x: jax.Array, first: Arrays, mask: Mask) -> Tree:
    """The plain definition, with both products inside the loop."""

    def step(state: Arrays, now: Tree) -> tuple[Arrays, jax.Array]:
        a = product(now[0], weights["input_kernel"], x.dtype) + weights["bias"].astype(state[0].dtype)
        b = product(state[0], weights["hidden_kernel"], x.dtype) + _hidden_bias(weights, a)
        new, _ = cell.step(a, b, state)
        return where_real(now[1], new, state), new[0].astype(x.dtype)

    last, hs = scan(step, first, (x, mask))
    return hs, last, None


def _hidden_bias(weights: Weights, a: jax.Array) -> jax.Array:
    """What is added to `b`: zeros, but for the last block of a cell that has a `hidden_bias`."""
    own = weights.get("hidden_bias", jnp.zeros(0)).astype(a.dtype)
    return jnp.pad(own, (a.shape[-1] - len(own), 0))


def recurrent_layer(name: str, cell: Cell, features: int, carry: bool, *initializers: Initializer) -> Layer:
    """The layer that runs `cell` along `(batch, time, features)`."""
    features = whole_number(features, f"{name}'s features")
    require_flag(carry, f"{name}'s carry")
    kernel_init, hidden_init, bias_init = initializers
    require_options(name, kernel_init=kernel_init, hidden_init=hidden_init, bias_init=bias_init)
    width = cell.gates * features

    def shapes(given: Tree) -> Shapes:
        inputs = jax.tree.leaves(given)[0].shape[-1]
        found = {"input_kernel": (inputs, width), "hidden_kernel": (features, width), "bias": (width,)}
        return found | {"hidden_bias": (features,)} if cell.hidden_bias else found

    def init(key: jax.Array, given: Tree) -> Weights:
        dtype = jax.tree.leaves(given)[0].dtype
        return draw_each(key, shapes(given), dtype, kernel_init, hidden_init, bias_init, bias_init)

    def start(state: Tree, x: jax.Array) -> Arrays:
        """The state that was given, or zeros, as a tuple."""
        zeros = jnp.zeros((x.shape[0], features), wide(x.dtype))
        return tuple(jax.tree.leaves(starting_state(state, (zeros, zeros) if cell.states == 2 else zeros)))

    def forward(
        weights: Weights, given: Tree, mode: Mode, mask: Mask = None, loop: Any = _forward_in_time
    ) -> tuple[Tree, Cache]:
        x, first = given if carry else (given, None)
        hs, last, cache = loop(cell, weights, swap_time(x), start(first, x), swap_time(mask))
        y, last = cast_floats((swap_time(hs), last if cell.states == 2 else last[0]), x.dtype)
        return (y, last) if carry else y, cache

    def plain(weights: Weights, given: Tree, mode: Mode, mask: Mask = None) -> Tree:
        return forward(weights, given, mode, mask, _plainly_in_time)[0]

    def backward(weights: Weights, cache: Cache, given: Tree, finish: Any = _summed) -> tuple[Tree, Weights]:
        dy, dlast = given if carry else (given, None)
        dx, dfirst, terms = _back_in_time(cell, weights, cache, swap_time(dy), start(dlast, dy))
        return (swap_time(dx), dfirst) if carry else swap_time(dx), finish(terms)

    def decode(weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Arrays]:
        x, first = first_state_in(x, carry, at)
        mask, state = (at.mask, start(first, x)) if state is None else (None, state)
        hs, state, _ = _forward_in_time(cell, weights, swap_time(masked(x, mask)), state, swap_time(mask))
        y, last = cast_floats((swap_time(hs), tuple(state) if cell.states == 2 else state[0]), x.dtype)
        return (y, last) if carry else y, tuple(state)

    products = partial(backward, finish=_by_example)
    bare = Layer(init, forward, backward, name=name, plain=plain, products=products, decode=decode)
    takes = sequence_and_state(floats("batch", "time", "features"), carry)
    return guarded(
        bare, takes=takes, shapes=shapes, padding=with_mask, precision="given", independent="examples"
    )


def first_state_in(given: Tree, carry: bool, at: Cursor) -> tuple[Tree, Tree]:
    """For a `decode`: the sequence, and any state to start from, which must be the same in every pass."""
    if carry and (at.from_context[0] or not all(at.from_context[1:])):
        raise LayerError("its first state must be None, or come from context= by way of layers")
    return given if carry else (given, None)


def swap_time(tree: Tree) -> Tree:
    """Put time first, as `scan` needs, or put the batch first again."""
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)
