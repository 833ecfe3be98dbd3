"""Kill real training processes at random moments, and count the runs that resume to the very bits.

Each run is killed once, with SIGKILL, SIGTERM or SIGINT, and then started again on its folder. Half of the
runs read a stream and half a pair, and half of each update in place. A checkpoint is due after every compiled
call, so many signals come during a write. The oracle is the same run, unbroken.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax

import funnet as fn
from funnet.trainer import stepper

STEPS = 600
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT
KINDS = list(itertools.product(["pair", "stream"], ["copying", "in place"]))
X = np.random.default_rng(0).normal(size=(1000, 32)).astype(np.float32)
LABELS = X[:, :4].argmax(axis=1)


def stream():
    rng = np.random.default_rng(1)
    while True:
        rows = rng.integers(len(X), size=64)
        yield X[rows], LABELS[rows]


def train(kind, folder, cache, pipe):
    """It reports its first steps, and then the digest of the whole run or the steps of an interrupted one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    jax.config.update("jax_compilation_cache_dir", cache)  # Only the unbroken runs add to it.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if "unbroken" in folder.name else 1e9)
    stepper._SECONDS_A_CALL, stepper._MOST_BYTES_TO_COPY = 0.01, 0 if kind[1] == "in place" else 2**27
    net = fn.dense(256, bias=False) >> fn.batch_norm() >> fn.relu() >> fn.dropout(0.1) >> fn.dense(4)
    first = itertools.count()
    try:
        run = fn.train(
            net,
            net.init(jax.random.key(0), X),
            stream() if kind[0] == "stream" else (X, LABELS),
            loss=fn.softmax_cross_entropy(),
            optimizer=optax.adam(optax.cosine_decay_schedule(0.01, STEPS)),
            batch_size=64,
            steps=STEPS,
            every=50,
            key=jax.random.key(1),
            validation=(X[:200], LABELS[:200]),
            average=0.9,
            keep_best=True,
            log=lambda step, figures: next(first) or pipe.send("started"),
            checkpoints=folder,
            checkpoint_seconds=0,
            progress=False,
        )
    except fn.Interrupted as stop:
        pipe.send(stop.run.steps)
        sys.exit(128 + stop.signal)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A signal that comes too late needs no traceback.
    arrays = jax.tree.leaves((run.weights, run.optimizer_state, run.averaged_weights, run.best_weights))
    content = (
        b"".join(np.asarray(array).tobytes() for array in arrays) + repr((run.history, run.best)).encode()
    )
    pipe.send(hashlib.sha256(content).hexdigest())


def attempt(kind, folder, cache, number=None, delay=0):
    """The process's last message, and the seconds from its first step to its end."""
    ours, theirs = PROCESSES.Pipe(duplex=False)
    child = PROCESSES.Process(target=train, args=[kind, folder, cache, theirs])
    child.start()
    theirs.close()
    message, began = ours.recv(), time.perf_counter()
    if number is not None:
        time.sleep(delay)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, number)
    with contextlib.suppress(EOFError):
        message = ours.recv()
    seconds = time.perf_counter() - began
    child.join()
    return message, seconds


def newest_step(folder):
    return max(
        (int(path.stem.removeprefix("step-")) for path in folder.glob("step-*.safetensors")), default=0
    )


def kill_and_resume(root, unbroken, seed, number, kind):
    (digest, seconds), rng, cache = unbroken[kind], random.Random(seed), f"{root}/compiled"
    for again in range(20):  # A signal that comes after the last step does not count.
        folder = Path(root, f"run-{seed}-{again}")
        message, _ = attempt(kind, folder, cache, number, rng.uniform(0, seconds))
        if (step := newest_step(folder)) < STEPS:
            break
    facts = {
        "killed in training": step < STEPS,
        "saved every step done": message == step,
        "left a draft": (folder / ".checkpoint.part").exists(),
        "resumed to the very bits": attempt(kind, folder, cache)[0] == digest,
    }
    return number, step, facts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    options, counts, stops = parser.parse_args(), collections.Counter(), set()
    PROCESSES = multiprocessing.get_context("forkserver")
    PROCESSES.set_forkserver_preload(["funnet"])
    with tempfile.TemporaryDirectory() as root:
        cache, unbroken = f"{root}/compiled", {}
        for kind, again in itertools.product(KINDS, "12"):  # The second has nothing left to compile.
            unbroken[kind] = attempt(kind, Path(root, f"unbroken {kind} {again}"), cache)
        plans = zip(range(options.kills), itertools.cycle(SIGNALS), itertools.cycle(KINDS))
        with ThreadPoolExecutor(2) as pool:
            for number, step, facts in pool.map(lambda plan: kill_and_resume(root, unbroken, *plan), plans):
                stops.add(step)
                counts.update({(number, what): int(is_so) for what, is_so in facts.items()})
    for number in SIGNALS:
        print(
            f"{number.name}:",
            ", ".join(f"{n} {what}" for (each, what), n in counts.items() if each == number),
        )
    print(f"They stopped at {len(stops)} different steps, from {min(stops)} to {max(stops)} of {STEPS}.")
