"""Faults that only the dtypes as given show. The reference is the subject's own result in float64.

Rounding is told from a fault in two ways. Autodiff rounds too, and by about as much. And a fault gives the
same error again at points nearby, which rounding does not.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from funnet.gradcheck.engine.arrays import is_output, joined, size_of
from funnet.gradcheck.engine.judge import Explain, Judge
from funnet.gradcheck.engine.kinks import at_kinks
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.engine.trial import Trial
from funnet.gradcheck.report import Finding, has_fault


def in_given_dtypes(narrow: Subject, wide: Subject, rng: Generator, explain: Explain) -> list[Finding]:
    """Judge a subject that is right in float64: as it was given, and then elsewhere with a large `dy`."""

    def findings(trial: Trial) -> Iterator[Finding]:
        for name, expected in trial.expected.items():
            if (lost := ~np.isfinite(trial.found[name] - expected)).any():
                if np.isfinite(expected[lost]).any() and trial.point is narrow.point and not narrow.has_parts:
                    yield explain(trial, name)
                    return
                trial.found[name], trial.expected[name] = np.where(lost, 0, [trial.found[name], expected])
            # A result that cancels to nearly nothing keeps the rounding of its terms.
            trial.doubt[name] = np.asarray(2 * narrow.epsilon * trial.typical_dy + 1e-6 * trial.peers(name))
        suspects = [at for at in sorted(trial.expected)[::-1] if narrow.exact and trial.wrong(at).any()]
        rounding = {at: max(1e-3, 2 * narrow.epsilon) * size_of(a) for at, a in trial.expected.items()}
        with suppress(Exception):  # Without autodiff, that guess must serve.
            assert suspects and narrow.autodiff and wide.autodiff
            own = narrow.autodiff(trial.point, trial.dy)
            true = wide.autodiff(narrow.rounded(trial.point), trial.dy)
            rounding = {at: abs(joined([own[at] - a])).max(initial=0) for at, a in true.items()}
        for name in suspects:
            error, size = size_of(trial.error(name)), size_of(trial.expected[name])
            is_gross = error > max(1e-3, 16 * narrow.epsilon) * size
            if is_output(name) and is_gross and not narrow.has_parts and trial.is_persistent(name):
                # It is another function here, as a random one may be. So it is judged on its own.
                alone = Judge(narrow, rng, explain).findings()
                cause = "it is right, but has other values (as a random draw in the input's dtype would)"
                yield from alone if has_fault(alone) else [Finding(name, "precision", cause)]
                return
            trial.doubt[name] = trial.doubt[name] + 8 * rounding[name]
            if trial.wrong(name).any() and trial.is_persistent(name):
                yield explain(trial, name)
            elif trial.typical_error(name) > 4 * size_of(trial.allowance(name)):
                yield trial.finding(name, "precision", "it loses far more digits than autodiff does")
        if suspects and not narrow.has_parts:
            yield from (finding for finding in at_kinks(trial, rng) if finding.kind == "ties")

    subject = replace(narrow, autodiff=lambda point, dy: wide.backward(narrow.rounded(point), dy))
    found = list(findings(Trial(subject, narrow.point, dy := narrow.random_dy(rng))))
    with suppress(Exception):  # It may refuse made-up values.
        large = {name: -64 * array for name, array in dy.items()}
        found = found or list(findings(Trial(subject, narrow.varied(narrow.point, 0.01, rng), large)))
    return [replace(f, cause=f"{f.cause}, in the dtypes as given, though not in float64") for f in found]
