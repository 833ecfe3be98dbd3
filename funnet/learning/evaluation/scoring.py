"""Which predictions are right, for each form that a target may take."""

import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import is_float
from funnet.core.types import Tree
from funnet.layers.shared.masks import mask_of, values_of
from funnet.layers.shared.targets import holds_labels, real_targets, require_range


def real_hits(y: Tree, target: Tree) -> np.ndarray:
    """Whether each prediction is right, leaving out those on padding."""
    masks, y, target = [mask_of(y), mask_of(target)], values_of(y), values_of(target)
    if not isinstance(y, np.ndarray):
        raise LayerError(f"accuracy needs the output to be one array of scores, not {describe(y)}")
    target, mask = real_targets(target, y.shape, masks)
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
