"""Batches stacked into chunks, so that one compiled call can take many steps."""

import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass

import jax
import numpy as np

from funnet.core.errors import whole_number
from funnet.core.gradients import abstract
from funnet.learning.data import Batch, Data, batches, count, is_pair, take

_MOST_STEPS = 256
_MOST_BYTES = 2**23


@dataclass(frozen=True)
class Chunk:
    """Batches of one shape on a new first axis, of which only the first `steps` are to be used.

    The rest is filler, so that a chunk that is not full has the same shape and compiles nothing new.
    """

    stacked: Batch
    steps: int

    @property
    def batch_size(self) -> int:
        return jax.tree.leaves(self.stacked)[0].shape[1]

    def examples(self) -> Batch:
        """The examples in use, as one batch."""
        return jax.tree.map(lambda leaf: leaf[: self.steps].reshape(-1, *leaf.shape[2:]), self.stacked)


class Feed:
    """The chunks of each epoch. A pair is shuffled by `key`, if there is one, and the epoch's number."""

    def __init__(self, data: Data, batch_size: int | None, key: jax.Array | None) -> None:
        self._data = data
        self._pair = next(batches(data)) if is_pair(data) else None
        self._seed = None if key is None else np.asarray(jax.random.key_data(key)).tolist()
        self.steps = len(data) if isinstance(data, Sized) else None
        if self._pair is not None:
            self._batch_size = whole_number(batch_size, "batch_size")
            self.steps = math.ceil(count(self._pair) / self._batch_size)

    def chunks(self, epoch: int) -> Iterator[Chunk]:
        if self._pair is None:
            return _chunks_of_batches(batches(self._data, epoch))
        order = np.arange(count(self._pair))
        if self._seed is not None:
            np.random.default_rng([*self._seed, epoch]).shuffle(order)
        return _chunks_of_rows(self._pair, order, self._batch_size)


def _chunks_of_rows(data: Batch, order: np.ndarray, batch_size: int) -> Iterator[Chunk]:
    """The rows of `data` in this order. A short last batch is a chunk of its own."""
    full = len(order) // batch_size
    rows = order[: full * batch_size].reshape(full, batch_size)
    capacity = max(1, min(full, _capacity(take(data, slice(batch_size)))))
    for start in range(0, full, capacity):
        used = rows[start : start + capacity]
        yield Chunk(take(data, np.resize(used, (capacity, batch_size))), len(used))
    if len(order) % batch_size:
        yield Chunk(take(data, order[None, full * batch_size :]), 1)


def _chunks_of_batches(source: Iterable[Batch]) -> Iterator[Chunk]:
    """Runs of batches of equal shape. Each is copied as it comes, since a loader may reuse its buffers."""
    stacked, like, steps = None, None, 0
    for batch in source:
        if stacked is not None and (abstract(batch) != like or steps == count(stacked)):
            yield Chunk(stacked, steps)
            stacked = None
        if stacked is None:
            stacked, like, steps = _room_for(batch), abstract(batch), 0
        for room, leaf in zip(jax.tree.leaves(stacked), jax.tree.leaves(batch), strict=True):
            room[steps] = leaf
        steps += 1
    if stacked is not None:
        yield Chunk(stacked, steps)


def _capacity(batch: Batch) -> int:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
    return max(1, min(_MOST_STEPS, _MOST_BYTES // max(size, 1)))


def _room_for(batch: Batch) -> Batch:
    capacity = _capacity(batch)
    return jax.tree.map(lambda leaf: np.zeros((capacity, *leaf.shape), leaf.dtype), batch)
