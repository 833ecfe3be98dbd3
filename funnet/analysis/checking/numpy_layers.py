"""The check of a layer written in NumPy: its form, its output, and its gradients by central differences."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from funnet.analysis.checking.causes import by_a_constant, diagnose
from funnet.analysis.checking.central import refuted_entry, slope
from funnet.analysis.checking.eager import has_numpy_forward, is_users
from funnet.analysis.checking.form import form_faults, gradient_faults, mismatches
from funnet.analysis.checking.kinks import TIES
from funnet.analysis.checking.memory import changes_between_runs, interference, unrepeatable
from funnet.analysis.checking.numpy_subject import NumpySubject, TooCostly
from funnet.analysis.checking.report import Finding, raised
from funnet.analysis.checking.subject import (
    Arrays,
    direction,
    flat,
    is_finite,
    is_input,
    is_output,
    moved,
    size_of,
    with_noise,
)
from funnet.analysis.checking.trial import Trial
from funnet.analysis.checking.values import LARGE, how_found, inexact_findings, not_finite, wrong_array
from funnet.analysis.recording import Call
from funnet.core.gradients import is_float
from funnet.core.layer import Layer
from funnet.core.types import Tree

_SECONDS = 10  # For a layer's estimates entry by entry, and as much again to explain each wrong array.
_MANY_OUTPUTS = 512  # Beyond this, an explanation is sought among only some of the outputs.
_FLOAT32 = float(np.finfo(np.float32).eps)
_TRY_SMALLER = "; it is too large to try every explanation, so a smaller input may get one"
_WRITES = "the layer writes into this argument, which its caller may still need"
_NOTE = Finding(
    "backward", "numpy", "it is checked in NumPy, by central differences in float64, and not under jit"
)


def is_numpy(layer: Layer, calls: list[Call]) -> bool:
    """Whether a user's layer answers NumPy's arrays with NumPy's, or else cannot run under `jit`.

    The tests that trace the layer come last, since they would leave tracers in a NumPy layer's state.
    """
    if not is_users(layer):
        return False
    return (
        any(has_numpy_forward(layer, call.weights, call.x, call.mode) for call in calls)
        or any(changes_between_runs(layer, call) for call in calls)
        or any(_fails_under_jit(layer, call) for call in calls)
    )


def _fails_under_jit(layer: Layer, call: Call) -> bool:
    try:
        return any(fault.kind in ("error", "cache") for fault in form_faults(layer, call, with_state=False))
    except Exception:  # Its forward or its plain definition cannot be traced.
        return True


def numpy_findings(
    layer: Layer, calls: list[Call], peers: list[Call], rng: np.random.Generator
) -> Iterator[tuple[Call, list[Finding]]]:
    """Each call with what it shows. Calls with equal results, as two modes often have, are judged once.

    `peers` are the calls of this layer at every place where the network has it.
    """
    seed, deadline = int(rng.integers(2**32)), time.monotonic() + _SECONDS
    judged: dict[bytes, list[Finding]] = {}
    faulty_modes = set()
    for call in calls:
        if call.mode_name in faulty_modes:
            continue
        subject, own_rng = NumpySubject(layer, call, seed), np.random.default_rng(seed)
        dy = subject.random_dy(own_rng)
        if faults := _form(subject, dy):
            yield call, faults
            continue
        arrays = *subject.point.values(), *subject.by_hand(subject.point, dy).values()
        if (identity := b"".join(array.tobytes() for array in arrays)) not in judged:
            in_this_mode = [peer for peer in peers if peer.mode_name == call.mode_name]
            judged[identity] = list(_judged(subject, dy, in_this_mode, own_rng, deadline))
        findings = judged[identity]
        if any(finding.index is not None for finding in findings):
            faulty_modes.add(call.mode_name)
        writes = [Finding(name, "writes", _WRITES) for name in sorted(subject.written)]
        yield call, [*findings, *writes, _NOTE]


def _form(subject: NumpySubject, dy: Arrays) -> list[Finding]:
    """Structures and shapes. NumPy widens dtypes freely, so they are not compared."""
    faults = list(mismatches("y", _shapes(subject.y), _shapes(subject.plain_output(subject.point))))
    try:
        found = subject.results(subject.point, dy)
    except Exception as error:  # Whatever a user's backward raises is a finding.
        return [*faults, raised(error)]
    given = {"dx": subject.call.x, "grads": subject.call.weights}
    needed = _shapes(jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, given))
    return faults + gradient_faults(_shapes(found), needed)


def _shapes(tree: Tree) -> Tree:
    def shape(leaf: Any) -> Any:
        is_numeric = hasattr(leaf, "dtype") or isinstance(leaf, int | float)
        return jax.ShapeDtypeStruct(np.shape(leaf), np.float64) if is_numeric else leaf

    return jax.tree.map(shape, tree)


def _judged(
    subject: NumpySubject, dy: Arrays, peers: list[Call], rng: np.random.Generator, deadline: float
) -> Iterator[Finding]:
    # NaN among the arguments is the fault of an earlier layer.
    point = {
        at: np.where(np.isfinite(a), a, rng.uniform(0.1, 0.9, a.shape)) for at, a in subject.point.items()
    }
    if findings := list(unrepeatable(subject, point, dy)):
        yield from findings
        return
    yield from _values(subject, point, dy, rng, deadline)
    if dy:
        yield from interference(subject, point, dy, peers, rng)


def _values(
    subject: NumpySubject, point: Arrays, dy: Arrays, rng: np.random.Generator, deadline: float
) -> Iterator[Finding]:
    found = subject.by_hand(point, dy)
    if any(map(np.iscomplexobj, (*point.values(), *found.values()))):
        yield Finding("y", "unchecked", "its values are not checked, since they are complex")
        return
    if faults := _wrong_outputs(subject, point, dy, rng) or list(not_finite(found)):
        yield from faults
        return
    if not dy:
        return
    smooth = point
    if subject.is_rough(point, rng):
        smooth = moved(point, direction(point, rng), 1e-3)
        if not is_finite(subject.output(smooth)):  # It was the edge of the domain, as zero is for a root.
            smooth = moved(point, {at: abs(step) for at, step in direction(point, rng).items()}, 1e-3)
        if subject.is_rough(smooth, rng):
            subject.epsilon = max(subject.epsilon, _FLOAT32)  # This lengthens the steps too.
    if subject.epsilon > 1e-12:
        yield Finding(
            "y", "precision", "it rounds as if it were not in float64, so a small error may be missed"
        )
    findings = list(_gradients(subject, smooth, dy, rng, deadline))
    varied, large_dy = with_noise(smooth, rng), {name: LARGE * values for name, values in dy.items()}
    if not findings and is_finite(subject.output(varied)):
        later = _gradients(subject, varied, large_dy, rng, deadline)
        findings = [replace(each, cause=each.cause + how_found(varied is not smooth)) for each in later]
    if not findings and smooth is not point and subject.epsilon < 1e-12:
        findings = list(_ties(subject, point, dy, found))
    yield from findings


def _wrong_outputs(
    subject: NumpySubject, point: Arrays, dy: Arrays, rng: np.random.Generator
) -> list[Finding]:
    """The output against the plain definition's. A bias of zero would hide that it is left out."""
    for how, at in ("", point), (" (found with random values for constant arrays)", with_noise(point, rng)):
        trial = Trial(subject, at, dy, subject.output(at), flat({"y": subject.plain_output(at)}), {})
        if (wrong := trial.wrong_names()) and (at is point or is_finite(trial.expected)):
            findings = [wrong_array(trial, name, *diagnose(trial, name)) for name in wrong]
            return [replace(finding, cause=finding.cause + how) for finding in findings]
    return []


def _gradients(
    subject: NumpySubject, point: Arrays, dy: Arrays, rng: np.random.Generator, deadline: float
) -> Iterator[Finding]:
    """Arrays are estimated entry by entry, the smallest first, while there is time."""
    found = subject.by_hand(point, dy)
    expected, doubt = {}, {}
    for name in sorted(point, key=lambda name: point[name].size):
        with _until(subject, deadline), suppress(TooCostly):
            values, bound = subject.estimate(point, dy, name)
            is_known = np.isfinite(values) & np.isfinite(bound)
            expected[name], doubt[name] = np.where(is_known, values, 0), np.where(is_known, bound, np.inf)
    trial = Trial(
        subject, point, dy, found, {at: expected[at] for at in point if at in expected}, {}, 0, doubt
    )
    if not subject.passes.layer.exact:
        if trial.wrong_names():
            yield from map(_by_differences, inexact_findings(trial))
        else:
            yield Finding(
                "backward", "inexact", "it declares exact=False, so its gradients are not held to any"
            )
        return
    largest = max(map(size_of, (*dy.values(), *expected.values())))
    for name in point:
        if name not in expected:
            yield from _large_array(subject, point, dy, found, name, rng)
        elif trial.wrong(name).any():
            yield _explained(subject, trial, name)
        elif 2 * np.sum(doubt[name] > 0.1 * largest) > doubt[name].size:
            yield Finding(name, "unchecked", "central differences are too unsure here to judge it")


def _explained(subject: NumpySubject, trial: Trial, name: str) -> Finding:
    """The finding of a wrong array. If its size may be why it has no explanation, the finding says so."""
    refusals = subject.refusals
    with _until(subject, time.monotonic() + _SECONDS):
        kind, cause = diagnose(trial, name)
    is_large = subject.refusals > refusals or max(dy.size for dy in trial.dy.values()) > _MANY_OUTPUTS
    if kind == "value" and is_large:
        cause += _TRY_SMALLER
    return _by_differences(wrong_array(trial, name, kind, cause))


def _large_array(
    subject: NumpySubject, point: Arrays, dy: Arrays, found: Arrays, name: str, rng: np.random.Generator
) -> Iterator[Finding]:
    """A random direction tests all entries at once. Only a wrong factor can be explained in that way."""
    if subject.epsilon > 1e-12:
        yield Finding(name, "unchecked", "it is too large to check outside float64; try a smaller input")
        return
    if not (refuted := refuted_entry(subject, point, dy, {name: found[name]}, rng)):
        return
    kind, cause = "value", f"it differs from central differences{_TRY_SMALLER}"
    if refuted.found and refuted.numeric:
        mended = {name: refuted.numeric / refuted.found * found[name]}
        if not any(refuted_entry(subject, point, dy, mended, rng) for _ in range(3)):
            kind, cause = next(
                by_a_constant(Trial(subject, point, dy, found, mended, {}), name), (kind, cause)
            )
    yield replace(refuted, kind=kind, cause=cause)


def _ties(subject: NumpySubject, point: Arrays, dy: Arrays, found: Arrays) -> Iterator[Finding]:
    """Raising every input by the same amount keeps ties, so the sum of `dx` is known even there."""
    inputs = [name for name in point if is_input(name)]
    if not inputs:
        return
    total = slope(subject, point, dy, {name: np.ones_like(point[name]) for name in inputs})
    if total.refutes(sum(float(found[name].sum()) for name in inputs)):
        yield Finding(inputs[0], *TIES)


def _by_differences(finding: Finding) -> Finding:
    return finding if is_output(finding.where) else replace(finding, expected=None, numeric=finding.expected)


@contextmanager
def _until(subject: NumpySubject, deadline: float) -> Iterator[None]:
    subject.deadline = deadline
    try:
        yield
    finally:
        subject.deadline = math.inf
