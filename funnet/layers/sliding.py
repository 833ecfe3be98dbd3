"""The arguments that place a sliding window: size, stride, dilation and padding."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from funnet.core.errors import LayerError, whole_number
from funnet.kernels.window import Pads, Sizes, Window

Size: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

IMAGE = ("batch", "height", "width", "channels")


def sliding(
    name: str,
    rank: int,
    window: Size,
    stride: Size,
    padding: Padding,
    dilation: Size = 1,
    pooled: bool = False,
) -> Callable[[tuple[int, ...]], Window]:
    """Check a layer's arguments now, and return the function from its input's shape to its `Window`."""
    size = _sizes(window, rank, f"{name}'s window")
    strides = _sizes(stride, rank, f"{name}'s stride")
    dilations = _sizes(dilation, rank, f"{name}'s dilation")
    fixed = _pads(padding, rank, f"{name}'s padding")
    if pooled and fixed and any(max(pads) >= k for pads, k in zip(fixed, size, strict=True)):
        raise ValueError(
            f"{name}'s padding {fixed} must be smaller than its window {size}, or a window could hold no data"
        )

    def place(shape: tuple[int, ...]) -> Window:
        space = tuple(shape[1:-1])
        pads = fixed or tuple(map(_same, space, size, strides, dilations))
        placed = Window(space, size, strides, dilations, pads)
        if min(placed.output) < 1:
            raise LayerError(
                f"the window spans {placed.span}, more than the {placed.padded} that an input of shape "
                f"{shape} has with its padding; use a smaller window, a larger input or padding='same'"
            )
        return placed

    return place


def _same(n: int, size: int, stride: int, dilation: int) -> tuple[int, int]:
    """Padding that leaves ceil(n / stride) outputs. An odd amount goes on the high side."""
    total = max((n - 1) // stride * stride + (size - 1) * dilation + 1 - n, 0)
    return total // 2, total - total // 2


def _each(value: Any, count: int, what: str, forms: str) -> Sequence[Any]:
    values = value if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{what} must be {forms}, not {value!r}")
    return values


def _sizes(value: Size, rank: int, what: str) -> Sizes:
    return tuple(whole_number(n, what) for n in _each(value, rank, what, f"an int or {rank} ints"))


def _pads(padding: Padding, rank: int, what: str) -> Pads | None:
    """The `(low, high)` pair of each axis, or `None` for "same", which depends on the input."""
    forms = f"'valid', 'same', an int, or an int or (low, high) pair for each of {rank} axes"
    if isinstance(padding, str):
        if padding.lower() not in ("valid", "same"):
            raise ValueError(f"{what} must be {forms}, not {padding!r}")
        return ((0, 0),) * rank if padding.lower() == "valid" else None
    pairs = (_each(axis, 2, what, forms) for axis in _each(padding, rank, what, forms))
    return tuple((whole_number(low, what, 0), whole_number(high, what, 0)) for low, high in pairs)
