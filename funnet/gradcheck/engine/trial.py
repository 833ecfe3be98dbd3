"""One comparison of a backward with its oracle, at one point and for one `dy`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from funnet.gradcheck.engine.arrays import NUDGE, Arrays, best_factor, is_output, relative_error, size_of
from funnet.gradcheck.engine.differences import Differences
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.report import Finding

UNSURE = 0.25  # An entry whose relative doubt is greater has not been judged.


@dataclass
class Trial:
    """What the subject has `found`, and what the oracle `expected`, with its `doubt` of what it estimates."""

    subject: Subject
    point: Arrays
    dy: Arrays
    doubt: Arrays = field(default_factory=dict)

    def __post_init__(self) -> None:
        subject, self.found = self.subject, self.subject.backward(self.point, self.dy)
        self.expected = subject.by_oracle(self.point, self.dy)
        self.typical_dy, self._rng = max(map(size_of, self.dy.values()), default=0), np.random.default_rng(0)

    @cached_property
    def faulty(self) -> list[str]:
        """The arrays that are wrong beyond doubt. A wrong output makes the gradients moot."""
        faulty = [name for name in self.expected if self.is_persistent(name)]
        if faulty or self.subject.autodiff:
            return [name for name in faulty if is_output(name)] or faulty
        differences = Differences(self.subject, self.point)
        return [name for name in self.point if self._is_refuted(name, differences)]

    @property
    def is_glaring(self) -> bool:
        """Whether a fault is too large to be the work of the nudge alone."""
        errors = (relative_error(self.found[name], self.expected[name]) for name in self.faulty)
        return any(error is None or error > 10 * NUDGE for error in errors)

    def peers(self, name: str) -> float:
        """The size of the largest output or, if `name` is a gradient, of the largest gradient."""
        return max([0, *(size_of(a) for at, a in self.expected.items() if is_output(at) == is_output(name))])

    def allowance(self, name: str) -> np.ndarray:
        """How far each entry may be off. Nothing in it grows with the array's size."""
        expected = self.expected[name]
        floor = 1e-12 * max(self.peers(name), self.typical_dy * min(self.peers("y"), 1))
        return self.subject.tolerance * (abs(expected) + size_of(expected)) + floor + self.doubt.get(name, 0)

    def relative_doubt(self, name: str) -> np.ndarray:
        """Each entry's doubt as a share of its size. A gradient of zeros borrows the size of the others."""
        expected, doubt = self.expected[name], self.doubt.get(name, np.zeros(()))
        others = max(self.peers(name), self.typical_dy * self.subject.is_precise, 1e-300)
        return doubt / (abs(expected) + (size if (size := size_of(expected)) > np.median(doubt) else others))

    def wrong(self, name: str) -> np.ndarray:
        """Which entries are not as expected. NaN never is."""
        found, expected = self.found[name], self.expected[name]
        is_close = np.isfinite(expected) & (abs(found - expected) <= self.allowance(name))
        return ~(is_close | (found == expected))

    def error(self, name: str) -> np.ndarray:
        """How far each entry is off. What is not finite does not count."""
        return np.nan_to_num(self.found[name] - self.expected[name], posinf=0, neginf=0)

    @cached_property
    def nearby(self) -> list["Trial"]:
        """The same comparison at points close by, where every rounding comes out anew."""
        share = NUDGE if self.subject.is_precise else max(0.01, 4 * self.subject.epsilon)

        def near(arrays: Arrays) -> Arrays:
            free = {at: a for at, a in arrays.items() if at not in self.subject.held}
            return arrays | {at: a * self._rng.uniform(1 - share, 1, a.shape) for at, a in free.items()}

        return [Trial(self.subject, near(self.point), near(self.dy)) for _ in range(12)]

    def typical_error(self, name: str) -> float:
        """The median size of an array's error nearby."""
        return float(np.median([size_of(other.error(name)) for other in self.nearby]))

    def is_persistent(self, name: str) -> bool:
        """Whether there is an error that stays nearby. Rounding averages out, and a tie is soon gone."""
        epsilon, wrong, allowance = self.subject.epsilon, self.wrong(name), self.allowance(name)
        if not (wrong.any() or (epsilon > 1e-4 and name in self.point)):
            return False
        errors, size = np.array([other.error(name) for other in self.nearby]), size_of(self.expected[name])
        factors = np.array([best_factor(other.found[name], other.expected[name]) for other in self.nearby])
        spread = self.subject.tolerance + 3 * factors.std()
        rounding = 8 * epsilon * self.peers(name) + size_of(allowance)
        return bool(
            not np.isfinite((self.found[name] - self.expected[name])[wrong]).all()
            or (abs(errors.mean(0)) > allowance + 3 * errors.std(0)).any()
            # An error that changes quickly is still a fault if it is far more than rounding could be.
            or self.typical_error(name) > epsilon**0.2 * size + rounding
            # In 16-bit floats, a wrong factor may hide in each entry's allowance.
            or (wrong.size > 7 and size > rounding and abs(factors.mean() - 1) > spread)
        )

    def _is_refuted(self, name: str, differences: Differences) -> bool:
        """Judge one gradient by central differences, and enter what they give."""
        subject, dy, found = self.subject, self.dy, self.found[name]
        if name in subject.constants or not dy:
            self.expected[name] = np.zeros(found.shape)
            return bool(self.wrong(name).any())
        values, doubt = differences.estimate(dy, name, found, self._rng)
        self.expected[name], self.doubt[name] = values, doubt
        if not np.isfinite(found[np.isfinite(doubt)]).all():
            return True
        wrong, enough, size = self.wrong(name), max(1e-3, 4 * subject.epsilon), size_of(values)
        suspects = np.flatnonzero(wrong | (self.relative_doubt(name) > enough) & differences.is_small(name))
        for at in suspects[np.argsort(-(abs(self.error(name)) / self.allowance(name)).flat[suspects])][:64]:
            scale = abs(found.flat[at]) + size
            gap, line_doubt = differences.gap(dy, name, at, subject.tolerance * scale, enough * scale)
            if not ((is_refuted := abs(gap) > line_doubt + subject.tolerance * scale) and wrong.flat[at]):
                values.flat[at], doubt.flat[at] = found.flat[at] + gap, line_doubt
            if is_refuted:
                return True
        doubt[self.wrong(name)] = np.inf
        # In narrow floats, an error that is too small to see in any one entry adds up over all of them.
        signs = () if subject.is_precise else (np.sign(found), np.sign(self.error(name)))
        return any(differences.refutes(subject.backward, dy, name, found, each) for each in signs)

    def finding(self, name: str, kind: str = "value", cause: str = "") -> Finding:
        """A finding about the worst entry of an array."""
        found, expected = self.found[name], self.expected.get(name)
        gaps = ~np.isfinite(found) if expected is None else np.nan_to_num(abs(found - expected), nan=1e99)
        at = np.argmax(gaps if expected is None else gaps * (self.wrong(name) + 1e-9 * (found != expected)))
        facts: dict[str, Any] = {"index": tuple(map(int, np.unravel_index(at, found.shape)))}
        if expected is not None:
            oracle = "expected" if self.subject.autodiff or is_output(name) else "numeric"
            known = ~(self.relative_doubt(name) > UNSURE)
            facts[oracle] = expected.item(at)
            facts["relative_error"] = relative_error(found[known], expected[known])
        if "expected" in facts and name in self.point and self.subject.is_precise and kind == "value":
            value, doubt = Differences(self.subject, self.point).entry(self.dy, name, at)
            facts |= {"numeric": float(value)} if doubt < 1e-4 * (abs(value) + size_of(found)) else {}
        return Finding(name, kind, cause, found=found.item(at), **facts)
