"""Three gradient checkers on the same mutants: funnet's, JAX's `check_grads` and PyTorch's `gradcheck`.

Each mutant gets one of three precisions inside, by turns, and float64 outside. funnet checks it as JAX, as
PyTorch and as NumPy code, and each peer checks it in its own library. A peer runs with its defaults, and
again with the step and tolerance from a small grid that give the fewest false alarms at that precision.
"""

import argparse
import collections
import itertools
import random
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import funnet as fn
from claims import GENERAL, cause_is_true, region_is_true
from mutation import KINDS, change_of, mutants, unchanged

PRECISIONS = "float64", "float32", "bfloat16"
GRID = [
    (tolerance, step) for tolerance in (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.3) for step in (1e-6, 1e-4, 1e-2, 0.1)
]


def least_change(precision):
    """A smaller relative change than this is lost in the rounding, and is counted apart."""
    return max(1e-4, 10 * float(jnp.finfo(precision).eps))


def sample(count, seed):
    """Mutants that run and change the gradient, from each family in turn, and whether each counts."""
    every = [mutant for code in unchanged() for mutant in mutants(code)]
    random.Random(seed).shuffle(every)
    taken = collections.defaultdict(itertools.count)
    every.sort(key=lambda code: next(taken[code.family]))
    changing = ((code, change) for code in every if (change := change_of(code) or 0) > 1e-4)
    for (code, change), precision in zip(itertools.islice(changing, count), itertools.cycle(PRECISIONS)):
        yield code, precision, change > least_change(precision)


def by_funnet(kind, code, precision):
    f, args = KINDS[kind](code, precision)
    return fn.check_gradient(f, *args)


def passes_check_grads(code, precision, tolerance=None, step=None):
    f, args = KINDS["JAX"](code, precision)
    floats, integers = args[: len(code.names)], args[len(code.names) :]
    try:
        check_grads(lambda *a: f(*a, *integers), floats, 1, ["rev"], atol=tolerance, rtol=tolerance, eps=step)
    except AssertionError:
        return False
    return True


def passes_gradcheck(code, precision, tolerance=None, step=None):
    import torch

    options = dict(eps=step, atol=tolerance, rtol=tolerance) if step else {}
    return torch.autograd.gradcheck(*KINDS["PyTorch"](code, precision), raise_exception=False, **options)


def graded(code, precision, report):
    """How much the report's first fault says, and whether any part of any fault is untrue."""
    claims = [(cause_is_true(code, f, precision), region_is_true(code, f, precision)) for f in report.faults]
    if any(claim is False for both in claims for claim in both):
        return "untrue"
    if not claims or not any(claims[0]):
        return "no cause"
    general = [grade for grade, words in GENERAL.items() if report.faults[0].cause.startswith(words)]
    return general[0] if general and not claims[0][1] else "specific"


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def show(name, alarms, passed, seconds, cases, more=""):
    """One row. Each count is given for float64, float32 and bfloat16."""

    def by_precision(items):
        return " / ".join(str(sum(precision == each for precision in items)) for each in PRECISIONS)

    wrong, slight = (
        [p for (_, p, counts), ok in zip(cases, passed, strict=True) if ok and counts == c]
        for c in (True, False)
    )
    times = "{:.2f} s, {:.2f} s, {:.2f} s".format(*np.percentile(seconds, [50, 95, 100]))
    print(
        f"{name:24}{by_precision(wrong):16}{by_precision(alarms):16}{len(slight):<8}{times:26}{more}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    cases = list(sample(options.mutants, options.seed))
    right = list(itertools.product(unchanged(), PRECISIONS))
    print(
        f"{len(cases)} mutants of {len(unchanged())} functions:",
        dict(collections.Counter(c.family for c, *_ in cases)),
    )
    print(f"{sum(not counts for *_, counts in cases)} of them are slight: the change is under 10 roundings")
    print(f"{'':24}{'wrong passes':16}{'false alarms':16}{'slight':8}{'median, 95%, longest':26}causes")
    for kind in KINDS:
        alarms = [precision for code, precision in right if not by_funnet(kind, code, precision)]
        reports, seconds = zip(*(timed(by_funnet, kind, code, p) for code, p, _ in cases), strict=True)
        grades = (graded(code, p, r) for (code, p, counts), r in zip(cases, reports, strict=True) if counts)
        show(
            f"funnet on {kind}",
            alarms,
            reports,
            seconds,
            cases,
            dict(collections.Counter(grades).most_common()),
        )
    for name, passes in ("check_grads", passes_check_grads), ("gradcheck", passes_gradcheck):
        tuned = {
            p: min(GRID, key=lambda s, p=p: sum(not passes(c, p, *s) for c in unchanged()))
            for p in PRECISIONS
        }
        for title, settings in (name, dict.fromkeys(PRECISIONS, ())), (f"{name}, tuned", tuned):
            alarms = [p for code, p in right if not passes(code, p, *settings[p])]
            passed, seconds = zip(
                *(timed(passes, code, p, *settings[p]) for code, p, _ in cases), strict=True
            )
            show(title, alarms, passed, seconds, cases, f"tolerance and step: {tuned}" * (settings is tuned))


if __name__ == "__main__":
    main()
