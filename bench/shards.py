"""The bytes that one device holds of a sharded run with Adam, on 1, 2, 4 and 8 CPU devices.

The run's bytes are those of the returned arrays. The scratch is what XLA needs on each device for a step.
"""

from unittest import mock

import jax
import numpy as np
import optax

import funnet as fn
from funnet.trainer import stepper

BLOCKS, WIDTH, BATCH = 12, 1024, 32
BLOCK = fn.residual(fn.dense(WIDTH) >> fn.relu())
NETS = {"a chain": fn.connect(*[BLOCK] * BLOCKS), "a repeat": fn.repeat(BLOCK, BLOCKS)}
X = np.random.default_rng(0).normal(size=(2 * BATCH, WIDTH)).astype(np.float32)


def bytes_a_device(net, weights, axis, devices):
    with mock.patch.object(stepper, "steps_in_place", wraps=stepper.steps_in_place) as spy:
        run = fn.train(
            net,
            weights,
            (X, X),
            loss=fn.sum_of_squares(),
            optimizer=optax.adam(1e-4),
            batch_size=BATCH,
            epochs=1,
            key=jax.random.key(1),
            progress=False,
            mesh=jax.make_mesh((devices,), (axis,)),
            shard=lambda path, weight: jax.P(*[None] * (weight.ndim - 1), axis),
        )
    held = sum(
        leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves((run.weights, run.optimizer_state))
    )
    compiled = stepper.steps_in_place.lower(*spy.call_args.args).compile()
    return held, compiled.memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(f"The weights are {BLOCKS * (WIDTH + 1) * WIDTH * 4 / 1e6:.0f} MB. Each figure is run + scratch.")
    for name, net in NETS.items():
        weights = jax.device_get(net.init(jax.random.key(0), X))
        for axis in "data", "model":
            figures = (bytes_a_device(net, weights, axis, devices) for devices in (1, 2, 4, 8))
            print(f"{name}, over {axis}:", ", ".join(f"{a / 1e6:.0f} + {b / 1e6:.0f}" for a, b in figures))
