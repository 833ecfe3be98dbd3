"""The experiments that test an explanation of one wrong gradient."""

from functools import cached_property

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, relative_error, size_of, spoken
from funnet.gradcheck.engine.differences import Differences
from funnet.gradcheck.engine.trial import Trial

Cause = tuple[str, str]
"""A finding's kind, and its sentence."""


class Evidence:
    """The gradient `name` of the array `x`, as `found` by hand and as `expected`, for `y` and `dy`.

    The point is a step from the trial's. There no two formulas agree by luck, as `2 * x` and `x**2` do at 2.
    Of several outputs, only the one that shows the fault best gets a `dy`.
    """

    def __init__(self, trial: Trial, name: str) -> None:
        rng, subject = np.random.default_rng(0), trial.subject
        self.subject, self.name, self.own = subject, name, spoken(name)
        self.point = subject.varied(trial.point, 0.02, rng)
        self._differences, errors = Differences(subject, self.point), {}
        for output in trial.dy:
            self.output, dy = output, trial.dy[output]
            errors[output] = size_of(self.by_hand(dy) - self.true(dy))
        self.output = max(errors, key=errors.__getitem__)
        self.x, self.y = self.point[name], subject.forward(self.point)[self.output]
        self.dy = trial.dy[self.output]
        self.found, self.expected = self.by_hand(self.dy), self.true(self.dy)
        doubt = 0 if subject.autodiff else np.median(self._differences.gradient(self._all(self.dy), name)[1])
        self.tolerance = subject.tolerance + doubt / (size_of(self.expected) or size_of(self.found)) / 4

    def by_hand(self, dy: np.ndarray, changes: Arrays | None = None) -> np.ndarray:
        """The gradient by hand for another `dy`, perhaps with other values for some inputs or weights."""
        return self.subject.backward(self.point | (changes or {}), self._all(dy))[self.name]

    def true(self, dy: np.ndarray, changes: Arrays | None = None, name: str | None = None) -> np.ndarray:
        """The true one likewise, or that of another array."""
        point, name = self.point | (changes or {}), name or self.name
        if self.subject.autodiff:
            return self.subject.autodiff(point, self._all(dy))[name]
        differences = Differences(self.subject, point) if changes else self._differences
        return differences.gradient(self._all(dy), name)[0] * (name not in self.subject.constants)

    def same(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Whether two arrays agree. Zeros alone, or anything not finite, prove nothing."""
        if np.shape(first) != np.shape(second) or not np.any(second) or not np.isfinite(second).all():
            return False
        if self.tolerance > 1e-4:  # Narrow floats leave single entries far off.
            return bool(np.linalg.norm(first - second) <= self.tolerance * np.linalg.norm(second))
        return bool((abs(first - second) <= self.tolerance * (abs(second) + size_of(second))).all())

    def differ(self, first: np.ndarray, second: np.ndarray, tolerance: float = 0) -> bool:
        """Whether two arrays are far more apart than the oracle's error could make them."""
        return bool((relative_error(first, second) or 0) > 3 * (tolerance or self.tolerance))

    def is_scaled(self, found: np.ndarray, true: np.ndarray, axis: int) -> bool:
        """Whether the ratio of two arrays stays the same along an axis that has enough entries to show it."""
        factors = np.nan_to_num((found * true).sum(axis, keepdims=True) / (true**2).sum(axis, keepdims=True))
        is_telling = np.median((true != 0).sum(axis)) > 2 and np.median(abs(factors - 1)) > self.tolerance
        return bool(is_telling and self.tolerance < 0.06) and self.same(factors * true, found)

    @cached_property
    def jacobians(self) -> tuple[np.ndarray, ...]:
        """The flat indices of up to 512 outputs, and both Jacobians. A `dy` with a single 1 gives a row."""
        size, half = self.y.size, max(min(256, 2**21 // self.x.size), 1)
        rows = np.arange(size) if size <= 2 * half else np.r_[:half, size - half : size]
        ones = [(np.arange(size) == row).reshape(self.y.shape) for row in rows]
        found, true = (np.array([way(dy).ravel() for dy in ones]) for way in (self.by_hand, self.true))
        both = found - self.by_hand(0 * self.dy).ravel(), true
        return rows, *(np.where(abs(a) > 1e-8 * abs(a).max(), a, 0) for a in both)

    def _all(self, dy: np.ndarray) -> Arrays:
        return {at: np.zeros(shape) for at, shape in self.subject.shapes.items()} | {self.output: dy * 1.0}
