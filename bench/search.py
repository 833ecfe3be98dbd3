"""Whether a long search stays level in memory and in memory maps. It reads `/proc`, so it needs Linux.

Each trial makes its own layers, loss and optimiser, trains with validation, and measures the accuracy.
Nothing here calls the garbage collector, since a user's search would not.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import optax

import funnet as fn

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(320, 16)).astype("float32")
LABELS = X[:, :4].argmax(axis=1)
TRAINING, VALIDATION = (X[:256], LABELS[:256]), (X[256:], LABELS[256:])
SETTLED = 50


def trial(net, rate):
    run = fn.train(
        net,
        net.init(KEY, X),
        TRAINING,
        loss=fn.softmax_cross_entropy(),
        optimizer=optax.adam(rate),
        batch_size=32,
        epochs=2,
        key=KEY,
        validation=VALIDATION,
        progress=False,
    )
    return fn.accuracy(net, run.weights, VALIDATION)


def usage():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    megabytes = int(status["VmRSS"].split()[0]) * 1024 / 1e6
    return f"{megabytes:,.0f} MB resident, {len(Path('/proc/self/maps').read_bytes().splitlines()):,} maps"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--every", type=int, default=250, help="the trials between further reports")
    parser.add_argument("--widths", type=int, default=4, help="how many widths the search goes round")
    parser.add_argument("--keep", action="store_true", help="keep every network alive in a list")
    options = parser.parse_args()
    rates, kept, best, began = np.geomspace(1e-3, 1e-1, options.trials), [], 0.0, time.perf_counter()
    for number, rate in enumerate(rates.tolist(), 1):
        net = fn.dense(16 + number % options.widths) >> fn.relu() >> fn.dense(4)
        if options.keep:
            kept.append(net)
        best = max(best, trial(net, rate))
        if number in (SETTLED, options.trials) or number % options.every == 0:
            print(f"after {number:,} trials: {usage()}", flush=True)
    print(f"The best accuracy was {best:.1%}, and the search took {time.perf_counter() - began:,.0f} s.")
