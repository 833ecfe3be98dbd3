"""One call of a layer as functions of flat float64 arrays, which the numerical tests can vary at will."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.automatic import automatic
from funnet.analysis.recording import Call
from funnet.core.calls import round_trip
from funnet.core.gradients import abstract, is_float
from funnet.core.layer import Layer, plain_of, run_plain
from funnet.core.paths import by_path
from funnet.core.types import Tree

Arrays = dict[str, np.ndarray]
"""Arrays by name: `y`, `dx/0`, `grads/kernel`. An input or weight goes by the name of its gradient."""


class Passes:
    """A layer's compiled functions, which all its calls share."""

    def __init__(self, layer: Layer, jit: Callable[[Any], Any]) -> None:
        self.layer = layer
        self.by_hand = jit(partial(round_trip, layer))
        self.by_autodiff = jit(partial(round_trip, automatic(layer)))
        self.plain = jit(plain_of(layer))


class Subject:
    """`passes` on the arguments of `call`, in float64 if `wide` and otherwise in the dtypes as given.

    Attributes:
        point: The call's float inputs and weights.
        y: The shapes and dtypes of its plain output.
    """

    def __init__(self, passes: Passes, call: Call, wide: bool) -> None:
        self.passes, self.call, self.wide = passes, call, wide
        self._given = {"dx": call.x, "grads": call.weights}
        self.point = {name: _widened(leaf) for name, leaf in by_path(self._given).items() if is_float(leaf)}
        self.y = self._output_like()

    def by_hand(self, point: Arrays, dy: Arrays) -> Arrays:
        """The layer's own output and gradients."""
        return self.with_function(self.passes.by_hand, point, dy)

    def by_autodiff(self, point: Arrays, dy: Arrays) -> Arrays:
        """Those of its plain definition."""
        return self.with_function(self.passes.by_autodiff, point, dy)

    def with_function(self, function: Any, point: Arrays, dy: Arrays, *more: Tree) -> Arrays:
        """The results of `function(weights, x, mode, dy, *more)`."""
        return flat(self._run(function, point, self._nested(dy), *more))

    def gradient(self, point: Arrays, dy: Arrays, name: str) -> np.ndarray:
        """One of the true gradients."""
        return self.by_autodiff(point, dy)[name]

    def output(self, point: Arrays) -> Arrays:
        """The plain output alone."""
        return flat({"y": self._run(self.passes.plain, point)})

    def rounded(self, point: Arrays) -> Arrays:
        """The nearest point that the dtypes as given can hold."""
        given = by_path(self._given)
        return {name: _widened(array.astype(jnp.result_type(given[name]))) for name, array in point.items()}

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
        other = copy.copy(self)
        Subject.__init__(other, self.passes, replace(self.call, x=x), self.wide)
        return other

    def obstacle(self, function: Any) -> Exception | None:
        """What stops `function`, one of the round trips in `passes`, from being traced."""
        try:
            self._run(function.eval_shape, self.point, self._nested(self.random_dy(np.random.default_rng(0))))
        except Exception as error:  # Whatever a user's layer raises.
            return error
        return None

    def random_dy(self, rng: np.random.Generator) -> Arrays:
        """Normal values that the output's dtype holds exactly. All ones would give softmax no gradient."""
        outputs = by_path({"y": self.y}).items()
        return {
            name: _widened(rng.normal(size=y.shape).astype(y.dtype)) for name, y in outputs if is_float(y)
        }

    @cached_property
    def constants(self) -> set[str]:
        """The names of state and frozen weights."""
        plainly = partial(run_plain, self.passes.layer)
        _, kept = jax.eval_shape(plainly, self.call.weights, self.call.x, self.call.mode)
        return set(by_path({"grads": kept.next}))

    @cached_property
    def epsilon(self) -> float:
        """The spacing at 1 of the coarsest floats that go in or come out."""
        leaves = jax.tree.leaves(self.y if self.wide else (self.y, abstract(self._given)))
        return max(
            (float(np.spacing(np.ones((), leaf.dtype).real)) for leaf in leaves if is_float(leaf)), default=0
        )

    def _output_like(self) -> Tree:
        return self._run(self.passes.plain.eval_shape, self.point)

    def _nested(self, dy: Arrays) -> Tree:
        return jax.tree.unflatten(jax.tree.structure(self.y), [dy.get(n) for n in by_path({"y": self.y})])

    def _run(self, function: Any, point: Arrays, *more: Tree) -> Tree:
        leaves = [
            leaf if name not in point else point[name] if self.wide else point[name].astype(leaf.dtype)
            for name, leaf in by_path(self._given).items()
        ]
        given = jax.tree.unflatten(jax.tree.structure(self._given), leaves)
        with jax.enable_x64(True) if self.wide else nullcontext():
            return function(given["grads"], given["dx"], self.call.mode, *more)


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
    return {name: _widened(leaf) for name, leaf in by_path(results).items()}


def _widened(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64, copy=False)
