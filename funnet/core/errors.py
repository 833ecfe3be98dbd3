"""The error that a layer raises, and the wording that errors share."""

import math
import numbers
import operator
import textwrap
from typing import Any

import jax

from funnet.core.types import Tree


class LayerError(ValueError):
    """A layer was given an input or weights that it cannot use.

    `path` and `name` say which layer. They are `None` when the layer was called on its own.
    """

    def __init__(self, reason: str, path: str | None = None, name: str | None = None) -> None:
        where = f"layer {path} ({name}): " if path else f"{name}: " if name else ""
        super().__init__(where + reason)
        self.reason, self.path, self.name = reason, path, name


class _Verbatim(str):
    def __repr__(self) -> str:
        return self


def shapes(tree: Tree) -> str:
    """Show a pytree with each array as its dtype and shape: `{'bias': float32(10,)}`."""

    def show(leaf: Any) -> Any:
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        return _Verbatim(f"{leaf.dtype}{tuple(leaf.shape)}") if is_array else leaf

    return repr(jax.tree.map(show, tree))


def describe(tree: Tree) -> str:
    """`shapes`, cut to fit in an error message."""
    return textwrap.shorten(shapes(tree), 160, placeholder=" ...")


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
        hint = "; the input's width is inferred" * isinstance(value, int)
        raise ValueError(f"{what} must be True or False, not {value!r}{hint}")


def whole_number(value: Any, what: str, least: int = 1) -> int:
    """Return `value` as an int, or say why it cannot be `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return operator.index(value)
