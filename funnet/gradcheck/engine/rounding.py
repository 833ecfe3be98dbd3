"""How coarsely a function rounds, measured from outside, since its code may cast to a narrow float unseen.

Along a line, a smooth function has nearly no fourth differences. Rounding gives it some everywhere. So do
many kinks, but only rounding leaves a jump when the line is halved again and again.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, joined, moved
from funnet.gradcheck.engine.subject import Subject


def measured_epsilon(subject: Subject, rng: np.random.Generator) -> float:
    """The rounding of the forward, or that of the backward as `dy` changes, if it is more than was known."""
    start, epsilon = subject.varied(subject.point, 0.01, rng), subject.epsilon
    backward = partial(subject.backward, start)
    for function, point in (subject.forward, start), (backward, subject.random_dy(rng)):
        step = {at: -a * rng.uniform(0.5, 1, a.shape) for at, a in point.items() if at not in subject.held}
        with suppress(Exception):  # It may refuse made-up values.
            epsilon = max(epsilon, 4 * _rounding(function, point, step))
    if epsilon > subject.most_epsilon:  # It has no such floats, so the steps are its own, as a quantiser's.
        return subject.epsilon
    return epsilon if epsilon < 0.035 else 0.125  # Beyond bfloat16, nothing can be verified.


def _rounding(function: Callable[[Arrays], Arrays], point: Arrays, step: Arrays) -> float:
    """The standard deviation of the rounding errors, relative to the size of the results."""

    def at(distance: float) -> np.ndarray:
        return joined(function(moved(point, step, distance)).values())

    values = np.array([at(distance) for distance in np.linspace(0, 0.25, 25)])
    errors = np.nan_to_num(np.median(abs(np.diff(values, 4, axis=0)), axis=0)) / 5.6
    rough, worst = np.linalg.norm(errors) / (np.nansum(values[12] ** 2) ** 0.5 or 1), np.argmax(errors)
    jumps = (_jump(lambda t: at(t)[worst], start, 0.08) for start in (0, 0.08, 0.16) if rough > 3e-9)
    return float(rough * min(30 * next(filter(None, jumps), 0) / (errors[worst] or 1), 1))


def _jump(function: Callable[[float], float], start: float, length: float) -> float:
    """Close in on the half of an interval that bends most, and return the bend that is left."""
    ends = [function(start + length * share) for share in (0, 0.5, 1)]
    for _ in range(33):
        five = [ends[0], function(start + length / 4), ends[1], function(start + 3 * length / 4), ends[2]]
        half = int(np.argmax(bends := abs(np.diff(five, 2))))
        start, length, ends = start + half * length / 4, length / 2, five[half : half + 3]
    return float(bends[half]) if bends[half] > 1e-10 * abs(ends[1]) else 0.0
