"""Where training runs: on the default device, or data-parallel on a mesh, which may span processes.

Every device has all the weights and a share of each batch. The step is written for the whole batch, and
XLA divides it, so batch statistics and random masks are what one device would compute.
"""

import hashlib
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from funnet.core.errors import describe
from funnet.core.tracers import bare, is_key
from funnet.core.types import Tree
from funnet.learning.chunks import Chunk


class Devices:
    """Moves arrays to and from the devices, and keeps processes in step.

    Attributes:
        sharding: How a batch is spread, or `None` without a mesh.
        several: Whether the mesh spans processes.
        leads: Whether this is the process that reports, and reads and writes checkpoints.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        self.sharding, self.several = None, False
        if mesh is not None:
            if not isinstance(mesh, Mesh):
                raise TypeError(
                    f"mesh must be a Mesh, as from jax.make_mesh((4,), ('data',)), not {describe(mesh)}"
                )
            # Every axis shares the batch. An automatic axis lets layers leave their shardings unstated.
            flat = Mesh(mesh.devices.ravel(), ("batch",), axis_types=(AxisType.Auto,))
            self.sharding = NamedSharding(flat, jax.P("batch"))
            processes = {device.process_index for device in flat.devices}
            self.several = processes != {jax.process_index()}
            if self.several and len(processes) != jax.process_count():
                raise ValueError(
                    f"the mesh must have devices of this process alone, or of all {jax.process_count()}"
                )
        self.leads = not self.several or jax.process_index() == 0

    def scope(self) -> AbstractContextManager[Any]:
        """A context without the mesh that the caller may have set."""
        return nullcontext() if self.sharding is None else jax.set_mesh(None)

    def copied(self, tree: Tree) -> Tree:
        """`tree` on every device."""
        return jax.device_put(tree) if self.sharding is None else self._placed(tree, jax.P())

    def shared_out(self, chunk: Chunk) -> Tree:
        """A chunk's batches. If they do not divide evenly, every device gets them whole."""
        if self.sharding is None or chunk.batch_size % self.sharding.mesh.size:
            return self.copied(chunk.stacked)
        return self._placed(chunk.stacked, jax.P(None, "batch"))

    def warn_if_uneven(self, size: int) -> None:
        """Say so if the usual batch gains nothing from the mesh."""
        if self.sharding is not None and self.leads and size % (devices := self.sharding.mesh.size):
            warnings.warn(
                f"{size} examples do not divide among {devices} devices, so each device computes them all; "
                f"make the batch size a multiple of {devices}",
                stacklevel=3,
            )

    def gathered(self, tree: Tree) -> Tree:
        """`tree` as ordinary arrays on this process's default device."""
        return tree if self.sharding is None else _rebuilt(tree, jnp.asarray)

    def leaders(self, content: bytes) -> bytes:
        """The `content` that the leading process gave. Every process must call this."""
        if not self.several:
            return content
        from jax.experimental.multihost_utils import broadcast_one_to_all

        size = int.from_bytes(
            broadcast_one_to_all(np.frombuffer(len(content).to_bytes(8), np.uint8)).astype(np.uint8)
        )
        mine = np.frombuffer(content, np.uint8) if self.leads else np.zeros(size, np.uint8)
        return broadcast_one_to_all(mine).astype(np.uint8).tobytes() if size else b""

    def require_agreement(self, what: str, tree: Tree) -> None:
        """Refuse, in every process, values that are not the same in all."""
        if self.several:
            from jax.experimental.multihost_utils import process_allgather

            digest = hashlib.sha256()
            for leaf in jax.tree.leaves(tree):
                digest.update(np.asarray(bare(leaf)).tobytes())
            if len(np.unique(process_allgather(np.frombuffer(digest.digest(), np.uint8)), axis=0)) > 1:
                raise ValueError(
                    f"every process must give train the same {what}; each takes its own share of a batch"
                )

    def _placed(self, tree: Tree, spec: jax.P) -> Tree:
        assert self.sharding is not None
        sharding = self.sharding.update(spec=spec)
        return _rebuilt(
            tree, lambda host: jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
        )


def _rebuilt(tree: Tree, place: Any) -> Tree:
    """`tree` with each array brought to the host, and then handed to `place`."""

    def move(leaf: Any) -> Any:
        moved = place(np.asarray(bare(leaf)))
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(leaf)) if is_key(leaf) else moved

    return jax.tree.map(move, tree)
