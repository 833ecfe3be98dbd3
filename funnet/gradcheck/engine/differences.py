"""Central differences, the oracle that needs only the forward pass.

The function differenced is `Σ dy × y`, whose gradient is what a backward returns. The step suits the
rounding: 5e-7 of an entry in float64, 2e-3 in float32 and 0.14 in bfloat16. An estimate can be off at a kink
or a sharp bend, so it only raises a suspicion. The line test decides: along a line, the output must change by
the integral of the claimed gradient, which holds for a line of any length, with or without kinks.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, joined, moved, size_of
from funnet.gradcheck.engine.subject import Backward, Subject

_LINE = np.linspace(-1, 1, 33) + np.sin(np.arange(-16, 17) ** 3) / 64  # Uneven, so no wave fits the gaps.


class Differences:
    """The derivatives of a subject's forward at `point`. Each comes with its doubt, a bound on its error."""

    def __init__(self, subject: Subject, point: Arrays) -> None:
        self._subject, self._point, self._jacobians = subject, point, dict[str, np.ndarray]()
        self._centre = self._vector(subject.forward(point))
        self._noise = max(subject.epsilon, 1e-14) / 8 * (abs(self._centre) + size_of(self._centre))
        self._share, least = subject.epsilon**0.4, 0.1 if subject.is_precise else 1
        sizes = {name: least * (size_of(array) or 1) for name, array in subject.point.items()}
        finite = {name: np.where(np.isinf(array), 0, abs(array)) for name, array in point.items()}
        self._steps = {name: self._share * np.maximum(finite[name], sizes[name]) for name in point}
        pairs = 1 if subject.epsilon < 1e-5 else 6  # Coarse rounding is averaged out over more points.
        self._nodes = np.r_[-pairs:0, 1 : pairs + 1] / pairs

    def is_small(self, name: str) -> bool:
        """Whether an array can be moved entry by entry, at two runs of the forward or more for each."""
        return self._point[name].size <= min(2**13, 2**22 // max(self._centre.size, 1))

    def gradient(self, dy: Arrays, name: str) -> tuple[np.ndarray, ...]:
        """One whole gradient. The runs that it takes are kept, and serve any other `dy`."""
        if not self.is_small(name):
            raise ValueError(f"{name} is too large to estimate entry by entry")
        steps = self._steps[name]
        if name not in self._jacobians:
            ones = (self._one(name, at) for at in range(steps.size))
            self._jacobians[name] = np.array([self._change(name, one) for one in ones])
        return tuple(np.array(a.reshape(steps.shape) / steps) for a in self._sum(dy, self._jacobians[name]))

    def entry(self, dy: Arrays, name: str, at: Any) -> Any:
        """The derivative by the entry with this flat index."""
        return np.array(self._sum(dy, self._change(name, self._one(name, at)))) / self._steps[name].flat[at]

    def estimate(self, dy: Arrays, name: str, claim: np.ndarray, rng: np.random.Generator) -> Any:
        """A gradient that may be as claimed. One random step tests all entries, and often suffices."""
        step = self._steps[name] * rng.choice([-1, 1], claim.shape) * rng.uniform(0.5, 1, claim.shape)

        def gap(part: np.ndarray) -> float:
            value, doubt = self._sum(dy, self._change(name, part))
            return float(np.nan_to_num(abs(value - np.sum(claim * part)) + doubt, nan=np.inf))

        values, doubts = np.array(claim), np.array(gap(step) / abs(step))
        if (doubts <= self._subject.tolerance * (abs(claim) + size_of(claim))).all():
            return values, doubts
        if self.is_small(name):
            return self.gradient(dy, name)
        entries, order = np.arange(claim.size), np.arange(claim.size).reshape(claim.shape)
        while len(entries) > 1:  # Halving finds a wrong entry, even if it is the only one.
            entries = max(np.array_split(entries, 2), key=lambda half: gap(step * np.isin(order, half)))
        for at in *entries, *rng.integers(claim.size, size=32):
            values.flat[at], doubts.flat[at] = self.entry(dy, name, at)
        return values, doubts

    def refutes(self, backward: Backward, dy: Arrays, name: str, claim: np.ndarray, direction: Any) -> bool:
        """Whether `backward`, which gives `claim` here, is wrong along a direction of entries near 1."""
        terms = claim * (step := self._steps[name] * direction)
        allowed = self._subject.tolerance * (4 * np.linalg.norm(terms) + abs(terms.sum()))
        if abs(self._sum(dy, self._change(name, step))[0] - terms.sum()) <= allowed:
            return False
        gap, doubt = self._line_test(backward, dy, name, 2 * step)
        return bool(abs(gap) > doubt + 2 * allowed)

    def gap(self, dy: Arrays, name: str, at: Any, allowed: float, enough: float) -> Any:
        """What the backward lacks in one entry, by the first line that is sure `enough`, or the surest."""
        step, own, found = self._steps[name].flat[at], abs(self._point[name].flat[at]), []
        # The second stays inside a domain that ends at zero. The last is for an output that barely moves.
        for length in 2 * step, 2 * self._share * own or step, step / self._share * 0.9:
            line = self._one(name, at) * length / step
            found.append(np.array(self._line_test(self._subject.backward, dy, name, line)) / length)
            if abs(found[-1][0]) > 10 * found[-1][1] + allowed or found[-1][1] <= enough:
                return found[-1]
        return min(found, key=lambda each: each[1])

    def _line_test(self, backward: Backward, dy: Arrays, name: str, step: np.ndarray) -> tuple[Any, Any]:
        """The slope of the output's change, less the integral of the claimed gradient, and its doubt."""
        with suppress(Exception):  # The line may leave the function's domain.
            runs = [backward(moved(self._point, {name: step}, t), dy) for t in _LINE]
            weights = self._vector(dy)
            slopes = np.array([np.sum(run[name] * step, where=step != 0) for run in runs])
            integral = np.r_[0, np.cumsum(np.diff(_LINE) * (slopes[1:] + slopes[:-1]) / 2)]
            rest = np.array([(self._vector(run) - self._centre) @ weights for run in runs]) - integral
            fit = np.polyfit(_LINE, np.asarray_chkfinite(rest), 2)
            # One jump in the output, of any size, leaves a slope of at most 11 standard errors.
            scatter = 12 * np.std(rest - np.polyval(fit, _LINE)) / np.linalg.norm(_LINE)
            unseen = 2 * abs(weights * self._noise).max()  # An output may move by less than one rounding.
            return fit[1], max(scatter, unseen) + np.mean(abs(np.diff(slopes, 2))) / 2
        return 0, np.inf

    def _change(self, name: str, step: np.ndarray) -> np.ndarray:
        """How each output changes over `step`, by the straight line that fits best."""
        with suppress(Exception):  # As above.
            runs = [self._subject.forward(moved(self._point, {name: step}, t)) for t in self._nodes]
            return self._nodes @ [self._vector(run) - self._centre for run in runs] / np.sum(self._nodes**2)
        return self._centre * np.nan

    def _sum(self, dy: Arrays, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The change of `Σ dy × y`. Each output that moves adds its rounding, and one may move unseen."""
        values, variances = changes @ self._vector(dy), (self._vector(dy) * self._noise) ** 2
        doubts = 4 * np.sqrt((changes != 0) @ variances / sum(self._nodes**2)) + 2 * size_of(variances) ** 0.5
        is_zero = np.isnan(values) | (self._subject.is_precise & (abs(values) < doubts))
        return np.where(is_zero, 0, values), np.where(np.isnan(values), np.inf, doubts)

    def _one(self, name: str, at: Any) -> np.ndarray:
        return self._steps[name] * (np.arange(self._steps[name].size) == at).reshape(self._steps[name].shape)

    def _vector(self, arrays: Arrays) -> np.ndarray:
        return joined(arrays[name] for name in self._subject.shapes)
