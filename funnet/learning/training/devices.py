"""Where training runs: on the default device, or data-parallel on a mesh, which may span processes.

Every device has all the weights and a share of each batch. The step is written for the whole batch, and
XLA divides it, so batch statistics and random masks are what one device would compute.
"""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from funnet.core.errors import describe
from funnet.core.tracers import is_key, unwrap_key
from funnet.core.types import Tree
from funnet.learning.processes import Processes
from funnet.learning.training.chunks import Chunk


class Devices:
    """Moves arrays to and from the devices.

    Attributes:
        sharding: How a batch is spread, or `None` without a mesh.
        processes: Those that the mesh spans.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        self.sharding, self.processes = None, Processes(are_several=False)
        if mesh is not None:
            if not isinstance(mesh, Mesh):
                raise TypeError(
                    f"mesh must be a Mesh, as from jax.make_mesh((4,), ('data',)), not {describe(mesh)}"
                )
            # Every axis shares the batch. An automatic axis lets layers leave their shardings unstated.
            flat = Mesh(mesh.devices.ravel(), ("batch",), axis_types=(AxisType.Auto,))
            self.sharding = NamedSharding(flat, jax.P("batch"))
            processes = {device.process_index for device in flat.devices}
            self.processes = Processes(are_several=processes != {jax.process_index()})
            if self.processes.are_several and len(processes) != jax.process_count():
                raise ValueError(
                    f"the mesh must have devices of this process alone, or of all {jax.process_count()}"
                )

    def scope(self) -> AbstractContextManager[Any]:
        """A context without the mesh that the caller may have set."""
        return nullcontext() if self.sharding is None else jax.set_mesh(None)

    def replicated(self, tree: Tree) -> Tree:
        """`tree` on every device."""
        return jax.device_put(tree) if self.sharding is None else self._placed(tree, jax.P())

    def sharded(self, chunk: Chunk) -> Tree:
        """A chunk's batches. If they do not divide evenly, every device gets them whole."""
        if self.sharding is None or chunk.batch_size % self.sharding.mesh.size:
            return self.replicated(chunk.stacked)
        return self._placed(chunk.stacked, jax.P(None, "batch"))

    def room(self, kernels: str | None) -> float:
        """How many bytes of data may stay on the device for a whole epoch.

        The CPU's native kernels read any amount where it is. A GPU gives an eighth of its memory.
        """
        if kernels is not None:
            return math.inf
        if self.sharding is not None or jax.default_backend() == "cpu":
            return 0
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) / 8

    def warn_if_uneven(self, size: int) -> None:
        """Say so if the usual batch gains nothing from the mesh."""
        devices = 1 if self.sharding is None else self.sharding.mesh.size
        if self.processes.is_leader and size % devices:
            warnings.warn(
                f"{size} examples do not divide among {devices} devices, so each device computes them all; "
                f"make the batch size a multiple of {devices}",
                stacklevel=3,
            )

    def gathered(self, tree: Tree) -> Tree:
        """`tree` as ordinary arrays on this process's default device."""
        return tree if self.sharding is None else _rebuilt(tree, jnp.asarray)

    def _placed(self, tree: Tree, spec: jax.P) -> Tree:
        assert self.sharding is not None
        sharding = self.sharding.update(spec=spec)
        return _rebuilt(
            tree, lambda host: jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
        )


def _rebuilt(tree: Tree, place: Any) -> Tree:
    """`tree` with each array brought to the host, and then handed to `place`."""

    def move(leaf: Any) -> Any:
        moved = place(np.asarray(unwrap_key(leaf)))
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(leaf)) if is_key(leaf) else moved

    return jax.tree.map(move, tree)
