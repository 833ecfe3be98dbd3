"""Where training runs: on the default device, or on a mesh, which may span processes.

Each device has a share of each batch, and all the weights or the shards that the user chose. The step is
written for the whole batch and the whole weights, and XLA divides it. So batch statistics and random masks
are what one device would compute.
"""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from funnet.core import Tree, Weights, describe
from funnet.io.processes import Processes
from funnet.io.run import Run, map_arrays
from funnet.io.transfers import automatic, whole_on_host
from funnet.trainer.chunks import Chunk
from funnet.trainer.shards import Shard, Shards, ways
from funnet.utils.arguments import require_flag
from funnet.utils.jit import is_key


class Devices:
    """Moves arrays to and from the devices.

    Attributes:
        sharding: How a batch is spread, or `None` without a mesh.
        shards: How the weights are divided, or `None` without a mesh.
        is_sharded: Whether the user chose that.
        processes: Those that the mesh spans.
        readers: The number of processes whose data makes up a batch.
    """

    def __init__(self, mesh: Mesh | None, shard: Shard | None, local_data: bool, weights: Weights) -> None:
        require_flag(local_data, "local_data")
        self.sharding, self.shards, self.is_sharded = None, None, shard is not None
        self.processes, self.readers = Processes(are_several=False), 1
        if not (shard is None or callable(shard)):
            raise TypeError(f"shard must be a function of a weight's path and shape, not {describe(shard)}")
        if mesh is None:
            if shard is not None or local_data:
                raise ValueError(f"{'local_data' if shard is None else 'shard'} needs a mesh")
            return
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh must be a Mesh, as from jax.make_mesh((4,), ('data',)), not {describe(mesh)}"
            )
        processes = {device.process_index for device in mesh.devices.flat}
        self.processes = Processes(are_several=processes != {jax.process_index()})
        if self.processes.are_several and len(processes) != jax.process_count():
            raise ValueError(
                f"the mesh must have devices of this process alone, or of all {jax.process_count()}"
            )
        self.readers = len(processes) if local_data else 1
        if shard is None:
            self.shards = Shards(automatic(Mesh(mesh.devices.ravel(), ("batch",))))
        else:
            self.shards = Shards.chosen(automatic(mesh), shard, weights)
        self.sharding = NamedSharding(self.shards.mesh, jax.P(self.shards.batch_axes or None))

    @property
    def sees_all(self) -> bool:
        """Whether this process has all of the weights and all of each batch."""
        return not (self.processes.are_several and (self.is_sharded or self.readers > 1))

    def scope(self) -> AbstractContextManager[Any]:
        """A context without the mesh that the caller may have set."""
        return nullcontext() if self.sharding is None else jax.set_mesh(None)

    def placed(self, tree: Tree) -> Tree:
        """`tree` on the devices, where whatever is not shaped like a sharded weight is whole on each."""
        if self.shards is None:
            return jax.tree.map(jnp.asarray, tree)
        return jax.tree.map(_placed, tree, self.shards.of(tree))

    def gathered(self, run: Run) -> Run:
        """`run` as the user gets it: sharded if that was asked for, and otherwise in ordinary arrays."""
        return run if self.sharding is None or self.is_sharded else map_arrays(ordinary, run)

    def sharded(self, chunk: Chunk) -> Tree:
        """A chunk's batches. If they do not divide evenly, every device gets them whole."""
        if self.sharding is None:
            return jax.device_put(chunk.stacked)
        mesh, stacked, size = self.sharding.mesh, chunk.stacked, self.whole_batch(chunk.batch_size)
        if self.readers > 1 and size % mesh.size == 0:
            # Each device takes rows of its own process. The step then moves them to where they are used.
            rows = NamedSharding(mesh, jax.P(None, mesh.axis_names))
            return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(rows, leaf), stacked)
        if self.readers > 1:
            stacked = jax.tree.map(lambda leaf: np.concatenate(self.processes.gather(leaf), axis=1), stacked)
        spec = jax.P() if size % self._ways else jax.P(None, *self.sharding.spec)
        return jax.tree.map(lambda leaf: _placed(leaf, NamedSharding(mesh, spec)), stacked)

    def whole_batch(self, size: int) -> int:
        """The size of a batch of which this process has read `size` examples."""
        return size * self.readers

    def room(self, kernels: str | None) -> float:
        """How many bytes of data may stay on the device.

        The CPU's native kernels read any amount where it is. A GPU gives an eighth of its memory.
        """
        if kernels is not None:
            return math.inf
        if self.sharding is not None or jax.default_backend() == "cpu":
            return 0
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0) / 8

    def warn_if_uneven(self, size: int) -> None:
        """Say so if the usual batch gains nothing from the mesh."""
        if self.processes.is_leader and size % self._ways:
            warnings.warn(
                f"{size} examples do not divide among {self._ways} devices, so each device computes them "
                f"all; make the batch size a multiple of {self._ways}",
                stacklevel=3,
            )

    @property
    def _ways(self) -> int:
        return 1 if self.sharding is None else ways(self.sharding.mesh, self.sharding.spec[0])


def ordinary(tree: Tree) -> Tree:
    """`tree` as arrays on this process's default device."""
    return jax.tree.map(lambda leaf: _rewrapped(jnp.array(whole_on_host(leaf)), leaf), tree)


def _placed(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
        return jax.device_put(leaf, sharding)
    host = whole_on_host(leaf)
    return _rewrapped(jax.make_array_from_callback(host.shape, sharding, host.__getitem__), leaf)


def _rewrapped(array: jax.Array, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if is_key(like) else array
