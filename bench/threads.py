"""How evenly the kernels of the large workloads would divide among more threads than this machine has.

Each kernel is given a mock pool, and one thread times its tasks. They are then dealt out in order, each to
the thread that is free first. That leaves out what real threads share, above all the bandwidth of memory.
"""

import argparse
import heapq
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import funnet as fn
import runner
from workloads import WORKLOADS, network

KEY, LOSS = jax.random.key(0), fn.softmax_cross_entropy()


def calls_of(work):
    """The calls of kernels in a pass forward and back."""
    net, (x, labels) = network(work.layers), work.data(1)
    step = fn.backprop(fn.native(net), LOSS)
    return runner.calls_in(step, jax.eval_shape(net.init, KEY, x), x, labels, fn.training(KEY))


def dealt_out(tasks, threads):
    """When the last task would end."""
    ends = [0] * threads
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends)


def measure(command, call, threads):
    """The milliseconds on one thread and on many, and the number of tasks in the longest loop."""
    rng = np.random.default_rng(0)
    arrays = [
        (rng.random(a.shape) * (a.dtype == "float32") + (a.dtype == "bool")).astype(a.dtype)
        for a in call.inputs
    ]
    alone, shared = ([call.run(command, arrays, n, runner.TIMED)[1:] for _ in range(2)] for n in (1, threads))
    spans = [whole + sum(dealt_out(loop, threads) - sum(loop) for loop in loops) for loops, whole in shared]
    return (
        min(whole for _, whole in alone) / 1e6,
        min(spans) / 1e6,
        len(max(shared[0][0], key=sum, default=[])),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=32, help="default: 32")
    threads = parser.parse_args().threads
    with tempfile.TemporaryDirectory() as folder:
        command = runner.build(f"{folder}/runner", "-O3", "-march=native")
        for work in (work for work in WORKLOADS if work.is_large):
            rows = {
                str(call): measure(command, call, threads)
                for call in calls_of(work)
                if call.kernel not in ("barrier", "unset")
            }
            alone, shared, _ = np.sum(list(rows.values()), axis=0)
            print(
                f"{work.name}: {alone / shared:.1f} times one thread's speed. Its longest calls on {threads}:"
            )
            for name, (alone, shared, tasks) in sorted(rows.items(), key=lambda row: -row[1][1])[:6]:
                print(f"  {shared:.2f} ms, {alone / shared:.1f} times, {tasks} tasks: {name}", flush=True)
