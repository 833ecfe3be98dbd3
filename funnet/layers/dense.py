"""The fully connected layer."""

import jax
from jax.nn.initializers import Initializer

from funnet.core import Layer, Mode, Tree, Weights, builtin, formula
from funnet.layers.initializers import GLOROT_UNIFORM, ZEROS, draw_each, kernel_and_bias, require_options
from funnet.ops.dense import affine, bias_of, times_transposed, weight_gradients
from funnet.ops.products import Each, Outer
from funnet.utils.arguments import whole_number
from funnet.validation.guarded import Shapes, guarded
from funnet.validation.inputs import floats


@builtin
@formula("y = x @ kernel + bias", "dx = dy @ kernel.T; dkernel = x.T @ dy; dbias = sum(dy, axis=0)")
def dense(
    features: int,
    bias: bool = True,
    *,
    kernel_init: Initializer = GLOROT_UNIFORM,
    bias_init: Initializer = ZEROS,
) -> Layer:
    """A fully connected layer: `y = x @ kernel + bias`.

    It maps `(batch, ..., in)` to `(batch, ..., features)`. Its weights are `kernel (in, features)` and
    `bias (features,)`.

    One output is `y[n, o] = Σᵢ x[n, i] kernel[i, o] + bias[o]`. So a variable's gradient is the sum of `dy`
    over the outputs that it feeds, each times whatever multiplied the variable there:

        dx = dy @ kernelᵀ        dkernel = xᵀ @ dy        dbias = Σₙ dy[n]

    Args:
        features: The number of outputs.
        bias: Whether the layer has a bias.
    """
    features = whole_number(features, "dense's features")
    require_options("dense", bias, kernel_init=kernel_init, bias_init=bias_init)

    def shapes(x: jax.Array) -> Shapes:
        return kernel_and_bias((x.shape[-1], features), bias)

    def init(key: jax.Array, x: jax.Array) -> Weights:
        return draw_each(key, shapes(x), x.dtype, kernel_init, bias_init)

    bare = Layer(init, forward, backward, name="dense", products=products)
    return guarded(
        bare,
        takes=floats("batch", "...", "features"),
        shapes=shapes,
        precision="fastest",
        independent="steps",
    )


def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
    kernel = weights["kernel"]
    return affine(x, kernel, bias_of(weights, kernel.shape[-1], x)), x


def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
    dx = times_transposed(dy, weights["kernel"])
    dkernel, dbias = weight_gradients(x, dy)
    return dx, {"kernel": dkernel, "bias": dbias}  # Without a bias, the guards drop its gradient.


def products(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Tree]:
    """`backward`, with the sums over the examples left undone."""
    return backward(weights, x, dy)[0], {"kernel": Outer.of(x, dy), "bias": Each.summing(dy)}
