"""The likely cause of a wrong array, from the way that it is wrong."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import jax
import numpy as np

from funnet.gradcheck.differences import is_input, is_output
from funnet.gradcheck.subject import Trial, best_factor
from funnet.gradcheck.tutor.evidence import Cause, Evidence
from funnet.gradcheck.tutor.forks import wrong_at_a_fork
from funnet.gradcheck.tutor.formulas import exchanged_operands, wrong_formula
from funnet.gradcheck.tutor.routes import MOST_ROWS, misrouted, shifted

TRY_SMALLER = "; it is too large to try every explanation, so a smaller input may get one"
_FREEZING = "; to freeze weights on purpose, return fn.Kept(weights, cache) from forward"


def diagnose(trial: Trial, name: str) -> Cause:
    """The first explanation that accounts for every entry, or else a count of the wrong ones."""
    found, expected, wrong = trial.found[name], trial.expected[name], trial.wrong(name)
    if not np.isfinite(found[wrong]).all():
        value = "NaN" if np.isnan(found).any() else "infinity"
        if np.isnan(expected).any():
            return "nan", f"it holds {value}, as does the plain definition's; is the input in its domain?"
        return "nan", f"it holds {value}; look for an overflow in exp, a log of zero or a division by zero"
    if not np.isfinite(expected[wrong]).all():
        return ("nan", "the oracle gives NaN or infinity here; give the layer a plain= that stays finite")
    for cause in _explanations(trial, name):
        return cause
    against = "from the plain definition" if is_output(name) else "from the true gradient"
    count = int(wrong.sum())
    text = f"{count:,} of {wrong.size:,} entries {'differs' if count == 1 else 'differ'} {against}"
    if is_input(name) and len(trial.subject.passes.layer.parts) > 1:
        text += "; the parts are right, so look at how their gradients are routed and summed"
    is_large = not is_output(name) and any(dy.size > MOST_ROWS for dy in trial.dy.values())
    return "value", text + TRY_SMALLER if is_large else text


def _explanations(trial: Trial, name: str) -> Iterator[Cause]:
    """All that fit, the simplest first. Each is tested only if none before it fits."""
    if is_output(name):
        yield from _by_a_constant(trial, name)
        yield from _rearranged(trial, name)
        yield from _of_another(trial, name, None)
        return
    case, given = _evidence(trial, name), trial
    if case and len(trial.dy) == 1 and trial.subject.epsilon < 1e-12:
        trial = case.as_trial(trial)
    yield from _absent(trial, name)
    yield from _by_a_constant(trial, name)
    if trial is not given and trial.found[name].size == 1:  # One number alone is always off by some factor.
        here, there = (best_factor(each.found[name], each.expected[name]) for each in (given, trial))
        if math.isclose(here, there, rel_tol=1e-6):
            yield _factor(here)
    if case:
        yield from _if_it_runs(exchanged_operands(case), shifted(case))
    yield from _rearranged(trial, name)
    yield from _of_another(given, name, case)
    if case:
        yield from _if_it_runs(wrong_formula(case))
    yield from _if_it_runs(_misused(trial, name))
    if case:
        yield from _if_it_runs(misrouted(case), wrong_at_a_fork(case))


def _evidence(trial: Trial, name: str) -> Evidence | None:
    """There is none in 16-bit floats, which are too coarse to tell one formula from another."""
    with suppress(Exception):
        if trial.subject.epsilon < 1e-6 and (case := Evidence(trial, name)).shows_the_fault:
            return case
    return None


def _if_it_runs(*experiments: Iterator[Cause]) -> Iterator[Cause]:
    """A layer may refuse the made-up values of an experiment. That explains nothing, and the fault stands."""
    for experiment in experiments:
        with suppress(Exception):
            yield from experiment


def _absent(trial: Trial, name: str) -> Iterator[Cause]:
    found, expected = trial.found[name], trial.expected[name]
    if not expected.any():
        yield (
            "nonzero",
            (
                "the true gradient is zero, as for state, frozen weights and steps; "
                "a rule that differs on purpose declares exact=False"
            ),
        )
    if not found.any():
        yield "zero", "it is all zeros" + (_FREEZING if name.startswith("grads") else "")
    for dy in trial.dy.values():
        if dy.shape == found.shape and np.array_equal(dy, found):
            yield "unchanged", "it is dy, passed on unchanged"
        if dy.shape == found.shape and not trial.wrong(name, found + dy).any():
            yield "sum", "a sum is missing: adding dy, as for a path around the layer, makes it right"


def _by_a_constant(trial: Trial, name: str) -> Iterator[Cause]:
    """A wrong factor or an extra term that is the same in every entry."""
    found, expected = trial.found[name], trial.expected[name]
    factor = best_factor(found, expected)
    if factor and np.isfinite(factor) and _is_the_whole_error(trial, name, factor):
        shapes = [leaf.shape for leaf in jax.tree.leaves(trial.subject.y) if leaf.ndim]
        counts = {math.prod(shape[:-1]): "the number of positions" for shape in shapes}
        counts |= {shape[0]: "the batch size" for shape in shapes}
        if math.isclose(factor, -1, rel_tol=1e-4):
            yield "sign", "the sign is flipped"
        for count, what in counts.items():
            is_small, is_large = (math.isclose(factor, f, rel_tol=1e-4) for f in (1 / max(count, 1), count))
            if count < 2 or not (is_small or is_large) or _ignores_the_batch(trial, name, factor):
                continue
            if is_small:
                yield "batch", f"{count} times too small, which is {what}: perhaps a mean where a sum belongs"
            else:
                yield "batch", f"{count} times too large, which is {what}: perhaps a sum where a mean belongs"
        if found.size > 1:
            yield _factor(factor)
    offset = np.mean(found - expected)
    if found.size > 1 and not trial.wrong(name, found - offset).any():
        yield "offset", f"off by a constant: it is the right value plus {offset:.6g}"


def _is_the_whole_error(trial: Trial, name: str, factor: float) -> bool:
    """Whether dividing by `factor` mends the array, and does not just bring a small error within bounds."""
    mended = trial.found[name] / factor
    is_coarse = trial.subject.epsilon > 1e-4  # In 16-bit floats, rounding can be much of the error.
    before, after = (np.linalg.norm(array - trial.expected[name]) for array in (trial.found[name], mended))
    return not trial.wrong(name, mended).any() and bool(is_coarse or after < before / 10)


def _ignores_the_batch(trial: Trial, name: str, factor: float) -> bool:
    """Whether a larger batch is off by the same factor, which then equals the batch size only by chance."""
    with suppress(Exception):  # A layer may refuse another batch size.
        larger = trial.subject.with_one_more_example()
        point, dy = larger.point, larger.random_dy(np.random.default_rng(0))
        right = larger.plain(point)[name] if is_output(name) else larger.gradient(point, dy, name)
        return math.isclose(best_factor(larger.by_hand(point, dy)[name], right), factor, rel_tol=1e-3)
    return False


def _factor(factor: float) -> Cause:
    return "factor", f"off by a constant factor: it is {factor:.6g} times the right value"


def _rearranged(trial: Trial, name: str) -> Iterator[Cause]:
    found, expected = trial.found[name], trial.expected[name]
    for how, moved in _rearrangements(found):
        if not trial.wrong(name, moved).any():
            yield "transposed", f"it is {how}"
    ranked = np.empty_like(found).ravel()
    ranked[np.argsort(expected, axis=None)] = np.sort(found, axis=None)
    if not trial.wrong(name, ranked.reshape(found.shape)).any():
        yield "order", "it has the right values in the wrong places"


def _of_another(trial: Trial, name: str, case: Evidence | None) -> Iterator[Cause]:
    """Two results that have changed places."""
    found = trial.found[name]
    for other, array in trial.expected.items():
        if other == name or array.shape != found.shape or trial.wrong(other, found).any():
            continue
        with suppress(Exception):
            if case is None or len(trial.dy) > 1 or is_output(other) or case.is_the_gradient_of(other):
                yield "order", f"it is the right value of {other}"


def _misused(trial: Trial, name: str) -> Iterator[Cause]:
    """Run the oracle with a mistake of its own, and see whether it then agrees."""
    subject, point, dy = trial.subject, trial.point, trial.dy

    def same(array: np.ndarray) -> bool:
        return bool((abs(array - trial.found[name]) <= trial.allowance(name)).all())

    def by_hand(factor: float) -> np.ndarray:
        """The layer's own result for `factor × dy`."""
        return subject.by_hand(point, {at: factor * d for at, d in dy.items()})[name]

    without_dy = by_hand(0)
    if same(without_dy):
        yield "ignored", "it does not depend on dy"
    if not trial.wrong(name, trial.found[name] - without_dy).any():
        yield "offset", "it has an extra term that does not depend on dy, as a penalty would be"
    scaled = by_hand(-0.5)
    if not same(scaled / -0.5):
        if same((scaled - without_dy) / -0.5 + without_dy):
            yield (
                "offset",
                "a part of it is not multiplied by dy; look for missing brackets, a + where * belongs, or "
                "a branch without dy",
            )
        yield (
            "nonlinear",
            "it is not linear in dy: look for dy being clipped, stored in an array of integers, or used in "
            "place of x or y",
        )
    for row in 0, -1:
        one = {at: np.zeros_like(d) for at, d in dy.items()}
        for at, d in dy.items():
            if d.ndim:
                one[at][row] = d[row]
        if same(subject.gradient(point, one, name)):
            yield (
                "sum",
                f"a sum is missing: only dy[{row}] counts; add up the gradients of all examples or "
                "positions, and let none overwrite another",
            )
    for weight in [] if subject.passes.layer.parts else [at for at in point if at.startswith("grads")]:
        for how, moved in _rearrangements(point[weight]):
            if same(subject.gradient(point | {weight: moved}, dy, name)):
                yield "transposed", f"it uses {weight.removeprefix('grads/')} {how}"


def _rearrangements(array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The mistakes that keep an array's shape."""
    for first, second in itertools.combinations(range(array.ndim), 2):
        if array.shape[first] == array.shape[second] > 1:
            axes = f", in axes {first} and {second}" if array.ndim > 2 else ""
            yield f"transposed{axes}", array.swapaxes(first, second)
    if array.ndim == 2:
        yield "transposed and then reshaped", array.T.reshape(array.shape)
        yield "transposed and then reshaped", array.reshape(array.shape[::-1]).T
    if array.ndim > 2:
        yield "mirrored in its leading axes", np.flip(array, tuple(range(array.ndim - 2)))
        yield "mirrored in its last two axes", np.flip(array, (-2, -1))
    elif array.size > 1:
        yield "mirrored", np.flip(array)
