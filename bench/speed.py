"""Training speed against Flax with `jax.grad`: `make bench`.

Every contender trains the same network from the same weights on the same digits, with SGD in
float32. Their losses must agree before anything is timed. Rounds are interleaved, and a speed-up is
the median of the ratios within a round, because a machine's speed drifts between rounds.

The step loops get their best form: buffers are donated, batches are cut and on the device
beforehand, and nothing waits for a loss. `funnet.train` is timed whole, from NumPy arrays.
"""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import funnet as fn

OPTIMIZER = optax.sgd(0.1)
LOSS = fn.softmax_cross_entropy()
KEY = jax.random.key(0)
PEER = "Flax, jitted step"

Contender = Callable[[np.ndarray, np.ndarray], Callable[[], float]]
"""Takes the examples, and returns a function that trains on them once and gives their mean loss."""


class PaperMLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        x = nn.Dense(256, name="1")(x)
        x = nn.Dense(256, name="2")(x)
        return nn.Dense(10, name="3")(x)


class PaperCNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(nn.Conv(32, (5, 5), padding="VALID", name="0")(x)), (2, 2), (2, 2))
        x = nn.max_pool(nn.relu(nn.Conv(64, (3, 3), padding="VALID", name="3")(x)), (2, 2), (2, 2))
        x = nn.Dense(1024, name="7")(x.reshape(len(x), -1))
        return nn.Dense(10, name="8")(x)


def step_loop(value_and_grad: Callable[..., Any], start: Any, batch_size: int) -> Contender:
    """A Python loop over one jitted step."""

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = value_and_grad(weights, x, labels)
        updates, state = OPTIMIZER.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    def prepare(x: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
        cuts = (slice(i, i + batch_size) for i in range(0, len(x), batch_size))
        batches = [(jnp.array(x[cut]), jnp.array(labels[cut])) for cut in cuts]

        def run() -> float:
            weights, state, losses = jax.tree.map(jnp.array, start), OPTIMIZER.init(start), []
            for batch in batches:
                weights, state, loss = step(weights, state, *batch)
                losses.append(loss)
            jax.block_until_ready(weights)
            return float(np.mean(jax.device_get(losses)))

        return run

    return prepare


def contenders(net: fn.Layer, module: nn.Module, weights: Any, batch_size: int) -> dict[str, Contender]:
    def flax_loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = module.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def by_hand(weights: Any, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
        found = fn.backprop(net, LOSS)(weights, x, labels, fn.training(KEY))
        return found.loss, found.grads

    def train(x: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
        recipe = {"loss": LOSS, "optimizer": OPTIMIZER, "batch_size": batch_size, "epochs": 1, "key": KEY}
        return lambda: (
            fn.train(net, weights, (x, labels), **recipe, shuffle=False, progress=False).history[0].loss
        )

    params = {str(index): part for index, part in enumerate(weights) if part}
    return {
        PEER: step_loop(jax.value_and_grad(flax_loss), params, batch_size),
        "funnet, jitted step": step_loop(by_hand, weights, batch_size),
        "funnet.train": train,
    }


def race(name: str, module: nn.Module, steps: int, batch_size: int, rounds: int) -> None:
    (x, labels), _ = fn.datasets.mnist_sample()
    rows = np.arange(steps * batch_size) % len(x)
    x, labels = x[rows], labels[rows]
    net = fn.models.build(name)
    field = contenders(net, module, net.init(KEY, x), batch_size)

    few = 5 * batch_size  # Rounding differences grow with every step, so agreement is checked on a few.
    losses = {who: prepare(x[:few], labels[:few])() for who, prepare in field.items()}
    if not np.allclose(list(losses.values()), losses[PEER], rtol=1e-4, atol=0):
        raise SystemExit(f"{name}: the losses disagree: {losses}")

    runs = {who: prepare(x, labels) for who, prepare in field.items()}
    times: dict[str, list[float]] = {who: [] for who in runs}
    for run in runs.values():
        run()
    for _ in range(rounds):
        for who, run in runs.items():
            began = time.perf_counter()
            run()
            times[who].append((time.perf_counter() - began) / steps * 1000)

    print(f"\n{name}, batch {batch_size}, {rounds} rounds of {steps} steps")
    for who, own in times.items():
        ratios = [peer / mine for peer, mine in zip(times[PEER], own, strict=True)]
        speed = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {who:20} {statistics.median(own):7.2f} ms a step  {'' if who == PEER else speed}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"JAX {jax.__version__}, Flax {flax.__version__}"
    )
    race("paper-cnn", PaperCNN(), 40, options.batch_size, options.rounds)
    race("paper-mlp", PaperMLP(), 420, options.batch_size, options.rounds)


if __name__ == "__main__":
    main()
