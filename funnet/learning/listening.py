"""`backprop`'s side of the messages: it asks taps and rules to send them, and sorts what arrives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp

from funnet.analysis.editing import tapped_paths
from funnet.core.calls import Part, PartCache
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer, rewrite
from funnet.core.locate import MISMATCHES
from funnet.core.messages import Message, after_messages, of_kind, opened
from funnet.core.notes import CallNote, map_notes, notes_in
from funnet.core.state import Kept, find_next_values
from funnet.core.types import Cache, Tree, Weights


def heard_backward(
    part: Part, weights: Weights, cache: PartCache, dy: Tree
) -> tuple[Tree, Weights, list[Message]]:
    """`dx`, the gradients and the messages."""
    heard = map_notes(cache, CallNote, lambda note: replace(note, is_heard=True))
    try:
        dx, grads = part.backward(weights, heard, dy)
    except (LayerError, NotImplementedError) as error:  # JAX raises the second for the sum of a seal.
        if not notes_in(cache, CallNote) or not _goes_back(part, weights, cache, dy):
            raise
        if isinstance(error, LayerError):
            reason, place = error.reason, (error.path, error.name)
        else:
            reason, place = str(error), _first_to_fail(part, weights, heard, dy)
        raise LayerError(
            "a tap's result or a rule's state cannot be brought out of it. A combinator must hand on its "
            "parts' gradients as they are, and each tap must return arrays. "
            f"The backward pass failed with this: {reason}",
            *place,
        ) from error
    return dx, *opened(grads)


def _goes_back(part: Part, weights: Weights, cache: PartCache, dy: Tree) -> bool:
    try:
        jax.eval_shape(lambda: part.backward(weights, cache, dy))
    except (*MISMATCHES, NotImplementedError):
        return False
    return True


def _first_to_fail(part: Part, weights: Weights, cache: PartCache, dy: Tree) -> tuple[str, str]:
    """The path and the name of the innermost layer whose backward raises `NotImplementedError`."""
    failed: list[tuple[str, str]] = []

    def watched(path: str, layer: Layer) -> Layer:
        def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
            try:
                return layer.backward(weights, cache, dy)
            except NotImplementedError:
                failed.append((path, layer.name))
                raise

        return layer.replace(backward=backward)

    with suppress(NotImplementedError):
        Part(rewrite(part.layer, watched)).backward(weights, cache, dy)
    return failed[0]


def with_rule_state(weights: Weights, cache: Cache, messages: Sequence[Message]) -> Cache:
    """`cache`, in which `update_state` finds the next state of the rules too."""
    if not of_kind("state", messages):
        return cache
    return Kept(after_messages(find_next_values(weights, cache), messages), cache)


def taps_in(net: Layer, messages: Sequence[Message]) -> dict[str, Tree]:
    """The taps' results by path, with one first axis for all the calls."""
    names, calls = tapped_paths(net), dict[str, list[Tree]]()
    for each in of_kind("tap", messages):
        calls.setdefault(each.path, []).append(_on_one_axis(each))
    if len(calls) < len(names):
        path = next(path for path in names if path not in calls)
        raise LayerError(
            "its tap gave no result: its backward does not run, or a combinator drops its gradients",
            path,
            names[path],
        )
    return {path: joined_calls(results, path, names.get(path, "tap")) for path, results in calls.items()}


def joined_calls(results: Sequence[Tree], path: str, name: str) -> Tree:
    """Results that each have calls on their first axis, as one."""
    single = [
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), each) for each in results
    ]
    if other := [each for each in single if ShapeTree.of(each) != ShapeTree.of(single[0])]:
        raise LayerError(
            f"its tap's results cannot be stacked, since one call gives {describe(single[0])} and another "
            f"{describe(other[0])}; sum or average over the axes that differ",
            path,
            name,
        )
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *results)


def _on_one_axis(message: Message) -> Tree:
    seal = message.seal
    return jax.tree.map(lambda leaf: leaf.reshape(seal.size, *leaf.shape[seal.ndim :]), message.value)
