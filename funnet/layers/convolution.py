"""Convolution."""

from collections.abc import Callable

import jax
from jax.nn.initializers import Initializer

from funnet.core.arguments import whole_number
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key
from funnet.core.types import Weights
from funnet.kernels.convolution import convolve, convolve_plainly, input_gradient, kernel_gradient
from funnet.layers.shared import affine
from funnet.layers.shared.checks import checked_dy, require_floats
from funnet.layers.shared.sliding import Padding, Size, Sliding, sliding
from funnet.layers.shared.windowed import windowed


def conv1d(
    features: int,
    window: Size,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    bias: bool = True,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """As `conv2d`, over `(batch, time, in)`. With `padding=(window - 1, 0)`, no step sees a later one."""
    place = sliding("conv1d", 1, window, stride, padding, dilation)
    return _convolution("conv1d", features, place, groups, bias, kernel_init, bias_init)


def conv2d(
    features: int,
    window: Size,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    bias: bool = True,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """Slide `features` filters over `(batch, height, width, in)`.

    Weights: `kernel (*window, in / groups, features)` and `bias (features,)`. With `groups`, the
    channels are split into that many blocks, and each block of filters sees one block of inputs.

    A convolution is one dense layer, applied to the patch at every position p. With t for a tap of
    the window, and q = p × stride + t × dilation for the pixel under it:

        y[p]       = Σₜ x[q] @ kernel[t] + bias
        dx[q]      = Σ dy[p] @ kernel[t]ᵀ   over every (p, t) that lands on q
        dkernel[t] = Σₚ x[q]ᵀ @ dy[p]
        dbias      = Σₚ dy[p]

    so `dx` is itself a convolution, of `dy` with the mirrored kernel.
    """
    place = sliding("conv2d", 2, window, stride, padding, dilation)
    return _convolution("conv2d", features, place, groups, bias, kernel_init, bias_init)


def _convolution(
    name: str,
    features: int,
    place: Sliding,
    groups: int,
    bias: bool,
    kernel_init: Initializer,
    bias_init: Initializer,
) -> Layer:
    features = whole_number(features, f"{name}'s features")
    groups = whole_number(groups, f"{name}'s groups")
    if features % groups:
        raise ValueError(f"{name}'s groups ({groups}) must divide its features ({features})")
    affine.require_options(name, bias, kernel_init=kernel_init, bias_init=bias_init)

    def kernel_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[-1] % groups:
            raise LayerError(f"groups ({groups}) must divide the channels of the input, of shape {shape}")
        return (*place(shape).size, shape[-1] // groups, features)

    def init(key: jax.Array, x: jax.ShapeDtypeStruct) -> Weights:
        require_key(key)
        require_floats(x, place.axes)
        return affine.init(key, kernel_shape(x.shape), x.dtype, kernel_init, bias_init if bias else None)

    def run(weights: Weights, x: jax.Array, way: Callable[..., jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, _ = place.split(x)
        kernel = affine.kernel_for(x, weights, kernel_shape(x.shape), bias)
        return affine.add_bias(way(x, kernel, place(x.shape), groups), weights), x

    def plain(weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        return run(weights, x, convolve_plainly)[0]

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return run(weights, x, convolve)

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        placed = place(x.shape)
        dy = checked_dy(dy, (len(x), *placed.output, features), x.dtype)
        dx = input_gradient(dy, weights["kernel"].astype(x.dtype), placed, groups)
        dkernel = kernel_gradient(x, dy, placed, groups)
        return dx, affine.grads(weights, dkernel, dy)

    return windowed(Layer(init, forward, backward, name=name, plain=plain), place)
