"""The steps that `check` and `check_gradient` share: the engine decides, and the tutor explains."""

from typing import Any

from funnet.gradcheck.engine.judge import Judge
from funnet.gradcheck.engine.precision import in_given_dtypes
from funnet.gradcheck.engine.purity import interference, unrepeatable
from funnet.gradcheck.engine.subject import Maker
from funnet.gradcheck.report import Finding, Report, raised
from funnet.gradcheck.tutor.causes import explain
from funnet.utils.errors import quote


def examine(subject_in: Maker, others_in: Any, rng: Any, as_given: bool, is_shared: bool) -> list[Finding]:
    """Judge a subject in float64 and then, if it is right there, `as_given` in its own dtypes."""
    try:
        try:
            subject, notes = subject_in(True), []
            subject.backward(subject.point, subject.random_dy(rng))
        except Exception as error:
            cause = f"it is checked in the dtypes as given, since it does not run in float64 ({quote(error)})"
            subject, notes = subject_in(False), [Finding("y", "precision", cause)]
        dy, others = subject.random_dy(rng), others_in(not notes)  # Other calls, as with other keys.
        if subject.pullback and (findings := list(unrepeatable(subject, dy))):
            return findings
        findings = Judge(subject, rng, explain).findings(others)
        findings += interference(subject, dy, [*others] or [subject], is_shared) if subject.pullback else []
        if as_given and not notes and Report.of(findings).ok:
            findings += in_given_dtypes(subject_in(False), subject, rng, explain)
    except Exception as error:  # Whatever a user's backward raises is a finding.
        return [raised(error)]
    return notes + findings
