"""Training speed and memory against autodiff, Flax, Equinox and PyTorch: `make bench`.

Every contender trains the same network from the same weights on the same data. Their losses must agree
before anything is timed. Rounds are interleaved, and a speed-up is the median of the ratios within a
round, because a machine's speed drifts between rounds.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # On a GPU, PyTorch needs room too.

import jax
import numpy as np

from chart import chart
from contenders import contenders, pytorch_forms
from funnet.ops.native import choice
from predictors import predictors
from workloads import EPOCH, WORKLOADS, operations

QUICK = ["mlp-128", "cnn-128", "lstm"]
FEW = 2  # Rounding differences grow with every step, so agreement is checked on this many.


def timed(run):
    """The seconds that `run` takes, and its result."""
    began, result = time.perf_counter(), run()
    return time.perf_counter() - began, result


def product_rate():
    """Operations a second in the fastest of 20 large matrix products."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, product = jax.random.normal(jax.random.key(0), (size, size)), jax.jit(jax.numpy.matmul)
    return 2 * size**3 / min(timed(lambda: product(matrix, matrix).block_until_ready())[0] for _ in range(20))


def field_of(work, torch_forms):
    """Everyone who trains this workload, or predicts with it."""
    x, _ = work.data(1)
    return list((predictors if work.predicts else contenders)(work, x, torch_forms))


def race(work, field, rounds, whole, peak, alone=nullcontext):
    """A row for each contender. The first is the one that the others are compared with.

    The rounds are timed inside the context `alone()`, once everything is compiled.
    """
    few, rows, runs = work.data(FEW), [], []
    batch = [array[: work.batch] for array in few]
    for contender in field:
        runs.append(run := contender.prepare(*few))
        (first, loss), (again, _) = timed(run), timed(run)
        rows.append(dict(library=contender.library, form=contender.form, loss=loss, steps=FEW, ms=[]))
        rows[-1] |= dict(
            compile_s=max(first - again, 0), scratch_bytes=contender.scratch(*batch), trial=again
        )
    losses = [row["loss"] for row, contender in zip(rows, field, strict=True) if contender.must_agree]
    tolerance = 1e-4 if jax.default_backend() == "cpu" else 1e-2
    if not np.allclose(losses, losses[0], rtol=tolerance, atol=0):
        raise SystemExit(f"{work.name}: the losses disagree: {[(who(row), row['loss']) for row in rows]}")

    # A form that is far behind its library's best cannot count, and would take most of the time. One that is
    # hopeless on a CPU keeps its few steps, and any other is left out after the first round.
    def is_behind(row, cost, factor):
        best = min(cost(other) for other in rows if other["library"] == row["library"])
        return row is not rows[0] and cost(row) > factor * best

    steps = EPOCH // work.batch if whole and work.is_the_paper_s else work.steps
    data = work.data(steps)
    for at, (contender, row) in enumerate(zip(field, rows, strict=True)):
        is_hopeless = row["trial"] > 0.1 and is_behind(row, lambda row: row["trial"], 3)
        is_hopeless |= row["trial"] > max(2, 5 * rows[0]["trial"])
        if not (is_hopeless and jax.default_backend() == "cpu") and steps != FEW:
            runs[at], row["steps"] = contender.prepare(*data), steps
            runs[at]()
    # The order changes, since whoever is the first to ask for memory that has lain idle pays more for it.
    shuffle = np.random.default_rng(0).permutation
    floor = operations(work.layers, batch[0], work.predicts) / peak * 1000
    with alone():
        for turn in range(rounds):
            for row, run in ((rows[at], runs[at]) for at in shuffle(len(rows))):
                if turn == 0 or not is_behind(row, lambda row: row["ms"][0], 1.6):
                    row["ms"].append(timed(run)[0] / row["steps"] * 1000)
    for row in rows:
        row["speedup"] = [theirs / ours for theirs, ours in zip(row["ms"], rows[0]["ms"], strict=False)]
        row["share"] = floor / median(row["ms"])
        row["epoch_ms"] = median(row["ms"]) * EPOCH / work.batch if work.is_the_paper_s else None
        del row["trial"]
    return rows


def who(row):
    return f"{row['library']}, {row['form']}"


def show(name, rows):
    def spread(values, unit=""):
        return f"{median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"

    line = "{:36}{:>26}{:>24}{:>9}{:>10}{:>9}{:>9}".format
    print("\n" + line(name, "ms a step", "funnet's speed", "compile", "scratch", "of peak", "epoch"))
    for row in rows:
        scratch = "" if row["scratch_bytes"] is None else f"{row['scratch_bytes'] / 1e6:.1f} MB"
        epoch = "" if row["epoch_ms"] is None else f"{row['epoch_ms'] / 1000:.1f} s"
        costs = f"{row['compile_s']:.1f} s", scratch, f"{row['share']:.0%}", epoch
        print(line(who(row), spread(row["ms"]), spread(row["speedup"], "×"), *costs), flush=True)


def main():
    names = [work.name for work in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", nargs="+", choices=names, metavar="NAME", help=f"run only these, of {', '.join(names)}"
    )
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}, and no torch.compile")
    parser.add_argument(
        "--paper", action="store_true", help="the paper's two tables, on whole epochs of 54,000"
    )
    parser.add_argument(
        "--rounds", type=int, help="how often each contender is timed (default: 5, or 3 if quick)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/bench"),
        help="the folder for the results (default: build/bench)",
    )
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 3 if options.quick else 5
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    options.out.mkdir(parents=True, exist_ok=True)
    torch_forms = pytorch_forms(may_compile=not options.quick)
    packages = ["jax", "flax", "equinox", *(["torch"] if torch_forms else [])]
    machine = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "kernels": choice().instruction_set,
        "python": platform.python_version(),
    }
    machine |= {name: importlib.metadata.version(name) for name in packages}
    peak, results = product_rate(), {}
    print(*(f"{name} {value}" for name, value in machine.items()), f"peak {peak / 1e9:.0f} GFLOP/s", sep=", ")
    print("" if torch_forms else "PyTorch is not installed, so it is left out.\n", end="")
    usual = [work.name for work in WORKLOADS if work.is_the_paper_s or not options.paper]
    for work in WORKLOADS:
        if work.name in (options.only or (QUICK if options.quick else usual)):
            results[work.name] = race(work, field_of(work, torch_forms), options.rounds, options.paper, peak)
            show(work.name, results[work.name])
            (options.out / "speed.json").write_text(
                json.dumps({**machine, "peak": peak, "results": results}, indent=1)
            )
    chart(results, options.out / "speed.png")


if __name__ == "__main__":
    main()
