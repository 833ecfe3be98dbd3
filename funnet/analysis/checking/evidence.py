"""One wrong gradient, and the experiments by which an explanation of it is tested.

They take place a small step from the input, with noise on constant arrays. There no kink blurs the
true gradient, and no two formulas agree by luck, as `2 * x` and `x**2` do at 2.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from funnet.analysis.checking.arrays import Arrays, direction, is_input, moved, size_of, with_noise
from funnet.analysis.checking.trial import TOLERANCE, Trial, best_factor, relative_error

Cause = tuple[str, str]
"""A finding's kind, and its sentence."""


class Evidence:
    """The gradient `name`, by hand and in truth. Of several outputs, only the largest gets a `dy`.

    Attributes:
        x: The input or weight whose gradient it is.
        found: The layer's gradient for `dy`.
        expected: The true one.
    """

    def __init__(self, trial: Trial, name: str) -> None:
        rng = np.random.default_rng(0)
        self.subject, self.name = trial.subject, name
        self.point = with_noise(moved(trial.point, direction(trial.point, rng), 1e-2), rng)
        self._no_dy = {at: np.zeros_like(dy) for at, dy in trial.dy.items()}
        self._output = max(trial.dy, key=lambda at: trial.dy[at].size)
        self.x, self.y = self.point[name], self.subject.output(self.point)[self._output]
        self.dy = np.asarray(rng.normal(size=self.y.shape))
        self.found, self.expected = self.by_hand(self.dy), self.true(self.dy)
        self._error = relative_error(self.found, self.expected) or 0.0

    @property
    def shows_the_fault(self) -> bool:
        """Whether the gradient is real, and so plainly wrong here that an explanation can be tested."""
        is_real = not any(map(np.iscomplexobj, (self.y, *self.point.values())))
        return is_real and self._error > 100 * TOLERANCE

    def as_trial(self, given: Trial) -> Trial:
        """The comparison here, with the tolerances of the `given` one."""
        return replace(
            given,
            point=self.point,
            dy=self.all_dy(self.dy),
            found={self.name: self.found},
            expected={self.name: self.expected},
            doubt={name: np.asarray(np.median(doubt)) for name, doubt in given.doubt.items()},
        )

    def is_the_gradient_of(self, other: str) -> bool:
        """Whether what the layer gives is the true gradient of another input or weight."""
        return same(self.found, self.subject.gradient(self.point, self.all_dy(self.dy), other))

    def all_dy(self, dy: np.ndarray) -> Arrays:
        """`dy` for the largest output, and zeros for the others."""
        return self._no_dy | {self._output: np.asarray(dy)}

    def by_hand(self, dy: np.ndarray) -> np.ndarray:
        """The layer's gradient for another `dy`."""
        return self.subject.by_hand(self.point, self.all_dy(dy))[self.name]

    def true(self, dy: np.ndarray, changes: Arrays | None = None) -> np.ndarray:
        """The true gradient for another `dy`, perhaps with other values for some inputs or weights."""
        return self.subject.gradient(self.point | (changes or {}), self.all_dy(dy), self.name)

    @cached_property
    def slope(self) -> np.ndarray | None:
        """The derivative at each entry if `y` is an elementwise function of `x`, and otherwise `None`."""
        if self.x.shape != self.y.shape:
            return None
        slope = self.true(np.ones_like(self.dy))
        return slope if same(self.dy * slope, self.expected) else None

    @property
    def inputs(self) -> Arrays:
        """The float inputs, without the weights."""
        return {name: array for name, array in self.point.items() if is_input(name)}


def same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays agree in every entry. Zeros alone, or anything not finite, prove nothing."""
    if first.shape != second.shape or not second.any() or not np.isfinite(second).all():
        return False
    return bool((abs(first - second) <= TOLERANCE * (abs(second) + size_of(second))).all())


def multiple(array: np.ndarray, of: np.ndarray) -> float | None:
    """The number `c` for which `array` is `c × of`. With few entries to go by, it must be a small integer."""
    factor = best_factor(array, of)
    if not np.isfinite(factor) or (np.count_nonzero(array) < 4 and abs(factor := round(factor)) > 4):
        return None
    return factor if same(factor * of, array) else None


def times(factor: float, formula: str) -> str:
    """`factor × formula`, as one would write it."""
    number = f"{factor:.5g}"
    return (
        number if formula == "1" else {"1": formula, "-1": f"-{formula}"}.get(number, f"{number} * {formula}")
    )


def spoken(name: str) -> str:
    """The input or weight that has the gradient `name`: `x` for `dx`, and `kernel` for `grads/kernel`."""
    side, _, path = name.partition("/")
    if side == "dx":
        return "x" + "".join(f"[{key if key.isdigit() else repr(key)}]" for key in path.split("/") if key)
    return path if path.isidentifier() else f"weights/{path}".rstrip("/")


def fits(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether `array` broadcasts to `shape`."""
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    return array.ndim <= len(shape) and all(own in (1, needed) for own, needed in sizes)
