"""The dtypes as given, against float64. A backward can be right in one and wrong in the other.

The layer's own results in float64, which the oracles have passed, are the reference. Rounding is told from
a fault in three ways. Autodiff rounds too, and by about as much. A kink is gone at a point nearby. And a
fault gives the same error again when the inputs grow by a hundredth, which rounding does not.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from funnet.analysis.checking.arrays import Arrays, direction, is_output, moved, size_of, with_noise
from funnet.analysis.checking.causes import diagnose
from funnet.analysis.checking.kinks import at_a_kink
from funnet.analysis.checking.report import Finding
from funnet.analysis.checking.subject import Subject
from funnet.analysis.checking.trial import Trial, first_of
from funnet.analysis.checking.values import entry, value_findings, wrong_array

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
