"""Each example's gradient for a layer that has no products, from nothing but its forward and backward."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from funnet.core.calls import Part, round_trip
from funnet.core.control import map_in_turn
from funnet.core.gradients import abstract, zero_gradient
from funnet.core.layer import Layer
from funnet.core.messages import opened
from funnet.core.mode import Mode
from funnet.core.notes import Note, PenaltyNote, map_notes, with_notes
from funnet.core.types import Tree, Weights
from funnet.padding.masks import masked
from funnet.per_example.batches import batch_of


def example_gradients(
    layer: Layer, weights: Weights, x: Tree, mode: Mode, notes: Sequence[Note], dy: Tree
) -> Weights:
    """The gradients, with a first axis for the examples. `notes` are those of the batch's own pass.

    Each example runs alone, under `vmap`, with the `dy` of its own loss and not of the batch's mean. That is
    right even for a rule with a term that does not depend on `dy`. But alone it would get other random
    numbers than in the batch. So a layer that draws any goes back through the whole batch once for each
    example, with the others' `dy` zero.
    """
    part, batch = Part(layer), batch_of(x)

    def alone(number: jax.Array) -> Weights:
        own_x, own_dy = jax.tree.map(lambda leaf: jnp.asarray(leaf)[number][None], (x, dy))

        def only_its_own(note: PenaltyNote) -> PenaltyNote:
            own = jax.tree.map(lambda a: a[..., number, None], note)
            return replace(own, dvalues=batch * own.dvalues)

        _, cache = part.forward(weights, own_x, mode)
        cache = with_notes(cache, map_notes(notes, PenaltyNote, only_its_own))
        _, grads = part.unchecked_backward(weights, cache, jax.tree.map(lambda d: batch * d, own_dy))
        return jax.tree.map(lambda grad: grad / batch, opened(grads)[0])

    if not _is_random(layer, weights, x, mode):
        return jax.vmap(alone)(jnp.arange(batch))
    _, cache = part.forward(weights, x, mode)

    def within_the_batch(number: jax.Array) -> Weights:
        is_own = jnp.arange(batch) == number

        def only_its_own(note: PenaltyNote) -> PenaltyNote:
            assert note.dvalues is not None
            return replace(
                note, dvalues=jnp.where(jnp.broadcast_to(is_own, note.real.shape), note.dvalues, 0)
            )

        own_cache = with_notes(cache, map_notes(notes, PenaltyNote, only_its_own))
        own_dy = jax.tree.map(lambda leaf: masked(leaf, is_own), dy)
        return opened(part.unchecked_backward(weights, own_cache, own_dy)[1])[0]

    return map_in_turn(within_the_batch, jnp.arange(batch))


def _is_random(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> bool:
    """Whether the key matters. If it does not, two keys give one program, since unused code is dropped."""
    if mode.key is None:
        return False

    def program(seed: int) -> str:
        def run(weights: Weights, x: Tree) -> Tree:
            own = Mode(mode.training, jax.random.key(seed))
            return round_trip(layer, weights, x, own, zero_gradient(jax.eval_shape(layer, weights, x, own)))

        return jax.jit(run).lower(*abstract((weights, x))).as_text()

    try:
        return program(0) != program(1)
    except jax.errors.UnexpectedTracerError:  # It closes over traced values. The slower way is always right.
        return True
