"""Everything that needs a GPU, with no install and no network: `python bench/gpu.py`.

It runs the layers in float32 and bfloat16, `check` and training. It then times the paper's two tables and the
large workloads, beside Flax and PyTorch. A part that fails is recorded, and the rest go on. The JSON is
written again after every result.

Most of the time goes to compiling, so parts run side by side, each in a process. Timing waits until all of
them have compiled, and they then take turns.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # funnet need not be installed.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
if os.environ.get("JAX_PLATFORMS") in ("cuda", "gpu"):
    os.environ["JAX_PLATFORMS"] += ",cpu"  # The references, and the callbacks of `check`, need it.

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funnet as fn
from contenders import pytorch_forms
from funnet.ops.backend import backend
from layers import SWEEP
from speed import field_of, product_rate, race, show
from workloads import WORKLOADS

KEY = jax.random.key(0)
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
"""Of the length of a result's error, over the length of the result."""
OTHERS = "resnet-8", "lstm", "transformer"
"""The workloads that are timed besides the paper's and the large ones."""


def layer(name):
    """One row of the sweep on two examples, against the same pass in float64 on the CPU."""
    net, x = SWEEP[name]
    rng, cpu = np.random.default_rng(0), jax.devices("cpu")[0]

    def drawn(like, scale=1):  # Values that bfloat16 holds exactly, so that all three passes see the same.
        return (scale * rng.standard_normal(like.shape)).astype(jnp.bfloat16).astype(np.float32)

    def run(dtype, weights, x, dy):
        cast = lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a  # noqa: E731
        weights, x, dy = jax.tree.map(cast, (weights, x, dy))
        y, cache = net.forward(weights, x, fn.training(jax.random.key(1)))
        dx, grads = net.backward(weights, cache, dy)
        return {"y": y, "dx": dx, "grads": grads}

    def flat(tree):
        return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])

    x = drawn(np.empty((8 if len(x) == 2 else 2, *x[1:]))) if isinstance(x, tuple) else x[:2]
    shapes = jax.eval_shape(net.init, KEY, x)
    weights = jax.tree.map(lambda w: drawn(w, (w.size / w.shape[-1]) ** -0.5), shapes)
    args, errors = (weights, x, drawn(jax.eval_shape(net, shapes, x))), {}
    with jax.enable_x64(True), jax.default_device(cpu):
        expected = jax.device_get(jax.jit(partial(run, "float64"))(*args))
    for dtype in TOLERANCES:
        with jax.default_matmul_precision("highest"), backend("gpu"):
            found = jax.jit(partial(run, dtype))(*args)
        pairs = [(flat(found[at]), flat(expected[at])) for at in found if jax.tree.leaves(found[at])]
        errors[dtype] = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
    return errors | {"passed": all(errors[dtype] < most for dtype, most in TOLERANCES.items())}


def check():
    """`check` must pass right layers at the device's usual precision, and still find a wrong one."""
    wrong = fn.activation(jnp.cos, jnp.sin)
    net = fn.conv2d(8, 3) >> fn.max_pool2d(3, 2) >> fn.reshape((-1, 8))
    net >>= fn.repeat(fn.attention(2), 2) >> wrong
    report = fn.check(net, jax.ShapeDtypeStruct((2, 9, 9, 3), jnp.float32))
    return {"report": repr(report), "passed": [fault.path for fault in report.faults] == ["4"]}


def training(dtype):
    """Two epochs of the command's CNN on the sample of MNIST."""
    net, (train, test) = fn.models.build("cnn"), fn.datasets.mnist_sample()
    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.adam(3e-3), batch_size=100, epochs=2)
    run = fn.train(net, jax.jit(net.init)(KEY, train[0][:1]), train, **recipe, key=KEY, compute_dtype=dtype)
    accuracy = fn.accuracy(net, run.weights, test)
    return {"accuracy": accuracy, "passed": accuracy > 0.96}


def table_row(work, options, peak, compiled, lock):
    """Whole epochs of 54,000 digits, at least 200 steps on other data, or a few steps in a rehearsal."""
    has_waited = False

    @contextmanager
    def alone():
        nonlocal has_waited
        has_waited = True
        compiled.wait()
        with lock:
            yield

    try:
        work = replace(work, steps=4 if options.rehearse else max(200, 20 * work.steps))
        field = field_of(work, pytorch_forms(may_compile=options.compiled))
        field = [each for each in field if each.library not in ("funnet on XLA", "automatic twin", "Equinox")]
        rows = race(work, field, 1 if options.rehearse else 5, not options.rehearse, peak, alone)
    finally:
        if not has_waited:  # The others must not wait for ever for one that has failed.
            compiled.wait()
    return {"contenders": rows, "passed": True}


def attempt(part):
    began = time.monotonic()
    try:
        result = part()
    except (Exception, SystemExit):  # `race` exits if the losses disagree.
        result = {"passed": False, "error": traceback.format_exc()}
    return result | {"seconds": time.monotonic() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="default: build/gpu")
    parser.add_argument(
        "--rehearse", action="store_true", help="run without a GPU, and time only a few steps"
    )
    parser.add_argument("--compiled", action="store_true", help="time torch.compile too, which takes longer")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the parts with one of these")
    parser.add_argument(
        "--jobs", type=int, default=2, help="processes, of up to 8 GB of the GPU (default: 2)"
    )
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if jax.default_backend() != "gpu" and not options.rehearse:
        parser.error("JAX sees no GPU; to try this script on the CPU, add --rehearse")
    options.out.mkdir(parents=True, exist_ok=True)
    began, results, processes = time.monotonic(), {}, multiprocessing.get_context("spawn")

    def is_chosen(name):
        return any(word in name for word in options.only)

    def run(parts):
        with ProcessPoolExecutor(options.jobs, processes) as pool:
            names = {pool.submit(attempt, part): name for name, part in parts.items() if is_chosen(name)}
            for future in as_completed(names):
                name, result = names[future], future.result()
                results[name] = result
                if "contenders" in result:
                    show(name, result["contenders"])
                print(f"{name}: {'passed' if result['passed'] else result}", flush=True)
                facts = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "peak": peak}
                (options.out / "gpu.json").write_text(json.dumps(facts | {"results": results}, indent=1))

    peak = product_rate()
    parts = {"check": check} | {f"training in {dtype}": partial(training, dtype) for dtype in TOLERANCES}
    run(parts | {f"layer {name}": partial(layer, name) for name in SWEEP})
    tables = [work for work in WORKLOADS if work.is_the_paper_s or work.is_large or work.name in OTHERS]
    tables = [work for work in tables if is_chosen(f"table {work.name}")]
    with processes.Manager() as shared:
        for start in range(0, len(tables), options.jobs):
            group = tables[start : start + options.jobs]
            turns = shared.Barrier(len(group)), shared.Lock()
            run({f"table {work.name}": partial(table_row, work, options, peak, *turns) for work in group})
    failed = [name for name, result in results.items() if not result["passed"]]
    print(f"{len(results) - len(failed)} of {len(results)} passed in {time.monotonic() - began:.0f} s")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
