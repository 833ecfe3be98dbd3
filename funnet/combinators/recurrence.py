"""A recurrence over a cell of your own."""

import jax
import jax.numpy as jnp

from funnet.combinators.wrappers import wrapper
from funnet.core.arguments import require_flag, whole_number
from funnet.core.calls import call, checked_backward, input_like, run_forward
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree, add_gradients, as_gradient, float_dtype, zero_gradient
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_mode, stacked
from funnet.core.padded import Padded, is_padded
from funnet.core.state import Kept, after_call, only_offered, state_of, with_state
from funnet.core.types import Tree, Weights
from funnet.kernels.precision import wide
from funnet.layers.shared.carrying import real_rows, sequence_and_state, starting_state, swap_time, where_real
from funnet.layers.shared.masks import (
    Mask,
    array_values_of,
    mask_of,
    padded,
    unpadded_gradient,
    values_of,
    zeroed,
)

_AXES = ("batch", "time", "...")


def recurrence(cell: Layer, features: Tree, carry: bool = False) -> Layer:
    """Run `cell`, a layer from `(xₜ, state)` to `(yₜ, state)`, along `(batch, time, ...)`. Return each `yₜ`.

    The weights are the cell's. `features` is the width of the state, or a pytree of widths, such as
    `(32, 32)`. It starts at zero. With `carry`, the layer maps `(x, state)` to `(y, state)`.

    The backward pass runs the cell's from the last step to the first, handing the gradient of the
    state from each to the one before. Every step used the same weights, so their gradients add up.

    On `Padded` input, the state skips the padding. A cell with running statistics is then given each
    of its inputs as `Padded(rows, mask)`, so that it can leave out the rows whose step is not real.
    """
    widths = jax.tree.map(lambda n: whole_number(n, "each width in recurrence's features"), features)
    if not jax.tree.leaves(widths):
        raise ValueError(f"recurrence's features must be the width of the state, not {features!r}")
    require_flag(carry, "recurrence's carry")

    def init(key: jax.Array, x: Tree) -> Weights:
        values = array_values_of(sequence_and_state(input_like(x), carry)[0], _AXES)
        (batch, _, *step), dtype = values.shape, values.dtype
        state = jax.tree.map(lambda n: jax.ShapeDtypeStruct((batch, n), float_dtype(values)), widths)
        return call(cell, "init", key, (jax.ShapeDtypeStruct((batch, *step), dtype), state))

    def forward(weights: Weights, given: Tree, mode: Mode) -> tuple[Tree, Kept]:
        require_mode(mode)
        x, first = sequence_and_state(given, carry)
        x, mask = jnp.asarray(array_values_of(x, _AXES)), mask_of(x)
        first = starting_state(first, jax.tree.map(lambda n: jnp.zeros((len(x), n), float_dtype(x)), widths))
        filler = _a_real_input(x, first, mask)

        def step(carried: Tree, now: Tree) -> tuple[Tree, Tree]:
            (state, latest), (row, real, mode) = carried, now
            running = state_of(latest)
            inputs = _with_mask(
                where_real(real, (row, state), filler), real if jax.tree.leaves(running) else None
            )
            outputs, cache = run_forward(cell, with_state(weights, running), inputs, mode)
            y, new = _output_and_state(outputs, state)
            kept = cache, running, ShapeTree.of(inputs), ShapeTree.of(outputs)
            return (where_real(real, new, state), after_call(latest, cache)), (y, kept)

        each = *swap_time((x, mask)), stacked(mode, x.shape[1])
        (last, latest), (ys, kept) = jax.lax.scan(step, (first, weights), each)
        y = (padded(swap_time(ys), mask), last) if carry else padded(swap_time(ys), mask)
        return y, Kept(only_offered(latest, kept[0]), (kept, mask, *map(ShapeTree.of, (given, y, last))))

    def backward(weights: Weights, cache: Kept, dy: Tree) -> tuple[Tree, Weights]:
        kept, mask, x, y, last = cache.rest
        dy, dlast = sequence_and_state(as_gradient(dy, y.tree), carry)
        zeros = zero_gradient(last.tree)

        def step(carried: Tree, now: Tree) -> tuple[Tree, Tree]:
            (dnew, sums), ((cache, running, inputs, outputs), dy, real) = carried, now
            doutputs = outputs.gradient([dy, *jax.tree.leaves(real_rows(real, dnew))])
            dinputs, grads = checked_backward(cell, with_state(weights, running), cache, doutputs, inputs)
            drow, dstate = (jax.tree.leaves(side) for side in dinputs)
            dstate = where_real(real, last.gradient(dstate), dnew)
            return (dstate, add_gradients(sums, grads)), real_rows(real, drow)

        sums = jax.tree.map(lambda w: jnp.zeros(jnp.shape(w), wide(jnp.result_type(w))), weights)
        each = kept, *swap_time((unpadded_gradient(dy, mask), mask))
        (dfirst, sums), drows = jax.lax.scan(step, (starting_state(dlast, zeros), sums), each, reverse=True)
        totals = (
            total if mask is None else jnp.where(mask.any(), total, 0) for total in jax.tree.leaves(sums)
        )
        return x.gradient([*swap_time(drows), *jax.tree.leaves(dfirst)]), ShapeTree.of(weights).gradient(
            totals
        )

    return wrapper("recurrence", cell, forward, backward, lambda cell: recurrence(cell, widths, carry), init)


def _a_real_input(x: jax.Array, first: Tree, mask: Mask) -> Tree:
    """What the cell gets in rows whose step is padding: some sequence's first step and state.

    Zeros could be outside its domain, and a gradient of zero times an infinite slope is NaN.
    """
    if mask is None:
        return None
    n, t = jnp.unravel_index(jnp.argmax(mask), mask.shape)
    return jax.lax.stop_gradient(
        (zeroed(x, mask)[n, t][None], jax.tree.map(lambda leaf: leaf[n][None], first))
    )


def _with_mask(inputs: Tree, real: Mask) -> Tree:
    return inputs if real is None else jax.tree.map(lambda rows: Padded(rows, real), inputs)


def _output_and_state(outputs: Tree, state: Tree) -> tuple[jax.Array, Tree]:
    bare = jax.tree.map(values_of, outputs, is_leaf=is_padded)
    is_pair = isinstance(bare, tuple | list) and len(bare) == 2
    if not (is_pair and getattr(bare[0], "ndim", 0) > 0 and ShapeTree.of(bare[1]) == ShapeTree.of(state)):
        raise LayerError(
            f"the cell must return (y, state), with one array y and a state like {describe(state)}, but "
            f"returned {describe(outputs)}; features must give the widths of the cell's state"
        )
    return bare[0], bare[1]
