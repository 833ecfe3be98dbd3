"""A layer's calls as subjects: compiled by JAX, or run on NumPy's arrays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from funnet.core import Layer, Mode, Tree
from funnet.core.layer import plain_of, walk
from funnet.core.part import call as checked
from funnet.core.part import forward_without_cache, round_trip
from funnet.core.state import state_of
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.layers.bridge import bare
from funnet.gradcheck.subjects.eager import converted, eager_subject, on_numpy_or_jax
from funnet.gradcheck.subjects.traced import Programs
from funnet.gradcheck.subjects.trees import Floats
from funnet.inspect.recording import Call
from funnet.transforms.automatic import automatic, lift
from funnet.utils.gradients import abstract, has_floats, zero_gradient
from funnet.utils.trees import by_path


def _unpacked(function: Callable[..., Tree]) -> Callable[..., Tree]:
    return lambda given, *more: function(given["grads"], given["dx"], *more)


class Passes:
    """A JAX layer's compiled passes, which all its calls share. `NumpyPasses` is the other kind."""

    in_numpy = False

    def __init__(self, layer: Layer, jit: Callable[[Any], Any]) -> None:
        self.layer = layer
        self._programs = Programs(_unpacked(plain_of(layer)), _unpacked(self.round_trip), jit)

    def round_trip(self, *args: Tree) -> Tree:
        """From `(weights, x, mode, dy)` to `y`, `dx` and `grads`."""
        return round_trip(self.layer, *args)

    def shapes(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """As `jax.eval_shape`, but a leaf that is no array comes back as it is, so that it can be named."""
        results = []

        def trace(*args: Tree) -> None:
            results.append(jax.tree.map(lambda a: abstract(a) if hasattr(a, "dtype") else a, function(*args)))

        jax.eval_shape(trace, *args)
        return results[0]

    def subject(self, call: Call, wide: bool) -> Subject:
        """One call, with what the layer says of itself."""
        layer = self.layer
        _, kept = self.shapes(partial(forward_without_cache, layer), call.weights, call.x, call.mode)
        is_lifted = any(each.made_by in (lift, automatic) for _, each in walk(layer))  # One definition.
        subject = self._subject({"dx": call.x, "grads": call.weights}, call.mode, wide)
        constants = frozenset(by_path({"grads": kept.next}) | by_path({"grads": state_of(call.weights)}))
        subject = replace(subject, constants=constants, exact=layer.exact, has_parts=bool(layer.parts))
        return replace(subject, has_surrogate=layer.plain is not None and not is_lifted, is_layer=True)

    def _subject(self, given: Tree, mode: Mode, wide: bool) -> Subject:
        return self._programs.subject(given, mode, wide)


class NumpyPasses(Passes):
    """A layer's functions, which run on NumPy's arrays with the same draws from `np.random` each time."""

    in_numpy = True

    def __init__(self, layer: Layer, seed: int = 0) -> None:
        self.layer, self._seed = bare(layer), seed

    def round_trip(self, *args: Tree) -> Tree:
        weights, x, mode, dy = args
        y, pull = self._pullback(mode, {"dx": x, "grads": weights})
        return {"y": y, **pull(dy)}

    def shapes(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """The results themselves, on copies in float64."""
        np.random.seed(self._seed)
        floats = Floats(converted(np.array, args))
        return on_numpy_or_jax(function, *floats.tree(floats.point(), wide=True))

    def _subject(self, given: Tree, mode: Mode, wide: bool) -> Subject:
        plain = _unpacked(partial(on_numpy_or_jax, self.layer.plain or self.layer))
        return eager_subject(partial(self._pullback, mode), lambda at: plain(at, mode), given, self._seed)

    def _pullback(self, mode: Mode, given: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
        y, cache = on_numpy_or_jax(partial(checked, self.layer, "forward"), given["grads"], given["dx"], mode)
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cache)):
            cache = converted(np.array, cache)  # Any other cache stays the very same object.

        def pull(dy: Tree) -> Tree:
            if not has_floats(y):
                return zero_gradient(given)
            dx, grads = on_numpy_or_jax(partial(checked, self.layer, "backward"), given["grads"], cache, dy)
            return {"dx": dx, "grads": grads}

        return y, pull
