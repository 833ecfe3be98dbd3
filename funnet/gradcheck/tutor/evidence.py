"""One wrong gradient: where its wrong entries lie, and the experiments that test an explanation of it.

They take place a small step from the input, with noise on constant arrays. There no kink blurs the
true gradient, and no two formulas agree by luck, as `2 * x` and `x**2` do at 2.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from funnet.gradcheck.differences import Arrays, direction, is_input, is_output, moved, size_of, with_noise
from funnet.gradcheck.subject import TOLERANCE, Trial, best_factor, relative_error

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
    def derivative(self) -> np.ndarray | None:
        """The derivative at each entry if `y` is an elementwise function of `x`, and otherwise `None`."""
        if self.x.shape != self.y.shape:
            return None
        derivative = self.true(np.ones_like(self.dy))
        return derivative if same(self.dy * derivative, self.expected) else None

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


Regions = Iterator[tuple[str, np.ndarray]]
"""Phrases, each with the mask of the entries that it means."""

_AXES = {
    2: ("example", "feature"),
    3: ("example", "step", "feature"),
    4: ("example", "row", "column", "channel"),
}


def region(trial: Trial, name: str) -> str | None:
    """A phrase such as "only in the first step, dx[:, 0]"."""
    wrong, found, expected = trial.wrong(name), trial.found[name], trial.expected[name]
    regions = [*_by_value(trial, name), *_by_position(name, wrong)]
    # An entry that is zero on both sides, as behind a ReLU, cannot show whether it would be wrong.
    return _best(regions, wrong, np.ones_like(wrong)) or _best(regions, wrong, (found != 0) | (expected != 0))


def position(name: str, chosen: np.ndarray, among: np.ndarray) -> str | None:
    """Where the `chosen` entries of an array lie, going by their indices alone."""
    return _best(list(_by_position(name, chosen)), chosen, among)


def _best(regions: list[tuple[str, np.ndarray]], chosen: np.ndarray, among: np.ndarray) -> str | None:
    """The smallest region that holds all the chosen entries and little else, unless it does so by chance."""
    count, total = int(chosen.sum()), int(among.sum())
    sizes = {text: int((mask & among).sum()) for text, mask in regions if not (chosen & ~mask).any()}
    if count < 2 or not sizes:
        return None
    text = min(sizes, key=sizes.__getitem__)
    log_chance = _log_choices(sizes[text], count) - _log_choices(total, count)
    return text if count >= 0.8 * sizes[text] and log_chance < math.log(0.1) else None


def _log_choices(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _by_value(trial: Trial, name: str) -> Regions:
    found, expected = trial.found[name], trial.expected[name]
    for at in dict.fromkeys([name, *trial.point]):
        if at in trial.point and (at == name or is_input(at)) and trial.point[at].shape == found.shape:
            x, text = trial.point[at].real, spoken(at)
            masks = {"< 0": x < 0, "> 0": x > 0, "== 0": x == 0, "<= 0": x <= 0, ">= 0": x >= 0}
            yield from ((f"only where {text} {test}", mask) for test, mask in masks.items())
    truth = "the right output" if is_output(name) else "the true gradient"
    if not _is_in_blocks(expected == 0):
        yield f"only where {truth} is zero", expected == 0


def _is_in_blocks(mask: np.ndarray) -> bool:
    """Whether `mask` can be told by position, which says more than the values do."""
    return any((mask == other).all() for _, other in _by_position("", mask))


def _by_position(name: str, chosen: np.ndarray) -> Regions:
    shape, is_weight = chosen.shape, name.startswith("grads")
    indices: list[np.ndarray] = list(np.indices(shape, sparse=True))
    nouns = {2: ("row", "column")}.get(len(shape)) if is_weight else _AXES.get(len(shape))
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        noun, start = (
            nouns[axis] if nouns else "entry" if len(shape) == 1 else "slice",
            f"{name}[{':, ' * axis}",
        )
        used = np.flatnonzero(chosen.any(tuple(other for other in range(len(shape)) if other != axis)))
        yield f"only in the first {noun}, {start}0]", index == 0
        yield f"only in the last {noun}, {start}-1]", index == size - 1
        if len(used) == 1:
            yield f"only in {noun} {used[0]}, {start}{used[0]}]", index == used[0]
        yield f"in all but the last {noun}, {start}:-1]", index < size - 1
        yield f"in all but the first {noun}, {start}1:]", index > 0
        yield f"only in the first and the last {noun}, {start}[0, -1]]", (index == 0) | (index == size - 1)
        yield f"in all but the first and the last {noun}, {start}1:-1]", (index > 0) & (index < size - 1)
    for axis in range(len(shape) - 1):
        (row, column), (height, width) = indices[axis : axis + 2], shape[axis : axis + 2]
        # A narrow matrix is more likely a batch of rows than an image, and little of it is inside.
        if min(height, width) < (4 if len(shape) == 2 else 3):
            continue
        axes = "" if (len(shape), axis) in ((4, 1), (2, 0)) else f" of axes {axis} and {axis + 1}"
        near_start, near_end = np.minimum(row, column), np.minimum(height - 1 - row, width - 1 - column)
        depth = np.minimum(near_start, near_end)
        yield f"only on the border{axes}", depth == 0
        yield f"only inside the border{axes}", depth > 0
        yield f"only on the border{axes}, two entries deep", depth < 2
        yield f"only in the first row and the first column{axes}", near_start == 0
        yield f"only in the last row and the last column{axes}", near_end == 0
