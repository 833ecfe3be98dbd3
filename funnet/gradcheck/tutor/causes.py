"""The cause of a wrong array: the first explanation that accounts for all its entries, the simplest first."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from funnet.gradcheck.engine.arrays import best_factor, is_output, size_of
from funnet.gradcheck.engine.trial import UNSURE, Trial
from funnet.gradcheck.report import Finding
from funnet.gradcheck.tutor import behaviour, formulas, routes
from funnet.gradcheck.tutor.evidence import Cause, Evidence
from funnet.gradcheck.tutor.regions import region

_NO_SUM = ": nothing is added to it, or a loop has = for +=, and only the last contribution is kept"
_SMALL = "; an error this small may come from a missing epsilon, a rounded constant, or an unfinished solver"


def explain(trial: Trial, name: str) -> Finding:
    """The finding about a wrong array, with its cause and its region."""
    if not math.isfinite((finding := trial.finding(name)).found or 0):
        advice = "look for an overflow in exp, a log of zero or a division by zero"
        advice = "is the input in its domain?" if math.isnan(finding.expected or 0) else advice
        return replace(finding, kind="nan", cause=f"it holds NaN or infinity; {advice}")
    known = trial.relative_doubt(name) <= UNSURE
    kind, cause = next(_explanations(trial, name, known))
    if where := region(trial, name) if known.all() else None:  # One `dy` may spare some entries by chance.
        again = Trial(trial.subject, trial.point, {at: np.flip(dy) + dy / 3 for at, dy in trial.dy.items()})
        where = where if name in again.faulty and region(again, name) == where else None
    return replace(finding, kind=kind, cause=cause, region=where)


def _explanations(trial: Trial, name: str, known: np.ndarray) -> Iterator[Cause]:
    """All that fit. Each is tested only if none before it fits."""
    advice = "; a smaller input, or wider floats, may get an explanation"
    with suppress(Exception):  # The array may be too large, or the code may refuse made-up values.
        case = Evidence(trial, name)
        advice *= not case.subject.is_precise
        through = f" (for the dy of {case.output} alone)" * (len(trial.dy) > 1)
        for experiment in _EXPERIMENTS if case.differ(case.found, case.expected) else ():
            with suppress(Exception):
                yield from ((kind, cause + through) for kind, cause in experiment(case))
    found, expected, wrong = trial.found[name][known], trial.expected[name][known], trial.wrong(name)
    factor, error = best_factor(found, expected), size_of(found - expected)
    if found.size > 1 and (abs(found / factor - expected) <= error / 100).all():
        yield _factor(factor, trial.subject.tolerance)
    count = f"in {wrong.sum():,} of {wrong.size:,} entries " * bool(known.all() and wrong.any())
    if is_output(name):
        yield "value", f"{count}it differs from the plain definition"
    is_small = abs(found - expected).max(initial=0) < 1e-3 * size_of(expected)
    yield "value", f"{count}it differs from the true gradient{_SMALL if is_small else advice}"


def _absent(case: Evidence) -> Iterator[Cause]:
    if not case.expected.any():
        yield "nonzero", "the true gradient is zero, as for state, frozen weights and steps"
    if size_of(case.found) <= max(1e-12, case.subject.epsilon) * size_of(case.expected):
        yield "zero", "it is all zeros" + _NO_SUM * (case.x.shape[:2] != case.y.shape[:2] and case.y.ndim > 2)
    if case.same(case.found, case.dy):
        yield "unchanged", "it is dy, passed on unchanged"
    if case.dy.shape == case.x.shape and case.same(case.found + case.dy, case.expected):
        yield "sum", "a sum is missing: adding dy, as for a path around the layer, makes it right"


def _by_a_constant(case: Evidence) -> Iterator[Cause]:
    """A factor or an extra term that is the same in every entry, and at another point too."""
    rng, factor = np.random.default_rng(3), best_factor(case.found, case.expected)
    there = rng.normal(size=case.dy.shape), case.subject.varied(case.point, 0.5, rng)
    found, true, offset = case.by_hand(*there), case.true(*there), np.mean(case.found - case.expected)
    if case.same(factor * case.expected, case.found) and case.same(factor * true, found):
        shape = case.y.shape or case.x.shape or (1,)
        for count, what in (shape[0], "the batch size"), (math.prod(shape[:-1]), "the number of positions"):
            for size, how in (1 / count, "small"), (count, "large"):
                mistake = "a mean where a sum" if how == "small" else "a sum where a mean"
                if abs(factor / size - 1) < 3 * case.tolerance and _follows(case, shape[0], factor):
                    yield "batch", f"{count} times too {how}, which is {what}: perhaps {mistake} belongs"
        yield _factor(factor, case.tolerance)
    if case.x.size > 2 and case.same(found - offset, true):
        yield "offset", f"off by a constant: it is the right value plus {offset:.6g}"


def _follows(case: Evidence, count: int, factor: float) -> bool:
    """Whether one more example changes the factor. If not, it equals the batch size only by chance."""
    with suppress(Exception):  # The code may refuse another batch size.
        longer = replace(case.subject.longer(count), epsilon=case.subject.epsilon)
        longer = longer if case.subject.autodiff else replace(longer, autodiff=None)
        other = Evidence(Trial(longer, longer.point, longer.random_dy(np.random.default_rng(0))), case.name)
        return abs(best_factor(other.found, other.expected) / factor - 1) > 0.5 / (count + 1)
    return False


def _factor(factor: float, tolerance: float) -> Cause:
    if math.isclose(factor, -1, rel_tol=tolerance):
        return "sign", "the sign is flipped"
    number = f"{factor:.6g}" if tolerance < 1e-4 else f"{factor:.3g}"
    return "factor", f"off by a constant factor: it is {number} times the right value"


_EXPERIMENTS = (
    *(_absent, _by_a_constant, behaviour.misused_dy, behaviour.rearranged, behaviour.one_contribution),
    *(routes.misrouted, formulas.wrong_formula, routes.through_time, behaviour.wrong_dependence),
    routes.misweighted,
)
