"""Upsampling: every step or pixel becomes a block of them. An image is enlarged one axis at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Layer, Mode, Weights, builtin, formula, no_weights
from funnet.utils.padded import Mask, masked, where_real
from funnet.validation.guarded import guarded
from funnet.validation.padding import stretched
from funnet.validation.windows import Size, sizes, sliding


@builtin
@formula(
    "y[p] = sum(share * x[q])  # Over the nearest inputs q. A copy has one share, of 1.",
    "dx[q] += share * dy[p]",
)
def upsample1d(factor: Size, method: str = "nearest") -> Layer:
    """Make sequences of shape `(batch, time, channels)` `factor` times as long.

    It works like `upsample2d`, but the `method` is `"nearest"` or `"linear"`.
    """
    return _upsampling("upsample1d", 1, factor, method, "linear")


@builtin
@formula(
    "y[p] = sum(share * x[q])  # Over the nearest inputs q. A copy has one share, of 1.",
    "dx[q] += share * dy[p]",
)
def upsample2d(factor: Size, method: str = "nearest") -> Layer:
    """Enlarge images of shape `(batch, height, width, channels)`, by copying or interpolating pixels.

    `"nearest"` copies each pixel, so a pixel's gradient is the sum of `dy` over its copies.

    `"bilinear"` interpolates as PyTorch does with `align_corners=False`. Along each axis, a new pixel that
    lies a fraction d of the way from `x[i]` to its neighbour is `(1 − d) × x[i] + d × neighbour`. Its `dy`
    goes back to those two pixels in the same shares. At an edge, a pixel is its own neighbour.

    Args:
        factor: The integer that multiplies the height and the width, or one integer for each.
        method: `"nearest"` or `"bilinear"`.
    """
    return _upsampling("upsample2d", 2, factor, method, "bilinear")


def _upsampling(name: str, rank: int, factor: Size, method: str, linear: str) -> Layer:
    factors = sizes(factor, rank, f"{name}'s factor")
    if method not in ("nearest", linear):
        raise ValueError(f"{name}'s method must be 'nearest' or {linear!r}, not {method!r}")

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Mask]:
        for axis, times in enumerate(factors, start=1):
            if method == "nearest":
                x = jnp.repeat(x, times, axis)
            else:
                x = _interpolated(x.swapaxes(1, axis), times, mask).swapaxes(1, axis)
        return x, mask

    def backward(weights: Weights, mask: Mask, dy: jax.Array) -> tuple[jax.Array, Weights]:
        for axis, times in enumerate(factors, start=1):
            along = dy.swapaxes(1, axis)
            blocks = along.reshape(along.shape[0], along.shape[1] // times, times, *along.shape[2:])
            dy = (blocks.sum(axis=2) if method == "nearest" else _shared_out(blocks, mask)).swapaxes(1, axis)
        return dy, ()

    bare, takes = Layer(no_weights, forward, backward, name=name), sliding(name, rank, 1, 1, 0).takes
    return guarded(bare, takes=takes, padding=stretched(factors[0]), precision="wide", independent="examples")


def _interpolated(x: jax.Array, times: int, mask: Mask) -> jax.Array:
    """`x`, with `times` steps for each of its own."""
    before = jnp.concatenate([x[:, :1], x[:, :-1]], axis=1)
    after = where_real(_has_next(x, mask), jnp.roll(x, -1, axis=1), x)
    steps = [(1 - abs(d)) * x + abs(d) * (before if d < 0 else after) for d in _offsets(times)]
    return jnp.stack(steps, axis=2).reshape(x.shape[0], x.shape[1] * times, *x.shape[2:])


def _shared_out(blocks: jax.Array, mask: Mask) -> jax.Array:
    """The gradient of `_interpolated`. `blocks[:, i]` has the `dy` of the steps that were made of step i."""
    dx = dbefore = dafter = jnp.zeros_like(blocks[:, :, 0])
    for d, dy in zip(_offsets(blocks.shape[2]), jnp.unstack(blocks, axis=2), strict=True):
        dx += (1 - abs(d)) * dy
        if d < 0:
            dbefore += abs(d) * dy
        else:
            dafter += d * dy
    has_next = _has_next(dx, mask)
    dx += jnp.roll(masked(dafter, has_next), 1, axis=1) + masked(dafter, ~has_next)
    return dx.at[:, :-1].add(dbefore[:, 1:]).at[:, :1].add(dbefore[:, :1])


def _offsets(times: int) -> list[float]:
    """How far the centre of each new step lies from that of the old one, in old steps."""
    return ((np.arange(times) + 0.5) / times - 0.5).tolist()


def _has_next(x: jax.Array, mask: Mask) -> jax.Array:
    """Which steps are followed by a real one."""
    length = x.shape[1] if mask is None else mask.sum(axis=1, keepdims=True)
    return jnp.arange(x.shape[1])[None] + 1 < length
