"""Faults of a layer that remembers something from one call to the next, in an attribute or a global."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from funnet.analysis.checking.eager import bare, on_copies, without_jax_arrays
from funnet.analysis.checking.numpy_subject import NumpySubject
from funnet.analysis.checking.report import Finding
from funnet.analysis.checking.subject import Arrays, flat, is_output, size_of
from funnet.analysis.recording import Call, jit_quickly
from funnet.core.gradients import is_float
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights

CHANGING_OUTPUT = Finding(
    "y",
    "unrepeatable",
    "its output changes from call to call, and under jit it would keep its first random numbers for ever; "
    "draw them from mode.key, or pass numpy=True to check if it is meant to be plain NumPy",
)

_NOT_REPEATED = (
    "its values are not checked, since its output changes from call to call; check can repeat the draws of "
    "mode.key and of global functions such as np.random.rand, but not those of a Generator, "
    "as from np.random.default_rng()"
)
_ACCUMULATES = (
    "it accumulates across calls: each backward adds to the gradient of the one before; "
    "zero it at the start of backward"
)
_DIFFERS = "two identical calls give different gradients; keep all that backward needs in the cache"
_OUTSIDE = (
    "the backward reads something outside its cache, or an array in it that the next forward overwrites: "
    "its result changes when another call comes between the forward and the backward"
)
_REUSED = "the next backward overwrites it, and the network calls this layer more than once; return a copy"


def changes_between_traces(layer: Layer, call: Call) -> bool:
    """Whether a JAX layer gives another output each time it is compiled, as if it draws from `np.random`."""

    def output() -> Arrays:
        return flat({"y": jit_quickly(partial(layer))(call.weights, call.x, call.mode)})

    with suppress(Exception):
        first = output()
        return any(_differing(first, output(), 1e-3) for _ in range(3))
    return False


def changes_between_runs(layer: Layer, call: Call) -> bool:
    """Whether two runs without `jit` differ, since the layer draws from NumPy or adds to its own arrays."""
    with suppress(Exception):
        first, second = (NumpySubject(layer, call, seed) for seed in (0, 1))
        dy = first.random_dy(np.random.default_rng(0))
        return bool(_differing(first.by_hand(first.point, dy), second.by_hand(first.point, dy), 1e-3))
    return False


def unrepeatable(subject: NumpySubject, point: Arrays, dy: Arrays) -> Iterator[Finding]:
    """Results that differ between identical calls. Central differences cannot judge such a layer."""
    first, second, third = (subject.by_hand(point, dy) for _ in range(3))
    outputs = [name for name in first if is_output(name)]
    if not all(np.array_equal(first[y], run[y], equal_nan=True) for y in outputs for run in (second, third)):
        yield Finding("y", "unchecked", _NOT_REPEATED)
        return
    for name in _differing(first, second, _tolerance(subject)):
        if not _differing({name: third[name] - second[name]}, {name: second[name] - first[name]}, 1e-3):
            yield Finding(name, "accumulates", _ACCUMULATES)
        else:
            yield Finding(name, "unrepeatable" if subject.passes.layer.exact else "unchecked", _DIFFERS)


def interference(
    subject: NumpySubject, point: Arrays, dy: Arrays, peers: list[Call], rng: np.random.Generator
) -> Iterator[Finding]:
    """What goes wrong when a second call runs between a forward and its backward.

    `peers` are all the calls of this layer in one pass of the network. If there is only one, no harm is done.
    """
    call, is_shared = subject.call, len(peers) > 1
    weights, x = jax.tree.map(partial(_shuffled, rng), (call.weights, call.x))
    key = None if call.mode.key is None else jax.random.fold_in(call.mode.key, 1)
    others = [replace(call, weights=weights, x=x, mode=replace(call.mode, key=key))]
    others += [peer for peer in peers if peer.signature != call.signature][:1]
    alone = subject.by_hand(point, dy)
    for other in others:
        second = _SecondCall(bare(subject.passes.layer), other)
        try:
            interrupted = flat(subject.results(point, dy, second.run))
            is_disturbed = _differing(alone, interrupted, _tolerance(subject))
        except Exception:  # It ran alone, so the second call has taken away something that it needs.
            is_disturbed = list(alone)
        if is_disturbed and is_shared:
            yield Finding("cache", "cache", f"{_OUTSIDE}, as it does in this network")
        elif is_disturbed:
            yield Finding("cache", "outside", f"{_OUTSIDE}, so do not use this layer twice in a network")
        elif is_shared and (names := second.overwritten()):
            yield Finding(names[0], "reused", _REUSED)
        else:
            continue
        return


class _SecondCall:
    """A forward and a backward, as a later use of the same layer makes them."""

    def __init__(self, layer: Layer, call: Call) -> None:
        self._layer, self._call = layer, call
        self._grads: Arrays = {}
        self._copies: Arrays = {}

    def run(self) -> None:
        with suppress(Exception):  # A layer may refuse a made-up input.
            on_copies(self._there_and_back, self._call.weights, self._call.x, self._call.mode)

    def overwritten(self) -> list[str]:
        """The gradients that have changed since this call returned them."""
        return _differing(self._copies, flat(self._grads), 0)

    def _there_and_back(self, weights: Weights, x: Tree, mode: Mode) -> None:
        y, cache = self._layer.forward(weights, x, mode)
        dy = jax.tree.map(lambda leaf: np.ones(np.shape(leaf)) if is_float(np.asarray(leaf)) else None, y)
        self._grads = {"grads": self._layer.backward(weights, without_jax_arrays(cache), dy)[1]}
        self._copies = {name: array.copy() for name, array in flat(self._grads).items()}


def _shuffled(rng: np.random.Generator, leaf: Any) -> Any:
    """Other values of the same kind, which stay in the layer's domain."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    other = rng.permutation(leaf.ravel()).reshape(leaf.shape)
    return np.asarray(other * rng.uniform(0.5, 1, leaf.shape)) if is_float(leaf) else other


def _tolerance(subject: NumpySubject) -> float:
    """Sums on several threads may round differently each time."""
    return min(1e3 * subject.epsilon + 1e-9, 1e-2)


def _differing(first: Arrays, second: Arrays, tolerance: float) -> list[str]:
    """The names of the arrays that differ by more than this share of their size."""
    return [
        name
        for name, a in first.items()
        if a.shape != second[name].shape
        or not np.allclose(a, second[name], rtol=tolerance, atol=tolerance * size_of(a), equal_nan=True)
    ]
