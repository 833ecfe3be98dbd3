"""The processes that train together, and how they stay in step."""

import hashlib
from dataclasses import dataclass

import jax
import numpy as np

from funnet.core.tracers import unwrap_key
from funnet.core.types import Tree


@dataclass(frozen=True)
class Processes:
    """This process alone or, if `are_several`, all of JAX's. Every one of them must make the same calls."""

    are_several: bool

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that reports, and that reads and writes checkpoints."""
        return not self.are_several or jax.process_index() == 0

    def broadcast(self, value: int | np.ndarray) -> np.ndarray:
        """The value that the leader gave. The others give one of the same shape and dtype."""
        if not self.are_several:
            return np.asarray(value)
        from jax.experimental.multihost_utils import broadcast_one_to_all

        return np.asarray(broadcast_one_to_all(value)).astype(np.asarray(value).dtype)

    def broadcast_bytes(self, content: bytes) -> bytes:
        """The leader's `content`, whose length the others need not know."""
        size = int.from_bytes(self.broadcast(np.frombuffer(len(content).to_bytes(8), np.uint8)))
        own = np.frombuffer(content, np.uint8) if self.is_leader else np.zeros(size, np.uint8)
        return self.broadcast(own).tobytes() if size else b""

    def require_agreement(self, what: str, tree: Tree) -> None:
        """Refuse, in every process, values that are not the same in all."""
        if not self.are_several:
            return
        from jax.experimental.multihost_utils import process_allgather

        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(tree):
            digest.update(np.asarray(unwrap_key(leaf)).tobytes())
        if len(np.unique(process_allgather(np.frombuffer(digest.digest(), np.uint8)), axis=0)) > 1:
            raise ValueError(
                f"every process must give train the same {what}; each takes its own share of a batch"
            )
