"""One small run of training, for tests and for the processes that they start."""

import multiprocessing
import os
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import optax

import funnet as fn
from funnet.trainer import stepper

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(43, 6, 6, 2)).astype(np.float32)
LABELS = X[:, 0, :3, 0].argmax(1).astype(np.int32)
NET = fn.connect(
    body=fn.conv2d(4, 3, bias=False) >> fn.batch_norm() >> fn.relu() >> fn.max_pool2d(2) >> fn.flatten(),
    head=fn.dropout(0.2) >> fn.dense(3),
)
LOSS = fn.softmax_cross_entropy()
OPTIMIZER = optax.sgd(optax.cosine_decay_schedule(0.05, 1000), momentum=0.9)


def train(data=(X, LABELS), net=NET, weights=None, **options):
    """Five batches of 8 and one of 3 make an epoch."""
    weights = net.init(jax.random.key(0), X) if weights is None else weights
    recipe = dict(loss=LOSS, optimizer=OPTIMIZER, batch_size=8, epochs=3, key=jax.random.key(1))
    return fn.train(net, weights, data, **recipe | options)


def assert_same_run(run, expected):
    arrays = ((each.weights, each.optimizer_state) for each in (run, expected))
    chex.assert_trees_all_equal(*arrays, strict=True)
    assert run.history == expected.history


def steps_in(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.glob("step-*.safetensors"))


def until_killed(folder):
    """It writes a checkpoint after every step, and does not end before its parent does."""
    jax.config.update("jax_compilation_cache_dir", f"{folder}.compiled")  # A kill may cut an entry short.
    stepper._SECONDS_A_CALL = 0
    train(epochs=500, checkpoints=folder, checkpoint_seconds=0)
    multiprocessing.parent_process().join()


def in_two_processes(script, folder):
    """Run `script folder port number` twice at once, and return what each printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = dict(env=environment | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE, text=True)
    processes = [subprocess.Popen([sys.executable, script, folder, port, n], **options) for n in "01"]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


def join_the_other_process(port, process):
    """Each of the two has two devices."""
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    return int(process)


def _one_of_two(folder, port, process):
    """Each process has a folder of its own, as on separate machines."""
    join_the_other_process(port, process)
    options = dict(mesh=jax.make_mesh((4,), ("data",)), checkpoints=f"{folder}/checkpoints-{process}")
    try:
        train(**options, key=jax.random.key(int(process)))
    except ValueError as error:
        print(error)
    train(**options, callback=lambda run: process == "0", validation=(X, LABELS))
    run = train(**options, epochs=4)
    fn.save(f"{folder}/weights-{process}", run.weights, {"losses": [epoch.loss for epoch in run.history]})


if __name__ == "__main__":
    _one_of_two(*sys.argv[1:])
