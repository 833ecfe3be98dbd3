"""Moving one array between the host and devices, however it is sharded, and leaving no copy behind."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

from funnet.core import Tree
from funnet.utils.jit import unwrap_key


def is_on_devices(leaf: Any) -> bool:
    """Whether `leaf` is a JAX array with values, which a tracer is not."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_scattered(leaf: Any) -> bool:
    """Whether some process lacks a part of `leaf`. Every process gets the same answer."""
    if not is_on_devices(leaf) or leaf.sharding.is_fully_addressable:
        return False
    parts = defaultdict(set)
    for device, index in leaf.sharding.devices_indices_map(leaf.shape).items():
        parts[device.process_index].add(str(index))
    whole = set().union(*parts.values())
    return any(parts[process] != whole for process in range(jax.process_count()))


def whole_bits(leaf: Any) -> Any:
    """An array with the bits of `leaf` that is not scattered. If `leaf` is, every process must call this."""
    if not is_scattered(leaf):
        return leaf
    with jax.set_mesh(None):
        array = unwrap_key(leaf)
        bits = jax.dtypes.itemsize_bits(array.dtype)
        if bits < 32 and jnp.issubdtype(array.dtype, jnp.floating):  # XLA would widen it, and alter its NaNs.
            array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
        gather = jax.jit(_same, out_shardings=NamedSharding(leaf.sharding.mesh, jax.P()))
        return gather(array).block_until_ready()


def on_host(leaf: Any) -> np.ndarray:
    """The values of an array that is not scattered. They may be a view, which blocks donation while alive."""
    if not is_on_devices(leaf):
        return np.asarray(leaf)
    array = unwrap_key(leaf)
    shards = {str(shard.index): shard for shard in array.addressable_shards}.values()
    if len(shards) == 1:
        return _values(*shards)
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = _values(shard)
    return whole


def whole_on_host(leaf: Any) -> np.ndarray:
    """The values of any array, or the data of its keys. If it is scattered, every process must call this."""
    return on_host(whole_bits(leaf)).view(unwrap_key(leaf).dtype) if is_scattered(leaf) else on_host(leaf)


def placed_like(values: np.ndarray, like: Any) -> jax.Array:
    """A copy of `values` with the sharding of `like` if that spans devices, or else on the default device."""
    if (sharding := _spanning(like)) is None:
        return _copy(values, None)
    indices = sharding.addressable_devices_indices_map(like.shape)
    shards = [_copy(np.asarray(values[index]), device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, shards)


def automatic(mesh: Mesh) -> Mesh:
    """`mesh` with automatic axes, on which layers may leave their shardings unstated."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)


def is_divided(leaf: Any) -> bool:
    """Whether `leaf` is an array of which the devices of a mesh have different parts."""
    return is_on_devices(leaf) and isinstance(leaf.sharding, NamedSharding) and not leaf.is_fully_replicated


@contextmanager
def on_automatic_axes(tree: Tree) -> Iterator[Tree]:
    """A block in which XLA alone decides how to compute with `tree`, if some of its arrays are divided."""

    def retyped(leaf: Any) -> Any:
        if not isinstance(sharding := leaf.sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
            return leaf
        return jax.device_put(leaf, sharding.update(mesh=automatic(sharding.mesh)))

    if not any(map(is_divided, jax.tree.leaves(tree))):
        yield tree
        return
    with jax.set_mesh(None):
        yield jax.tree.map(retyped, tree)


def bytes_of(values: np.ndarray) -> np.ndarray:
    """The bytes of `values` in row-major order. They are a view if the values lie in that order."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _copy(values: np.ndarray, device: Any) -> jax.Array:
    """`values` in a device's own memory. The CPU may borrow NumPy's, which cannot be donated."""
    array = jax.device_put(values, device)
    if is_on_devices(array) and array.unsafe_buffer_pointer() == values.ctypes.data:
        array = jax.device_put(array, may_alias=False)  # This flag has no effect on NumPy's arrays.
    return jax.block_until_ready(array)


def _spanning(like: Any) -> Sharding | None:
    """The sharding of `like`, if it has one over several devices."""
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # This comes from jax.eval_shape, which names no devices. The mesh that is set may supply them.
        is_set = not sharding.mesh.empty and sharding.mesh == jax.sharding.get_abstract_mesh()
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding.spec) if is_set else None
    return sharding if sharding is not None and sharding.num_devices > 1 else None


def _values(shard: jax.Shard) -> np.ndarray:
    """JAX keeps a host copy on the array that it was asked for, so ask a new one with the same memory."""
    data = shard.data
    return np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))


def _same(array: jax.Array) -> jax.Array:
    return array
