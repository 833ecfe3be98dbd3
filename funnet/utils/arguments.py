"""Checks of the numbers, flags and weights that users give, made where they are given."""

import math
import numbers
import operator
from typing import Any

import jax

from funnet.utils.trees import Weights


def real_number(value: Any, what: str, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a finite float, or say why it cannot be `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{what} must be a finite number, not {value!r}")
    if not least <= float(value) <= most:
        bounds = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{what} must be {bounds}, not {value!r}")
    return float(value)


def positive_number(value: Any, what: str) -> float:
    """Return `value` as a finite float above zero, or say why it cannot be `what`."""
    if real_number(value, what) <= 0:
        raise ValueError(f"{what} must be more than 0, not {value!r}")
    return float(value)


def require_flag(value: Any, what: str) -> None:
    """Refuse anything but a bool. The usual mistake is one size too many, as other libraries take."""
    if not isinstance(value, bool):
        hint = "; the input's width is inferred" if isinstance(value, int) else ""
        raise ValueError(f"{what} must be True or False, not {value!r}{hint}")


def whole_number(value: Any, what: str, least: int = 1) -> int:
    """Return `value` as an int, or say why it cannot be `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return operator.index(value)


def require_arrays(weights: Weights) -> None:
    """Refuse weights that are not a pytree of numbers. The usual mistake is a run for its `.weights`."""
    for leaf in jax.tree.leaves(weights):
        if not (hasattr(leaf, "shape") or isinstance(leaf, numbers.Number)):
            hint = "; pass its .weights" if hasattr(leaf, "weights") else ""
            raise TypeError(f"weights must be arrays, as from net.init, not a {type(leaf).__name__}{hint}")
