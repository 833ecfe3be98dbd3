"""An epoch of the paper's CNN on 5,400 digits and on ten times as many, each in a process of its own."""

import multiprocessing
import resource
import sys
import time

import jax
import numpy as np
import optax

import funnet as fn


def epoch(count):
    """The seconds of an epoch once it is compiled, and the process's peak bytes apart from the data."""
    x, labels = (array[np.arange(count) % len(array)] for array in fn.datasets.mnist_sample()[0])
    net, key = fn.models.build("paper-cnn"), jax.random.key(0)
    recipe = dict(
        loss=fn.softmax_cross_entropy(), optimizer=optax.sgd(0.01), batch_size=128, epochs=3, key=key
    )
    ends = []
    fn.train(
        net, net.init(key, x), (x, labels), **recipe, callback=lambda run: ends.append(time.perf_counter())
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return np.diff(ends).mean(), peak - x.nbytes - labels.nbytes


if __name__ == "__main__":
    for count in 5_400, 54_000:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak = pool.apply(epoch, [count])
        print(f"{count:,} digits: {seconds:.2f} s an epoch, {peak / 1e6:.0f} MB at the peak, beyond the data")
