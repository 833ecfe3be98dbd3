"""A layer's plain definition as autodiff must see it, with state and frozen weights as constants."""

from typing import Any

import jax

from funnet.core.channels import PenaltyNote, notes_in
from funnet.core.functions import Forward, Plain, checked_result
from funnet.core.mode import Mode
from funnet.core.state import Kept, find_next_values, is_state
from funnet.utils.trees import Tree, Weights


def plain_forward(forward: Forward, plain: Plain | None) -> Forward:
    """A forward with the output of `plain`, if there is one. Its cache holds only next values and notes."""

    def run(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        if plain is None:
            y, cache = checked_result("forward", forward(weights, x, mode))
            return y, Kept(find_next_values(weights, cache), notes_in(cache, PenaltyNote))
        next_values, penalties = _kept_shapes(forward, weights, x, mode)
        if jax.tree.leaves(next_values):  # Only the tuned forward can compute them.
            next_values = find_next_values(weights, forward(*jax.lax.stop_gradient((weights, x)), mode)[1])
        if penalties:
            penalties = notes_in(forward(weights, x, mode)[1], PenaltyNote)
        return plain(weights, x, mode), Kept(next_values, penalties)

    return run


def next_shapes(forward: Forward, weights: Weights, x: Tree, mode: Mode) -> Tree:
    """The shapes of the next values that `forward` gives, found without computing them."""
    return _kept_shapes(forward, weights, x, mode)[0] if jax.tree.leaves(weights) else weights


def _kept_shapes(forward: Forward, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, list[PenaltyNote]]:
    def run(weights: Weights, x: Tree) -> Tree:
        cache = checked_result("forward", forward(weights, x, mode))[1]
        return find_next_values(weights, cache), notes_in(cache, PenaltyNote)

    return jax.eval_shape(run, weights, x)


def constant(weights: Weights, next_values: Tree) -> Weights:
    """`weights`, with no gradient through state, or through any weight that has a next value."""

    def hold(weight: Any, next_value: Any) -> Any:
        return jax.lax.stop_gradient(weight) if next_value is not None or is_state(weight) else weight

    return jax.tree.map(hold, weights, next_values, is_leaf=is_state)
