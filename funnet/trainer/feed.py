"""The user's data: as each epoch reads it, and in chunks on the devices, the same in every process."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass

import jax
import numpy as np

from funnet.core import Tree
from funnet.io.run import DataPosition, Order
from funnet.trainer.chunks import (
    Chunk,
    Rows,
    chunks_of_batches,
    chunks_of_rows,
    growing_lengths,
    kept_on_the_device,
)
from funnet.trainer.data import Batch, Data, batches, count, is_pair, take
from funnet.trainer.devices import Devices
from funnet.trainer.signals import Signals
from funnet.utils.arguments import whole_number


class Feed:
    """The chunks of each epoch. A pair is shuffled by `key`, if there is one, and the epoch's number.

    With several `readers`, `data` is this process's share. Sizes and places count the examples of them all.

    Attributes:
        first: The whole of a pair, or an iterable's first batch.
        first_batch: No more of that than a batch.
        is_shuffled: Whether a pair is shuffled.
        batch_size: The size of the first batch.
        steps: The number of batches in an epoch, if that is known.
    """

    def __init__(self, data: Data, batch_size: int | None, key: jax.Array | None, readers: int = 1) -> None:
        self._data, self._is_pair, self._readers, source = data, is_pair(data), readers, batches(data)
        self.first = next(source)
        self._begun: Iterator[Batch] | None = itertools.chain([self.first], source)
        self._lengths, examples = growing_lengths(), count(self.first) * readers
        self._stays: list[Rows | None] = []
        self.is_shuffled = self._is_pair and key is not None
        seed = np.asarray(jax.random.key_data(key)).tolist() if self._is_pair and key is not None else None
        self._order = Order(examples if self._is_pair else None, readers, seed)
        if self._is_pair:
            self.batch_size = whole_number(batch_size, "batch_size")
            self.steps: int | None = math.ceil(examples / self.batch_size)
        else:
            self.batch_size, self.steps = examples, len(data) if isinstance(data, Sized) else None
        if self.batch_size % readers:
            raise ValueError(
                f"batch_size is that of the whole batch, so it must be a multiple of the {readers} processes "
                f"that each read a share of it, not {batch_size}"
            )
        self.first_batch = take(self.first, slice(self.batch_size))

    def sizes(self) -> dict[str, int | None]:
        """The amount of data, as far as it is known."""
        batches = None if self._is_pair else self.steps
        return {"number of examples": self._order.examples, "number of batches": batches}

    def known_batches(self) -> Iterable[Batch]:
        """The data that is at hand: all of a pair or of a list, and the first batch of any other iterable."""
        return batches(self._data) if isinstance(self._data, list) and not self._is_pair else [self.first]

    def another_pass(self) -> Iterator[Batch] | None:
        """A loader's batches anew, as they may now be shuffled or augmented. Other data does not change."""
        if self._is_pair or isinstance(self._data, list | Iterator):
            return None
        self._begun = None  # A loader may not allow two passes at once.
        return batches(self._data)

    def resumed(self, place: DataPosition) -> DataPosition:
        """Where to carry on. An epoch that has begun keeps its order, or starts again if that cannot fit."""
        order = place.order or self._order
        if place.batches and (order[:2] == self._order[:2] or place.examples == order.examples):
            return place._replace(order=order)
        return DataPosition(place.epochs, order=self._order)

    def chunks(self, after: DataPosition, most: float, room: float = 0) -> Iterator[Chunk]:
        """What is left of an epoch. An iterable is asked for at `most` that many more batches.

        Up to `room` bytes of a pair stay on the device, as `Rows`, for all the epochs.
        """
        epoch, readers = after.epochs + 1, self._readers
        assert after.order is not None
        if after.examples == after.order.examples:
            return
        if self._is_pair:
            rows = np.arange(count(self.first))
            if after.order.seed is not None:
                np.random.default_rng([*after.order.seed, epoch]).shuffle(rows)
            self._stays = self._stays or kept_on_the_device(self.first, room)
            yield from chunks_of_rows(
                self.first, rows[after.examples // readers :], self.batch_size // readers, self._stays
            )
            return
        source, self._begun = self._begun or batches(self._data, epoch), None
        if (skipped := sum(map(count, itertools.islice(source, after.batches))) * readers) != after.examples:
            raise ValueError(
                f"the run to resume had other data: the first {after.batches} batches of epoch {epoch} held "
                f"{after.examples} examples, and now hold {skipped}"
            )
        yield from chunks_of_batches(
            itertools.islice(source, None if math.isinf(most) else int(most)), self._lengths
        )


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
