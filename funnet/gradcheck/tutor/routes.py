"""Mistakes in a backward that is linear in `dy`, read from its Jacobian beside the true one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from funnet.gradcheck.engine.arrays import best_factor
from funnet.gradcheck.tutor.behaviour import along_an_axis
from funnet.gradcheck.tutor.evidence import Cause, Evidence

_WINDOW = "it sends dy to inputs that were not chosen; only the one that was, such as the largest, gets it"
_DIAGONAL = "it leaves out the cross terms, by which an input also affects other outputs than its own"
_OVERWRITTEN = "where several outputs use one entry, it keeps the gradient of only one; add them, with +="


def misrouted(case: Evidence) -> Iterator[Cause]:
    """A pattern in the entries that `dy` reaches and should not, or fails to reach."""
    rows, found, true = case.jacobians
    sends, should = found != 0, true != 0
    selects = (should.sum(1) == 1).all() and case.same(true, should * 1.0)
    if selects and (sends >= should).all() and (sends > should).any():
        yield "window", _WINDOW
    for axis in range(case.x.ndim if case.x.ndim == case.y.ndim else 1):
        lags = _lags(case, axis)
        if case.x.shape[axis] == case.y.shape[axis] and lags[sends].any() != lags[should].any():
            if lags[sends].any():
                advice = "look for a sum over the wrong axis, or one without keepdims=True"
                yield "axis", f"entries leak into each other along axis {axis}; {advice}"
            if lags[should].min() * lags[should].max() == 0:  # It looks one way only, as a recurrence does.
                yield "time", f"nothing goes back along axis {axis}: each step gets only its own dy"
    across = _across(case)
    if (should & across).any() and not (sends & across).any():
        yield "diagonal", _DIAGONAL
    places = rows // (case.y.shape[-1] if case.y.ndim > 1 else 1)  # Features at one place go back together.
    kept, needed = (np.sum([a[places == at].any(0) for at in np.unique(places)], 0) for a in (sends, should))
    if case.same(found, true * sends) and np.array_equal(kept, np.sign(needed)) and needed.max() > 1:
        yield "overwritten", _OVERWRITTEN


def misweighted(case: Evidence) -> Iterator[Cause]:
    """Where the two Jacobians differ. The last of these is true of any such mistake."""
    rows, found, true = case.jacobians
    across, gaps = _across(case), abs(found - true)

    def worst(among: Any) -> tuple[Any, ...]:
        row, column = np.unravel_index(np.argmax(gaps * among), gaps.shape)
        y, x = _index(rows[row], case.y.shape), _index(column, case.x.shape)
        return f"dy{y}", f"{case.own}{x}", found[row, column], true[row, column], case.x.item(column)

    dy, x, used, right, _ = worst(1)
    derivative = f"the derivative of {dy[1:]} with respect to {x}"
    numbers = f"it multiplies {dy} by {used:.5g}, but {derivative} is {right:.5g}"
    cross = "the cross terms, by which an input affects other outputs,"
    factor = best_factor(found * across, true * across)
    if case.same(found * across, -true * across):
        yield "cross", f"{cross} have the wrong sign"
    if abs(factor - 1) > 0.1 and case.same(factor * true * across, found * across):
        advice = "look at the sum or mean that makes them"
        yield "cross", f"{cross} are {factor:.4g} times the right ones; {advice}"
    if case.x.shape == case.y.shape and not (abs(found) + abs(true))[across].any():
        has_both = found[true == 0].any() and true[found == 0].any()
        if has_both and case.same(found * (true != 0), true * (found != 0)):
            yield "mask", "it masks other entries than the forward pass did; keep that mask in the cache"
    for how, absent in ("sends", true == 0), ("never sends", found == 0):
        if (among := absent & (gaps > 5 * case.tolerance * abs(true).max())).any():
            dy, x, _, right, _ = worst(among)
            yield "route", f"it {how} {dy} to {x}, although the derivative there is about {right:.3g}"
    yield from along_an_axis(case)
    for axis, (what, step) in enumerate([("entry", "last"), ("entry of dy", "first")]):
        if case.is_scaled(found, true, axis):
            yield "scale", f"each {what} has one wrong factor, so look at the {step} multiplication"
    if (true * across).any() and case.same(found * across, true * across):
        yield "diagonal", f"the cross terms are right, but the term with an entry's own dy is not: {numbers}"
    if (true * across).any() and case.same(found * ~across, true * ~across):
        yield "cross", f"the term with an entry's own dy is right, but the cross terms are not: {numbers}"
    if (np.count_nonzero(abs(found) + abs(true), 0) <= 1).all():
        yield "slope", f"the derivative's formula is wrong: where {case.own} is {worst(1)[4]:.5g}, {numbers}"
    yield "value", f"it is linear in dy, as it should be, but a derivative is wrong: {numbers}"


def through_time(case: Evidence) -> Iterator[Cause]:
    """Mistakes in a recurrence: along an axis, each output depends on its own step and on many before it."""
    _, found, true = case.jacobians
    for axis in range(case.x.ndim if case.x.ndim == case.y.ndim else 0):
        lags = _lags(case, axis)
        reach, own = lags[true != 0], lags == 0
        if case.x.shape[axis] != case.y.shape[axis] or reach.min() != 0 or reach.max() < 2:
            continue
        if found[lags < 0].any() and not found[lags > 0].any():
            yield "time", f"it sends dy to later steps along axis {axis}; go from the last step to the first"
        if case.same(found, true * (lags < 2)):
            advice = "what a step sends back must include what it got from later steps"
            yield "time", f"dy goes back only one step along axis {axis}; {advice}"
        if case.same(found * own, true * own):
            advice = "look at what one step sends to the step before"
            yield "time", f"each step's own dy is right, but not what goes back along axis {axis}; {advice}"
        if case.is_scaled(found * own, true * own, 1):
            advice = "look at the derivative of the step's activation"
            yield "time", f"within each step along axis {axis}, dy is multiplied by a wrong factor; {advice}"


def _lags(case: Evidence, axis: int) -> np.ndarray:
    """For each entry of the Jacobian, how far its output lies after its input along this axis."""
    outputs = np.unravel_index(case.jacobians[0], case.y.shape)[axis]
    return outputs[:, None] - np.indices(case.x.shape)[axis].ravel()


def _index(at: Any, shape: tuple[int, ...]) -> str:
    return str([*map(int, np.unravel_index(at, shape))] or "")


def _across(case: Evidence) -> np.ndarray:
    """The entries off the diagonal, if the Jacobian has one."""
    return (case.jacobians[0][:, None] != np.arange(case.x.size)[None]) & (case.x.shape == case.y.shape)
