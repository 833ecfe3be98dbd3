"""Faults in the numbers: a call's results against the oracles, and the dtypes as given against float64.

The layer's own results in float64, which the oracles have passed, are the reference. Rounding is told from
a fault in three ways. Autodiff rounds too, and by about as much. A kink is gone at a point nearby. And a
fault gives the same error again when the inputs grow by a hundredth, which rounding does not.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from funnet.core.layer import walk
from funnet.gradcheck.differences import (
    Arrays,
    direction,
    is_finite,
    is_input,
    is_output,
    made_finite,
    moved,
    size_of,
    with_noise,
)
from funnet.gradcheck.report import Finding
from funnet.gradcheck.subject import LARGE, Passes, Subject, Trial, first_of, relative_error, rounding
from funnet.gradcheck.tutor.causes import TRY_SMALLER, diagnose
from funnet.gradcheck.tutor.evidence import region
from funnet.gradcheck.tutor.kinks import at_a_kink, away_from_kinks, unshared_ties
from funnet.layers.activations import stop_gradient
from funnet.transforms.automatic import automatic, lift
from funnet.utils.errors import quote
from funnet.utils.jit import jit_quickly


def value_findings(
    subject: Subject, rng: np.random.Generator, repaired: bool, redraw: bool
) -> Iterator[Finding]:
    """Judge one call.

    `repaired` says that stand-ins have replaced some of the layer's parts. With `redraw`, other
    random keys are tried too, since a bug may hide behind one toss of a coin.
    """
    dy = subject.random_dy(rng)
    if not subject.has_autodiff:
        yield from _by_differences(subject, dy, rng)
        return
    first = Trial.of(subject, subject.point, dy)
    if not is_finite(first.expected) and (repaired or not is_finite(first.point)):
        first = first.at(made_finite(first.point, rng))
        if not is_finite(first.expected):
            yield Finding("dx", "unchecked", "its values are not checked, since another layer makes them NaN")
            return
    first = replace(first, noise=rounding(subject.by_autodiff, first.point, dy))
    findings = _in_rounds(first, rng, redraw)
    yield from findings
    is_right = all(finding.kind == "kink" for finding in findings)
    if is_right and not subject.passes.layer.parts and subject.is_precise(first.noise):
        yield from _second_opinion(subject, first.point, dy, rng)


def _by_differences(subject: Subject, dy: Arrays, rng: np.random.Generator) -> list[Finding]:
    """Differences alone judge a NumPy layer, or one that JAX cannot differentiate, such as a `while_loop`."""
    point, confirmed = made_finite(subject.point, rng), []
    if not subject.passes.in_numpy and (obstacle := subject.obstacle(subject.passes.by_autodiff)):
        point = moved(point, direction(point, rng), 1e-3)
        why = f"since autodiff fails on it ({quote(obstacle)})"
        is_precise = subject.is_precise(rounding(subject.by_hand, point, dy))
        if not (subject.passes.layer.exact and is_precise and is_finite(subject.output(point))):
            return [Finding("dx", "unchecked", f"its values are not checked, {why}")]
        confirmed = [Finding("dx", "differences", f"central differences alone confirm it, {why}")]
    if faults := _unusable(subject, point, dy, rng):
        return faults
    smooth = away_from_kinks(subject, point, rng) if subject.passes.in_numpy else point
    findings = _in_rounds(Trial.of(subject, smooth, dy), rng, redraw=False)
    return findings or (confirmed if smooth is point else unshared_ties(subject, point, dy))


def _unusable(subject: Subject, point: Arrays, dy: Arrays, rng: np.random.Generator) -> list[Finding]:
    """A wrong output, which a bias of zero may hide, or a gradient that is not finite."""
    for how, at in ("", point), (" (found with random values for constant arrays)", with_noise(point, rng)):
        trial = Trial(subject, at, dy, subject.by_hand(at, dy), subject.plain(at), {})
        if (findings := list(_disagreements(trial, rng))) and (at is point or is_finite(trial.expected)):
            return [replace(finding, cause=finding.cause + how) for finding in findings]
    found = subject.by_hand(point, dy)
    lost = [name for name, array in found.items() if not is_finite({name: array})]
    return [
        entry(at, "nan", "it holds NaN or infinity", first_of(~np.isfinite(found[at])), found) for at in lost
    ]


def _in_rounds(first: Trial, rng: np.random.Generator, redraw: bool) -> list[Finding]:
    """What the rounds show, up to the first that shows more than a kink."""
    if not first.subject.passes.layer.exact:
        return list(_inexact_findings(first))
    findings: list[Finding] = []
    for how, trial in _rounds(first, rng, redraw):
        shown = [*_disagreements(trial, rng), *_along_directions(trial, rng)]
        findings += [replace(finding, cause=finding.cause + how) for finding in shown]
        if any(finding.kind != "kink" for finding in shown):
            break
    return findings


def _rounds(first: Trial, rng: np.random.Generator, redraw: bool) -> Iterator[tuple[str, Trial]]:
    """The call as it was, and then each variation of it that stays finite, with the words for a finding."""
    yield "", first
    for other in first.subject.with_other_keys() if redraw else ():
        if is_finite((redrawn := replace(first, subject=other).at(first.point)).expected):
            yield "", redrawn
    varied, large_dy = with_noise(first.point, rng), {name: LARGE * dy for name, dy in first.dy.items()}
    noise = "" if varied is first.point else "random values in constant arrays such as a bias of zeros, and "
    if is_finite((last := first.at(varied, large_dy)).expected):
        yield f" (found with {noise}a large dy)", last


def _disagreements(trial: Trial, rng: np.random.Generator) -> Iterator[Finding]:
    """A finding for each wrong array. A wrong output makes the gradients moot."""
    wrong = trial.wrong_names()
    for name in [name for name in wrong if is_output(name)] or wrong:
        is_by_autodiff = trial.subject.has_autodiff and not is_output(name)
        has_numbers = np.isfinite(trial.error(name)[trial.wrong(name)]).all()
        if is_by_autodiff and has_numbers and (verdict := at_a_kink(trial, name, rng)):
            yield wrong_array(trial, name, *verdict)
            continue
        finding = wrong_array(trial, name, *diagnose(trial, name))
        has_derivatives = is_by_autodiff and trial.subject.is_precise(trial.noise)
        yield _with_differences(finding, trial, rng) if has_derivatives else finding


def _along_directions(trial: Trial, rng: np.random.Generator) -> Iterator[Finding]:
    """The gradients that the oracle has left out, or is unsure of. A random direction may test the first."""
    subject, point, dy = trial.subject, trial.point, trial.dy
    scale = max(map(size_of, [*dy.values(), *(trial.expected[name] for name in trial.doubt)]), default=0)
    for name, doubt in trial.doubt.items():
        if 2 * np.sum(doubt > 0.1 * scale) > doubt.size and not trial.wrong(name).any():
            yield Finding(name, "unchecked", "central differences are too unsure here to judge it")
    for name in [name for name in point if name not in trial.expected]:
        if subject.epsilon > 1e-12:
            yield Finding(name, "unchecked", "it is too large to check outside float64; try a smaller input")
        elif refuted := _refuted(subject, point, dy, {name: trial.found[name]}, rng):
            yield _explained(refuted, trial, rng)
        elif not subject.differences(point).is_real:
            yield Finding(name, "unchecked", "it is checked only in part, since the values are complex")


def _explained(refuted: Finding, trial: Trial, rng: np.random.Generator) -> Finding:
    """The cause, if the true gradient can be had: entry by entry, or as a multiple of the wrong one."""
    name, differences = refuted.where, trial.subject.differences(trial.point)
    if differences.can_estimate(name):
        expected, doubt = differences.gradient(trial.dy, name)
    else:
        expected, doubt = (refuted.numeric or 0) / (refuted.found or 1) * trial.found[name], np.zeros(())
        if any(differences.refuted_entry(trial.dy, {name: expected}, rng) for _ in range(3)):
            return replace(refuted, kind="value", cause=f"it differs from central differences{TRY_SMALLER}")
    trial = replace(trial, expected={name: expected}, doubt={name: doubt})
    return wrong_array(trial, name, *diagnose(trial, name)) if trial.wrong(name).any() else refuted


def _refuted(
    subject: Subject, point: Arrays, dy: Arrays, claimed: Arrays, rng: np.random.Generator
) -> Finding | None:
    """A finding if central differences along a random direction contradict the `claimed` gradients.

    Its relative error comes from 16 more directions, which keep lengths on average.
    """
    differences = subject.differences(point)
    if not (refuted := differences.refuted_entry(dy, claimed, rng)):
        return None
    name, index, numeric = refuted
    length = size_of(point[name]) or 1
    steps = np.random.default_rng(0).choice([-length, length], (16, *point[name].shape))
    true = [differences.derivative(dy, {name: step}).value for step in steps]
    error = relative_error(np.array([np.sum(claimed[name] * step).real for step in steps]), np.array(true))
    finding = entry(name, "numeric", "it differs from central differences near this input", index, claimed)
    return replace(finding, numeric=numeric, relative_error=error)


def _with_differences(finding: Finding, trial: Trial, rng: np.random.Generator) -> Finding:
    """Add the second opinion on the worst entry, which may take the layer's side against autodiff."""
    assert finding.index is not None and finding.found is not None and finding.expected is not None
    differences, name = trial.subject.differences(trial.point), finding.where
    derivative = differences.partial_derivative(trial.dy, name, finding.index)
    against_hand, against_autodiff = derivative.refutes(finding.found), derivative.refutes(finding.expected)
    if not (against_hand or against_autodiff or derivative.doubt < 1e-4 * abs(derivative.value)):
        return finding
    finding = replace(finding, numeric=derivative.value)
    if against_hand or not against_autodiff or finding.kind in ("nan", "nonzero"):
        return finding
    if differences.refuted_entry(trial.dy, {name: trial.found[name]}, rng):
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
    if refuted := _refuted(subject, near, dy, claimed, rng):
        if _has_a_surrogate(subject, near, dy, own_rng):
            cause = (
                "it follows the derivative of its plain definition, which is not the derivative of its output"
            )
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
    is_meant = subject.passes.layer.made_by is stop_gradient
    if zeros and not is_meant and (refuted := _refuted(subject, near, dy, zeros, own_rng)):
        yield Finding(
            refuted.where, "constant", "it is zero, as by autodiff, although the output depends on it"
        )


def _has_a_surrogate(subject: Subject, point: Arrays, dy: Arrays, rng: np.random.Generator) -> bool:
    """Whether `plain` alone has another derivative than its values, as a straight-through estimator's has.

    Autodiff of the layer's own forward then agrees with central differences. A lifted function has only one
    definition, so nothing says that its derivative is meant.
    """
    layer = subject.passes.layer
    if layer.plain is None or any(each.made_by in (lift, automatic) for _, each in walk(layer)):
        return False
    own = Subject(Passes(layer.replace(plain=None), jit_quickly), subject.call, subject.wide)
    if not own.has_autodiff:
        return False
    derivatives = own.by_autodiff(point, dy)
    claimed = {name: derivatives[name] for name in point if name not in own.constants}
    return not own.differences(point).refuted_entry(dy, claimed, rng)


def _inexact_findings(trial: Trial) -> Iterator[Finding]:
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
        yield Finding("backward", "inexact", "it declares exact=False, but no gradient was seen to differ")


def wrong_array(trial: Trial, name: str, kind: str, cause: str) -> Finding:
    """A finding about the worst entry of an array, with how wrong the whole is, and where."""
    finding = entry(name, kind, cause, trial.worst(name), trial.found, trial.expected)
    if name in trial.doubt:
        finding = replace(finding, expected=None, numeric=finding.expected)
    error = relative_error(trial.found[name], trial.expected[name])
    return replace(finding, relative_error=error, region=region(trial, name))


def entry(
    name: str, kind: str, cause: str, index: tuple[int, ...], found: Arrays, expected: Arrays | None = None
) -> Finding:
    """A finding about one entry of one array."""
    value = None if expected is None else float(expected[name][index].real)
    return Finding(name, kind, cause, index, float(found[name][index].real), value)


_ONLY = " in the dtypes as given, though not in float64"


def precision_findings(
    narrow: Subject, wide: Subject, dy: Arrays, rng: np.random.Generator
) -> Iterator[Finding]:
    """Judge one call of a layer that is right in float64: as it was, and then with noise and a large `dy`."""
    layer = narrow.passes.layer
    found, expected = narrow.by_hand(narrow.point, dy), wide.by_hand(narrow.point, dy)
    if not layer.parts and all(np.isfinite(array).all() for array in narrow.point.values()):
        for name in found:
            if (lost := ~np.isfinite(found[name]) & np.isfinite(expected[name])).any():
                yield entry(name, "nan", f"it holds NaN or infinity{_ONLY}", first_of(lost), found, expected)
                return
    if layer.exact:
        noisy, large_dy = narrow.rounded(with_noise(narrow.point, rng)), {at: -64 * d for at, d in dy.items()}
        first = list(_differences(narrow, wide, narrow.point, dy, rng))
        yield from first or _differences(narrow, wide, noisy, large_dy, rng)


def _differences(
    narrow: Subject, wide: Subject, point: Arrays, dy: Arrays, rng: np.random.Generator
) -> Iterator[Finding]:
    if not (suspects := _trial(narrow, wide, point, dy).wrong_names()):
        return
    near = narrow.rounded(moved(point, direction(point, rng), max(1e-3, 4 * narrow.epsilon)))
    grown = narrow.rounded(moved(near, near, max(0.01, 3 * narrow.epsilon)))
    here, *nearby = (_with_rounding(narrow, wide, at, dy) for at in (point, near, grown))
    is_leaf = narrow.has_autodiff and not narrow.passes.layer.parts
    for name in filter(is_output, suspects):
        if is_leaf and here.noise[name] > max(1e-3, 16 * narrow.epsilon) and _is_systematic(nearby, name):
            # Its definition is another function here, as a random one may be. Autodiff of that must judge.
            for finding in value_findings(narrow, rng, repaired=False, redraw=False):
                yield replace(finding, cause=f"{finding.cause},{_ONLY}")
            if narrow.call.mode.key is None:
                cause = "it has other values in the dtypes as given than in float64"
                yield entry(
                    name, "precision", cause, first_of(abs(here.error(name))), here.found, here.expected
                )
            return
    wrong = here.wrong_names()
    for name in [name for name in wrong if is_output(name)] or wrong:
        if not all(trial.wrong(name).any() for trial in nearby):
            can_see_kinks = is_leaf and narrow.epsilon < 1e-3 and not is_output(name)
            verdict = at_a_kink(here, name, rng) if can_see_kinks else None
            if verdict is None or verdict[0] != "ties":
                continue
            kind, cause = verdict
        elif _is_systematic(nearby, name):
            kind, cause = diagnose(here, name) if narrow.has_autodiff else ("value", "it is wrong")
        else:
            kind, cause = "precision", "it loses far more digits to rounding than autodiff does"
        yield wrong_array(here, name, kind, f"{cause},{_ONLY}")


def _trial(narrow: Subject, wide: Subject, point: Arrays, dy: Arrays, way: Any = Subject.by_hand) -> Trial:
    """The two dtypes' finite entries, with room for a result that cancels to nearly nothing."""
    found, expected = way(narrow, point, dy), way(wide, point, dy)
    finite = {name: np.isfinite(found[name]) & np.isfinite(expected[name]) for name in expected}
    found, expected = ({at: np.where(finite[at], side[at], 0) for at in finite} for side in (found, expected))
    typical_dy, largest = (max(map(size_of, side.values()), default=0) for side in (dy, expected))
    return Trial(narrow, point, dy, found, expected, {}, 2 * narrow.epsilon * typical_dy + 1e-6 * largest)


def _with_rounding(narrow: Subject, wide: Subject, point: Arrays, dy: Arrays) -> Trial:
    """The trial in which the layer may round as much as autodiff does, or else by about 1%."""
    trial = _trial(narrow, wide, point, dy)
    if not narrow.has_autodiff:
        return replace(trial, noise=dict.fromkeys(trial.expected, max(3e-4, narrow.epsilon)))
    peer = _trial(narrow, wide, point, dy, Subject.by_autodiff)
    noise = {at: abs(peer.error(at)).max(initial=0) / (size_of(a) or 1) for at, a in trial.expected.items()}
    return replace(trial, noise=noise)


def _is_systematic(trials: list[Trial], name: str) -> bool:
    """Whether both have nearly the same error, or one as large as the values where autodiff is accurate."""
    (first, second), norm = (trial.error(name) for trial in trials), np.linalg.norm
    is_gross = all(2 * norm(t.error(name)) > norm(t.expected[name]) and t.noise[name] < 0.05 for t in trials)
    return is_gross or bool(4 * norm(first - second) < norm(first + second))
