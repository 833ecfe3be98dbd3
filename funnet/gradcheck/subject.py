"""One call of a layer as functions of flat float64 arrays, and a trial of it against its oracle."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Layer, Tree
from funnet.core.layer import plain_of
from funnet.core.part import forward_without_cache, round_trip
from funnet.core.state import state_of
from funnet.gradcheck.differences import Arrays, Differences, flat, is_output, size_of, widened
from funnet.inspect.recording import Call, fingerprints
from funnet.transforms.automatic import automatic
from funnet.utils.gradients import abstract, is_float
from funnet.utils.trees import by_path


class Passes:
    """A JAX layer's compiled functions, which all its calls share. `NumpyPasses` is the other kind.

    Attributes:
        round_trip: The forward and the backward together, which `by_hand` has compiled.
        output: The function of which central differences are taken.
    """

    in_numpy = False

    def __init__(self, layer: Layer, jit: Callable[[Any], Any]) -> None:
        self.layer = layer
        self.round_trip: Callable[..., Tree] = partial(round_trip, layer)
        self.by_hand = jit(self.round_trip)
        self.by_autodiff = jit(partial(round_trip, automatic(layer)))
        self.output = self.plain = jit(plain_of(layer))
        self.output_like = self.plain.eval_shape

    def shapes(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """As `jax.eval_shape`, but a leaf that is no array comes back as it is, so that it can be named."""
        results = []

        def trace(*args: Tree) -> None:
            results.append(jax.tree.map(lambda a: abstract(a) if hasattr(a, "dtype") else a, function(*args)))

        jax.eval_shape(trace, *args)
        return results[0]


class Subject:
    """`passes` on the arguments of `call`, in float64 if `wide` and otherwise in the dtypes as given.

    Its true gradients come from autodiff if that can run, and otherwise from central differences.

    Attributes:
        point: The call's float inputs and weights.
        y: The shapes and dtypes of its output.
        epsilon: The spacing at 1 of the coarsest floats that go in or come out.
    """

    def __init__(self, passes: Passes, call: Call, wide: bool) -> None:
        self.passes, self.call, self.wide = passes, call, wide
        self._given = {"dx": call.x, "grads": call.weights}
        self.point = {name: widened(leaf) for name, leaf in by_path(self._given).items() if is_float(leaf)}
        self.y = self._run(passes.output_like, self.point)
        self._outputs = {name: y for name, y in by_path({"y": self.y}).items() if is_float(y)}
        floats = filter(is_float, jax.tree.leaves(self.y if wide else (self.y, abstract(self._given))))
        self.epsilon = max((float(np.spacing(np.ones((), leaf.dtype).real)) for leaf in floats), default=0)
        self._recent: dict[Hashable, Differences] = {}

    def by_hand(self, point: Arrays, dy: Arrays) -> Arrays:
        """The layer's own output and gradients."""
        return flat(self.run(self.passes.by_hand, point, dy))

    def by_autodiff(self, point: Arrays, dy: Arrays) -> Arrays:
        """Those of its plain definition."""
        return flat(self.run(self.passes.by_autodiff, point, dy))

    def run(self, function: Any, point: Arrays, dy: Arrays, *more: Any) -> Tree:
        """The result of `function(weights, x, mode, dy, *more)`."""
        leaves = [dy.get(name) for name in by_path({"y": self.y})]
        return self._run(function, point, jax.tree.unflatten(jax.tree.structure(self.y), leaves), *more)

    def output(self, point: Arrays) -> Arrays:
        """The float outputs alone."""
        outputs = flat({"y": self._run(self.passes.output, point)})
        return {name: outputs[name] for name in self._outputs}

    def plain(self, point: Arrays) -> Arrays:
        """All the outputs of the plain definition."""
        return flat({"y": self._run(self.passes.plain, point)})

    def truth(self, point: Arrays, dy: Arrays) -> tuple[Arrays, Arrays]:
        """The right output and gradients, and the doubt of those that are estimates.

        Differences leave out an array that is too large. They also leave out all of a JAX layer's, which may
        be a whole network, or a loop whose derivative is less exact than its value.
        """
        if self.has_autodiff:
            return self.by_autodiff(point, dy), {}
        expected, doubt, differences = {}, {}, self.differences(point)
        for name, array in point.items():
            if name in self.constants:
                expected[name] = doubt[name] = np.zeros(array.shape)
            elif self.passes.in_numpy and differences.can_estimate(name):
                expected[name], doubt[name] = differences.gradient(dy, name)
        return expected | self.plain(point), doubt

    def gradient(self, point: Arrays, dy: Arrays, name: str) -> np.ndarray:
        """One of the true gradients."""
        if self.has_autodiff:
            return self.by_autodiff(point, dy)[name]
        return self.differences(point).gradient(dy, name)[0] * (name not in self.constants)

    def differences(self, point: Arrays) -> Differences:
        """Central differences at `point`. Those at the last two points are kept, since they cost much."""
        key = fingerprints((point, self.call.mode, self.epsilon))
        known = self._recent.pop(key, None)
        self._recent[key] = known or Differences(self.output, point, self.epsilon)
        if len(self._recent) > 2:
            del self._recent[next(iter(self._recent))]  # It is the one that was used longest ago.
        return self._recent[key]

    def rounded(self, point: Arrays) -> Arrays:
        """The nearest point that the dtypes as given can hold."""
        given = by_path(self._given)
        return {name: widened(array.astype(jnp.result_type(given[name]))) for name, array in point.items()}

    def with_other_keys(self) -> Iterator["Subject"]:
        """This call with up to 32 other random keys, and fewer the larger it is."""
        size = sum(leaf.size for leaf in jax.tree.leaves((self.point, self.y)))
        if (key := self.call.mode.key) is None:
            return
        for number in range(min(max(2**20 // max(size, 1), 1), 32)):
            other = copy.copy(self)
            other.call = replace(self.call, mode=replace(self.call.mode, key=jax.random.fold_in(key, number)))
            yield other

    def with_one_more_example(self) -> "Subject":
        """This call, with a copy of its first example at the end of the batch."""
        x = jax.tree.map(lambda a: np.concatenate([a, a[:1]]) if np.ndim(a) else a, self.call.x)
        other = Subject(self.passes, replace(self.call, x=x), self.wide)
        other.epsilon = self.epsilon
        return other

    def obstacle(self, function: Any) -> Exception | None:
        """What stops `function`, one of the round trips in `passes`, from being traced."""
        try:
            self.run(function.eval_shape, self.point, self.random_dy(np.random.default_rng(0)))
        except Exception as error:  # Whatever a user's layer raises.
            return error
        return None

    def random_dy(self, rng: np.random.Generator) -> Arrays:
        """Normal values that the output's dtype holds exactly. All ones would give softmax no gradient."""
        return {name: widened(rng.normal(size=y.shape).astype(y.dtype)) for name, y in self._outputs.items()}

    def is_precise(self, noise: dict[str, float]) -> bool:
        """Whether a layer with this measured rounding is float64 throughout, as differences need."""
        return self.epsilon < 1e-12 and max(noise.values(), default=0) < 1e-10

    @cached_property
    def has_autodiff(self) -> bool:
        """Whether JAX can differentiate the plain definition."""
        return not self.passes.in_numpy and self.obstacle(self.passes.by_autodiff) is None

    @cached_property
    def constants(self) -> set[str]:
        """The names of state and frozen weights."""
        forward = partial(forward_without_cache, self.passes.layer)
        _, kept = self._run(partial(self.passes.shapes, forward), self.point)
        return {*by_path({"grads": kept.next}), *by_path({"grads": state_of(self.call.weights)})}

    def _run(self, function: Any, point: Arrays, *more: Tree) -> Tree:
        leaves = [
            leaf if name not in point else point[name] if self.wide else point[name].astype(leaf.dtype)
            for name, leaf in by_path(self._given).items()
        ]
        given = jax.tree.unflatten(jax.tree.structure(self._given), leaves)
        with jax.enable_x64(True) if self.wide else nullcontext():
            return function(given["grads"], given["dx"], self.call.mode, *more)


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
