"""A layer and its oracle, run on one point and one `dy`, and where they differ."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from funnet.analysis.checking.arrays import Arrays, is_output, size_of
from funnet.analysis.checking.subject import Subject

TOLERANCE = 1e-5
LARGE = -1000.1  # A second `dy` is this many times the first, which shows a rule that clips or rectifies.
_NOISE = 32  # How many times its measured rounding an oracle may be off by.


@dataclass(frozen=True)
class Trial:
    """`found` by hand and `expected` by the oracle. `noise` is autodiff's relative rounding, by array.

    `slack` is an error that any entry may have. `doubt` is that of each entry of central differences.
    """

    subject: Subject
    point: Arrays
    dy: Arrays
    found: Arrays
    expected: Arrays
    noise: dict[str, float]
    slack: float = 0
    doubt: Arrays = field(default_factory=dict)

    @classmethod
    def of(cls, subject: Subject, point: Arrays, dy: Arrays) -> "Trial":
        """Run the layer and its oracle."""
        expected, doubt = subject.truth(point, dy)
        return cls(subject, point, dy, subject.by_hand(point, dy), expected, {}, doubt=doubt)

    def at(self, point: Arrays, dy: Arrays | None = None) -> "Trial":
        """The same comparison elsewhere."""
        there = Trial.of(self.subject, point, self.dy if dy is None else dy)
        return replace(there, noise=self.noise, slack=self.slack)

    def allowance(self, name: str) -> np.ndarray:
        """How far each entry may be off. Nothing in it grows with the array's size."""
        expected = self.expected[name]
        peers = [
            a for other, a in {**self.dy, **self.expected}.items() if is_output(other) == is_output(name)
        ]
        floor = 1e-12 * max(1, *map(size_of, self.dy.values()), *map(size_of, peers))
        relative, size = max(TOLERANCE, 16 * self.subject.epsilon), size_of(expected)
        rounding = _NOISE * self.noise.get(name, 0) * (size or 1)
        return relative * (abs(expected) + size) + rounding + floor + self.slack + self.doubt.get(name, 0)

    def wrong(self, name: str, found: np.ndarray | None = None) -> np.ndarray:
        """Which entries of `found`, by default the layer's own, are not as expected. NaN is always wrong."""
        found, expected = self.found[name] if found is None else found, self.expected[name]
        close = np.isfinite(expected) & (abs(found - expected) <= self.allowance(name))
        if self.subject.epsilon > 1e-3 and self.noise.get(name, 0) < 0.2 and size_of(expected) >= self.slack:
            # Coarse rounding leaves each entry much room, but averages out, as a wrong factor does not.
            factor = best_factor(found, expected)
            scatter = np.linalg.norm(found - factor * expected) / np.linalg.norm(expected)
            close &= not (expected.size > 7 and abs(factor - 1) > 4 * self.subject.epsilon + scatter)
        return ~((found == expected) | close)

    def error(self, name: str) -> np.ndarray:
        """How far each entry is off."""
        return self.found[name] - self.expected[name]

    def wrong_names(self) -> list[str]:
        """The arrays with a wrong entry."""
        return [name for name in self.expected if self.wrong(name).any()]

    def worst(self, name: str) -> tuple[int, ...]:
        """The wrong entry that is furthest off."""
        gaps = np.nan_to_num(abs(self.error(name)), nan=np.inf)
        return first_of(np.where(self.wrong(name), gaps, -1))


def best_factor(found: np.ndarray, expected: np.ndarray) -> float:
    """The multiple of `expected` that is nearest to `found`."""
    return float((np.vdot(expected, found) / np.vdot(expected, expected)).real)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float | None:
    """The norm of the difference over the larger of the two norms, or `None` if it is not finite."""
    counts = np.isfinite(expected) | (found != expected)  # A mask's infinity on both sides is no error.
    found, expected, norm = found[counts], expected[counts], np.linalg.norm
    error = float(norm(found - expected) / (max(norm(found), norm(expected)) or 1))
    return error if np.isfinite(error) else None


def first_of(scores: np.ndarray) -> tuple[int, ...]:
    """The index of the highest score."""
    return tuple(map(int, np.unravel_index(np.argmax(scores), scores.shape)))


def rounding(gradients: Callable[[Arrays, Arrays], Arrays], point: Arrays, dy: Arrays) -> dict[str, float]:
    """A gradient is linear in `dy`, so what changes when `dy` is scaled is rounding.

    This shows a layer that drops to float32 inside, and an array whose true value cancels to zero.
    """
    once, scaled = gradients(point, dy), gradients(point, {name: LARGE * d for name, d in dy.items()})
    gaps = {name: abs(scaled[name] / LARGE - a) for name, a in once.items() if not is_output(name)}
    return {
        name: float(gap[np.isfinite(gap)].max(initial=0)) / (size_of(once[name]) or 1)
        for name, gap in gaps.items()
    }
