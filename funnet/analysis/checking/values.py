"""Faults in the numbers: one call's output and gradients against the oracles."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from funnet.analysis.checking.causes import diagnose
from funnet.analysis.checking.central import partial_derivative, refuted_entry
from funnet.analysis.checking.kinks import at_a_kink
from funnet.analysis.checking.regions import region
from funnet.analysis.checking.report import Finding, quote
from funnet.analysis.checking.subject import (
    Arrays,
    Passes,
    Subject,
    direction,
    is_finite,
    is_input,
    is_output,
    moved,
    with_noise,
)
from funnet.analysis.checking.trial import Trial, first_of, relative_error, rounding
from funnet.analysis.recording import jit_quickly
from funnet.core.builtin import unedited
from funnet.core.layer import layers_in

LARGE = -1000.1  # A second `dy` is this many times the first, which shows a rule that clips or rectifies.


def value_findings(
    subject: Subject, rng: np.random.Generator, repaired: bool, redraw: bool
) -> Iterator[Finding]:
    """Judge one call.

    `repaired` says that stand-ins have replaced some of the layer's parts. With `redraw`, other
    random keys are tried too, since a bug may hide behind one toss of a coin.
    """
    point, dy = subject.point, subject.random_dy(rng)
    large_dy = {name: LARGE * values for name, values in dy.items()}
    if obstacle := subject.obstacle(subject.passes.by_autodiff):
        yield from _without_autodiff(subject, dy, large_dy, rng, quote(obstacle))
        return
    expected = subject.by_autodiff(point, dy)
    if not is_finite(expected) and (repaired or not is_finite(point)):
        point = {
            name: np.where(np.isfinite(a), a, rng.uniform(0.1, 0.9, a.shape)) for name, a in point.items()
        }
        if not is_finite(expected := subject.by_autodiff(point, dy)):
            yield Finding("dx", "unchecked", "its values are not checked, since another layer makes them NaN")
            return
    scaled = subject.by_autodiff(point, large_dy)
    trial = Trial(subject, point, dy, subject.by_hand(point, dy), expected, rounding(expected, scaled, LARGE))
    if not subject.passes.layer.exact:
        yield from inexact_findings(trial)
        return
    for how, each in _rounds(trial, large_dy, rng, redraw):
        findings = list(_disagreements(each, rng))
        yield from (replace(finding, cause=finding.cause + how) for finding in findings)
        if any(finding.kind != "kink" for finding in findings):
            return
    if not subject.passes.layer.parts and _is_precise(subject, trial.noise):
        yield from _second_opinion(subject, point, dy, rng)


def _rounds(
    first: Trial, large_dy: Arrays, rng: np.random.Generator, redraw: bool
) -> Iterator[tuple[str, Trial]]:
    """The call as it was, and then each variation of it that stays finite, with the words for a finding."""
    yield "", first
    for other in first.subject.with_other_keys() if redraw else ():
        if is_finite((redrawn := replace(first, subject=other).at(first.point)).expected):
            yield "", redrawn
    varied = with_noise(first.point, rng)
    if is_finite((last := first.at(varied, large_dy)).expected):
        yield how_found(varied is not first.point), last


def how_found(has_noise: bool) -> str:
    """What a fault's cause says if only the last round shows it."""
    noise = "random values in constant arrays such as a bias of zeros, and " if has_noise else ""
    return f" (found with {noise}a large dy)"


def _disagreements(trial: Trial, rng: np.random.Generator) -> Iterator[Finding]:
    """A finding for each wrong array. A wrong output makes the gradients moot."""
    wrong = trial.wrong_names()
    for name in [name for name in wrong if is_output(name)] or wrong:
        has_numbers = np.isfinite(trial.error(name)[trial.wrong(name)]).all()
        if not is_output(name) and has_numbers and (verdict := at_a_kink(trial, name, rng)):
            yield wrong_array(trial, name, *verdict)
            continue
        finding = wrong_array(trial, name, *diagnose(trial, name))
        has_slopes = not is_output(name) and _is_precise(trial.subject, trial.noise)
        yield _with_differences(finding, trial, rng) if has_slopes else finding


def _with_differences(finding: Finding, trial: Trial, rng: np.random.Generator) -> Finding:
    """Add the second opinion on the worst entry, which may take the layer's side against autodiff."""
    assert finding.index is not None and finding.found is not None and finding.expected is not None
    subject, name = trial.subject, finding.where
    slope = partial_derivative(subject, trial.point, trial.dy, name, finding.index)
    against_hand, against_autodiff = slope.refutes(finding.found), slope.refutes(finding.expected)
    if not (against_hand or against_autodiff or slope.doubt < 1e-4 * abs(slope.value)):
        return finding
    finding = replace(finding, numeric=slope.value)
    if against_hand or not against_autodiff or finding.kind in ("nan", "nonzero"):
        return finding
    if refuted_entry(subject, trial.point, trial.dy, {name: trial.found[name]}, rng):
        return finding
    return replace(
        finding, kind="oracle", cause="central differences side with it against autodiff of the forward"
    )


def _second_opinion(
    subject: Subject, point: Arrays, dy: Arrays, rng: np.random.Generator
) -> Iterator[Finding]:
    """Hold autodiff itself against differences, a step away from any kink. All zeros mark a constant."""
    near = moved(point, direction(point, rng), 1e-3)
    expected = subject.by_autodiff(near, dy)
    claimed = {name: expected[name] for name in point if expected[name].any()}
    [own_rng] = rng.spawn(1)  # The notes below must not change the values that other layers get.
    if refuted := refuted_entry(subject, near, dy, claimed, rng):
        if _has_a_surrogate(subject, near, dy, own_rng):
            cause = "it follows the slope of its plain definition, which is not the slope of its output"
            yield Finding(refuted.where, "surrogate", cause)
            return
        cause = (
            "autodiff agrees with it, but central differences near this input do not: look for a wrong "
            "custom_vjp or a stop_gradient in the forward, or use .replace(exact=False)"
        )
        by_hand = float(subject.by_hand(near, dy)[refuted.where][refuted.index].real)
        yield replace(refuted, cause=cause, found=by_hand, expected=refuted.found)
        return
    zeros = {name: expected[name] for name in point if name not in claimed and is_input(name)}
    is_meant = unedited(subject.passes.layer) == "stop_gradient"
    if zeros and not is_meant and (refuted := refuted_entry(subject, near, dy, zeros, own_rng)):
        yield Finding(
            refuted.where, "constant", "it is zero, as by autodiff, although the output depends on it"
        )


def _has_a_surrogate(subject: Subject, point: Arrays, dy: Arrays, rng: np.random.Generator) -> bool:
    """Whether `plain` alone has another slope than its values, as a straight-through estimator's has.

    Autodiff of the layer's own forward then agrees with central differences. A lifted function has only one
    definition, so nothing says that its slope is meant.
    """
    layer = subject.passes.layer
    if layer.plain is None or any(unedited(each) in ("lift", "automatic") for _, each in layers_in(layer)):
        return False
    own = Subject(Passes(layer.replace(plain=None), jit_quickly), subject.call, subject.wide)
    if own.obstacle(own.passes.by_autodiff):
        return False
    slopes = own.by_autodiff(point, dy)
    return not refuted_entry(
        own, point, dy, {name: slopes[name] for name in point if name not in own.constants}, rng
    )


def _without_autodiff(
    subject: Subject, dy: Arrays, large_dy: Arrays, rng: np.random.Generator, reason: str
) -> Iterator[Finding]:
    """Differences alone judge a forward that JAX cannot differentiate, such as a `while_loop`."""
    near = moved(subject.point, direction(subject.point, rng), 1e-3)
    found = subject.by_hand(near, dy)
    noise = rounding(found, subject.by_hand(near, large_dy), LARGE)
    if not (subject.passes.layer.exact and is_finite(subject.output(near)) and _is_precise(subject, noise)):
        yield Finding("dx", "unchecked", f"its values are not checked, since autodiff fails on it ({reason})")
        return
    if fault := next(not_finite(found), None):
        yield fault
        return
    claimed = {name: found[name] for name in near if name not in subject.constants}
    confirmed = f"central differences alone confirm it, since autodiff fails ({reason})"
    yield refuted_entry(subject, near, dy, claimed, rng) or Finding("dx", "differences", confirmed)


def inexact_findings(trial: Trial) -> Iterator[Finding]:
    """A rule that is inexact on purpose still owes the right output and finite gradients."""
    wrong = trial.wrong_names()
    for name in wrong:
        found, expected = trial.found[name], trial.expected[name]
        if is_output(name) or not np.isfinite(found).all():
            kind, cause = diagnose(trial, name)
        elif lengths := float(np.linalg.norm(found) * np.linalg.norm(expected)):
            cosine = np.vdot(found, expected).real / lengths
            kind, cause = "inexact", f"its cosine with the true gradient is {cosine:.3f}"
        else:
            kind, cause = "inexact", "it is zero" if expected.any() else "the true gradient is zero"
        yield wrong_array(trial, name, kind, cause)
    if not wrong:
        yield Finding("backward", "inexact", "it declares exact=False, but autodiff of its forward agrees")


def _is_precise(subject: Subject, noise: dict[str, float]) -> bool:
    """Whether the layer is float64 throughout, as differences need."""
    return subject.epsilon < 1e-12 and max(noise.values(), default=0) < 1e-10


def not_finite(found: Arrays) -> Iterator[Finding]:
    """A finding for each array that holds NaN, or for a gradient, infinity."""
    for name, array in found.items():
        if not is_finite({name: array}):
            yield entry(name, "nan", "it holds NaN or infinity", first_of(~np.isfinite(array)), found)


def wrong_array(trial: Trial, name: str, kind: str, cause: str) -> Finding:
    """A finding about the worst entry of an array, with how wrong the whole is, and where."""
    finding = entry(name, kind, cause, trial.worst(name), trial.found, trial.expected)
    error = relative_error(trial.found[name], trial.expected[name])
    return replace(finding, relative_error=error, region=region(trial, name))


def entry(
    name: str, kind: str, cause: str, index: tuple[int, ...], found: Arrays, expected: Arrays | None = None
) -> Finding:
    """A finding about one entry of one array."""
    value = None if expected is None else float(expected[name][index].real)
    return Finding(name, kind, cause, index, float(found[name][index].real), value)
