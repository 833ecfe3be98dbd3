"""Mistakes that show in how a gradient answers to other values of `dy` and of the arguments."""

import itertools
from collections.abc import Iterator

import numpy as np

from funnet.gradcheck.engine.arrays import best_factor, relative_error, size_of, spoken
from funnet.gradcheck.tutor.evidence import Cause, Evidence


def misused_dy(case: Evidence) -> Iterator[Cause]:
    """A gradient is linear in `dy`."""
    found, without = case.found, case.by_hand(0 * case.dy)
    if case.same(without, found):
        yield "ignored", "it does not depend on dy"
    if case.same(found - without, case.expected):
        yield "offset", "it has an extra term that does not depend on dy, as a penalty would be"
    other = np.random.default_rng(1).normal(size=case.dy.shape) * size_of(case.dy)
    mixed, linear = case.by_hand(case.dy - 2 * other), found - 2 * case.by_hand(other)
    if case.differ(mixed, linear, case.subject.tolerance):  # This needs no oracle.
        if np.linalg.norm(mixed - linear - 2 * without) < case.subject.tolerance * np.linalg.norm(mixed):
            yield "offset", "a part of it is not multiplied by dy; look for missing brackets, or a + for a *"
        yield "nonlinear", "it is not linear in dy; look for dy clipped, made integer, or used for x or y"


def rearranged(case: Evidence) -> Iterator[Cause]:
    """The right formula, with its result, its `dy` or an argument in another order, or with another array."""
    for kind, how, moved in _rearrangements(case.expected):
        if case.same(case.found, moved):
            yield kind, f"it is {how}"
    if case.tolerance < 1e-3 and case.same(np.sort(case.found, None), np.sort(case.expected, None)):
        yield "order", "it has the right values in the wrong places"
    for name, x in case.point.items():
        if x.shape == case.x.shape and case.same(case.found, case.true(case.dy, name=name)):
            yield "order", f"it is the right value of {name}"
        if x.shape == case.y.shape and case.same(case.found, case.true(case.dy, {name: case.y})):
            yield "output", f"the formula is right for {spoken(name)}, but it is given y; look at the cache"
        for kind, how, moved in () if name == case.name or case.subject.has_parts else _rearrangements(x):
            if kind == "transposed" and case.same(case.found, case.true(case.dy, {name: moved})):
                yield kind, f"it uses {spoken(name)} {how}"
    for kind, how, moved in _rearrangements(case.dy):
        if case.same(case.found, case.true(moved)):
            yield kind, f"it uses dy {how}"


def one_contribution(case: Evidence) -> Iterator[Cause]:
    """A gradient that is a sum over examples or steps, of which only the first or the last counts."""
    advice = "add those of all examples or steps, with += in a loop, where = keeps only the last"
    for axis, end in itertools.product(range(case.dy.ndim), (0, -1)):
        lead, index = case.dy.shape[: axis + 1], f"[{':, ' * axis}{end}]"
        dy = case.dy * (np.indices(case.dy.shape)[axis] == end % lead[-1])
        if case.x.shape[: axis + 1] == lead or not case.same(case.by_hand(dy), case.true(dy)):
            continue
        if case.same(case.found, case.true(dy)):
            yield "sum", f"a sum is missing: only dy{index} counts; {advice}"
        for name, x in case.point.items():  # In a recurrence, every dy reaches the first step.
            others = x * (np.indices(x.shape)[axis] != end % lead[-1]) if x.shape[: axis + 1] == lead else x
            if not case.by_hand(case.dy, {name: others}).any():
                yield "sum", f"only one contribution is kept, that of {spoken(name)}{index}; {advice}"


def wrong_dependence(case: Evidence) -> Iterator[Cause]:
    """An argument that does not matter, or that counts to the wrong power, as after a mix-up of names."""
    for name, other in case.subject.varied(case.point, 0.7, np.random.default_rng(2)).items():
        own, is_unchanged = spoken(name), np.array_equal(case.by_hand(case.dy, {name: other}), case.found)
        if is_unchanged and case.differ(case.true(case.dy, {name: other}), case.expected):
            advice = "look for a missing factor, a wrong name, or a global that is read in place of the cache"
            yield "dependence", f"it does not change with {own}, although the true gradient does; {advice}"
        found, true = (way(case.dy, {name: case.point[name] / 2}) for way in (case.by_hand, case.true))
        factor = 2 ** np.round(np.log2(best_factor(true, case.expected)))
        is_a_power = (relative_error(true, factor * case.expected) or 0) < min(case.tolerance + 1e-3, 0.02)
        if is_a_power and case.differ(found, factor * case.found, max(case.tolerance, 0.01)):
            text = f"halving {own} multiplies the true gradient by {factor:g}, but not this one"
            yield "dependence", f"{text}; look for a wrong power of {own}, or a wrong name"


def along_an_axis(case: Evidence) -> Iterator[Cause]:
    """A ratio or a difference that stays the same along an axis points to a value that is shared there."""
    found, true = case.found, case.expected
    for axis in [axis for axis, size in enumerate(found.shape) if 2 < size < found.size]:
        if case.is_scaled(found, true, axis):
            yield "scale", f"it is off by a factor that stays the same along axis {axis}, as a norm would"
        if case.same(found - (found - true).mean(axis, keepdims=True), true):
            yield "term", f"it is off by a term that stays the same along axis {axis}, as a mean would"
        if case.is_scaled(found - true, case.x - case.x.mean(axis, keepdims=True), axis):
            text = f"it is off by a multiple of {case.own} minus its mean along axis {axis}"
            yield "term", f"{text}; look at the path through the variance"
        own, right = (size_of(a.sum(axis)) / size_of(a) for a in (found, true))
        if right < case.tolerance < own / 10:
            yield "term", f"the true gradient adds up to zero along axis {axis}, and this one does not"


def _rearrangements(array: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """The mistakes that keep an array's shape, each with its kind and its words."""
    long = [axis for axis, size in enumerate(array.shape) if size > 1]
    for first, second in itertools.combinations(long, 2):
        if array.shape[first] == array.shape[second]:
            yield "transposed", f"transposed, in axes {first} and {second}", array.swapaxes(first, second)
    for moved in [array.T.reshape(array.shape), array.reshape(array.shape[::-1]).T] * (array.ndim == 2):
        yield "transposed", "transposed and then reshaped", moved
    for group in [(axis,) for axis in long] + [(axis, axis + 1) for axis in long if axis + 1 in long]:
        along = f"along axis {' and axis '.join(map(str, group))}"
        yield "transposed", f"mirrored {along}", np.flip(array, group)
        for by in 1, -1:  # What leaves at one end is lost, or comes back at the other.
            cut = np.roll(np.pad(array, 1), by, group)[(slice(1, -1),) * array.ndim]
            yield from (("shift", f"shifted by one {along}", a) for a in (cut, np.roll(array, by, group)))
