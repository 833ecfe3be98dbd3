"""`backprop`'s side of the messages: it asks taps and rules to send them, and sorts what arrives."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Cache, Layer, LayerError, Part, Tree, Weights, describe
from funnet.core.channels import CallNote, Message, after_messages, map_notes, notes_in, of_kind, opened
from funnet.core.layer import unwrapping, walk
from funnet.core.part import PartCache, locating
from funnet.core.state import Kept, find_next_values
from funnet.transforms.rules import tapped_paths
from funnet.utils.errors import MISMATCHES
from funnet.utils.gradients import ShapeTree, abstract
from funnet.utils.jit import jit_quickly


def heard_backward(
    net: Layer, part: Part, weights: Weights, cache: PartCache, dy: Tree
) -> tuple[Tree, Weights, list[Message]]:
    """`dx`, the gradients and the messages of `part`, which runs in place of `net`."""
    if not notes_in(cache, CallNote):
        dx, grads = part.backward(weights, cache, dy)
        return dx, *opened(grads)
    heard = map_notes(cache, CallNote, lambda note: replace(note, is_heard=True))
    located = locating(part.layer, errors=(*MISMATCHES, NotImplementedError))  # JAX's, for the sum of a seal.
    try:
        dx, grads = replace(part, layer=located).backward(weights, heard, dy)
    except LayerError as error:
        jax.eval_shape(lambda: part.backward(weights, cache, dy))  # It may fail without messages too.
        if (error.path, error.name) in tapped_paths(net).items():
            raise LayerError(f"its tap failed: {error.reason}", error.path, error.name) from error
        raise LayerError(
            "a tap's result or a rule's state cannot be brought out of it. A combinator must hand on its "
            f"parts' gradients as they are. The backward pass failed with this: {error.reason}",
            error.path,
            error.name,
        ) from error
    if any(layer.parts and layer.routing is None for _, layer in walk(net, unwrapping("rule", "tap"))):
        _require_whole_seals(net, part, weights, heard, dy)
    return dx, *opened(grads)


def _require_whole_seals(net: Layer, part: Part, *arguments: Tree) -> None:
    """Refuse a combinator that puts zeros in place of messages. XLA computes only the seals."""
    like = abstract(arguments)

    def are_whole() -> dict[str, jax.Array]:
        _, grads = part.backward(*jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like))
        messages = [each for each in opened(grads)[1] if each.kind in ("tap", "state")]
        return {each.path: jax.random.key_data(each.seal).any() for each in messages}

    try:
        found = jit_quickly(are_whole).lower().compile()()
    except (TypeError, jax.errors.UnexpectedTracerError):  # A layer closes over traced values.
        return
    for path, is_whole in found.items():
        if not np.asarray(is_whole):
            raise LayerError(
                "a combinator around it puts zeros in place of its gradients, and so of its tap's result or "
                "its rule's state",
                path,
                tapped_paths(net).get(path, "a rule's state"),
            )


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
