"""Notes: records in a cache that are meant for the code around the network, and not for `backward` alone.

A cache has an entry for every call, and every combinator carries it. So a layer can leave a value there for
`backprop` to find, and `backprop` can answer by changing the note before the backward pass. A combinator
that drops its part's cache keeps the notes, and puts them back into the cache that it makes again.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.state import record
from funnet.core.types import Cache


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
