"""The peak memory of training 50 million weights with Adam, against PyTorch, each in a process of its own.

It reads `/proc`, so it needs Linux. Each process imports only its own library.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np

LAYERS, WIDTH, BATCH, STEPS, EPOCHS = 12, 2048, 32, 16, 3
X = np.random.default_rng(0).normal(size=(BATCH * STEPS, WIDTH)).astype(np.float32)


def with_pytorch(fused):
    import torch

    layers = (layer for _ in range(LAYERS) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()))
    net, ends = torch.nn.Sequential(*layers), []
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=fused)
    for _ in range(EPOCHS):
        for x in torch.from_numpy(X).split(BATCH):
            optimizer.zero_grad()
            ((net(x) - x).square().sum() / 2 / BATCH).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return ends


def with_funnet(extras):
    import jax
    import optax

    import funnet as fn
    from funnet.trainer import stepper

    net = fn.connect(*(layer for _ in range(LAYERS) for layer in (fn.dense(WIDTH), fn.relu())))
    weights, ends = net.init(jax.random.key(0), X), []
    recipe = dict(
        loss=fn.sum_of_squares(), optimizer=optax.adam(1e-4), batch_size=BATCH, key=jax.random.key(1)
    )
    recipe |= dict(callback=lambda run: ends.append(time.perf_counter()), progress=False)
    if extras == "copying":
        stepper._MOST_BYTES_TO_COPY = float("inf")
    with tempfile.TemporaryDirectory() as folder:
        if extras == "checkpoints":
            recipe |= dict(checkpoints=folder, validation=(X, X))
            fn.train(net, weights, (X, X), epochs=1, **recipe)
        fn.train(net, weights, (X, X), epochs=EPOCHS, **recipe)
    return ends


def measured(train, argument):
    """The peak of resident memory in bytes, and the seconds of a step in the last epoch."""
    ends = train(argument)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024, (ends[-1] - ends[-2]) / STEPS


if __name__ == "__main__":
    print(f"The weights are {LAYERS * (WIDTH + 1) * WIDTH * 4 / 1e6:.0f} MB.")
    results = {}
    for name, *work in (
        ("PyTorch", with_pytorch, False),
        ("PyTorch, fused Adam", with_pytorch, True),
        ("funnet", with_funnet, None),
        ("funnet, validating, saving and resuming", with_funnet, "checkpoints"),
        ("funnet, keeping the run from before each call", with_funnet, "copying"),
    ):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[name] = pool.apply(measured, work)
    least = min(peak for name, (peak, _) in results.items() if name.startswith("PyTorch"))
    for name, (peak, seconds) in results.items():
        print(f"{name}: {peak / 1e6:,.0f} MB, {peak / least:.2f} of PyTorch's least; {seconds:.2f} s a step")
