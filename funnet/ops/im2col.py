"""Convolution as matrix products with the input's patches, which is the CPU's fastest way to it.

Patches are built a band of output rows at a time, so that they are still in the cache when multiplied.
Bands, unlike blocks of the batch, suit a batch that is sharded. The loop over them also stops XLA from
fusing the layer before into the patches, and so computing it once for each tap.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from funnet.ops.backend import expected_size
from funnet.ops.dense import product
from funnet.ops.window import Window
from funnet.utils.gradients import wide

_BAND_ELEMENTS = 2**20


def convolve(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """`patches · kernel`."""
    matrix = kernel.reshape(-1, kernel.shape[-1])

    def write(y: jax.Array, row: jax.Array, patches: jax.Array) -> jax.Array:
        band = product(patches.reshape(-1, len(matrix)), matrix, x.dtype)
        return lax.dynamic_update_slice_in_dim(
            y, band.astype(y.dtype).reshape(*patches.shape[:-1], y.shape[-1]), row, 1
        )

    # Every element is overwritten. Zeros would depend on nothing, so XLA would make them far too early.
    filler = lax.stop_gradient(x[(slice(None), *(slice(1),) * (x.ndim - 1))])
    return _over_bands(
        write, jnp.broadcast_to(filler, (x.shape[0], *window.output, kernel.shape[-1])), x, window
    )


def kernel_gradient(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """`patchesᵀ · dy` within each group of channels, in float32 or wider."""
    inputs, outputs = x.shape[-1] // groups, dy.shape[-1]

    def add(total: jax.Array, row: jax.Array, patches: jax.Array) -> jax.Array:
        band = lax.dynamic_slice_in_dim(dy, row, patches.shape[1], axis=1).reshape(-1, outputs)
        if groups == 1:  # As (out, taps × in), so that the factor to transpose is dy, not the patches.
            return total + product(band.T, patches.reshape(band.shape[0], patches.shape[-1]), x.dtype)
        blocks = (
            band.reshape(band.shape[0], groups, outputs // groups),
            patches.reshape(band.shape[0], window.area, groups, inputs),
        )
        return total + jnp.einsum("pgo,ptgi->goti", *blocks, preferred_element_type=total.dtype).reshape(
            total.shape
        )

    total = _over_bands(add, jnp.zeros((outputs, window.area * inputs), wide(x.dtype)), x, window)
    return total.T.reshape(*window.size, inputs, outputs)


def all_patches(x: jax.Array, window: Window) -> jax.Array:
    """The patch at every stop, as `(batch, *stops, taps × channels)`."""
    return _patches(window.pad(x, 0), window, jnp.int32(0), window.output[0])


def _over_bands(
    step: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    first: jax.Array,
    x: jax.Array,
    window: Window,
) -> jax.Array:
    """Fold `step(result, first row, patches)` over two or more equal bands, if there are that many rows."""
    height, *others = window.output
    per_row = expected_size(x.shape[0]) * math.prod(others) * window.area * x.shape[-1]
    fits = (r for r in range(1, height // 2 + 1) if height % r == 0 and r * per_row <= _BAND_ELEMENTS)
    rows, x = max(fits, default=1), window.pad(x, 0)
    starts = jnp.arange(0, height, rows, dtype=jnp.int32)
    return lax.scan(
        lambda result, row: (step(result, row, _patches(x, window, row, rows)), None), first, starts
    )[0]


def _patches(x: jax.Array, window: Window, row: jax.Array, rows: int) -> jax.Array:
    """What these rows of stops see of the padded `x`, as `(batch, rows, *others, taps × channels)`."""
    rank, stops, channels = len(window.size), (rows, *window.output[1:]), x.shape[-1]
    corners = jnp.asarray(np.moveaxis(np.indices(stops), 0, -1) * window.stride, jnp.int32)
    corners = corners.at[..., 0].add(row * window.stride[0])
    spans = (*window.span, channels)
    if window.dilation[-1] == 1:  # A row of the window is one run of memory, which is copied fastest whole.
        x = x.reshape(*x.shape[:-2], x.shape[-2] * channels)
        spans = (*window.span[:-1], window.span[-1] * channels)
        corners = corners.at[..., -1].multiply(channels)
    within = tuple(range(rank + 1, rank + 1 + len(spans)))
    numbers = lax.GatherDimensionNumbers((0, *within), (), tuple(range(1, rank + 1)))
    seen = lax.gather(x, corners, numbers, (x.shape[0], *spans), mode="promise_in_bounds")
    taps = lax.slice(
        seen, (0,) * seen.ndim, seen.shape, (1,) * (rank + 1) + (*window.dilation, 1)[: len(spans)]
    )
    return taps.reshape(x.shape[0], *stops, window.area * channels)
