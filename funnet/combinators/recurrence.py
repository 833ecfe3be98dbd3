"""A recurrence over a cell of your own."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from funnet.combinators.wrappers import wrapper
from funnet.core import Cursor, Layer, LayerError, Mode, Part, Tree, Weights, builtin, describe, formula
from funnet.core.channels import Message, PenaltyNote, after_messages, map_notes, opened, sent
from funnet.core.combinator import combinator
from funnet.core.decoding import examined
from funnet.core.mode import stacked
from funnet.core.part import PartCache
from funnet.core.state import Kept, RuleState, after_call, latest_values, state_of, with_state
from funnet.layers.through_time import first_state_in, swap_time
from funnet.utils.arguments import require_flag, whole_number
from funnet.utils.gradients import ShapeTree, add_gradients, float_dtype, wide, zero_gradient
from funnet.utils.jit import scan
from funnet.utils.padded import Mask, is_padded, masked, values_of, where_real, with_padding
from funnet.utils.trees import by_path
from funnet.validation.guarded import guarded
from funnet.validation.independence import LAST_STEP
from funnet.validation.inputs import arrays, is_pair, sequence_and_state, starting_state
from funnet.validation.padding import with_mask


class _StepCache(NamedTuple):
    """The cell's cache, the running statistics that it was given, and the shapes that it returned."""

    cell: PartCache
    running: Tree
    outputs: ShapeTree


class _LoopCache(NamedTuple):
    steps: _StepCache
    mask: Mask
    state: ShapeTree


@builtin
@formula(
    "y[t], state = cell((x[t], state))",
    "dx[t], dstate = cell.backward((dy[t], dstate))  # From the last step back.",
)
def recurrence(cell: Layer, features: Tree, carry: bool = False) -> Layer:
    """Make a recurrent layer from a cell of your own.

    The cell runs once for each step of an input of shape `(batch, time, ...)`, and the output is the sequence
    of every `yₜ`. The weights are those of the cell.

    The backward pass runs the cell's backward from the last step to the first, and hands the gradient of the
    state from each step to the one before. Every step used the same weights, so their gradients add up.

    If the input is `Padded`, a padded step leaves the state as it was. A cell with running statistics then
    gets each of its inputs as `Padded(rows, mask)`, so that it can leave out the rows that are padding.

    Args:
        cell: A layer that maps `(xₜ, state)` to `(yₜ, next state)`.
        features: The width of the state, which starts at zero. For a state of several arrays, give a pytree
            of widths, such as `(32, 32)`.
        carry: If true, the layer takes `(x, first state)` and returns `(y, last state)`.
    """
    widths = jax.tree.map(lambda n: whole_number(n, "each width in recurrence's features"), features)
    if not jax.tree.leaves(widths):
        raise ValueError(f"recurrence's features must be the width of the state, not {features!r}")
    require_flag(carry, "recurrence's carry")
    part = Part(cell)

    def init(key: jax.Array, given: Tree) -> Weights:
        x = values_of(given[0] if carry else given)
        batch, _, *step = x.shape
        state = jax.tree.map(lambda n: jax.ShapeDtypeStruct((batch, n), float_dtype(x)), widths)
        return part.init(key, (jax.ShapeDtypeStruct((batch, *step), x.dtype), state))

    def forward(weights: Weights, given: Tree, mode: Mode, mask: Mask = None) -> tuple[Tree, Kept]:
        x, first = given if carry else (given, None)
        zeros = jax.tree.map(lambda n: jnp.zeros((x.shape[0], n), float_dtype(x)), widths)
        first = starting_state(first, zeros)
        filler = _a_real_input(x, first, mask)

        def step(carried: Tree, now: Tree) -> tuple[Tree, Tree]:
            (state, latest), (row, real, mode) = carried, now
            inputs, running = where_real(real, (row, state), filler), state_of(latest)
            if jax.tree.leaves(running):
                inputs = jax.tree.map(lambda rows: with_padding(rows, real), inputs)
            outputs, cache = part.forward(with_state(weights, running), inputs, mode)
            y, new = _output_and_state(outputs, state)
            carried = where_real(real, new, state), after_call(latest, cache)
            if real is not None:
                cache = map_notes(cache, PenaltyNote, lambda note: note.only(real))
            return carried, (y, _StepCache(cache, running, ShapeTree.of(outputs)))

        each = *swap_time((x, mask)), stacked(mode, x.shape[1])
        (last, latest), (ys, steps) = scan(step, (first, weights), each)
        cache = Kept(latest_values(latest, steps.cell), _LoopCache(steps, mask, ShapeTree.of(last)))
        return (swap_time(ys), last) if carry else swap_time(ys), cache

    def backward(weights: Weights, kept: Kept, given: Tree) -> tuple[Tree, Weights]:
        (steps, mask, state), (dy, dlast) = kept.rest, given if carry else (given, None)

        def step(carried: Tree, now: Tree) -> tuple[Tree, Tree]:
            (dnew, sums, rule_state), (cache, dy, real) = carried, now
            doutputs = cache.outputs.gradient(masked(d, real) for d in jax.tree.leaves((dy, dnew)))
            own = with_state(with_state(weights, cache.running), rule_state)
            dinputs, grads = part.backward(own, cache.cell, doutputs)
            grads, messages = opened(grads)
            drow, dstate = (jax.tree.leaves(side) for side in dinputs)
            dstate = where_real(real, state.gradient(dstate), dnew)
            carried = dstate, add_gradients(sums, grads), after_messages(rule_state, messages)
            return carried, (drow[0] if drow else None, [_of_a_step(each, real) for each in messages])

        sums = jax.tree.map(lambda w: jnp.zeros(jnp.shape(w), wide(jnp.result_type(w))), weights)
        last = starting_state(dlast, zero_gradient(state.tree)), sums, state_of(weights, RuleState)
        each = steps, *swap_time((dy, mask))
        (dfirst, sums, rule_state), (drows, messages) = scan(step, last, each, reverse=True)
        any_real = None if mask is None else mask.any()
        grads = ShapeTree.of(weights).gradient(masked(total, any_real) for total in jax.tree.leaves(sums))
        grads = sent(grads, [_of_all_steps(each, rule_state) for each in messages])
        return (swap_time(drows), dfirst) if carry else swap_time(drows), grads

    def decode(weights: Weights, x: jax.Array, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
        x, first = first_state_in(x, carry, at)
        given = with_padding(x, at.mask if state is None else None)
        y, state = recurrence(examined(cell, at), widths, carry=True)(
            weights, (given, first if state is None else state)
        )
        return (values_of(y), checkpoint_name(state, LAST_STEP)) if carry else values_of(y), state

    again, fields = partial(recurrence, features=widths, carry=carry), dict(routing="shared", decode=decode)
    bare = wrapper("recurrence", cell, again, init, forward, backward, **fields)
    takes = sequence_and_state(arrays("batch", "time", "..."), carry)
    return combinator(guarded(bare, takes=takes, padding=with_mask, independent="examples"))


def _of_a_step(message: Message, real: Mask) -> Message:
    """A product learns which of its rows are padding."""
    is_masked = message.kind == "product" and real is not None
    return replace(message, value=message.value.only(real)) if is_masked else message


def _of_all_steps(message: Message, rule_state: Tree) -> Message:
    """A message with time as its first axis. Of a rule's state, only the last value counts."""
    if message.kind == "state":
        return replace(message, value=by_path(rule_state)[message.path], seal=message.seal[0])
    return replace(message, shared=(*message.shared, -message.seal.ndim))


def _a_real_input(x: jax.Array, first: Tree, mask: Mask) -> Tree:
    """What the cell gets in rows whose step is padding: some sequence's first step and state.

    Zeros could be outside its domain, and a gradient of zero times an infinite derivative is NaN.
    """
    if mask is None:
        return None
    n, t = jnp.unravel_index(jnp.argmax(mask), mask.shape)
    return jax.lax.stop_gradient((x[n, t][None], jax.tree.map(lambda leaf: leaf[n][None], first)))


def _output_and_state(outputs: Tree, state: Tree) -> tuple[jax.Array, Tree]:
    pair = jax.tree.map(values_of, outputs, is_leaf=is_padded)
    if not (
        is_pair(pair) and getattr(pair[0], "ndim", 0) > 0 and ShapeTree.of(pair[1]) == ShapeTree.of(state)
    ):
        raise LayerError(
            f"the cell must return (y, state), with one array y and a state like {describe(state)}, but "
            f"returned {describe(outputs)}; features must give the widths of the cell's state"
        )
    return pair[0], pair[1]
