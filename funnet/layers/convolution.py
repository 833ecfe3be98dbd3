"""Convolution, and its transpose."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from funnet.core import Cursor, Layer, LayerError, Mode, Tree, Weights, builtin, formula
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS, draw_each, kernel_and_bias, require_options
from funnet.ops.convolution import Convolution
from funnet.ops.dense import summed_rows
from funnet.ops.products import convolution_products
from funnet.ops.window import Window
from funnet.ops.xla_convolution import (
    convolve_plainly,
    flip_kernel,
    spread_and_convolve,
    spread_out,
)
from funnet.utils.arguments import whole_number
from funnet.utils.padded import masked
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.padding import windowed
from funnet.validation.windows import Padding, Size, Sliding, sliding


@builtin
@formula(
    "y[p] = sum(x[p + t] @ kernel[t] for t in window) + bias  # With no stride or padding.",
    "dx[p + t] += dy[p] @ kernel[t].T  # For each position p, and each t in the window.; "
    "dkernel[t] += x[p + t].T @ dy[p]; dbias += sum(dy[p], axis=0)",
)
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
    """A 1-D convolution, over sequences of shape `(batch, time, in)`.

    The arguments are those of `conv2d`, except that a pair as `padding` means `(before, after)`. With
    `padding=(window - 1, 0)` and no dilation, the convolution is causal: no step sees a later one.
    """
    place = sliding("conv1d", 1, window, stride, padding, dilation)
    return _convolution("conv1d", features, place, groups, bias, kernel_init, bias_init)


@builtin
@formula(
    "y[p] = sum(x[p + t] @ kernel[t] for t in window) + bias  # With no stride or padding.",
    "dx[p + t] += dy[p] @ kernel[t].T  # For each position p, and each t in the window.; "
    "dkernel[t] += x[p + t].T @ dy[p]; dbias += sum(dy[p], axis=0)",
)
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
    """A 2-D convolution, which slides filters over images of shape `(batch, height, width, in)`.

    Its weights are `kernel (*window, in / groups, features)` and `bias (features,)`.

    A convolution is one dense layer, applied to the patch at every position p. Let t be a place in the
    window, so that q = p × stride + t × dilation is the pixel under it. Then:

        y[p]       = Σₜ x[q] @ kernel[t] + bias
        dx[q]      = Σ dy[p] @ kernel[t]ᵀ   over every (p, t) that lands on q
        dkernel[t] = Σₚ x[q]ᵀ @ dy[p]
        dbias      = Σₚ dy[p]

    So `dx` is itself a convolution, of `dy` with the mirrored kernel.

    Args:
        features: The number of filters, which is the number of output channels.
        window: The size of a filter, as one integer or as `(height, width)`.
        stride: How far the window moves from one output to the next.
        padding: The zeros to add around the image. `"valid"` adds none, and `"same"` adds enough to give
            `ceil(size / stride)` outputs, with any odd one at the end. An integer adds that many on every
            side. You can also give an integer, or a pair `(before, after)`, for each axis.
        dilation: The distance between the pixels that a filter reads. At 1, they are neighbours.
        groups: The number of blocks that the input channels and the filters are split into. Each block of
            filters sees only its own block of channels.
        bias: Whether the layer has a bias.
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

    def placed(x: jax.Array) -> Convolution:
        return Convolution(place(x.shape), groups)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        return placed(x).output(weights, x)[0], x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return placed(x).input_gradient(weights, dy), placed(x).weight_gradients(x, dy)

    def products(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Tree]:
        return placed(x).input_gradient(weights, dy), convolution_products(placed(x), x, dy)

    def decode(weights: Weights, x: jax.Array, earlier: Tree, at: Cursor) -> tuple[jax.Array, jax.Array]:
        """Along time, the state is the inputs that the window can still reach."""
        reach = (place.size[0] - 1) * place.dilation[0]
        if place.stride != (1,) or (place.pads or ((0, reach),)) != ((reach, 0),):
            raise LayerError(
                f"it must have a stride of 1 and padding=({reach}, 0), so that no step sees a later one"
            )
        if earlier is None:
            earlier = jnp.zeros((x.shape[0], reach, x.shape[2]), x.dtype)
        both = jnp.concatenate([earlier, masked(x, at.mask)], axis=1)
        unpadded = Convolution(replace(place, pads=((0, 0),))(both.shape), groups)
        return unpadded.output(weights, both)[0], both[:, x.shape[1] :]

    bare = Layer(init, forward, backward, name=name, plain=plain, products=products)
    bare = bare.replace(decode=decode) if len(place.size) == 1 else bare
    return guarded(
        bare,
        takes=place.takes,
        shapes=shapes,
        padding=windowed(place),
        precision="fastest",
        independent="examples",
    )


@builtin
@formula(
    "y[p * stride + t] += x[p] @ mirrored_kernel[t]  # For each position p, and each t.; y += bias",
    "dx[p] += dy[p * stride + t] @ mirrored_kernel[t].T; "
    "dmirrored_kernel[t] += x[p].T @ dy[p * stride + t]; "
    "dbias = sum(dy)  # Over examples and positions.",
)
def conv_transpose2d(
    features: int,
    window: Size,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    *,
    bias: bool = True,
    kernel_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """A transposed 2-D convolution, which enlarges images of shape `(batch, height, width, in)`.

    Each input pixel adds a scaled copy of the mirrored kernel to the output. The weights are
    `kernel (*window, in, features)` and `bias (features,)`, as in Flax's `ConvTranspose`.

    For `window`, `stride`, `padding` and `dilation`, give those of the `conv2d` whose change of size you want
    to undo. So `padding="same"` multiplies the height and width by the stride, and padding that is given in
    numbers crops the output.

    This layer's forward is that convolution's backward, so the two trade places. `dx` is the convolution of
    `dy`. `dkernel` is that convolution's kernel gradient, with `dy` and `x` in each other's roles.

    Args:
        features: The number of output channels.
        bias: Whether the layer has a bias.
    """
    name = "conv_transpose2d"
    features = whole_number(features, f"{name}'s features")
    require_options(name, bias, kernel_init=kernel_init, bias_init=bias_init)
    place = sliding(name, 2, window, stride, padding, dilation)
    is_valid = isinstance(padding, str) and padding.lower() == "valid"

    def undone(x: jax.Array) -> Window:
        """The window of the convolution from the output to `x`."""
        sides = []
        for axis, n in enumerate(x.shape[1:-1]):
            step, span = place.stride[axis], (place.size[axis] - 1) * place.dilation[axis] + 1
            if is_valid:
                span = max(span, step)  # Flax gives the last pixel a whole stride too.
            sides.append(n * step if place.pads is None else (n - 1) * step + span - sum(place.pads[axis]))
        if min(sides) < 1:
            raise LayerError(
                f"the padding {place.pads} crops the whole output of an input of shape {x.shape}"
            )
        return place((1, *sides, 1))

    def shapes(x: jax.Array) -> Shapes:
        return kernel_and_bias((*undone(x).size, x.shape[-1], features), bias)

    def init(key: jax.Array, x: jax.Array) -> Weights:
        return draw_each(key, shapes(x), x.dtype, kernel_init, bias_init)

    def plain(weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        return spread_and_convolve(x, flip_kernel(weights["kernel"]), undone(x), 1) + weights.get("bias", 0)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = Convolution(undone(x)).input_gradient({"kernel": flip_kernel(weights["kernel"])}, x)
        return y + weights.get("bias", 0), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        convolution = Convolution(undone(x))
        dx, _ = convolution.output({"kernel": flip_kernel(weights["kernel"])}, dy)
        dkernel = flip_kernel(convolution.weight_gradients(dy, x)["kernel"])
        return dx, {"kernel": dkernel, "bias": summed_rows(dy)}

    def products(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Tree]:
        spread_x, window = spread_out(x, undone(x))  # The layer is an ordinary convolution of this.
        return backward(weights, x, dy)[0], convolution_products(Convolution(window), spread_x, dy)

    bare = Layer(init, forward, backward, name=name, plain=plain, products=products)
    return guarded(bare, takes=place.takes, shapes=shapes, precision="fastest", independent="examples")
