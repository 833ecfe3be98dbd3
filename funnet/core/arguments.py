"""Checks of the numbers and flags that users give, made where they are given."""

import math
import numbers
import operator
from typing import Any


def real_number(value: Any, what: str, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a finite float, or say why it cannot be `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{what} must be a finite number, not {value!r}")
    if not least <= float(value) <= most:
        bounds = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{what} must be {bounds}, not {value!r}")
    return float(value)


def require_flag(value: Any, what: str) -> None:
    """Refuse anything but a bool. The usual slip is one size too many, as other libraries take."""
    if not isinstance(value, bool):
        hint = "; the input's width is inferred" if isinstance(value, int) else ""
        raise ValueError(f"{what} must be True or False, not {value!r}{hint}")


def whole_number(value: Any, what: str, least: int = 1) -> int:
    """Return `value` as an int, or say why it cannot be `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return operator.index(value)
