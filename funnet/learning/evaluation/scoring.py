"""Which predictions are right, for each form that a target may take."""

import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import is_float
from funnet.core.types import Tree
from funnet.guards.inputs import require_range
from funnet.guards.targets import counted_steps, holds_labels
from funnet.padding.padded import values_of


def real_hits(y: Tree, target: Tree) -> np.ndarray:
    """Whether each prediction is right, leaving out those on padding."""
    if not isinstance(values_of(y), np.ndarray):
        raise LayerError(f"accuracy needs the output to be one array of scores, not {describe(y)}")
    mask, y, target = counted_steps(y, target), values_of(y), values_of(target)
    return _hits(y, target) if mask is None else _hits(y[np.asarray(mask)], target[np.asarray(mask)])


def _hits(y: np.ndarray, target: np.ndarray) -> np.ndarray:
    y = y.astype(np.float64).reshape(len(y), *(y.shape[1:] or (1,)))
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
