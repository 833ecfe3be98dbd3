"""The runs whose checkpoints are in `fixtures/checkpoints`.

With a release of funnet installed, `python tests/released_runs.py FOLDER NAME` writes the checkpoint of that
run's first part, beside its starting weights and the result of the whole run without a break.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import funnet as fn

X = np.sin(np.arange(60) ** 2).reshape(20, 3).round(3).astype(np.float32)
LABELS = (X[:, 0] > X[:, 1]).astype(np.int32)
NET = fn.dense(4, bias=False) >> fn.batch_norm() >> fn.leaky_relu(0.1) >> fn.dense(2)
BATCHES = [(X[at : at + 5], LABELS[at : at + 5]) for at in range(0, 20, 5)]


WATCH = dict(every=3, validation=(X, LABELS), keep_best=True, average=0.5)
# For each run, its arguments, and those by which its first part differs.
RUNS = {
    "stopped": ({}, dict(epochs=2, callback=lambda run: True)),
    "stream": (dict(data=BATCHES), dict(epochs=1)),
    "watched": (WATCH, dict(steps=6)),
}


def train(weights, data=(X, LABELS), net=NET, **options):
    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.adam(0.05), batch_size=5, epochs=3)
    return fn.train(net, weights, data, key=jax.random.key(1), **recipe | options)


if __name__ == "__main__":
    folder, (options, first_part) = Path(sys.argv[1]), RUNS[sys.argv[2]]
    weights = NET.init(jax.random.key(0), X)
    train(weights, checkpoints=folder, **options | first_part)
    for older in sorted(folder.glob("step-*"))[:-1]:
        older.unlink()
    whole = train(weights, **options)
    losses = {"losses": [entry.loss for entry in whole.history]}
    fn.save(folder / "unbroken.safetensors", {"first": weights, "last": whole.weights}, losses)
