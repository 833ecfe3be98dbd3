"""One call of a NumPy layer, whose true gradients come from central differences of its own forward."""

import math
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from funnet.analysis.checking.eager import (
    bare,
    copied,
    keeping_numpys_generator,
    on_copies,
    without_jax_arrays,
)
from funnet.analysis.checking.subject import Arrays, Passes, Subject, direction, flat, moved, size_of
from funnet.analysis.recording import Call
from funnet.core.calls import call
from funnet.core.gradients import has_floats, is_float, zero_gradient
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.paths import by_path
from funnet.core.state import find_next_values, state_of
from funnet.core.types import Tree, Weights

_MOST_ENTRIES = 2**22  # In one array's Jacobian.


class TooCostly(Exception):
    """What was asked for would take more time or memory than there is."""


class _Differences(NamedTuple):
    """A row for each entry of one array, and a column for each entry of the outputs.

    Attributes:
        bends: How far the slopes on the two sides differ, which is much at a kink.
        steps: How far each entry was moved.
        sizes: The magnitude at which each output is rounded.
    """

    slopes: np.ndarray
    bends: np.ndarray
    steps: np.ndarray
    sizes: np.ndarray


class NumpySubject(Subject):
    """The layer on float64 copies of the call's arguments. `np.random` starts from `seed` in every run.

    Attributes:
        deadline: The `time.monotonic()` after which nothing costly is begun.
        refusals: How often something was not begun, since it was too costly.
        written: The arguments that the layer was seen to write into.
    """

    def __init__(self, layer: Layer, call: Call, seed: int) -> None:
        self._layer, self._seed = bare(layer), seed
        self._known: dict[tuple[str, bytes], _Differences] = {}
        self.constants = set()  # Each forward says which they are.
        self.deadline, self.refusals, self.written = math.inf, 0, set[str]()
        super().__init__(Passes(layer, jax.jit), call, wide=True)

    def _output_like(self) -> Tree:
        y = self._call(self._layer, self.point)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype), y)

    def results(
        self, point: Arrays, dy: Arrays, between: Callable[[], None] | None = None
    ) -> dict[str, Tree]:
        """`y`, `dx` and `grads`, just as the layer returns them. `between` is called after the forward."""
        return self._call(self._round_trip, point, self._nested(dy), between)

    def by_hand(self, point: Arrays, dy: Arrays) -> Arrays:
        if time.monotonic() > self.deadline:
            self.refusals += 1
            raise TooCostly
        return flat(self.results(point, dy))

    def with_function(self, function: Any, point: Arrays, dy: Arrays, *more: Tree) -> Arrays:
        """Refuse an experiment in JAX, which would leave tracers in the layer's state."""
        raise TypeError("a NumPy layer must not be traced")

    def output(self, point: Arrays) -> Arrays:
        """The layer's own output."""
        return flat({"y": self._call(self._layer, point)})

    def plain_output(self, point: Arrays) -> Tree:
        """The output of its `plain` definition, which may be in NumPy or in JAX, or else its own."""
        return self._call(self._layer.plain or self._layer, point)

    def gradient(self, point: Arrays, dy: Arrays, name: str) -> np.ndarray:
        return self.estimate(point, dy, name)[0]

    def estimate(self, point: Arrays, dy: Arrays, name: str) -> tuple[np.ndarray, np.ndarray]:
        """One gradient, entry by entry, and a bound on each entry's error."""
        shape = point[name].shape
        if name in self.constants:
            return np.zeros(shape), np.zeros(shape)
        found, weights = self._differences(point, name), self._joined(dy)
        rounding = 8 * self.epsilon * np.linalg.norm(weights * found.sizes) / found.steps
        values, doubt = found.slopes @ weights, 2 * (found.bends @ abs(weights) + rounding)
        return np.where(abs(values) < rounding, 0, values).reshape(shape), doubt.reshape(shape)

    def is_rough(self, point: Arrays, rng: np.random.Generator) -> bool:
        """Whether there is a kink here, or coarse rounding. A smooth output has no fourth difference."""
        centre, votes = self._joined(self.output(point)), 0
        for _ in range(5):
            step = direction(point, rng)
            a, b, c, d = (self._joined(self.output(moved(point, step, n * 3e-7))) for n in (-2, -1, 1, 2))
            fourth = a - 4 * b + 6 * centre - 4 * c + d
            votes += not (abs(fourth) <= 1e-8 * (abs(centre) + size_of(centre))).all()
        return votes > 1

    @cached_property
    def _float_outputs(self) -> list[str]:
        return [name for name, y in by_path({"y": self.y}).items() if is_float(y)]

    def _differences(self, point: Arrays, name: str) -> _Differences:
        key = name, b"".join(array.tobytes() for array in point.values())
        self._known[key] = self._known.pop(key) if key in self._known else self._measured(point, name)
        if len(self._known) > 3:
            del self._known[next(iter(self._known))]  # It is the one that was used longest ago.
        return self._known[key]

    def _measured(self, point: Arrays, name: str) -> _Differences:
        started, array = time.monotonic(), point[name]
        centre = self._joined(self.output(point))
        now = time.monotonic()
        if array.size * centre.size > _MOST_ENTRIES or now + 2 * array.size * (now - started) > self.deadline:
            self.refusals += 1
            raise TooCostly
        step, least = (1e-6, 0.1) if self.epsilon < 1e-12 else (3e-3, 1.0)
        steps = step * np.maximum(abs(array), least * (size_of(array) or 1)).ravel()
        slopes, bends = np.empty((2, array.size, centre.size))
        for at, h in enumerate(steps):
            one = (np.arange(array.size) == at).reshape(array.shape)
            ahead, behind = (self._joined(self.output(moved(point, {name: one}, by))) for by in (h, -h))
            slopes[at], bends[at] = (ahead - behind) / (2 * h), abs(ahead + behind - 2 * centre) / h
        return _Differences(slopes, bends, steps, abs(centre) + size_of(centre))

    def _joined(self, outputs: Arrays) -> np.ndarray:
        """The float outputs, or their `dy`, in one vector. A mask's infinity counts as zero."""
        vector = np.concatenate([outputs[name].ravel() for name in self._float_outputs])
        return np.where(np.isinf(vector), 0, vector)

    def _round_trip(
        self, weights: Weights, x: Tree, mode: Mode, dy: Tree, between: Callable[[], None] | None
    ) -> dict[str, Tree]:
        given = {"weights": weights, "x": x, "dy": dy}
        before = jax.tree.map(np.array, given)
        y, cache = call(self._layer, "forward", weights, x, mode)
        y = jax.tree.map(np.array, y)  # The backward may write into a `y` that is in the cache.
        self.constants = set(by_path({"grads": state_of(weights)}))
        self.constants |= set(by_path({"grads": find_next_values(weights, cache)}))
        if between:
            with keeping_numpys_generator():
                between()
        if has_floats(y):
            dx, grads = call(self._layer, "backward", weights, without_jax_arrays(cache), dy)
        else:
            dx, grads = zero_gradient((x, weights))
        is_equal = partial(np.array_equal, equal_nan=True)
        for name, old in before.items():
            if not all(map(is_equal, jax.tree.leaves(old), jax.tree.leaves(given[name]))):
                self.written.add(name)
        return {"y": y, "dx": dx, "grads": grads}

    def _call(self, function: Any, point: Arrays, *more: Tree) -> Tree:
        np.random.seed(self._seed)
        return copied(self._run(partial(on_copies, function), point, *more))
