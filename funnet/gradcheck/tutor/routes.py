"""Mistakes in where the gradient goes: which entry of `dy` reaches which entry of the gradient.

A `dy` with a single 1 gives one row of the Jacobian. The layer's rows are compared with the true ones.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from funnet.gradcheck.tutor.evidence import Cause, Evidence, position, same

MOST_ROWS = 512
_MOST_ENTRIES = 2**22


class _Jacobians:
    """The two Jacobians, with a row for each output entry. Of a large output, the first and last count.

    Attributes:
        outputs: Each row's index in `y`, as one column vector for each axis.
        inputs: Each column's index in `x`, as one row vector for each axis.
    """

    def __init__(self, case: Evidence) -> None:
        self.x_shape, self.y_shape, size = case.x.shape, case.y.shape or (1,), case.y.size
        half = max(min(MOST_ROWS, _MOST_ENTRIES // case.x.size) // 2, 1)
        rows = np.arange(size) if size <= 2 * half else np.r_[:half, size - half : size]
        self.is_whole = len(rows) == size
        found, true = [], []
        for row in rows:
            dy = (np.arange(size) == row).reshape(case.y.shape).astype(float)
            found.append(case.by_hand(dy).ravel())
            true.append(case.true(dy).ravel())
        self.found, self.true = np.array(found), np.array(true)
        self.sends, self.should_send = (abs(a) > 1e-8 * abs(a).max() for a in (self.found, self.true))
        self.outputs = [index[:, None] for index in np.unravel_index(rows, self.y_shape)]
        self.inputs = [index[None] for index in np.unravel_index(np.arange(case.x.size), self.x_shape)]
        self.diagonal = rows[:, None] == np.arange(case.x.size)[None]

    def has_only(self, kept: np.ndarray) -> bool:
        """Whether the layer's Jacobian is the true one where `kept`, and lacks all the rest."""
        return bool((self.should_send & ~kept).any()) and same(self.found, self.true * kept)

    def shares(self, axis: int) -> bool:
        """Whether input and output both have this axis, with the same length."""
        return (
            axis < min(len(self.x_shape), len(self.y_shape)) and self.x_shape[axis] == self.y_shape[axis] > 1
        )


def shifted(case: Evidence) -> Iterator[Cause]:
    """An index that is off by one. What happens at the edge does not count."""
    advice = "look for an index, a slice or a padding that is off by one"
    for axes, by in _shifts(case.x.shape):
        ahead, behind = _cut(case.x.ndim, axes, by), _cut(case.x.ndim, axes, -by)
        if np.count_nonzero(case.found[ahead]) > 2 and same(case.found[ahead], case.expected[behind]):
            yield "shift", f"it is shifted by one {_along(axes, by)}; {advice}"
    for axes, by in _shifts(case.y.shape):
        dy = np.zeros_like(case.dy)
        dy[_cut(dy.ndim, axes, by)] = case.dy[_cut(dy.ndim, axes, -by)]
        if any(same(case.found, case.true(each)) for each in (dy, np.roll(case.dy, by, axes))):
            yield "shift", f"it uses dy shifted by one {_along(axes, by)}; {advice}"


def misrouted(case: Evidence) -> Iterator[Cause]:
    """For a backward that is linear in `dy`."""
    if not case.x.ndim:
        return
    rows = _Jacobians(case)
    if case.name in case.inputs:
        for explain in _whole_window, _not_through_time, _cross_terms, _wrong_axis:
            yield from explain(rows)
    yield from _left_out(rows)


def _whole_window(rows: _Jacobians) -> Iterator[Cause]:
    """A maximum sends each `dy` to one input."""
    counts = rows.sends.sum(1, keepdims=True)
    selects = (rows.should_send.sum(1) == 1).all() and same(rows.true, rows.should_send.astype(float))
    if not (selects and (counts > 1).all() and rows.sends[rows.should_send].all()):
        return
    advice = "only the input that was chosen, such as the largest, affects the output, so it alone gets dy"
    if same(rows.found, rows.sends.astype(float)):
        yield "window", f"it sends dy to every input in the window; {advice}"
    if same(rows.found, rows.sends / counts):
        yield "window", f"it shares dy evenly over the window, as an average pool does; {advice}"


def _not_through_time(rows: _Jacobians) -> Iterator[Cause]:
    """In a recurrence, an output depends on its own step and on earlier ones, or else on later ones."""
    advice = "carry the gradient of the state from each step to the one before, and add it to that step's dy"
    for axis in range(min(2, len(rows.x_shape))):
        step, steps = rows.inputs[axis], rows.x_shape[axis]
        if rows.shares(axis) and len(rows.x_shape) == len(rows.y_shape) <= 3:
            lags = (rows.outputs[axis] - step)[rows.should_send]
            is_one_way = lags.size and (lags.min() >= 0 or lags.max() <= 0)
            reaches_far = is_one_way and abs(lags).max() >= min(2, steps - 1)
            if reaches_far and rows.has_only(rows.outputs[axis] == step):
                yield "time", f"nothing goes back through time: each step gets only its own dy; {advice}"
        elif (
            axis == 1
            and (len(rows.x_shape), len(rows.y_shape)) == (3, 2)
            and rows.has_only(step == steps - 1)
        ):
            yield (
                "time",
                "nothing goes back through time: only the last step gets a gradient, although the output "
                "depends on earlier steps too; carry the gradient from each step to the one before",
            )


def _cross_terms(rows: _Jacobians) -> Iterator[Cause]:
    """The cross terms are the Jacobian's entries off its diagonal."""
    across = ~rows.diagonal
    if rows.x_shape != rows.y_shape or not (rows.should_send & across).any():
        return
    why = "each input also affects other outputs than its own, so its gradient needs a sum over their dy"
    if rows.has_only(rows.diagonal):
        yield "diagonal", f"it has only the Jacobian's diagonal, and leaves out the cross terms; {why}"
    if not (rows.sends & across).any():
        yield "diagonal", f"it treats the layer as elementwise, and leaves out the cross terms; {why}"
    if same(rows.found * across, -rows.true * across):
        yield (
            "cross",
            "the cross terms, by which an input affects other outputs than its own, have the wrong sign; "
            "look at the sign in front of the sum",
        )


def _wrong_axis(rows: _Jacobians) -> Iterator[Cause]:
    """The backward mixes entries along an axis that the forward keeps apart."""
    axes = range(len(rows.x_shape)) if rows.x_shape == rows.y_shape else [0]
    moves = {axis: rows.outputs[axis] != rows.inputs[axis] for axis in axes if rows.shares(axis)}
    mixed = [axis for axis, differs in moves.items() if (rows.should_send & differs).any()]
    for axis, differs in moves.items():
        if axis in mixed or not (rows.sends & differs).any():
            continue
        if axis == 0 and len(rows.x_shape) > 1:
            yield (
                "axis",
                "the examples of the batch leak into each other: one example's dy changes another's "
                "gradient; look for a sum over the wrong axis, or one without keepdims=True",
            )
        elif mixed:
            yield (
                "axis",
                f"it mixes entries along axis {axis}, which the forward keeps apart; look for a sum over "
                f"axis {axis} where one over axis {mixed[0]} belongs",
            )


def _left_out(rows: _Jacobians) -> Iterator[Cause]:
    """Every contribution that the layer has is right, but it lacks some."""
    if not rows.has_only(rows.sends):
        return
    # A place is an output's index without its last axis, since all the features there go back together.
    places = np.hstack(rows.outputs[:-1] or rows.outputs)
    groups = [(places == place).all(1) for place in np.unique(places, axis=0)]
    kept, needed = (
        sum(a[group].any(0).astype(int) for group in groups) for a in (rows.sends, rows.should_send)
    )
    if np.max(kept) == 1 and np.any((kept == 1) & (needed > 1)):
        yield (
            "overwritten",
            "where several outputs use the same entry, as overlapping windows or repeated indices do, it "
            "keeps the gradient of only one; add them all, with += in a loop, .at[...].add or np.add.at",
        )
    silent, live = ~rows.sends.any(1), rows.should_send.any(1)
    if rows.is_whole and rows.has_only(~silent[:, None]):
        ignored = (silent & live).reshape(rows.y_shape)
        if where := position("dy", ignored, live.reshape(rows.y_shape)):
            yield "path", f"a part of dy is never sent back ({where}); look at where a loop starts and stops"


def _shifts(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """One axis, or two neighbours as in an image, and a direction."""
    long = [axis for axis, size in enumerate(shape) if size > 2]
    choices = [(axis,) for axis in long] + [(axis, axis + 1) for axis in long if axis + 1 in long]
    return itertools.product(choices, (1, -1))


def _cut(rank: int, axes: tuple[int, ...], by: int) -> tuple[slice, ...]:
    """The entries that a shift by `by` can fill."""
    return tuple(
        slice(None) if a not in axes else slice(1, None) if by > 0 else slice(-1) for a in range(rank)
    )


def _along(axes: tuple[int, ...], by: int) -> str:
    names = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes[0]} and {axes[1]}"
    return f"toward the {'end' if by > 0 else 'start'} of {names}"
