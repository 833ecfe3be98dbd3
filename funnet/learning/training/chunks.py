"""Batches stacked into chunks, so that one compiled call can take many steps."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import reduce

import jax
import numpy as np

from funnet.core.arguments import whole_number
from funnet.core.gradients import abstract
from funnet.core.types import Tree
from funnet.cpu.rows import ALIGNMENT, Rows, is_rows
from funnet.learning.data import Batch, Data, batches, count, is_pair, take
from funnet.learning.run import Position

_MOST_STEPS = 256
_MOST_STEPS_IN_PLACE = 4096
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

    def batch(self, step: int) -> Batch:
        return jax.tree.map(lambda leaf: np.asarray(leaf[step]), self.stacked, is_leaf=is_rows)


class Feed:
    """The chunks of each epoch. A pair is shuffled by `key`, if there is one, and the epoch's number.

    Attributes:
        first: The whole of a pair, or an iterable's first batch.
        batch_size: The size of the first batch.
        steps: The number of batches in an epoch, if that is known.
    """

    def __init__(self, data: Data, batch_size: int | None, key: jax.Array | None) -> None:
        self._data, self._is_pair, source = data, is_pair(data), batches(data)
        self.first = next(source)
        self._begun: Iterator[Batch] | None = itertools.chain([self.first], source)
        self._seed = None if key is None else np.asarray(jax.random.key_data(key)).tolist()
        if self._is_pair:
            self.batch_size = whole_number(batch_size, "batch_size")
            self.steps: int | None = math.ceil(count(self.first) / self.batch_size)
        else:
            self.batch_size, self.steps = count(self.first), len(data) if isinstance(data, Sized) else None

    def facts(self) -> dict[str, object]:
        """What must be the same for a run to carry on from a position in this data."""
        if not self._is_pair:
            return {"batch size": self.batch_size, "number of batches": self.steps}
        labels = [leaf for leaf in jax.tree.leaves(self.first[1]) if leaf.dtype.kind in "iub"]
        return {
            "batch size": self.batch_size,
            "number of examples": count(self.first),
            "shuffle": self._seed is not None,
            "labels": [zlib.crc32(leaf.astype("<i8").tobytes()) for leaf in labels],
        }

    def checksum(self) -> int | None:
        """A checksum of all of a pair. An iterable has none, since it may vary its batches on purpose."""
        leaves = (
            np.ascontiguousarray(leaf).reshape(-1).view(np.uint8) for leaf in jax.tree.leaves(self.first)
        )
        return reduce(lambda sofar, leaf: zlib.crc32(leaf.data, sofar), leaves, 0) if self._is_pair else None

    def chunks(self, epoch: int, after: Position, room: float = 0) -> Iterator[Chunk]:
        """What is left of an epoch. Up to `room` bytes of data may be read where they are, as `Rows`."""
        if self._is_pair:
            order = np.arange(count(self.first))
            if self._seed is not None:
                np.random.default_rng([*self._seed, epoch]).shuffle(order)
            return _chunks_of_rows(self.first, order[after.examples :], self.batch_size, room)
        source, self._begun = self._begun or batches(self._data, epoch), None
        if (skipped := sum(map(count, itertools.islice(source, after.steps)))) != after.examples:
            raise ValueError(
                f"the run to resume had other data: the first {after.steps} batches of epoch {epoch} held "
                f"{after.examples} examples, and now hold {skipped}"
            )
        return _chunks_of_batches(source)


def _chunks_of_rows(data: Batch, order: np.ndarray, batch_size: int, room: float) -> Iterator[Chunk]:
    """The rows of `data` in this order. A short last batch is a chunk of its own.

    Two buffers take turns, so a chunk is good until the second one after it is asked for. A large array
    for which the device has `room` needs no buffer, and then a chunk can hold many more steps.
    """
    full, most = len(order) // batch_size, max(1, count(data) // batch_size)
    rows, (leaves, structure) = order[: full * batch_size].reshape(full, batch_size), jax.tree.flatten(data)
    fits = sum(leaf.nbytes for leaf in leaves) <= room
    stays = [
        Rows.of(leaf) if fits and leaf.nbytes > _MOST_BYTES and Rows.suits(leaf) else None for leaf in leaves
    ]
    numbers = np.zeros(batch_size, np.int32)
    one_step = [numbers if stay else leaf[:batch_size] for leaf, stay in zip(leaves, stays, strict=True)]
    capacity = min(most, _capacity(one_step, _MOST_STEPS_IN_PLACE if any(stays) else _MOST_STEPS))
    buffers = itertools.cycle([_buffer(one_step, capacity) for _ in range(2 if full > capacity else 1)])
    for start, buffer in zip(range(0, full, capacity), buffers, strict=False):
        used, stacked = rows[start : start + capacity], []
        for leaf, out, stay in zip(leaves, buffer, stays, strict=True):
            if stay:
                out[: len(used)] = used
            elif leaf.flags.c_contiguous:  # `take` would first copy the whole of any other array.
                np.take(leaf, used, axis=0, out=out[: len(used)], mode="clip")
            else:
                out[: len(used)] = leaf[used]
            stacked.append(replace(stay, numbers=out) if stay else out)
        yield Chunk(jax.tree.unflatten(structure, stacked), len(used))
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
            stacked, like, steps = _buffer(batch, _capacity(batch)), abstract(batch), 0
        for buffer, leaf in zip(jax.tree.leaves(stacked), jax.tree.leaves(batch), strict=True):
            buffer[steps] = leaf
        steps += 1
    if stacked is not None:
        yield Chunk(stacked, steps)


def _capacity(batch: Tree, most_steps: int = _MOST_STEPS) -> int:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
    return max(1, min(most_steps, _MOST_BYTES // max(size, 1)))


def _buffer(batch: Tree, capacity: int) -> Tree:
    """Zeros for that many batches, aligned so that JAX on the CPU does not copy them."""

    def zeros(leaf: np.ndarray) -> np.ndarray:
        raw = np.zeros(capacity * leaf.nbytes + ALIGNMENT, np.uint8)
        aligned = raw[-raw.ctypes.data % ALIGNMENT :][: capacity * leaf.nbytes]
        return aligned.view(leaf.dtype).reshape(capacity, *leaf.shape)

    return jax.tree.map(zeros, batch)
