"""What a layer can get wrong only outside `jit`, where it may remember things from one call to the next."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from funnet.core import Layer, Mode, Tree, Weights
from funnet.gradcheck.bridge import NumpyPasses, has_numpy_forward, is_users, keeping_numpys_generator
from funnet.gradcheck.differences import Arrays, flat, is_output, made_finite, size_of
from funnet.gradcheck.form import form_faults
from funnet.gradcheck.report import Finding
from funnet.gradcheck.subject import Passes, Subject
from funnet.gradcheck.values import value_findings
from funnet.inspect.recording import Call
from funnet.utils.gradients import is_float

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
_WRITES = "the layer writes into this argument, which its caller may still need"
_COARSE = "it rounds as if it were not in float64, so a small error may be missed"
_IN_NUMPY = "it is checked in NumPy, by central differences in float64, and not under jit"


def is_numpy(layer: Layer, calls: list[Call]) -> bool:
    """Whether a user's layer answers NumPy's arrays with NumPy's, or else cannot run under `jit`.

    The test that traces the layer comes last, since it would leave tracers in a NumPy layer's state.
    """
    if not is_users(layer):
        return False
    if any(has_numpy_forward(layer, call.weights, call.x) or _changing(layer, call) for call in calls):
        return True
    faults = (form_faults(Passes(layer, jax.jit), call, repaired=False) for call in calls)
    try:
        return any(fault.kind in ("error", "cache", "unchecked") for found in faults for fault in found)
    except Exception:  # Its plain definition cannot be traced.
        return True


def numpy_findings(
    passes: NumpyPasses, call: Call, peers: list[Call], rng: np.random.Generator
) -> Iterator[Finding]:
    """Judge the values of one call, and what it remembers. `peers` are the network's calls of the layer."""
    subject = Subject(passes, call, wide=True)
    point, dy = made_finite(subject.point, rng), subject.random_dy(rng)
    if findings := list(_unrepeatable(subject, point, dy)):
        yield from findings
    else:
        yield from value_findings(subject, rng, repaired=False, redraw=False)
        if subject.epsilon > 1e-12:
            yield Finding("y", "precision", _COARSE)
        yield from _interference(subject, point, dy, [p for p in peers if p.mode_name == call.mode_name], rng)
    yield from (Finding(name, "writes", _WRITES) for name in sorted(passes.written))
    yield Finding("backward", "numpy", _IN_NUMPY)


def changing_output(layer: Layer, call: Call) -> list[Finding]:
    """The fault of a JAX layer that draws from `np.random`, and so differs each time that it is compiled."""
    return [CHANGING_OUTPUT] if is_users(layer) and any(map(is_output, _changing(layer, call))) else []


def _changing(layer: Layer, call: Call) -> list[str]:
    """The results that differ between runs, as if the layer draws from NumPy or adds to its own arrays."""
    with suppress(Exception):
        first, *others = (results_of(NumpyPasses(layer, seed), call) for seed in range(4))
        return [name for other in others for name in _differing(first, other, 1e-3)]
    return []


def _unrepeatable(subject: Subject, point: Arrays, dy: Arrays) -> Iterator[Finding]:
    """Results that differ between identical calls. Central differences cannot judge such a layer."""
    first, second, third = (subject.by_hand(point, dy) for _ in range(3))
    if any(is_output(name) for run in (second, third) for name in _differing(first, run, 0)):
        yield Finding("y", "unchecked", _NOT_REPEATED)
        return
    for name in _differing(first, second, _tolerance(subject)):
        if not _differing({name: third[name] - second[name]}, {name: second[name] - first[name]}, 1e-3):
            yield Finding(name, "accumulates", _ACCUMULATES)
        else:
            yield Finding(name, "unrepeatable" if subject.passes.layer.exact else "unchecked", _DIFFERS)


def _interference(
    subject: Subject, point: Arrays, dy: Arrays, peers: list[Call], rng: np.random.Generator
) -> Iterator[Finding]:
    """What goes wrong when a second call runs between a forward and its backward, or after them.

    `peers` are all the calls of this layer in one pass of the network. If there is only one, no harm is done.
    """
    call, passes, is_shared = subject.call, subject.passes, len(peers) > 1
    weights, x = jax.tree.map(partial(_shuffled, rng), (call.weights, call.x))
    key = None if call.mode.key is None else jax.random.fold_in(call.mode.key, 1)
    others = [replace(call, weights=weights, x=x, mode=replace(call.mode, key=key))]
    others += [peer for peer in peers if peer.signature != call.signature][:1]

    def there_and_back(weights: Weights, x: Tree, mode: Mode) -> None:
        y, cache = passes.layer.forward(weights, x, mode)
        passes.layer.backward(weights, cache, jax.tree.map(np.ones_like, y))

    def interrupt(other: Call) -> None:
        with keeping_numpys_generator(), suppress(Exception):  # A layer may refuse a made-up input.
            NumpyPasses(passes.layer, seed=0).run(there_and_back, other.weights, other.x, other.mode)

    returned = subject.run(passes.by_hand, point, dy)
    alone = flat(returned)
    subject.by_hand(point, subject.random_dy(rng))
    reused = [name for name in _differing(alone, flat(returned), 0) if name.startswith("grads")]
    for other in others:
        with suppress(Exception):  # It ran alone, so the second call has taken away something that it needs.
            interrupted = flat(subject.run(passes.by_hand, point, dy, partial(interrupt, other)))
            if not _differing(alone, interrupted, _tolerance(subject)):
                continue
        if is_shared:
            yield Finding("cache", "cache", f"{_OUTSIDE}, as it does in this network")
        else:
            yield Finding("cache", "outside", f"{_OUTSIDE}, so do not use this layer twice in a network")
        return
    if is_shared and reused:
        yield Finding(reused[0], "reused", _REUSED)


def results_of(passes: Passes, call: Call) -> Arrays:
    """The output and gradients of `call` in float64, for a `dy` that is always the same."""
    subject = Subject(passes, call, wide=True)
    return subject.by_hand(subject.point, subject.random_dy(np.random.default_rng(0)))


def _shuffled(rng: np.random.Generator, leaf: Any) -> Any:
    """Other values of the same kind, which stay in the layer's domain."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    other = rng.permutation(leaf.ravel()).reshape(leaf.shape)
    return np.asarray(other * rng.uniform(0.5, 1, leaf.shape)) if is_float(leaf) else other


def _tolerance(subject: Subject) -> float:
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
