"""Arrays to store, and what the processes that the tests of storage start do with them."""

import contextlib
import json
import os
import resource
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import funnet as fn
from funnet.io.checkpoints import Checkpoints
from funnet.io.processes import Processes
from funnet.io.run import Position, Run

ALONE = Processes(are_several=False)
SPECS = {"rows": jax.P("a"), "columns": jax.P(None, "b"), "both": jax.P("b", "a"), "whole": jax.P()}


class Facts(dict):
    """Stands in for an experiment."""

    def record(self, run):
        return self

    def carry_on_from(self, run, held, folder):
        if held != self:
            raise ValueError(f"the checkpoint is from a different run: it has {held}")


def store(folder, processes=ALONE, **facts):
    return Checkpoints(folder, 60, Facts(facts), processes)


def run_at(step, weights):
    return Run(weights, (), history=(), position=Position(step, step, 1.0))


def mesh_of(shape=(2, 2), kind=AxisType.Auto):
    return jax.make_mesh(shape, ("a", "b"), axis_types=(kind, kind), devices=jax.devices("cpu"))


def values():
    """NumPy arrays of random bits, NaNs among them, and the data of some keys."""
    rng = np.random.default_rng(0)
    arrays = {
        name: rng.integers(limit, size=(8, 256 * jnp.dtype(name).itemsize), dtype=np.uint8).view(name)
        for name, limit in dict(float32=256, bfloat16=256, float8_e4m3fn=256, uint4=16, bool=2).items()
    }
    return arrays | {
        "keys": rng.integers(2**32, size=(8, 4, 2), dtype=np.uint32),
        "count": np.int32([7])[0, ...],
    }


def spread(mesh, spec):
    """`values()` as JAX arrays on `mesh`."""
    arrays = {
        name: jax.make_array_from_callback(
            value.shape, NamedSharding(mesh, spec if value.ndim else jax.P()), value.__getitem__
        )
        for name, value in values().items()
    }
    return arrays | {"keys": jax.random.wrap_key_data(arrays["keys"])}


def shapes_of(arrays):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), arrays)


def assert_holds_values(arrays, like):
    """Each device has the bits of `values()` that the sharding in `like` gives it."""
    for name, value in values().items():
        array = arrays[name]
        assert (array.shape, array.dtype) == (like[name].shape, like[name].dtype)
        assert array.sharding.is_equivalent_to(like[name].sharding, array.ndim), name
        for shard in (jax.random.key_data(array) if name == "keys" else array).addressable_shards:
            assert np.asarray(shard.data).tobytes() == value[shard.index].tobytes(), name


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def hold_with_a_worker(folder):
    """Hold the folder and fork. Both processes live until their input ends."""
    with store(folder), warnings.catch_warnings(action="ignore"):
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
            print("outlived", flush=True)
            os._exit(0)
        sys.stdin.read()


def print_peaks(folder, layout):
    """The most memory that each call takes beyond the arrays, counted in tensors. There are twelve."""

    def bytes_in(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))

    def peak(call):
        Path("/proc/self/clear_refs").write_text("5")
        before, arrays = bytes_in("VmRSS"), jax.block_until_ready(jax.tree.leaves(call()))
        return (bytes_in("VmHWM") - before) / weights[0].nbytes - len(arrays)

    sharding = NamedSharding(mesh_of(), SPECS["both"]) if layout == "sharded" else None
    weights = jax.block_until_ready([jnp.full((2500, 5000), 1.0 + i, device=sharding) for i in range(12)])
    with store(folder) as checkpoints:
        calls = {
            "save": lambda: fn.save(f"{folder}/weights", weights),
            "load": lambda: fn.load(f"{folder}/weights", weights),
            "keep": lambda: checkpoints.keep(run_at(1, weights)),
            "restored": lambda: checkpoints.restored(run_at(0, weights)).weights,
        }
        print(json.dumps({name: peak(call) for name, call in calls.items()}))


def one_of_two(root, port, process):
    """Each process has a folder of its own, as on separate machines. Only the leader's exists."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    jax.config.update("jax_enable_compilation_cache", False)  # It cannot be written when the disk is full.
    warnings.simplefilter("error")
    both, is_leader, folder = Processes(are_several=True), process == "0", Path(root, process)
    mesh, other_mesh = mesh_of(), mesh_of((4, 1), AxisType.Explicit)
    weights, whole = spread(mesh, SPECS["both"]), spread(mesh, SPECS["whole"])
    like = shapes_of(explicit := spread(other_mesh, SPECS["rows"]))

    assert both.gather(2**40 + int(process)).tolist() == [2**40, 2**40 + 1]
    assert both.gather([is_leader, True]).tolist() == [[True, True], [False, True]]
    long = np.arange(1_200_000.0)
    assert np.array_equal(both.broadcast(long if is_leader else 0 * long), long)
    both.require_agreement("weights", (weights, whole, like, "text"))
    for unlike in {"w": jnp.full(2, int(process))}, weights["float32" if is_leader else "bfloat16"]:
        with pytest.raises(ValueError, match="the same weights"):
            both.require_agreement("weights", unlike)

    with pytest.raises(FileNotFoundError, match="there is no folder"):
        fn.save(folder / "weights", weights)
    with store(folder, both) as checkpoints:
        with jax.set_mesh(other_mesh):
            fn.save(folder / "weights", explicit)
        assert_holds_values(fn.load(Path(root, "0/weights"), weights), weights)
        with pytest.raises(BlockingIOError, match="another run"), store(folder, both):
            pass
        if is_leader:  # With no help from the other, since the leader has all of each array.
            checkpoints.keep(run_at(1, whole))
            fn.save(folder / "whole", spread(mesh, SPECS["columns"]))
        for step in 1, 2, 2, 3:
            checkpoints.keep(run_at(step, weights))
        with files_of_at_most(100):
            with pytest.warns(match="are intact") if is_leader else contextlib.nullcontext():
                checkpoints.keep(run_at(4, weights))
            with pytest.raises(OSError, match="File too large"):
                fn.save(folder / "weights", weights)

    def restored(**facts):
        with store(folder, both, **facts) as checkpoints:
            run = checkpoints.restored(run_at(0, like))
        assert_holds_values(run.weights, like)
        return run.steps

    def damage(step):
        if is_leader:
            path = folder / f"step-{step:09}.safetensors"
            path.write_bytes(path.read_bytes()[:-1] + b"\xff")

    assert restored() == 3
    with pytest.raises(ValueError, match="different run: it has"):
        restored(key=1)
    damage(3)
    with pytest.warns(match="checksum is wrong"):
        assert restored() == 2
    if is_leader:
        Path(root, "step-000000002.safetensors").write_bytes(
            (folder / "step-000000002.safetensors").read_bytes()
        )
    damage(2)
    with pytest.raises(ValueError, match="no checkpoint is sound"):
        restored()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
