"""Max pooling that records which tap won, sums over windows, and their gradients, for any number of axes.

On the CPU, where `reduce_window` and `scatter` are slow, the work is elementwise selections among
strided slices. A GPU uses those two operations for sums and gradients, and so does a window with so many
taps that a slice for each would take long to compile. No path finds winners with `reduce_window`, which
GPUs do not reliably run on several operands. The first of equal maxima wins, and NaN beats any number.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from funnet.ops.backend import choose
from funnet.ops.native import as_images, kernel
from funnet.ops.window import Window, pad_space
from funnet.utils.gradients import is_float, wide


def window_max(x: jax.Array, window: Window) -> jax.Array:
    """The largest element of each window: the plain definition."""
    return _reduce_window(x, np.array(-np.inf, x.dtype), lax.max, window)


def _max_gains(*arrays: jax.Array, window: Window) -> bool:
    """XLA is as fast on a window of 2 × 2, and the kernel's winners are one byte each."""
    return 4 < window.area <= 127


def _sum_gains(x: jax.Array, *, window: Window) -> bool:
    """XLA is faster on any window that it takes as a sum of slices, since it divides in the same pass."""
    return is_float(x) and not window.has_few_taps


@kernel("max_pool", as_images, _max_gains)
@partial(jax.jit, static_argnames="window")
def max_and_winner(x: jax.Array, *, window: Window) -> tuple[jax.Array, jax.Array]:
    """The largest element of each window, and the number of the tap that saw it."""
    return _max_by_slices(x, window) if window.has_few_taps else _max_by_axes(x, window)


@kernel("max_pool_gradient", as_images, _max_gains)
@partial(jax.jit, static_argnames="window")
def route_to_winner(winner: jax.Array, dy: jax.Array, *, window: Window) -> jax.Array:
    """Send each element of `dy` to the input that won its window. An input may win several."""
    if all(k <= s for k, s in zip(window.size, window.stride, strict=True)):
        dx = _route_by_tiles(winner, dy, window)
    else:
        shares = dy.astype(wide(dy.dtype))
        dx = _by_backend(window, _route_by_shifts, _route_by_scatter, winner, shares).astype(dy.dtype)
    return _cropped(dx, window)


def window_sum(x: jax.Array, window: Window) -> jax.Array:
    """The sum of each window: the plain definition."""
    return _reduce_window(x, np.zeros((), x.dtype), lax.add, window)


@kernel("sum_pool", as_images, _sum_gains)
@partial(jax.jit, static_argnames="window")
def add_up(x: jax.Array, *, window: Window) -> jax.Array:
    """The sum of each window."""
    return _by_backend(window, _sum_by_slices, window_sum, x)


@kernel("sum_pool_gradient", as_images, _sum_gains)
@partial(jax.jit, static_argnames="window")
def share_out(dy: jax.Array, *, window: Window) -> jax.Array:
    """Give each input the sum of `dy` over the windows that hold it."""
    if window.size == window.stride:
        for axis, size in enumerate(window.size, start=1):
            dy = jnp.repeat(dy, size, axis)
        return _cropped(dy, window)
    gaps = [(k - 1, k - 1, s - 1) for k, s in zip(window.size, window.stride, strict=True)]
    dy, ones = pad_space(dy, gaps), (1,) * len(gaps)
    back = Window(dy.shape[1:-1], window.size, ones, ones, ((0, 0),) * len(gaps))
    return _cropped(add_up(dy, window=back), window)


def _cropped(dx: jax.Array, window: Window) -> jax.Array:
    """Crop the padding, and put back a remainder that the stride left unread."""
    sides = zip(window.space, dx.shape[1:-1], window.padding, strict=True)
    return pad_space(dx, [(-low, n + low - have, 0) for n, have, (low, _) in sides])


def _sum_by_slices(x: jax.Array, window: Window) -> jax.Array:
    return reduce(jnp.add, window.taps(window.pad(x, 0)))


def _by_backend(window: Window, cpu: Callable[..., Any], gpu: Callable[..., Any], *args: jax.Array) -> Any:
    if not window.has_few_taps:
        return gpu(*args, window)
    return choose(*args, cpu=partial(cpu, window=window), gpu=partial(gpu, window=window))


def _max_by_slices(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    best, *others = window.taps(window.pad(x, -np.inf))
    winner = jnp.zeros(best.shape, _tap_dtype(window))
    for number, tap in enumerate(others, start=1):
        stays = (best >= tap) | jnp.isnan(best)
        best, winner = jnp.where(stays, best, tap), jnp.where(stays, winner, number)
    return best, winner


def _max_by_axes(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """The winner along the last spatial axis, then among those along the one before, and so on."""
    best, taps = window.pad(lax.stop_gradient(x), -np.inf), 1
    winner = jnp.zeros(best.shape, jnp.int32)
    for at in reversed(range(len(window.size))):
        seen = np.arange(window.output[at])[:, None] * window.stride[at] + np.arange(window.size[at])
        values, winners = (jnp.take(array, seen, axis=at + 1, mode="clip") for array in (best, winner))
        first = jnp.argmax(values, axis=at + 2)
        is_first = lax.broadcasted_iota(first.dtype, values.shape, at + 2) == jnp.expand_dims(first, at + 2)
        best = values.max(axis=at + 2)
        winner = first * taps + jnp.where(is_first, winners, 0).sum(axis=at + 2)
        taps *= window.size[at]
    return window_max(x, window), winner.astype(_tap_dtype(window))


def _route_by_tiles(winner: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Windows that do not overlap tile the input, so each element of `dy` grows into one tile."""
    batch, *_, channels = dy.shape
    taps = np.arange(window.area, dtype=winner.dtype).reshape(window.size)
    gaps = [(0, s - k) for k, s in zip(window.size, window.stride, strict=True)]
    tile = np.pad(taps, gaps, constant_values=-1)
    # Interleave the axes, as in (batch, rows, tile rows, columns, tile columns, channels).
    stops = (batch, *(n for size in window.output for n in (size, 1)), channels)
    within = (1, *(n for size in window.stride for n in (1, size)), 1)
    tiles = jnp.where(winner.reshape(stops) == tile.reshape(within), dy.reshape(stops), 0)
    return tiles.reshape(batch, *(n * s for n, s in zip(window.output, window.stride, strict=True)), channels)


def _route_by_shifts(winner: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    def share(number: int, offset: tuple[int, ...]) -> jax.Array:
        axes = zip(offset, window.padded, window.reach, window.stride, strict=True)
        return pad_space(jnp.where(winner == number, dy, 0), [(o, n - o - r, s - 1) for o, n, r, s in axes])

    return reduce(jnp.add, (share(number, offset) for number, offset in enumerate(window.offsets)))


def _route_by_scatter(winner: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    batch, *_, channels = dy.shape
    taps = jnp.unravel_index(winner.astype(jnp.int32), window.size)
    example, *stops, channel = (lax.broadcasted_iota(jnp.int32, dy.shape, axis) for axis in range(dy.ndim))
    places = [stop * stride + tap for stop, stride, tap in zip(stops, window.stride, taps, strict=True)]
    return jnp.zeros((batch, *window.padded, channels), dy.dtype).at[example, *places, channel].add(dy)


def _reduce_window(operands: Any, nothing: Any, combine: Callable[..., Any], window: Window) -> Any:
    size, stride, padding = (1, *window.size, 1), (1, *window.stride, 1), ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(operands, nothing, combine, size, stride, padding)


def _tap_dtype(window: Window) -> type:
    return np.int8 if window.area <= 127 else np.int32
