"""One epoch's chunks on the devices, read one ahead, and the same in every process."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from funnet.core import Tree
from funnet.learning.training.chunks import Chunk
from funnet.learning.training.devices import Devices
from funnet.learning.training.signals import Signals


@dataclass
class Placed:
    """A chunk, its batches on the devices, and how many of them are `done`."""

    chunk: Chunk
    stacked: Tree
    done: int = 0


class Supply:
    """Hands out chunks. An error from the loader waits until the chunks before it are used up."""

    def __init__(self, chunks: Iterator[Chunk], devices: Devices, signals: Signals) -> None:
        self._chunks, self._devices, self._signals = chunks, devices, signals
        self._current: Placed | None = None
        self._following: list[Chunk | BaseException | None] = []
        self._early: Tree = None  # The following chunk's batches, if they are on the devices already.

    def current(self) -> Placed | None:
        """The chunk that has the next batch, or `None` at the end of the epoch."""
        if self._current is None or self._current.done == self._current.chunk.steps:
            self.read_ahead()
            chunk, self._current = self._agreed(), None
            if chunk is not None:
                self._current = Placed(chunk, self._early or self._devices.sharded(chunk))
            self._early = None
        return self._current

    def read_ahead(self) -> None:
        """Gather the next chunk, as the host can while the devices work. This never raises."""
        if self._following:
            return
        try:
            with self._signals.released():
                chunk = next(self._chunks, None)
            if chunk is not None and not self._devices.processes.are_several:
                self._early = self._devices.sharded(chunk)
            self._following.append(chunk)
        except BaseException as error:
            self._following.append(error)

    def raise_if_interrupted(self) -> None:
        """Ctrl-C in the loader does not wait for the next chunk to be needed, which it may never be."""
        for error in self._following:
            if isinstance(error, BaseException) and not isinstance(error, Exception):
                raise error

    def _agreed(self) -> Chunk | None:
        """The following chunk. Each process cuts its own by its clock, so all go by the shortest."""
        processes, chunk = self._devices.processes, self._following.pop()
        with processes.sharing_errors():
            if isinstance(chunk, BaseException):
                raise chunk
        if not processes.are_several:
            return chunk
        assert not isinstance(chunk, BaseException)
        shapes = chunk and [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(chunk.stacked)]
        steps, kinds = processes.gather(
            np.array([chunk.steps if chunk else 0, zlib.crc32(repr(shapes).encode())])
        ).T
        if len(set(kinds)) > 1:
            with processes.sharing_errors():
                fault = "the data of one has ended early" if steps.min() == 0 else "the next ones differ"
                raise ValueError(
                    f"every process must have the same number of batches, of the same shapes, but {fault}; "
                    "give each the same number of examples"
                )
        if chunk is not None and steps.min() < chunk.steps:
            chunk, rest = chunk.split(int(steps.min()))
            self._following.append(rest)
        return chunk
