"""Which predictions are right, or how far off they are, for each form that a target may take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from funnet.core import LayerError, Tree, describe
from funnet.utils.gradients import is_float
from funnet.utils.padded import values_of
from funnet.validation.inputs import require_range
from funnet.validation.targets import counted_steps, has_each_value, holds_labels, require_ignorable


class Squares(NamedTuple):
    """Sums over rows, for each output, from which the errors' size and the target's variance follow.

    Targets are measured from the first one, `origin`, so that a large offset costs the variance no digits.
    """

    rows: int = 0
    origin: Any = None
    targets: Any = 0.0
    squared_targets: Any = 0.0
    squared_errors: Any = 0.0

    def plus(self, y: np.ndarray, t: np.ndarray) -> "Squares":
        """The sums with these predictions and targets too, which are both `(rows, outputs)`."""
        if not len(t):
            return self
        origin = self.origin if self.rows else t[0]
        if t.shape[1] != len(origin):
            raise LayerError(
                f"one batch has {len(origin)} outputs on its last axis, and another {t.shape[1]}; "
                "if those are steps, add a last axis of size 1"
            )
        return Squares(
            self.rows + len(t),
            origin,
            self.targets + np.sum(t - origin, axis=0),
            self.squared_targets + np.sum((t - origin) ** 2, axis=0),
            self.squared_errors + np.sum((y - t) ** 2, axis=0),
        )

    @property
    def mean_squared_error(self) -> np.ndarray:
        return self.squared_errors / self.rows

    @property
    def variance(self) -> np.ndarray:
        return self.squared_targets / self.rows - (self.targets / self.rows) ** 2


def real_rows(y: Tree, target: Tree) -> tuple[np.ndarray, np.ndarray]:
    """Predictions and their targets as float64 `(rows, outputs)`, leaving out those on padding."""
    if not isinstance(values_of(y), np.ndarray):
        raise LayerError(f"a regression's output must be one array of values, not {describe(y)}")
    y, target = _on_real_steps(y, target)
    if not has_each_value(target, y.shape):
        raise LayerError(
            f"the target is {describe(target)}, but it must have the prediction's shape {y.shape}; "
            "for class labels, use accuracy"
        )
    outputs = y.shape[-1] if y.ndim > 1 else 1
    y, target = (side.astype(np.float64).reshape(-1, outputs) for side in (y, target))
    if not np.isfinite(target).all():
        raise LayerError("a target is NaN or infinite; leave out its example, or mask its step with Padded")
    return y, target


def real_hits(y: Tree, target: Tree, ignore: int | None, threshold: Callable[[], float]) -> np.ndarray:
    """Whether each prediction is right, leaving out those on padding and those whose label is `ignore`.

    A single output means class 1 if it is above `threshold()`.
    """
    if not isinstance(values_of(y), np.ndarray):
        raise LayerError(f"accuracy needs the output to be one array of scores, not {describe(y)}")
    y, target = _on_real_steps(y, target)
    y = y.astype(np.float64).reshape(len(y), *(y.shape[1:] or (1,)))
    if y.shape[-1] == 1:
        y = y - threshold()
    if ignore is not None and y.shape[-1] == 1 and not holds_labels(target, y.shape):
        counted = target.ravel() != ignore  # A single logit's label is 0 or 1, in any of its shapes.
        return _hits(y.reshape(-1, 1)[counted], target.ravel()[counted])
    require_ignorable(target, y.shape, ignore)
    if ignore is not None and holds_labels(target, y.shape):
        return _hits(y[target != ignore], target[target != ignore])
    return _hits(y, target)


def _on_real_steps(y: Tree, target: Tree) -> tuple[np.ndarray, np.ndarray]:
    """The two arrays. If either is padded, each step that is real in both becomes a row."""
    mask, y, target = counted_steps(y, target), values_of(y), values_of(target)
    return (y, target) if mask is None else (y[np.asarray(mask)], target[np.asarray(mask)])


def _hits(y: np.ndarray, target: np.ndarray) -> np.ndarray:
    known = ~np.isnan(y).any(axis=-1)
    labels = holds_labels(target, y.shape)
    if not is_float(target):
        require_range(target, y.shape[-1] if labels else 2)
    if labels:
        return known & (y.argmax(axis=-1) == target)
    t = target.astype(np.float64).reshape(y.shape)
    if not ((t >= 0) & (t <= 1)).all():
        raise LayerError("accuracy needs integer labels or probabilities, but a target is outside 0 to 1")
    if y.shape[-1] == 1:
        return known & ((y > 0) == (t > 0.5))[..., 0]
    tied = (t == t.max(axis=-1, keepdims=True)).sum(axis=-1) > 1
    if (tied & (abs(t.sum(axis=-1) - 1) > 0.01)).any():
        raise LayerError(
            "accuracy needs one class an example, but a target row marks none or several; "
            "for multi-label targets, compare predict(...) > 0 with them, or > 0.5 after a sigmoid"
        )
    return known & (y.argmax(axis=-1) == t.argmax(axis=-1))
