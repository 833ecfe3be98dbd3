"""The user's data, as each epoch reads it, and the facts by which a checkpoint knows it."""

import itertools
import math
import zlib
from collections.abc import Iterator, Sized
from functools import reduce

import jax
import numpy as np

from funnet.core.arguments import whole_number
from funnet.learning.data import Batch, Data, batches, count, is_pair
from funnet.learning.run import Place
from funnet.learning.training.chunks import Chunk, chunks_of_batches, chunks_of_rows, growing_lengths
from funnet.learning.transfers import bytes_of


class Feed:
    """The chunks of each epoch. A pair is shuffled by `key`, if there is one, and the epoch's number.

    With several `readers`, `data` is this process's share. Sizes and places count the examples of them all.

    Attributes:
        first: The whole of a pair, or an iterable's first batch.
        batch_size: The size of the first batch.
        steps: The number of batches in an epoch, if that is known.
    """

    def __init__(self, data: Data, batch_size: int | None, key: jax.Array | None, readers: int = 1) -> None:
        self._data, self._is_pair, self._readers, source = data, is_pair(data), readers, batches(data)
        self.first = next(source)
        self._begun: Iterator[Batch] | None = itertools.chain([self.first], source)
        self._seed = None if key is None else np.asarray(jax.random.key_data(key)).tolist()
        self._lengths, examples = growing_lengths(), count(self.first) * readers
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

    def facts(self) -> dict[str, object]:
        """What must be the same for a run to carry on from a position in this data."""
        if not self._is_pair:
            return {"batch size": self.batch_size, "number of batches": self.steps}
        facts: dict[str, object] = {
            "batch size": self.batch_size,
            "number of examples": count(self.first) * self._readers,
            "shuffle": self._seed is not None,
        }
        if self._readers == 1:
            labels = [leaf for leaf in jax.tree.leaves(self.first[1]) if leaf.dtype.kind in "iub"]
            facts["labels"] = [zlib.crc32(leaf.astype("<i8").tobytes()) for leaf in labels]
        return facts

    def checksum(self) -> int | None:
        """A checksum of all of a pair. An iterable has none, since it may vary its batches on purpose."""
        leaves = map(bytes_of, jax.tree.leaves(self.first))
        return reduce(lambda sofar, leaf: zlib.crc32(leaf.data, sofar), leaves, 0) if self._is_pair else None

    def chunks(self, after: Place, most: float, room: float = 0) -> Iterator[Chunk]:
        """What is left of an epoch. An iterable is asked for at `most` that many more batches.

        Up to `room` bytes of a pair may be read where they are, as `Rows`.
        """
        epoch, readers = after.epochs + 1, self._readers
        if self._is_pair:
            order = np.arange(count(self.first))
            if self._seed is not None:
                np.random.default_rng([*self._seed, epoch]).shuffle(order)
            yield from chunks_of_rows(
                self.first, order[after.examples // readers :], self.batch_size // readers, room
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
