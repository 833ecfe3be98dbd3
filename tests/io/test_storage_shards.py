"""Weights and checkpoints go to and from any mesh, one tensor at a time, and leave no copy behind."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import funnet as fn
import stores
from funnet.io.transfers import placed_like
from stores import ALONE, SPECS, assert_holds_values, mesh_of, run_at, shapes_of, spread, store, values

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
ENVIRONMENT |= {"JAX_PLATFORMS": "cpu"}


def on_one_device():
    arrays = jax.tree.map(jnp.asarray, values())
    return arrays | {"keys": jax.random.wrap_key_data(arrays["keys"])}


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def assert_can_be_donated(array):
    """A compiled call writes its result into the very memory of `array`."""
    before = addresses(array)
    assert addresses(jax.jit(jnp.negative, donate_argnums=0)(array)) == before


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", SPECS)
def test_a_file_is_the_same_from_any_mesh_and_loads_on_to_any(tmp_path, kind, spec):
    weights = spread(mesh_of(kind=kind), SPECS[spec])
    fn.save(tmp_path / "sharded", weights)
    fn.save(tmp_path / "plain", on_one_device())
    assert (tmp_path / "sharded").read_bytes() == (tmp_path / "plain").read_bytes()
    for like in weights, shapes_of(weights), on_one_device():
        assert_holds_values(fn.load(tmp_path / "plain", like), like)


def test_a_checkpoint_resumes_on_another_mesh_or_on_none(tmp_path):
    with store(tmp_path) as checkpoints:
        checkpoints.keep(run_at(3, spread(mesh_of(), SPECS["both"])))
    for like in spread(mesh_of((1, 4), AxisType.Explicit), SPECS["columns"]), on_one_device():
        with store(tmp_path) as checkpoints:
            run = checkpoints.restored(run_at(0, shapes_of(like)))
        assert run.steps == 3
        assert_holds_values(run.weights, like)


def test_the_shapes_from_eval_shape_are_sharded_on_the_mesh_that_is_set(tmp_path):
    fn.save(tmp_path / "weights", np.arange(8, dtype=np.float32))
    with jax.set_mesh(mesh_of(kind=AxisType.Explicit)):
        like = jax.eval_shape(lambda: jnp.zeros(8, out_sharding=jax.P("a")))
        shards = fn.load(tmp_path / "weights", like).addressable_shards
    assert [shard.data.tolist() for shard in shards] == [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 2
    assert len(fn.load(tmp_path / "weights", like).devices()) == 1
    assert jax.jit(lambda: fn.load(tmp_path / "weights", like).sum())() == 28


@pytest.mark.parametrize("spec", [None, *SPECS])
def test_arrays_that_were_kept_or_restored_can_be_donated(tmp_path, spec):
    sharding = spec and NamedSharding(mesh_of(), SPECS[spec])
    weights = jnp.ones((64, 64), device=sharding) + 1
    with store(tmp_path) as checkpoints:
        checkpoints.keep(run_at(1, weights))
        assert_can_be_donated(weights)
        assert_can_be_donated(checkpoints.restored(run_at(0, weights)).weights)


def test_an_array_that_could_not_be_kept_can_be_donated(tmp_path):
    weights = jnp.ones((64, 64)) + 1
    with store(tmp_path) as checkpoints, pytest.warns(match="File too large"), stores.files_of_at_most(10):
        checkpoints.keep(run_at(1, weights))
    assert_can_be_donated(weights)


@pytest.mark.parametrize("spec", [None, "rows", "whole"])
def test_an_array_never_borrows_memory_that_happens_to_be_aligned(spec):
    memory = np.zeros(4096 + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:4096].view(np.float32)
    sharding = spec and NamedSharding(mesh_of(), SPECS[spec])
    array = placed_like(aligned, jax.ShapeDtypeStruct(aligned.shape, aligned.dtype, sharding=sharding))
    aligned[:] = 1
    assert not array.any()
    assert_can_be_donated(array)


def test_one_process_gathers_its_own_value():
    assert ALONE.gather(True).tolist() == [True]
    assert ALONE.gather([1, 2**40]).tolist() == [[1, 2**40]]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("layout", ["plain", "sharded"])
def test_memory_grows_by_about_one_tensor(tmp_path, layout):
    command = [sys.executable, stores.__file__, "print_peaks", tmp_path, layout]
    # The Makefile tells the C library to keep freed memory, which would count in the peak.
    usual = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("MALLOC_")}
    output = subprocess.check_output(command, env=usual | {"JAX_NUM_CPU_DEVICES": "4"})
    for path in tmp_path.iterdir():
        path.unlink()
    peaks = json.loads(output)
    assert len(peaks) == 4 and max(peaks.values()) < 1.5, peaks


@pytest.mark.slow
def test_two_processes_store_their_shards_and_share_the_leaders_errors(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, stores.__file__, "one_of_two", tmp_path, port]
    processes = [
        subprocess.Popen([*command, n], env=ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2"}) for n in "01"
    ]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert not (tmp_path / "1").exists()
    names = ["step-000000002.safetensors", "step-000000003.safetensors", "weights", "whole"]
    assert sorted(os.listdir(tmp_path / "0")) == names
    like = on_one_device()
    for name in "weights", "whole":
        assert_holds_values(fn.load(tmp_path / "0" / name, like), like)
    with store(tmp_path) as checkpoints:
        assert_holds_values(checkpoints.restored(run_at(0, like)).weights, like)
