"""Central differences: the second opinion, which needs only the forward pass.

The function differenced is `Σ dy × y`, whose gradient is what `backward` returns. Each estimate
comes with its own doubt, so that a kink or rounding makes it abstain and not accuse.
"""

from dataclasses import dataclass

import numpy as np

from funnet.analysis.checking.report import Finding
from funnet.analysis.checking.subject import Arrays, Subject, direction, moved, size_of
from funnet.analysis.checking.trial import relative_error

_STEPS = 1e-7, 1e-6
_DIFFERS = "it differs from central differences near this input"


@dataclass(frozen=True)
class Slope:
    """A directional derivative, and a bound on its error. Neither is a number outside the domain."""

    value: float
    doubt: float

    def refutes(self, claim: float) -> bool:
        """Whether `claim` is beyond all doubt not this slope."""
        return abs(claim - self.value) > 10 * self.doubt + 1e-4 * abs(self.value)


def slope(subject: Subject, point: Arrays, dy: Arrays, step: Arrays) -> Slope:
    """The derivative along `step`. The doubt adds up curvature or kinks, rounding, and the step's effect."""
    centre, values, doubt = subject.output(point), [], 0.0
    for h in _STEPS:
        ahead, behind = (subject.output(moved(point, step, distance)) for distance in (h, -h))
        values.append(0.0)
        for name, weight in dy.items():
            live = ~np.isinf(centre[name])
            a, b, c, w = (array[live] for array in (ahead[name], behind[name], centre[name], weight))
            values[-1] += float(np.sum(w * (a - b)).real) / (2 * h)
            if h == _STEPS[0]:
                doubt += float(np.sum(abs(w) * (abs(a + b - 2 * c) + 2e-16 * abs(c) * (a != b)))) / h
    return Slope(values[0], doubt + abs(values[0] - values[1]) + 1e-8)


def partial_derivative(
    subject: Subject, point: Arrays, dy: Arrays, name: str, index: tuple[int, ...]
) -> Slope:
    """The derivative by one entry."""
    step = np.zeros(point[name].shape)
    step[index] = length = float(abs(point[name][index])) or 1.0
    along = slope(subject, point, dy, {name: step})
    return Slope(along.value / length, along.doubt / length)


def refuted_entry(
    subject: Subject, point: Arrays, dy: Arrays, claimed: Arrays, rng: np.random.Generator
) -> Finding | None:
    """A finding about an entry at which the `claimed` gradients are wrong.

    One random direction tests all entries at once. If it fails, halving it finds one of them.
    """
    step = {name: values for name, values in direction(point, rng).items() if name in claimed}

    def refuted(step: Arrays) -> bool:
        claim = sum(float(np.sum(claimed[name] * values).real) for name, values in step.items())
        return slope(subject, point, dy, step).refutes(claim)

    if not refuted(step):
        return None
    for name, values in step.items():
        order = np.arange(values.size).reshape(values.shape)
        low, high = 0, values.size if refuted({name: values}) else 0
        while high - low > 1:
            middle = (low + high) // 2
            in_first = refuted({name: values * ((order >= low) & (order < middle))})
            low, high = (low, middle) if in_first else (middle, high)
        if high:
            index = tuple(map(int, np.unravel_index(low, values.shape)))
            found, true = (
                float(claimed[name][index].real),
                partial_derivative(subject, point, dy, name, index),
            )
            if true.refutes(found):
                error = _estimated_error(subject, point, dy, name, claimed[name])
                return Finding(
                    name, "numeric", _DIFFERS, index, found, numeric=true.value, relative_error=error
                )
    return None


def _estimated_error(
    subject: Subject, point: Arrays, dy: Arrays, name: str, claimed: np.ndarray
) -> float | None:
    """The relative error of a gradient, from 16 random directions, which keep lengths on average."""
    steps = np.random.default_rng(0).choice([-1.0, 1.0], (16, *claimed.shape)) * (size_of(point[name]) or 1)
    true = [slope(subject, point, dy, {name: step}).value for step in steps]
    return relative_error(np.array([np.sum(claimed * step).real for step in steps]), np.array(true))
