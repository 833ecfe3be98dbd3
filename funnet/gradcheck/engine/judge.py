"""The verdict on a subject: right, a fault, or not verified.

The oracle is autodiff with no custom rule, where that runs and central differences bear it out. Otherwise it
is central differences. The backward is judged a small step from the point given, which leaves kinks behind,
at two more points, and last at that very point.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from funnet.gradcheck.engine.arrays import NUDGE, Arrays, is_input, is_output, size_of, spoken
from funnet.gradcheck.engine.differences import Differences
from funnet.gradcheck.engine.kinks import at_kinks
from funnet.gradcheck.engine.rounding import measured_epsilon
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.engine.trial import UNSURE, Trial
from funnet.gradcheck.report import Finding, has_fault
from funnet.utils.errors import quote

Explain = Callable[[Trial, str], Finding]
"""The finding about a wrong array, with its cause."""

_SURROGATE = "it follows the derivative of its plain definition, which is not the derivative of its output"
_CONSTANT = "it is zero, as by autodiff, although the output depends on it"
_ORACLE = "central differences side with it against autodiff of the forward"


class Judge:
    """Judges one subject. An array at whose least change the output jumps, such as a mask, is held still."""

    def __init__(self, subject: Subject, rng: np.random.Generator, explain: Explain) -> None:
        self.subject, self.rng, self.explain, self.dy = subject, rng, explain, subject.random_dy(rng)
        near, y = subject.varied(subject.point, NUDGE, rng), subject.forward(subject.point)

        def jumps(changes: Arrays) -> bool:
            with suppress(Exception):
                other = subject.forward(subject.point | changes)
                return any(size_of(other[at] - y[at]) > 0.02 * size_of(y[at]) > 0 for at in subject.shapes)
            return True

        if jumps(near) and len(held := {at for at in near if jumps({at: near[at]})}) < len(near):
            self.subject = replace(subject, held=frozenset(held))
        self.near = self.subject.varied(subject.point, NUDGE, rng)

    def findings(self, redrawn: Iterable[Subject] = ()) -> list[Finding]:
        """All that is found. `redrawn` is the subject with other random keys, since one may hide a bug."""
        notes = self._choose_oracle()
        exact = Trial(self.subject, self.subject.point, self.dy)
        outputs = [at for at in exact.expected if is_output(at) and exact.wrong(at).any()]
        outputs = outputs if self.subject.is_precise else list(filter(exact.is_persistent, outputs))
        lost = [at for at, a in exact.found.items() if not np.isfinite(a[a != exact.expected.get(at)]).all()]
        if outputs or lost:
            return [self.explain(exact, name) for name in outputs or lost]
        if not self.subject.exact:
            return list(self._inexact(Trial(self.subject, self.near, self.dy)))
        findings = self._in_rounds(redrawn)
        if self.subject.autodiff and (has_fault(findings) or not self.subject.has_parts):
            findings = self._with_a_second_opinion(findings)
        if not has_fault(findings):
            is_news = self.subject.autodiff and not self.subject.has_parts
            with suppress(Exception):  # The point may be at the edge of the domain.
                findings += [each for each in at_kinks(exact, self.rng) if is_news or each.kind != "kink"]
        return findings + notes

    def _choose_oracle(self) -> list[Finding]:
        notes: list[Finding] = []
        try:
            if self.subject.autodiff:
                gradients = self.subject.autodiff(self.near, self.dy)
                if not all(np.isfinite(gradients[name]).all() for name in self.near):
                    raise FloatingPointError("it gives NaN or infinity")
                return notes
        except Exception as error:  # As in a loop to a tolerance, where the derivative is the less exact.
            cause = f"central differences alone judge it, since autodiff fails on it ({quote(error)})"
            notes.append(Finding("backward", "differences", cause))
            self.subject = replace(self.subject, least_tolerance=1e-4)
        self.subject = replace(self.subject, autodiff=None, epsilon=measured_epsilon(self.subject, self.rng))
        return notes

    def _in_rounds(self, redrawn: Iterable[Subject] = ()) -> list[Finding]:
        """The faults of the first trial that has any, or else what all the trials leave unsure."""
        doubts, faint = dict[str, np.ndarray](), list[Finding]()
        for trial in self._trials(redrawn):
            if trial.is_glaring or (trial.faulty and not faint):
                how = "" if trial.point is self.near else f" (found with {self._exposed_by(trial)})"
                found = [replace(f := self.explain(trial, at), cause=f.cause + how) for at in trial.faulty]
                if trial.is_glaring:
                    return found
                faint = found  # A bias of zeros, say, may nearly hide it here.
            doubts = {at: np.minimum(trial.relative_doubt(at), doubts.get(at, np.inf)) for at in trial.doubt}
        if faint:
            return faint
        why = "the output jumps or barely moves here" if self.subject.is_precise else "it rounds too coarsely"
        unsure = [name for name, doubt in doubts.items() if not (doubt <= UNSURE).all()]
        if unsure := list(self.near) if self.subject.tolerance >= UNSURE else unsure:
            return [Finding(at, "unchecked", f"no oracle can judge it, since {why}") for at in unsure]
        blur = 2 * (self.subject.tolerance + max([0, *(doubt.max() for doubt in doubts.values())]))
        note = Finding("y", "precision", f"rounding may hide an error of {blur:.1%} in an entry")
        return [note] if blur > 0.003 else []

    def _trials(self, redrawn: Iterable[Subject]) -> Iterator[Trial]:
        subject, rng = self.subject, self.rng
        yield Trial(subject, self.near, self.dy)
        for other in redrawn if subject.autodiff else ():
            yield from _if_defined(replace(other, held=subject.held), [self.near], self.dy)
        shuffled = {at: rng.permuted(a, axis=-1) if a.ndim else a for at, a in subject.point.items()}
        large = {name: -1000.1 * dy for name, dy in self.dy.items()}  # It shows a rule that clips.
        for start, dy in (subject.point, large), (shuffled, subject.random_dy(rng)):
            points = subject.varied(start, 0.5, rng), subject.varied(subject.point, 0.01, rng)
            yield from _if_defined(subject, points, dy)

    def _exposed_by(self, trial: Trial) -> str:
        """Which change shows a fault that the first trial did not."""
        changes = [("another dy, which may be large", self.near, trial.dy)]
        for name, array in trial.point.items():
            changes.append((f"other values of {spoken(name)}", self.near | {name: array}, self.dy))
        trials = ((how, trial) for how, at, dy in changes for trial in _if_defined(self.subject, [at], dy))
        return next((how for how, trial in trials if trial.is_glaring), "other values than those given")

    def _with_a_second_opinion(self, findings: list[Finding]) -> list[Finding]:
        """Hold autodiff itself against central differences. Where they refute it, they take its place."""
        subject, differences, refuted = self.subject, Differences(self.subject, self.near), []
        claims = subject.by_oracle(self.near, self.dy)
        for name, claim in [(at, claims[at]) for at in self.near if at not in subject.constants]:
            directions = [self.rng.uniform(-1, 1, claim.shape), np.sign(claim)][: 2 - subject.is_precise]
            if any(differences.refutes(subject.by_oracle, self.dy, name, claim, each) for each in directions):
                refuted.append(name)
        faulty = [finding.where for finding in findings if has_fault([finding])]
        if refuted and subject.has_surrogate:
            return findings if faulty else [*findings, Finding(refuted[0], "surrogate", _SURROGATE)]
        stopped = [name for name in refuted if name not in faulty and not claims[name].any()]
        notes = [Finding(name, "constant", _CONSTANT) for name in stopped if is_input(name)]
        if stopped == refuted:
            return findings + notes
        self.subject = replace(subject, autodiff=None, constants=subject.constants | {*stopped})
        self._choose_oracle()
        if not has_fault(again := self._in_rounds()):
            return again + notes + [Finding(at, "oracle", _ORACLE) for at in faulty if not subject.has_parts]
        hint = "; autodiff agrees with it, so look for a stop_gradient in the forward"
        return [f if f.where in faulty else replace(f, kind="numeric", cause=f.cause + hint) for f in again]

    def _inexact(self, trial: Trial) -> Iterator[Finding]:
        """How far a rule that is inexact on purpose is from the true gradient."""
        for name in trial.faulty:
            found, expected = trial.found[name], trial.expected[name]
            cause = "it is zero" if expected.any() else "the true gradient is zero"
            if lengths := float(np.linalg.norm(found) * np.linalg.norm(expected)):
                cause = f"its cosine with the true gradient is {np.vdot(found, expected) / lengths:.3f}"
            yield self.explain(trial, name) if is_output(name) else trial.finding(name, "inexact", cause)
        if not trial.faulty:
            yield Finding("backward", "inexact", "it declares exact=False, but no gradient differs")


def _if_defined(subject: Subject, points: Iterable[Arrays], dy: Arrays) -> list[Trial]:
    """The trial at the first of these made-up points that the forward accepts, if there is one."""
    for point in points:
        try:
            results = subject.by_oracle(point, dy)
        except Exception:
            continue
        if all((~np.isnan(a) if is_output(name) else np.isfinite(a)).all() for name, a in results.items()):
            return [Trial(subject, point, dy)]
    return []
