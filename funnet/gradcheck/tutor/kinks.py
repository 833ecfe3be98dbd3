"""Gradients that are wrong only at this very point, such as ReLU's at zero or a pool's at a tie.

There the true gradient jumps, and a choice between its sides is as good as autodiff's. The sides
are found by asking autodiff a small step away, in random directions. Central differences cannot
judge such a point, so they move away from it.
"""

import numpy as np

from funnet.gradcheck.differences import Arrays, direction, is_finite, is_input, moved
from funnet.gradcheck.report import Finding
from funnet.gradcheck.subject import Subject, Trial
from funnet.gradcheck.tutor.evidence import Cause

_TIES = "ties", "at a tie, the shares of the tied inputs do not add up to the whole gradient"

_STEP = 1e-5
_MOST_DIRECTIONS = 48


def at_a_kink(trial: Trial, name: str, rng: np.random.Generator) -> Cause | None:
    """The verdict on `name`, which is the kind "kink" if it is right, or `None` if it is wrong nearby too."""
    nearby = []
    for point in (*_either_side(trial, rng), *_either_side(trial, rng)):
        if (near := trial.at(point)).wrong(name).any():
            return None
        nearby.append(near.expected)
    wrong, gaps = trial.wrong(name), abs(trial.error(name))
    if not any((wrong & (abs(near[name] - trial.expected[name]) > 0.01 * gaps)).any() for near in nearby):
        return "special", "it is wrong at these exact inputs, such as zeros, and right at any nearby"
    inputs = [other for other in trial.point if is_input(other)]
    for names in [name], inputs, list(trial.point):
        if name in names and _total_differs(trial, names, nearby, float(gaps.sum())):
            return _TIES
    if _beyond_both_sides(trial, name, rng):
        return "special", "at a kink, it is not between the derivatives on the two sides"
    return "kink", "at a kink or tie, it takes another side than autodiff does, which is as good"


def away_from_kinks(subject: Subject, point: Arrays, rng: np.random.Generator) -> Arrays:
    """`point`, or one nearby if there is a kink here.

    A layer that is rough there too rounds to float32 inside. Its `epsilon` is raised, for longer steps.
    """
    if not subject.differences(point).is_rough(rng):
        return point
    near = moved(point, direction(point, rng), 1e-3)
    if not is_finite(subject.output(near)):  # It was the edge of the domain, as zero is for a root.
        near = moved(point, {name: abs(step) for name, step in direction(point, rng).items()}, 1e-3)
    if subject.differences(near).is_rough(rng):
        subject.epsilon = max(subject.epsilon, float(np.finfo(np.float32).eps))
    return near


def unshared_ties(subject: Subject, point: Arrays, dy: Arrays) -> list[Finding]:
    """Raising every input by the same amount keeps ties, so differences know the sum of `dx` even there."""
    step = {name: np.ones_like(array) for name, array in point.items() if is_input(name)}
    if subject.epsilon < 1e-12 and subject.differences(point).refutes(dy, subject.by_hand(point, dy), step):
        return [Finding(next(iter(step)), *_TIES)]
    return []


def _either_side(trial: Trial, rng: np.random.Generator) -> list[Arrays]:
    step = direction(trial.point, rng)
    return [moved(trial.point, step, distance) for distance in (_STEP, -_STEP)]


def _total_differs(trial: Trial, names: list[str], nearby: list[Arrays], gap: float) -> bool:
    """Tied inputs share one `dy`, so every side has the same total, and the layer's must be that too."""
    own, *totals = (sum(side[name].sum().real for name in names) for side in (trial.found, *nearby))
    return bool(abs(own - np.mean(totals)) > 1000 * np.ptp(totals) + 1e-6 * gap)


def _beyond_both_sides(trial: Trial, name: str, rng: np.random.Generator) -> bool:
    """Whether an entry with a single kink lies outside its two derivatives.

    Such an entry shows the same two derivatives in every direction. One with several kinks soon shows
    others, and is let off.
    """
    suspects, found, first = trial.wrong(name), trial.found[name].real, None
    for _ in range(_MOST_DIRECTIONS):
        sides = [trial.subject.by_autodiff(point, trial.dy)[name].real for point in _either_side(trial, rng)]
        low, high = np.minimum(*sides), np.maximum(*sides)
        first = first or (low, high)
        margin = 0.01 * (high - low)
        same = (abs(low - first[0]) < margin) & (abs(high - first[1]) < margin)
        is_jump = margin > 10 * trial.allowance(name)
        suspects = suspects & is_jump & same & ((found < low - margin) | (found > high + margin))
        if not suspects.any():
            return False
    return True
