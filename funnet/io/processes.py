"""The processes that train together, and how they stay in step."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from funnet.core import Tree
from funnet.io.transfers import bytes_of, is_scattered, on_host

_T = TypeVar("_T")

_BYTES_A_MESSAGE = 2**22  # Every device holds a few copies of a message.
_SHARED = "Every process stops for this, which happened in process "


@dataclass(frozen=True)
class Processes:
    """This process alone or, if `are_several`, all of JAX's. Every one of them must make the same calls."""

    are_several: bool

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that reports, and that reads and writes checkpoints."""
        return not self.are_several or jax.process_index() == 0

    def broadcast(self, value: ArrayLike) -> np.ndarray:
        """The value that the leader gave, bit for bit. The others give one of the same shape and dtype."""
        value = np.asarray(value)
        if not self.are_several:
            return value
        from jax.experimental.multihost_utils import broadcast_one_to_all

        result = value if self.is_leader else np.empty(value.shape, value.dtype)
        content = bytes_of(result)
        for start in range(0, len(content), _BYTES_A_MESSAGE):
            part = content[start : start + _BYTES_A_MESSAGE]
            message = broadcast_one_to_all(part)
            if not self.is_leader:
                part[:] = message
        return result

    def broadcast_object(self, value: _T) -> _T:
        """The leader's small Python object. What the others give is not used."""
        if not self.are_several:
            return value
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        size = int(self.broadcast(len(own)))
        content = self.broadcast(own if self.is_leader else np.empty(size, np.uint8))
        return value if self.is_leader else pickle.loads(content.tobytes())

    def gather(self, value: ArrayLike) -> np.ndarray:
        """Every process's small value, stacked in their order. All give the same shape and dtype."""
        value = np.asarray(value)
        if not self.are_several:
            return value[None]
        from jax.experimental.multihost_utils import process_allgather

        rows = process_allgather(bytes_of(value))  # As bytes, since JAX would round 64-bit numbers.
        return rows.view(value.dtype).reshape(len(rows), *value.shape)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises an error in any process, it does in every one, so that none is left waiting."""
        try:
            yield
        except BaseException as error:
            if self.are_several:
                self._first_error(error)
                error.add_note(f"{_SHARED}{jax.process_index()}.")
            raise
        if self.are_several and (others := self._first_error(None)) is not None:
            raise others

    def have_shared(self, error: BaseException) -> bool:
        """Whether every process is raising an error, as `sharing_errors` makes sure."""
        return not self.are_several or any(
            note.startswith(_SHARED) for note in getattr(error, "__notes__", ())
        )

    def _first_error(self, own: BaseException | None) -> BaseException | None:
        """A copy of the error of the first process that has one."""
        content = b"" if own is None else _pickled(own)
        sizes = self.gather(len(content))
        if not sizes.any():
            return None
        first = int(np.flatnonzero(sizes)[0])
        contents = self.gather(np.frombuffer(content.ljust(sizes.max()), np.uint8))
        error = pickle.loads(contents[first, : sizes[first]].tobytes())
        error.add_note(f"{_SHARED}{first}.")
        return error

    def agree_on(self, tree: Tree) -> bool:
        """Whether all have the same values. Of a scattered array, only the shape and dtype count."""
        if not self.are_several:
            return True
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(tree):
            has_values = not (isinstance(leaf, jax.ShapeDtypeStruct) or is_scattered(leaf))
            array = on_host(leaf) if has_values else leaf
            digest.update(f"{array.dtype} {array.shape}".encode())
            if has_values:
                digest.update(bytes_of(array).data)
        return len(np.unique(self.gather(np.frombuffer(digest.digest(), np.uint8)), axis=0)) == 1

    def require_agreement(self, what: str, tree: Tree) -> None:
        """Refuse, in every process, values that are not the same in all."""
        if not self.agree_on(tree):
            raise ValueError(f"every process must give train the same {what}")


def _pickled(error: BaseException) -> bytes:
    """`error` as bytes or, if it cannot be made again from those, an error with its words."""
    try:
        pickle.loads(content := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return content
