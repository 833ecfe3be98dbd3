"""Convolution."""

import jax
from jax.nn.initializers import Initializer

from funnet.core.arguments import whole_number
from funnet.core.builtin import builtin
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights
from funnet.guards.guarded import Shapes, guarded
from funnet.guards.sliding import Padding, Size, Sliding, sliding
from funnet.kernels.convolution import convolve, convolve_plainly, input_gradient, kernel_gradient
from funnet.kernels.per_example import Convolved, Each
from funnet.kernels.products import summed_rows
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS, draw_each, kernel_and_bias, require_options
from funnet.padding import rules


@builtin
def conv1d(
    features: int,
    window: Size,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    bias: bool = True,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """As `conv2d`, over `(batch, time, in)`. With `padding=(window - 1, 0)`, no step sees a later one."""
    place = sliding("conv1d", 1, window, stride, padding, dilation)
    return _convolution("conv1d", features, place, groups, bias, kernel_init, bias_init)


@builtin
def conv2d(
    features: int,
    window: Size,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    bias: bool = True,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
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
    name: str, features: int, place: Sliding, groups: int, bias: bool, *initializers: Initializer
) -> Layer:
    kernel_init, bias_init = initializers
    features = whole_number(features, f"{name}'s features")
    groups = whole_number(groups, f"{name}'s groups")
    if features % groups:
        raise ValueError(f"{name}'s groups ({groups}) must divide its features ({features})")
    require_options(name, bias, kernel_init=kernel_init, bias_init=bias_init)

    def shapes(x: jax.Array) -> Shapes:
        if x.shape[-1] % groups:
            raise LayerError(f"groups ({groups}) must divide the channels of the input, of shape {x.shape}")
        return kernel_and_bias((*place(x.shape).size, x.shape[-1] // groups, features), bias)

    def init(key: jax.Array, x: jax.Array) -> Weights:
        return draw_each(key, shapes(x), x.dtype, kernel_init, bias_init)

    def plain(weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        return convolve_plainly(x, weights["kernel"], place(x.shape), groups) + weights.get("bias", 0)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return convolve(x, weights["kernel"], place(x.shape), groups) + weights.get("bias", 0), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dx = input_gradient(dy, weights["kernel"], place(x.shape), groups)
        return dx, {"kernel": kernel_gradient(x, dy, place(x.shape), groups), "bias": summed_rows(dy)}

    def products(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Tree]:
        kernel = Convolved.of(x, dy, place(x.shape), groups)
        return backward(weights, x, dy)[0], {"kernel": kernel, "bias": Each.summing(dy)}

    bare = Layer(init, forward, backward, name=name, plain=plain, products=products)
    return guarded(bare, takes=place.takes, shapes=shapes, padding=rules.windowed(place))
