"""The geometry of a window that slides over the middle axes of `(batch, *space, channels)`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Sizes = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]

_MOST_SLICES = 49


@dataclass(frozen=True)
class Window:
    """A window over an input of known size. Every field has one entry for each spatial axis."""

    space: Sizes
    size: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Pads

    @property
    def span(self) -> Sizes:
        """How much of the input one window covers, from its first tap to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def padded(self) -> Sizes:
        """The size of the input with its padding."""
        return tuple(low + n + high for n, (low, high) in zip(self.space, self.padding, strict=True))

    @property
    def output(self) -> Sizes:
        """How many places the window stops at."""
        return tuple((n - k) // s + 1 for n, k, s in zip(self.padded, self.span, self.stride, strict=True))

    @property
    def reach(self) -> Sizes:
        """How much of the padded input one tap covers, from the first stop to the last."""
        return tuple((n - 1) * s + 1 for n, s in zip(self.output, self.stride, strict=True))

    @property
    def area(self) -> int:
        """The number of taps."""
        return math.prod(self.size)

    @property
    def has_few_taps(self) -> bool:
        """Whether a slice for each tap is worth compiling. Past 7×7 it takes seconds, and gains nothing."""
        return self.area <= _MOST_SLICES

    @property
    def offsets(self) -> list[Sizes]:
        """Where each tap lies in the window, in row-major order."""
        return list(
            itertools.product(*(range(0, k, d) for k, d in zip(self.span, self.dilation, strict=True)))
        )

    @property
    def kernel_settings(self) -> dict[str, Any]:
        """The fields as a native kernel reads them. It sees a sequence as an image of width 1."""
        sizes = {name: (*getattr(self, name), 1)[:2] for name in ("space", "size", "stride", "dilation")}
        return sizes | {"padding": (*self.padding, (0, 0))[:2]}

    def pad(self, x: jax.Array, value: float) -> jax.Array:
        """Surround `x` with the window's padding."""
        return pad_space(x, [(low, high, 0) for low, high in self.padding], value)

    def taps(self, padded: jax.Array) -> list[jax.Array]:
        """For each tap, the element that it sees at every stop: arrays shaped like the output."""
        batch, *_, channels = padded.shape
        return [
            lax.slice(
                padded,
                (0, *offset, 0),
                (batch, *(o + r for o, r in zip(offset, self.reach, strict=True)), channels),
                (1, *self.stride, 1),
            )
            for offset in self.offsets
        ]


def pad_space(x: jax.Array, widths: list[tuple[int, int, int]], value: float = 0) -> jax.Array:
    """`lax.pad` on the spatial axes, by `(low, high, between)`. A negative width crops."""
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
