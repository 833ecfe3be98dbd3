"""The dtypes as given, against float64. A backward can be right in one and wrong in the other.

The layer's own results in float64, which the oracles have passed, are the reference. Rounding is told from
a fault in three ways. Autodiff rounds too, and by about as much. A kink is gone at a point nearby. And a
fault gives the same error again when the inputs grow by a hundredth, which rounding does not.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from funnet.analysis.checking.causes import diagnose
from funnet.analysis.checking.kinks import at_a_kink
from funnet.analysis.checking.report import Finding
from funnet.analysis.checking.subject import Arrays, Subject, direction, is_output, moved, size_of
from funnet.analysis.checking.trial import Trial, first_of
from funnet.analysis.checking.values import entry, value_findings

_ONLY = " in the dtypes as given, though not in float64"


def precision_findings(narrow: Subject, wide: Subject, rng: np.random.Generator) -> Iterator[Finding]:
    """Judge one call of a layer that is right in float64."""
    layer, dy = narrow.passes.layer, narrow.random_dy(rng)
    found, expected = narrow.by_hand(narrow.point, dy), wide.by_hand(narrow.point, dy)
    if not layer.parts and all(np.isfinite(array).all() for array in narrow.point.values()):
        for name in found:
            if (lost := ~np.isfinite(found[name]) & np.isfinite(expected[name])).any():
                yield entry(name, "nan", f"it holds NaN or infinity{_ONLY}", first_of(lost), found, expected)
                return
    if not (layer.exact and _trial(narrow, narrow.point, dy, found, expected).wrong_names()):
        return

    can_differentiate = narrow.obstacle(narrow.passes.by_autodiff) is None
    near = narrow.rounded(moved(narrow.point, direction(narrow.point, rng), max(1e-3, 4 * narrow.epsilon)))
    points = narrow.point, near, narrow.rounded(moved(near, near, max(0.01, 3 * narrow.epsilon)))
    trials = [_beside_autodiff(narrow, wide, point, dy, can_differentiate) for point in points]
    here, *nearby = trials
    is_fine_leaf = can_differentiate and not layer.parts and narrow.epsilon < 1e-3
    if is_fine_leaf and any(here.noise[at] > 0.01 and _repeats(nearby, at) for at in found if is_output(at)):
        yield from value_findings(narrow, rng, repaired=False, redraw=False)  # It is another function here.
        return
    wrong = here.wrong_names()
    for name in [name for name in wrong if is_output(name)] or wrong:
        if not all(trial.wrong(name).any() for trial in nearby):
            verdict = at_a_kink(here, name, rng) if is_fine_leaf and not is_output(name) else None
            if verdict is None or verdict[0] != "ties":
                continue
            kind, cause = verdict
        elif _repeats(nearby, name):
            kind, cause = diagnose(here, name) if can_differentiate else ("value", "it is wrong")
        else:
            kind, cause = "precision", "it loses far more digits to rounding than autodiff does"
        yield entry(name, kind, f"{cause},{_ONLY}", here.worst(name), here.found, here.expected)


def _trial(narrow: Subject, point: Arrays, dy: Arrays, found: Arrays, expected: Arrays) -> Trial:
    """The comparison of the finite entries, with room for a result that cancels to nearly nothing."""
    finite = {name: np.isfinite(found[name]) & np.isfinite(expected[name]) for name in expected}
    found, expected = ({at: np.where(finite[at], side[at], 0) for at in finite} for side in (found, expected))
    largest_dy, largest = (max(map(size_of, side.values()), default=0) for side in (dy, expected))
    return Trial(
        narrow, point, dy, found, expected, {}, slack=2 * narrow.epsilon * largest_dy + 1e-6 * largest
    )


def _beside_autodiff(
    narrow: Subject, wide: Subject, point: Arrays, dy: Arrays, can_differentiate: bool
) -> Trial:
    """The trial at `point`, in which the layer may round as much as autodiff does, or else by about 1%."""
    trial = _trial(narrow, point, dy, narrow.by_hand(point, dy), wide.by_hand(point, dy))
    if not can_differentiate:
        return replace(trial, noise=dict.fromkeys(trial.expected, max(3e-4, narrow.epsilon)))
    peer = _trial(narrow, point, dy, narrow.by_autodiff(point, dy), wide.by_autodiff(point, dy))
    gaps = {name: abs(peer.found[name] - peer.expected[name]).max(initial=0) for name in peer.expected}
    return replace(trial, noise={name: gaps[name] / (size_of(a) or 1) for name, a in trial.expected.items()})


def _repeats(trials: list[Trial], name: str) -> bool:
    """Whether two trials have nearly the same error."""
    first, second = (trial.found[name] - trial.expected[name] for trial in trials)
    return bool(4 * np.linalg.norm(first - second) < np.linalg.norm(first + second))
