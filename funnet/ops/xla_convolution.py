"""A convolution and its two gradients, for any number of spatial axes.

Inputs are `(batch, *space, in)` and kernels `(*window, in / groups, out)`. On a GPU all three are `lax`
convolutions, which cuDNN runs. On the CPU those are slow, above all the kernel gradient and any with a
stride or a group for each channel, so there they are products with patches, or sums over the taps.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from funnet.ops import im2col
from funnet.ops.backend import choose, expected_size
from funnet.ops.window import Window, pad_space
from funnet.utils.gradients import wide

# Under this many multiplications, the plain convolution is as fast as any, and quicker to compile.
_SMALL = 2**20

_Form = Callable[..., jax.Array]


def convolve_plainly(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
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
def convolve(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """`convolve_plainly`, by the platform's fastest way."""
    is_small = _is_small(x, kernel, window)
    return _by_backend(_convolve_on_cpu, convolve_plainly, x, kernel, window, groups, is_small)


@partial(jax.jit, static_argnames=("window", "groups"))
def input_gradient(dy: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """`dx[n, q, i] = Σ dy[n, p, o] * kernel[t, i, o]` over channels o, and the stops p and taps t on q."""
    is_plain = math.prod(window.stride) > 1 and math.prod(window.dilation) > 1
    on_cpu = spread_and_convolve if is_plain else _by_phases
    return _by_backend(on_cpu, spread_and_convolve, dy, kernel, window, groups, _is_small(dy, kernel, window))


@partial(jax.jit, static_argnames=("window", "groups"))
def kernel_gradient(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """`dkernel[t, i, o] = Σ x[n, p * stride + t * dilation, i] * dy[n, p, o]`, in float32 or wider."""
    is_depthwise = groups == x.shape[-1] > 1
    on_cpu = _by_taps if is_depthwise else im2col.kernel_gradient
    return _by_backend(on_cpu, by_convolution, x, dy, window, groups, is_small=False)


def _is_small(x: jax.Array, kernel: jax.Array, window: Window) -> bool:
    return expected_size(x.shape[0]) * math.prod(window.output) * kernel.size < _SMALL


def _by_backend(
    cpu: _Form, gpu: _Form, left: jax.Array, right: jax.Array, window: Window, groups: int, is_small: bool
) -> jax.Array:
    on_cpu, on_gpu = (partial(form, window=window, groups=groups) for form in (cpu, gpu))
    return choose(left, right, cpu=on_cpu, gpu=on_gpu, is_small=is_small)


def _convolve_on_cpu(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    *_, inputs, outputs = kernel.shape
    if groups > 1 and inputs == 1 and window.has_few_taps:  # Depthwise: each tap scales its slice.
        taps = window.taps(window.pad(jnp.repeat(x, outputs // groups, axis=-1).astype(wide(x.dtype)), 0))
        factors = kernel.reshape(window.area, *(1,) * (x.ndim - 1), outputs).astype(wide(x.dtype))
        return reduce(jnp.add, map(jnp.multiply, taps, factors)).astype(x.dtype)
    if groups == 1 and window.area == 1:
        return jnp.matmul(window.taps(window.pad(x, 0))[0], kernel.reshape(inputs, outputs))
    # With one axis, or few outputs for each element of a patch, building patches costs more than it saves.
    if groups == 1 and x.ndim > 3 and (outputs > 16 or outputs > inputs):
        return im2col.convolve(x, kernel, window)
    return convolve_plainly(x, kernel, window, groups)


def spread_and_convolve(dy: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve `dy`, spread out by the stride, with the kernel mirrored and its channels swapped."""
    padding = _padding_when_spread(window)
    return lax.conv_general_dilated(
        dy,
        flip_kernel(kernel, groups),
        (1,) * len(padding),
        padding,
        lhs_dilation=window.stride,
        rhs_dilation=window.dilation,
        dimension_numbers=_channels_last(dy.ndim),
        feature_group_count=groups,
    )


def spread_out(dy: jax.Array, window: Window) -> tuple[jax.Array, Window]:
    """The array that `spread_and_convolve` convolves without ever making it, and the window over that."""
    sides = zip(_padding_when_spread(window), window.stride, strict=True)
    spread, rank = pad_space(dy, [(low, high, stride - 1) for (low, high), stride in sides]), len(window.size)
    return spread, Window(spread.shape[1:-1], window.size, (1,) * rank, window.dilation, ((0, 0),) * rank)


def _padding_when_spread(window: Window) -> list[tuple[int, int]]:
    """The high side makes up the input's size, which covers a remainder that the stride left unread."""
    axes = zip(window.space, window.span, window.reach, window.padding, strict=True)
    return [(span - 1 - low, n + low - reach) for n, span, reach, (low, _) in axes]


def _by_phases(dy: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """`spread_and_convolve`, without the products with the zeros between the elements of `dy`.

    The input at `m * stride + r` is only ever under the taps `j * stride + r`. So each remainder r has a
    small kernel of its own, and one convolution with no stride computes them all, as channels.
    """
    rank, (*_, inputs, outputs), ones = len(window.size), kernel.shape, (1,) * len(window.size)
    phases = [min(k, s) for k, s in zip(window.size, window.stride, strict=True)]
    size = tuple(-(-k // r) for k, r in zip(window.size, phases, strict=True))
    filled = jnp.pad(
        kernel, [(0, j * r - k) for j, r, k in zip(size, phases, window.size, strict=True)] + [(0, 0)] * 2
    )
    split = filled.reshape(*(n for pair in zip(size, phases, strict=True) for n in pair), inputs, outputs)
    small = split.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), 2 * rank, 2 * rank + 1)

    # Only the values of m that reach the input, and not just its padding, are computed.
    padding, crops = [], []
    for n, (low, _), s, j, d, stops in zip(
        window.space, window.padding, window.stride, size, window.dilation, window.output, strict=True
    ):
        first, last = low // s, (low + n - 1) // s
        padding.append(((j - 1) * d - first, last + 1 - stops))
        crops.append((first * s - low, low + n - (last + 1) * s, 0))
    inner = Window(window.output, size, ones, window.dilation, tuple(padding))
    dx = _convolve_on_cpu(dy, flip_kernel(small.reshape(*size, -1, outputs), groups), inner, groups)

    dx = dx.reshape(dy.shape[0], *inner.output, groups, *phases, inputs)
    dx = dx.transpose(
        0, *(axis for at in range(1, rank + 1) for axis in (at, at + rank + 1)), rank + 1, 2 * rank + 2
    )
    gaps = (pair for r, s in zip(phases, window.stride, strict=True) for pair in ((0, 0), (0, s - r)))
    whole = (m * s for m, s in zip(inner.output, window.stride, strict=True))
    dx = jnp.pad(dx, [(0, 0), *gaps, (0, 0), (0, 0)])
    return pad_space(dx.reshape(dy.shape[0], *whole, groups * inputs), crops)


def flip_kernel(kernel: jax.Array, groups: int = 1) -> jax.Array:
    """The kernel with its input and output channels swapped within each group, and mirrored.

    The mirror comes last, since only then does XLA see a convolution with it as cuDNN's input gradient.
    """
    *size, inputs, outputs = kernel.shape
    swapped = kernel.reshape(*size, inputs, groups, outputs // groups).swapaxes(-1, -3)
    return lax.rev(swapped.reshape(*size, outputs // groups, groups * inputs), range(len(size)))


def _by_taps(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """The depthwise kernel gradient: for each tap, the sum of its slice times `dy`."""
    x = window.pad(jnp.repeat(x, dy.shape[-1] // groups, axis=-1), 0)

    def tap(offset: jax.Array) -> jax.Array:
        zero = jnp.zeros((), offset.dtype)
        seen = lax.dynamic_slice(x, (zero, *offset, zero), (x.shape[0], *window.reach, x.shape[-1]))
        seen = lax.slice(seen, (0,) * x.ndim, seen.shape, (1, *window.stride, 1))
        return jnp.sum(seen.astype(wide(x.dtype)) * dy.astype(wide(x.dtype)), axis=range(x.ndim - 1))

    return lax.map(tap, jnp.asarray(window.offsets)).reshape(*window.size, 1, -1)


def by_convolution(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """Slide `dy` over `x`. Batch and channels trade places, as do stride and dilation.

    cuDNN sums bfloat16 in float32, and rounds once. Asked for a float32 result, XLA would widen the operands.
    """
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
    ).astype(wide(x.dtype))


def _channels_last(ndim: int) -> lax.ConvDimensionNumbers:
    image = (0, ndim - 1, *range(1, ndim - 1))
    return lax.ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)
