"""Batches stacked into chunks, so that one compiled call can take many steps.

A large array is not stacked: each step takes its `Rows` straight from it, so that the host copies none.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree
from funnet.core.state import record
from funnet.ops.native import kernel, using_kernels
from funnet.trainer.data import Batch, count, take
from funnet.utils.gradients import abstract

ALIGNMENT = 64
"""JAX on the CPU uses an array without copying it, if it starts at a multiple of this many bytes."""


@kernel("gather_rows")
def gather_rows(numbers: jax.Array, head: jax.Array, body: jax.Array, *, width: int) -> jax.Array:
    return (jnp.concatenate([head, body]) if len(head) else body).reshape(-1, width)[numbers]


@record
class Rows:
    """Stands for `array[numbers]`, a stack of batches, with no copy of the array.

    NumPy's arrays are seldom aligned, so the `body` starts at the first value that is, after a short `head`.
    """

    numbers: jax.Array | np.ndarray
    head: jax.Array
    body: jax.Array
    example_shape: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, array: np.ndarray) -> Self | None:
        """All of `array` on the device, with no batch chosen yet, or `None` if stacking is better.

        The CPU's kernel reads a large array of float32 where it is. A GPU gets a copy of any, with no head.
        """
        skipped = 0
        if jax.default_backend() == "cpu":
            is_plain = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned
            if not is_plain or array.nbytes <= _MOST_BYTES:
                return None
            skipped = -array.ctypes.data % ALIGNMENT // array.itemsize
        head, body = jax.device_put(np.split(array.reshape(-1), [skipped]))
        return cls(np.zeros((0, 0), np.int32), head, body, array.shape[1:]) if array.size else None

    def __getitem__(self, step: jax.Array | int) -> jax.Array:
        with using_kernels():
            rows = gather_rows(self.numbers[step], self.head, self.body, width=math.prod(self.example_shape))
        return rows.reshape(len(rows), *self.example_shape)


def is_rows(node: object) -> bool:
    """For use as `is_leaf`."""
    return isinstance(node, Rows)


_MOST_STEPS = 256
_MOST_STEPS_IN_PLACE = 4096
_MOST_BYTES = 2**23
_MOST_SECONDS = 0.5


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

    def split(self, steps: int) -> tuple["Chunk", "Chunk"]:
        """A chunk of the first `steps` batches, and one of the rest."""
        rest = jax.tree.map(lambda leaf: np.roll(leaf, -steps, axis=0), self.stacked)
        return Chunk(self.stacked, steps), Chunk(rest, self.steps - steps)


def kept_on_the_device(data: Batch, room: float) -> list[Rows | None]:
    """The `Rows` of each of the data's arrays, if the device has `room` for that many bytes."""
    leaves = jax.tree.leaves(data)
    return list(map(Rows.of, leaves)) if sum(leaf.nbytes for leaf in leaves) <= room else [None] * len(leaves)


def chunks_of_rows(
    data: Batch, order: np.ndarray, batch_size: int, stays: list[Rows | None]
) -> Iterator[Chunk]:
    """The rows of `data` in this order. A short last batch is a chunk of its own.

    Two buffers take turns, so a chunk is good until the second one after it is asked for. An array
    that `stays` on the device needs no buffer, and then a chunk can hold many more steps.
    """
    full, most = len(order) // batch_size, max(1, count(data) // batch_size)
    rows, (leaves, structure) = order[: full * batch_size].reshape(full, batch_size), jax.tree.flatten(data)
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


def chunks_of_batches(source: Iterable[Batch], lengths: Iterator[int]) -> Iterator[Chunk]:
    """Runs of batches of equal shape, each no longer than the next of `lengths`.

    Each batch is copied as it comes, since a loader may reuse its buffers. Batches do not wait long for a
    slow loader to fill their chunk, and those before an error are handed out before it is raised.
    """
    stacked: Tree = None
    like, steps, most, began = None, 0, 0, time.monotonic()
    try:
        for batch in source:
            if steps and abstract(batch) != like:
                yield Chunk(stacked, steps)
                steps, began = 0, time.monotonic()
            if not steps:
                stacked, like = _buffer(batch, _capacity(batch)), abstract(batch)
                most = min(count(stacked), next(lengths))
            for buffer, leaf in zip(jax.tree.leaves(stacked), jax.tree.leaves(batch), strict=True):
                buffer[steps] = leaf
            steps += 1
            if steps == most or time.monotonic() - began > _MOST_SECONDS:
                yield Chunk(stacked, steps)
                steps, began = 0, time.monotonic()
    except Exception:
        if steps:
            yield Chunk(stacked, steps)
        raise
    if steps:
        yield Chunk(stacked, steps)


def growing_lengths() -> Iterator[int]:
    """The lengths of a stream's chunks. The first are short, so that training starts with the first batch."""
    return itertools.chain([1, 2, 4, 8, 16, 32, 64, 128], itertools.repeat(_MOST_STEPS))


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
