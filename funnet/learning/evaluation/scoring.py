"""Which predictions are right, for each form that a target may take."""

import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import is_float
from funnet.core.types import Tree
from funnet.guards.inputs import require_range
from funnet.guards.targets import counted_steps, holds_labels, require_ignorable
from funnet.padding.padded import values_of


def real_hits(y: Tree, target: Tree, ignore: int | None = None) -> np.ndarray:
    """Whether each prediction is right, leaving out those on padding and those whose label is `ignore`."""
    if not isinstance(values_of(y), np.ndarray):
        raise LayerError(f"accuracy needs the output to be one array of scores, not {describe(y)}")
    y, target = _on_real_steps(y, target)
    y = y.astype(np.float64).reshape(len(y), *(y.shape[1:] or (1,)))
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
            "for multi-label targets, compare predict(...) > 0 with them"
        )
    return known & (y.argmax(axis=-1) == t.argmax(axis=-1))
