"""Transposed convolution."""

from collections.abc import Callable

import jax
from jax.nn.initializers import Initializer

from funnet.core.arguments import whole_number
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key
from funnet.core.types import Weights
from funnet.kernels.convolution import (
    convolve,
    flip_kernel,
    input_gradient,
    kernel_gradient,
    spread_and_convolve,
)
from funnet.kernels.window import Window
from funnet.layers.shared import affine
from funnet.layers.shared.checks import checked_dy, floats, require_floats
from funnet.layers.shared.sliding import Padding, Size, sliding


def conv_transpose2d(
    features: int,
    window: Size,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    *,
    bias: bool = True,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """Enlarge `(batch, height, width, in)`: each pixel adds a copy of the mirrored kernel to the output.

    Weights: `kernel (*window, in, features)` and `bias (features,)`, as in Flax's `ConvTranspose`.

    The other arguments are those of the `conv2d` that leads from the output's size back to the
    input's. So `"same"` multiplies each side by the stride, and padding in numbers crops the output.

    This layer's forward is that convolution's backward, so the two trade places: `dx` is the
    convolution of `dy`, and `dkernel` is its kernel gradient with `dy` as the input and `x` as `dy`.
    """
    name = "conv_transpose2d"
    features = whole_number(features, f"{name}'s features")
    affine.require_options(name, bias, kernel_init=kernel_init, bias_init=bias_init)
    place = sliding(name, 2, window, stride, padding, dilation)
    is_valid = isinstance(padding, str) and padding.lower() == "valid"

    def undone(shape: tuple[int, ...]) -> Window:
        """The window of the convolution from the output to an input of this shape."""
        sides = []
        for axis, (n, k, s, d) in enumerate(
            zip(shape[1:-1], place.size, place.stride, place.dilation, strict=True)
        ):
            span = max((k - 1) * d + 1, s * is_valid)  # Flax gives the last pixel a whole stride too.
            sides.append(n * s if place.pads is None else (n - 1) * s + span - sum(place.pads[axis]))
        if min(sides) < 1:
            raise LayerError(f"the padding {place.pads} crops the whole output of an input of shape {shape}")
        return place((1, *sides, 1))

    def init(key: jax.Array, x: jax.ShapeDtypeStruct) -> Weights:
        require_key(key)
        require_floats(x, place.axes)
        shape = (*undone(x.shape).size, x.shape[-1], features)
        return affine.init(key, shape, x.dtype, kernel_init, bias_init if bias else None)

    def run(weights: Weights, x: jax.Array, way: Callable[..., jax.Array]) -> tuple[jax.Array, jax.Array]:
        x = floats(x, place.axes)
        kernel = affine.kernel_for(x, weights, (*place.size, x.shape[-1], features), bias)
        return affine.add_bias(way(x, flip_kernel(kernel), undone(x.shape), 1), weights), x

    def plain(weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        return run(weights, x, spread_and_convolve)[0]

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return run(weights, x, input_gradient)

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        placed = undone(x.shape)
        dy = checked_dy(dy, (len(x), *placed.space, features), x.dtype)
        dx = convolve(dy, flip_kernel(weights["kernel"].astype(x.dtype)), placed, 1)
        return dx, affine.grads(weights, flip_kernel(kernel_gradient(dy, x, placed, 1)), dy)

    return Layer(init, forward, backward, name=name, plain=plain)
