"""The fully connected layer."""

import jax
from jax.nn.initializers import Initializer

from funnet.core.arguments import whole_number
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key
from funnet.core.types import Weights
from funnet.kernels.products import summed_outer, times_transposed
from funnet.layers.shared import affine
from funnet.layers.shared.checks import checked_dy, floats, require_floats
from funnet.layers.shared.masks import stepwise

_AXES = ("batch", "...", "features")


def dense(
    features: int,
    bias: bool = True,
    *,
    kernel_init: Initializer = affine.GLOROT_UNIFORM,
    bias_init: Initializer = affine.ZEROS,
) -> Layer:
    """`y = x @ kernel + bias`, from `(batch, ..., in)` to `(batch, ..., features)`.

    Weights: `kernel (in, features)` and `bias (features,)`.

    Since y[n, o] = Σᵢ x[n, i] kernel[i, o] + bias[o], each gradient sums `dy` over the outputs that
    its variable feeds, times whatever multiplied it:

        dx = dy @ kernelᵀ        dkernel = xᵀ @ dy        dbias = Σₙ dy[n]
    """
    features = whole_number(features, "dense's features")
    affine.require_options("dense", bias, kernel_init=kernel_init, bias_init=bias_init)

    def init(key: jax.Array, x: jax.ShapeDtypeStruct) -> Weights:
        require_key(key)
        require_floats(x, _AXES)
        return affine.init(key, (x.shape[-1], features), x.dtype, kernel_init, bias_init if bias else None)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        x = floats(x, _AXES)
        kernel = affine.kernel_for(x, weights, (x.shape[-1], features), bias)
        return affine.add_bias(x @ kernel, weights), x

    def backward(weights: Weights, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        dy = checked_dy(dy, (*x.shape[:-1], features), x.dtype)
        dx = times_transposed(dy, weights["kernel"].astype(x.dtype)).astype(x.dtype)
        dkernel = summed_outer(x, dy)
        return dx, affine.grads(weights, dkernel, dy)

    return stepwise(Layer(init, forward, backward, name="dense"), _AXES)
