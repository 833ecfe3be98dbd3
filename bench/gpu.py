"""Everything that needs a GPU, in under ten minutes, with no install and no network: `python bench/gpu.py`.

It runs the layers in float32 and bfloat16, `check` and training. It then times the paper's two tables and the
large workloads, beside Flax and PyTorch. A part that fails is recorded, and the rest go on. The JSON is
written again after every result.
"""

import argparse
import json
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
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

BEGAN, KEY = time.monotonic(), jax.random.key(0)
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
"""Of the length of a result's error, over the length of the result."""
LATEST_START = 510  # Seconds, after which nothing new is begun.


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
    net = fn.conv2d(8, 3) >> fn.max_pool2d(3, 2) >> fn.reshape((-1, 8)) >> fn.attention(2) >> wrong
    report = fn.check(net, jax.ShapeDtypeStruct((2, 9, 9, 3), jnp.float32))
    return {"report": repr(report), "passed": [fault.path for fault in report.faults] == ["4"]}


def training(dtype):
    """Two epochs of the command's CNN on the sample of MNIST."""
    net, (train, test) = fn.models.build("cnn"), fn.datasets.mnist_sample()
    recipe = dict(loss=fn.softmax_cross_entropy(), optimizer=optax.adam(3e-3), batch_size=100, epochs=2)
    run = fn.train(net, jax.jit(net.init)(KEY, train[0][:1]), train, **recipe, key=KEY, compute_dtype=dtype)
    accuracy = fn.accuracy(net, run.weights, test)
    return {"accuracy": accuracy, "passed": accuracy > 0.96}


def table_row(work, torch_forms, peak, is_rehearsal):
    """Whole epochs of 54,000 digits, 64 or 200 steps on other data, or a few steps in a rehearsal."""
    work = replace(work, steps=4 if is_rehearsal else 64 if work.is_large else 200)
    left_out = "funnet on XLA", "automatic twin", "Equinox"
    field = [contender for contender in field_of(work, torch_forms) if contender.library not in left_out]
    rows = race(work, field, 1 if is_rehearsal else 5, not is_rehearsal, peak)
    show(work.name, rows)
    return {"contenders": rows, "passed": True}


def attempt(part):
    if time.monotonic() - BEGAN > LATEST_START:
        return {"passed": False, "error": "there was no time left for it"}
    try:
        return part()
    except (Exception, SystemExit):  # `race` exits if the losses disagree.
        return {"passed": False, "error": traceback.format_exc()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="default: build/gpu")
    parser.add_argument(
        "--rehearse", action="store_true", help="run without a GPU, and time only a few steps"
    )
    parser.add_argument("--compiled", action="store_true", help="time torch.compile too, which takes longer")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the parts with one of these")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.rehearse:
        parser.error("JAX sees no GPU; to try this script on the CPU, add --rehearse")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}

    def run(parts, threads):
        chosen = {name: part for name, part in parts.items() if any(word in name for word in options.only)}
        with ThreadPoolExecutor(threads) as pool:
            for name, result in zip(chosen, pool.map(attempt, chosen.values()), strict=True):
                results[name] = result
                print(f"{name}: {'passed' if result['passed'] else result}", flush=True)
                facts = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
                facts |= {"seconds": time.monotonic() - BEGAN, "results": results}
                (options.out / "gpu.json").write_text(json.dumps(facts, indent=1))

    # These mostly compile, so they go side by side. What is timed runs alone, and what tells most goes first.
    parts = {"check": check} | {f"training in {dtype}": partial(training, dtype) for dtype in TOLERANCES}
    run(parts | {f"layer {name}": partial(layer, name) for name in SWEEP}, min(os.cpu_count() or 1, 8))
    forms = pytorch_forms(may_compile=options.compiled)
    timed = partial(table_row, torch_forms=forms, peak=product_rate(), is_rehearsal=options.rehearse)
    paper = sorted((work for work in WORKLOADS if work.is_the_paper_s), key=lambda work: -work.batch)
    tables = paper[:2] + [work for work in WORKLOADS if work.is_large] + paper[2:]
    tables += [work for work in WORKLOADS if work.name in ("resnet-8", "lstm", "transformer")]
    run({f"table {work.name}": partial(timed, work) for work in tables}, 1)
    failed = [name for name, result in results.items() if not result["passed"]]
    print(f"{len(results) - len(failed)} of {len(results)} passed in {time.monotonic() - BEGAN:.0f} s")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
