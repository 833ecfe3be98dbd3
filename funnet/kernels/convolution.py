"""A convolution and its two gradients, for any number of spatial axes.

Inputs are `(batch, *space, in)` and kernels `(*window, in / groups, out)`. The output and the input
gradient are `lax` convolutions everywhere. The kernel gradient is one too on a GPU, where cuDNN
runs it. On the CPU that convolution is slow, and many times slower inside a loop, so there it is a
matrix product with the input's patches.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from funnet.kernels.window import Window

# Patches are built a band of rows at a time, so that they are still in the cache when multiplied.
_BAND_ELEMENTS = 2**18


def convolve(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """`y[n, p, o] = Σ x[n, p * stride + t * dilation, i] * kernel[t, i, o]` over taps t and channels i."""
    return lax.conv_general_dilated(
        x,
        kernel,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=_channels_last(x.ndim),
        feature_group_count=groups,
    )


@partial(jax.jit, static_argnames=("window", "groups"))
def input_gradient(dy: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve `dy`, spread out by the stride, with the kernel mirrored and its channels swapped."""
    *size, inputs, outputs = kernel.shape
    mirrored = lax.rev(kernel, range(len(size))).reshape(*size, inputs, groups, outputs // groups)
    swapped = mirrored.swapaxes(-1, -3).reshape(*size, outputs // groups, groups * inputs)
    # The high side makes up the input's size, which covers a remainder that the stride left unread.
    padding = [
        (span - 1 - low, n + low - reach)
        for n, span, reach, (low, _) in zip(
            window.space, window.span, window.reach, window.padding, strict=True
        )
    ]
    return lax.conv_general_dilated(
        dy,
        swapped,
        (1,) * len(size),
        padding,
        lhs_dilation=window.stride,
        rhs_dilation=window.dilation,
        dimension_numbers=_channels_last(dy.ndim),
        feature_group_count=groups,
    )


@partial(jax.jit, static_argnames=("window", "groups"))
def kernel_gradient(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """`dkernel[t, i, o] = Σ x[n, p * stride + t * dilation, i] * dy[n, p, o]`, in float32 or wider."""
    return lax.platform_dependent(
        x,
        dy,
        cpu=partial(_by_patches, window=window, groups=groups),
        default=partial(_by_convolution, window=window, groups=groups),
    )


def _by_convolution(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """Slide `dy` over `x`. Batch and channels trade places, as do stride and dilation."""
    last, space = x.ndim - 1, tuple(range(1, x.ndim - 1))
    padding = [
        (low, span + reach - 1 - n - low)
        for n, span, reach, (low, _) in zip(
            window.space, window.span, window.reach, window.padding, strict=True
        )
    ]
    return lax.conv_general_dilated(
        x,
        dy,
        window.dilation,
        padding,
        rhs_dilation=window.stride,
        dimension_numbers=lax.ConvDimensionNumbers(
            (last, 0, *space), (last, 0, *space), (last - 1, last, *range(last - 1))
        ),
        batch_group_count=groups,
    ).astype(jnp.promote_types(x.dtype, jnp.float32))


def _by_patches(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """Sum `patchesᵀ · dy` over bands of output rows. Bands, unlike blocks of the batch, suit sharding."""
    batch, height, *others, outputs = dy.shape
    inputs, wide = x.shape[-1] // groups, jnp.promote_types(x.dtype, jnp.float32)
    per_row = batch * math.prod(others) * window.area * x.shape[-1]
    rows = max(
        r for r in range(1, height + 1) if height % r == 0 and (r == 1 or r * per_row <= _BAND_ELEMENTS)
    )
    band = dataclasses.replace(
        window,
        space=((rows - 1) * window.stride[0] + window.span[0], *window.padded[1:]),
        padding=((0, 0),) * len(window.size),
    )
    x = window.pad(x, 0)

    def add_band(total: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        x_band = lax.dynamic_slice_in_dim(x, row * window.stride[0], band.space[0], axis=1)
        dy_band = lax.dynamic_slice_in_dim(dy, row, rows, axis=1)
        return total + _product(_patches(x_band, band), dy_band, groups, wide), None

    zeros = jnp.zeros((window.area * inputs, outputs), wide)
    total, _ = lax.scan(add_band, zeros, jnp.arange(0, height, rows))
    return total.reshape(*window.size, inputs, outputs)


def _product(patches: jax.Array, dy: jax.Array, groups: int, dtype: jnp.dtype) -> jax.Array:
    """`patchesᵀ · dy` within each group of channels, as `(taps × in / groups, out)`."""
    *stops, outputs = dy.shape
    count, taps, inputs = math.prod(stops), patches.shape[-2], patches.shape[-1] // groups
    if groups == 1:  # With an axis for the one group, XLA would transpose both operands first.
        matrices = patches.reshape(count, taps * inputs), dy.reshape(count, outputs)
        return lax.dot_general(*matrices, (((0,), (0,)), ((), ())), preferred_element_type=dtype)
    blocks = patches.reshape(count, taps, groups, inputs), dy.reshape(count, groups, outputs // groups)
    return jnp.einsum("ptgi,pgo->tigo", *blocks, preferred_element_type=dtype).reshape(-1, outputs)


def _patches(x: jax.Array, window: Window) -> jax.Array:
    """What the window sees at each stop, as `(batch, *output, taps, channels)`."""
    if window.has_few_taps:
        return jnp.stack(window.taps(x), axis=-2)
    rank = len(window.size)
    corners = np.moveaxis(np.indices(window.output), 0, -1) * window.stride
    space = tuple(range(1, rank + 1))
    numbers = lax.GatherDimensionNumbers((0, *range(rank + 1, 2 * rank + 2)), (), space)
    sizes = (x.shape[0], *window.span, x.shape[-1])
    spans = lax.gather(x, corners.astype(np.int32), numbers, sizes, mode="promise_in_bounds")
    taps = lax.slice(spans, (0,) * spans.ndim, spans.shape, (1,) * (rank + 1) + (*window.dilation, 1))
    return taps.reshape(len(x), *window.output, window.area, x.shape[-1])


def _channels_last(ndim: int) -> lax.ConvDimensionNumbers:
    image = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)
