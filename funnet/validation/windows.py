"""The arguments that place a sliding window: size, stride, dilation and padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from funnet.core import LayerError
from funnet.ops.window import Pads, Sizes, Window
from funnet.utils.arguments import whole_number
from funnet.utils.padded import is_padded
from funnet.validation.inputs import floats

Size: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

_AXES = {1: ("batch", "time", "channels"), 2: ("batch", "height", "width", "channels")}


@dataclass(frozen=True)
class Sliding:
    """A window before its input is known. `pads` is `None` for "same", which depends on the input."""

    size: Sizes
    stride: Sizes
    dilation: Sizes
    pads: Pads | None

    def takes(self, x: Any) -> None:
        """Refuse anything but floats with this many axes. Only sequences may be `Padded`."""
        if is_padded(x) and len(self.size) == 1 and self.pads is None and self.stride != (1,):
            raise LayerError(
                "padding='same' with a stride depends on each sequence's length, so it cannot take Padded; "
                "give the padding as numbers, or use 'valid'"
            )
        floats(*_AXES[len(self.size)], padded=len(self.size) == 1)(x)

    def __call__(self, shape: tuple[int, ...]) -> Window:
        """The window on an input of this shape."""
        space = tuple(shape[1:-1])
        pads = self.pads or tuple(map(_same, space, self.size, self.stride, self.dilation))
        placed = Window(space, self.size, self.stride, self.dilation, pads)
        if min(placed.output) < 1:
            raise LayerError(
                f"the window spans {placed.span}, more than the {placed.padded} that an input of shape "
                f"{shape} has with its padding; use a smaller window, a larger input or padding='same'"
            )
        return placed


def sliding(
    name: str,
    rank: int,
    window: Size,
    stride: Size,
    padding: Padding,
    dilation: Size = 1,
    pooled: bool = False,
) -> Sliding:
    """Check a layer's arguments as it is made."""
    size = sizes(window, rank, f"{name}'s window")
    strides = sizes(stride, rank, f"{name}'s stride")
    dilations = sizes(dilation, rank, f"{name}'s dilation")
    fixed = _pads(padding, rank, f"{name}'s padding")
    if pooled and fixed and any(max(pads) >= k for pads, k in zip(fixed, size, strict=True)):
        raise ValueError(
            f"{name}'s padding {fixed} must be smaller than its window {size}, or a window could hold no data"
        )
    return Sliding(size, strides, dilations, fixed)


def _same(n: int, size: int, stride: int, dilation: int) -> tuple[int, int]:
    """Padding that leaves ceil(n / stride) outputs. An odd amount goes on the high side."""
    total = max((n - 1) // stride * stride + (size - 1) * dilation + 1 - n, 0)
    return total // 2, total - total // 2


def _each(value: Any, count: int, what: str, forms: str) -> Sequence[Any]:
    values = value if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{what} must be {forms}, not {value!r}")
    return values


def sizes(value: Size, rank: int, what: str) -> Sizes:
    """One size for each of `rank` axes."""
    forms = "an int or 1 int" if rank == 1 else f"an int or {rank} ints"
    return tuple(whole_number(n, what) for n in _each(value, rank, what, forms))


def _pads(padding: Any, rank: int, what: str) -> Pads | None:
    """The `(low, high)` pair of each axis, or `None` for "same", which depends on the input."""
    forms = f"'valid', 'same', an int, or an int or (low, high) pair for each of {rank} axes"
    if isinstance(padding, str):
        if padding.lower() not in ("valid", "same"):
            raise ValueError(f"{what} must be {forms}, not {padding!r}")
        return ((0, 0),) * rank if padding.lower() == "valid" else None
    if rank == 1 and isinstance(padding, tuple | list) and len(padding) == 2:
        padding = [padding]  # With one axis, a bare pair can only be its (low, high).
    pairs = (_each(axis, 2, what, forms) for axis in _each(padding, rank, what, forms))
    return tuple((whole_number(low, what, 0), whole_number(high, what, 0)) for low, high in pairs)
