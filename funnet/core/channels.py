"""Notes and messages: what travels in a cache or beside the gradients, for the code around the network.

A cache has an entry for every call, and every combinator carries it. So a layer can leave a note there for
`backprop` to find, and `backprop` can answer by changing the note before the backward pass. A combinator
that drops its part's cache keeps the notes, and puts them back into the cache that it makes again.

A backward that has something to say returns `Sent(grads, messages)` in place of `grads`. Most combinators
only nest their parts' gradients, or stack them in a scan, and so they carry messages without knowing it. One
that computes with gradients takes the messages out first, and sends them on.

Nothing is sent unless `backprop` has asked for it, so a layer's own `backward` keeps to the contract.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.state import RuleState, is_state, record
from funnet.utils.trees import Cache, PartKey, Tree, Weights, join, keys_of


class Note:
    """The base of all notes. A scan around the layer adds a first axis to each array in one."""


@record
class CallNote(Note):
    """One call of a layer that has a rule or a tap.

    Attributes:
        number: Which call this is, among those of its `series`.
        series: Whether it has a rule or a tap, and the path that it was chosen by.
        is_heard: Whether the caller takes messages. Only then does the backward send any.
    """

    number: jax.Array
    series: tuple[str, str] = field(metadata={"static": True})
    is_heard: bool = field(default=False, metadata={"static": True})


@record
class PenaltyNote(Note):
    """One call of a `penalty`. The last axis of each array is the batch.

    Attributes:
        values: Each example's penalty.
        real: Which of them count. Those on padding do not.
        dvalues: The loss's gradient for `values`, or `None` if they are part of no loss.
    """

    values: jax.Array
    real: jax.Array
    dvalues: jax.Array | None
    name: str = field(metadata={"static": True})

    def only(self, real: jax.Array) -> "PenaltyNote":
        """Without the examples for which `real` is false."""
        return replace(self, real=self.real & jnp.broadcast_to(real, self.real.shape))


N = TypeVar("N", bound=Note)


def notes_in(cache: Cache, kind: type[N] = Note) -> list[N]:  # type: ignore[assignment]
    """The notes of this kind, in the order of the cache's leaves."""
    return [leaf for leaf in jax.tree.leaves(cache, is_leaf=_is_note) if isinstance(leaf, kind)]


def map_notes(cache: Cache, kind: type[N], change: Callable[[N], Note]) -> Cache:
    """`cache`, with `change(note)` for each note of this kind."""
    if not notes_in(cache, kind):
        return cache
    return jax.tree.map(
        lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, cache, is_leaf=_is_note
    )


def with_notes(cache: Cache, notes: Iterable[Note]) -> Cache:
    """`cache`, with these notes in place of its own."""
    remaining = iter(notes)
    return map_notes(cache, Note, lambda note: next(remaining))


def numbered(cache: Cache) -> Cache:
    """`cache`, with the calls of each series numbered from 0."""
    counts = Counter[tuple[str, str]]()

    def number(note: CallNote) -> CallNote:
        first = counts[note.series]
        counts[note.series] += note.number.size
        numbers = np.arange(first, counts[note.series], dtype=np.int32).reshape(note.number.shape)
        return replace(note, number=jnp.asarray(numbers))

    return map_notes(cache, CallNote, number)


def _is_note(node: Any) -> bool:
    return isinstance(node, Note)


Kind: TypeAlias = Literal["tap", "state", "product", "update"]


@record
class Message:
    """A tap's result, a rule's next state, the terms of a weight's gradient, or weights already updated.

    Attributes:
        seal: A random key that is never drawn from. Keys allow no arithmetic, so a user's combinator that
            scales or adds gradients fails, and cannot spoil `value`. Its axes are those that scans have
            put in front of every array of `value`. A combinator that zeroes gradients zeroes it too.
        path: The layer or weight that it is about, from the layer that now holds it.
        shared: The axes of `seal`, counted from its end, along which the calls had the same weights.
    """

    value: Tree
    seal: jax.Array
    kind: Kind = field(metadata={"static": True})
    path: str = field(metadata={"static": True})
    shared: tuple[int, ...] = field(default=(), metadata={"static": True})


@record
class Sent:
    """A layer's gradients, and the messages from inside it."""

    grads: Weights
    messages: tuple[Message, ...]


def message(kind: Kind, path: str, value: Tree) -> Message:
    """A message from one call."""
    return Message(value, jax.random.key(1), kind, path)


def sent(grads: Weights, messages: Sequence[Message]) -> Weights:
    """What a backward returns for these gradients and messages."""
    return Sent(grads, tuple(messages)) if messages else grads


def opened(grads: Weights) -> tuple[Weights, list[Message]]:
    """What a backward returned, as plain gradients and the messages that were anywhere among them."""
    messages: list[Message] = []

    def take_out(key_path: jax.tree_util.KeyPath[Any], node: Any) -> Any:
        if not isinstance(node, Sent):
            return node
        messages.extend(under(join(*keys_of(key_path)), node.messages))
        return node.grads

    plain = jax.tree.map_with_path(take_out, grads, is_leaf=lambda node: isinstance(node, Sent))
    return (plain if messages else grads), messages


def under(key: PartKey, messages: Iterable[Message]) -> list[Message]:
    """A part's messages, as its combinator holds them."""
    return [replace(each, path=join(key, each.path)) for each in messages]


def of_kind(kind: Kind, messages: Iterable[Message]) -> list[Message]:
    """Those messages that are of this kind."""
    return [each for each in messages if each.kind == kind]


def after_messages(tree: Tree, messages: Iterable[Message]) -> Tree:
    """`tree`, which nests as the weights do, with each rule's state as the last message about it has it."""
    latest = {each.path: each.value for each in of_kind("state", messages)}

    def moved_on(key_path: jax.tree_util.KeyPath[Any], old: Any) -> Any:
        path = join(*keys_of(key_path))
        return RuleState(latest[path]) if path in latest else old

    return jax.tree.map_with_path(moved_on, tree, is_leaf=is_state) if latest else tree
