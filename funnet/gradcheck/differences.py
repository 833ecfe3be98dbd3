"""Central differences, the oracle that needs only the forward pass, and the flat arrays that it works on.

The function differenced is `Σ dy × y`, whose gradient is what `backward` returns. Each estimate
comes with its own doubt, so that a kink or rounding makes it abstain and not accuse.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from funnet.core import Tree
from funnet.utils.trees import by_path

Arrays = dict[str, np.ndarray]
"""Arrays by name: `y`, `dx/0`, `grads/kernel`. An input or weight goes by the name of its gradient."""


def size_of(array: np.ndarray) -> float:
    """The mean magnitude of the finite entries."""
    finite = np.abs(array[np.isfinite(array)])
    return float(finite.mean()) if finite.size else 0.0


def direction(point: Arrays, rng: np.random.Generator) -> Arrays:
    """A random step in proportion to each entry or, for a zero, to its array."""
    return {
        name: rng.normal(size=a.shape) * np.where((a != 0) & np.isfinite(a), np.abs(a), size_of(a) or 1)
        for name, a in point.items()
    }


def moved(point: Arrays, step: Arrays, distance: float) -> Arrays:
    """`point + distance × step`. An array that `step` lacks stays."""
    return {name: np.asarray(a + distance * step[name]) if name in step else a for name, a in point.items()}


def with_noise(point: Arrays, rng: np.random.Generator) -> Arrays:
    """`point`, with noise on each constant array: gains of one and biases of zero hide mistakes."""
    flat = {name: a for name, a in point.items() if a.size and (a == a.flat[0]).all()}
    noise = {name: rng.uniform(0.1, 0.5, a.shape) * (size_of(a) or 1) for name, a in flat.items()}
    return moved(point, noise, 1) if flat else point


def made_finite(point: Arrays, rng: np.random.Generator) -> Arrays:
    """`point`, with made-up values for NaN and infinity, which are the fault of an earlier layer."""
    return {name: np.where(np.isfinite(a), a, rng.uniform(0.1, 0.9, a.shape)) for name, a in point.items()}


def is_finite(arrays: Arrays) -> bool:
    """Whether no output is NaN and every gradient is finite. An output may be a mask's infinity."""
    return all((~np.isnan(a) if is_output(name) else np.isfinite(a)).all() for name, a in arrays.items())


def is_output(name: str) -> bool:
    """Whether `name` is that of `y` or a part of it, and not of a gradient."""
    return name.partition("/")[0] == "y"


def is_input(name: str) -> bool:
    """Whether `name` is that of an input's gradient, and not a weight's."""
    return name.partition("/")[0] == "dx"


def flat(results: Tree) -> Arrays:
    """The leaves of `results` by name, in float64."""
    return {name: widened(leaf) for name, leaf in by_path(results).items()}


def joined(outputs: Arrays) -> np.ndarray:
    """The outputs, or their `dy`, in one vector. A mask's infinity counts as zero."""
    vector = np.concatenate([np.zeros(0), *map(np.ravel, outputs.values())])
    return np.where(np.isinf(vector), 0, vector)


def widened(leaf: Any) -> np.ndarray:
    """A copy in float64, which stays as it is if a NumPy layer fills its own array again."""
    return np.array(leaf, np.complex128 if np.iscomplexobj(leaf) else np.float64)


_MOST_ENTRIES = 2**16  # Each costs two runs of the function.
_LARGEST_JACOBIAN = 2**22


@dataclass(frozen=True)
class Derivative:
    """A directional derivative, and a bound on its error. Neither is a number outside the domain."""

    value: float
    doubt: float

    def refutes(self, claim: float) -> bool:
        """Whether `claim` is beyond all doubt not this derivative."""
        return abs(claim - self.value) > 10 * self.doubt + 1e-4 * abs(self.value)


class Differences:
    """The derivatives of `function` at `point`. It rounds to a spacing of `epsilon` at 1."""

    def __init__(self, function: Callable[[Arrays], Arrays], point: Arrays, epsilon: float) -> None:
        self.point, self._function, self._epsilon = point, function, epsilon
        self._centre = joined(function(point))
        self.is_real = all(map(np.isrealobj, (self._centre, *point.values())))
        self._sizes = abs(self._centre) + size_of(self._centre)
        self._by_entry: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def is_rough(self, rng: np.random.Generator) -> bool:
        """Whether there is a kink here, or coarse rounding. A smooth output has no fourth difference."""
        votes = 0
        for _ in range(5):
            _, (near, far) = self._along(direction(self.point, rng), 3e-7, 6e-7)
            votes += not (abs(far - 4 * near) <= 1e-8 * self._sizes).all()
        return votes > 1

    def can_estimate(self, name: str) -> bool:
        """Whether an array is real, and small enough to be moved entry by entry. The smallest come first."""
        size = self.point[name].size
        entries = sum(array.size for array in self.point.values() if array.size <= size)
        return self.is_real and entries <= _MOST_ENTRIES and 0 < size * self._centre.size <= _LARGEST_JACOBIAN

    def gradient(self, dy: Arrays, name: str) -> tuple[np.ndarray, np.ndarray]:
        """One gradient, entry by entry, and the doubt of each entry, which is infinite outside the domain."""
        if not self.can_estimate(name):
            raise ValueError(f"{name} cannot be estimated entry by entry")
        array, weights = self.point[name], joined(dy)
        length, least = (1e-6, 0.1) if self._epsilon < 1e-12 else (3e-3, 1.0)
        lengths = length * np.maximum(abs(array), least * (size_of(array) or 1)).ravel()
        if name not in self._by_entry:
            entries = zip(np.ndindex(array.shape), lengths, strict=True)
            changes, bends = self._measured(self._one_entry(name, at, h) for at, h in entries)
            self._by_entry[name] = changes, abs(bends)
        changes, bends = self._by_entry[name]
        rounding = 8 * self._epsilon * np.linalg.norm(weights * self._sizes) / lengths
        values, doubt = changes @ weights / lengths, 2 * (bends @ abs(weights) / lengths + rounding)
        values = np.where(np.isfinite(doubt) & (abs(values) >= rounding), values, 0)
        return values.reshape(array.shape), np.where(np.isnan(doubt), np.inf, doubt).reshape(array.shape)

    def derivative(self, dy: Arrays, step: Arrays) -> Derivative:
        """The derivative along `step`. The doubt adds up bends, rounding, and the effect of a longer step."""
        lengths, weights = (1e-7, 1e-6), joined(dy)
        changes, bends = self._along(step, *lengths)
        value, with_longer_step = (changes @ weights).real / lengths
        rounding = 2e-16 * abs(self._centre) * (changes[0] != 0)
        doubt = (abs(bends[0]) + rounding) @ abs(weights) / lengths[0]
        return Derivative(float(value), float(doubt + abs(value - with_longer_step) + 1e-8))

    def partial_derivative(self, dy: Arrays, name: str, index: tuple[int, ...]) -> Derivative:
        """The derivative by one entry."""
        length = float(abs(self.point[name][index])) or 1.0
        along = self.derivative(dy, self._one_entry(name, index, length))
        return Derivative(along.value / length, along.doubt / length)

    def refutes(self, dy: Arrays, claimed: Arrays, step: Arrays) -> bool:
        """Whether the `claimed` gradients give the wrong derivative along `step`."""
        claim = sum(float(np.sum(claimed[name] * values).real) for name, values in step.items())
        return self.derivative(dy, step).refutes(claim)

    def refuted_entry(
        self, dy: Arrays, claimed: Arrays, rng: np.random.Generator
    ) -> tuple[str, tuple[int, ...], float] | None:
        """The name, index and true value of an entry at which the `claimed` gradients are wrong.

        One random direction tests all entries at once. If it fails, halving it finds one of them.
        """
        step = {name: values for name, values in direction(self.point, rng).items() if name in claimed}
        if not self.refutes(dy, claimed, step):
            return None
        for name, values in step.items():
            order = np.arange(values.size).reshape(values.shape)
            low, high = 0, values.size if self.refutes(dy, claimed, {name: values}) else 0
            while high - low > 1:
                middle = (low + high) // 2
                in_first = self.refutes(dy, claimed, {name: values * ((order >= low) & (order < middle))})
                low, high = (low, middle) if in_first else (middle, high)
            if high:
                index = tuple(map(int, np.unravel_index(low, values.shape)))
                if (true := self.partial_derivative(dy, name, index)).refutes(claimed[name][index].real):
                    return name, index, true.value
        return None

    def _one_entry(self, name: str, index: tuple[int, ...], length: float) -> Arrays:
        step = np.zeros(self.point[name].shape)
        step[index] = length
        return {name: step}

    def _along(self, step: Arrays, *lengths: float) -> tuple[np.ndarray, np.ndarray]:
        return self._measured({name: h * values for name, values in step.items()} for h in lengths)

    def _measured(self, steps: Iterable[Arrays]) -> tuple[np.ndarray, np.ndarray]:
        """The first and second differences, with a row for each step and a column for each output."""
        points = (moved(self.point, step, sign) for step in steps for sign in (1, -1))
        outputs = np.array([joined(self._function(point)) for point in points])
        ahead, behind = outputs[::2], outputs[1::2]
        return (ahead - behind) / 2, ahead + behind - 2 * self._centre
