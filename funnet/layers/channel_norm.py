"""What batch norm and group norm share: both are built from sums over each channel.

Batch norm sums over the whole batch, and group norm over each example alone. Statistics keep all the axes of
the input, with size 1 where they were summed. `native` may fuse the activation that follows a norm.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from funnet.core.state import Static
from funnet.layers.activations import silu_derivative
from funnet.ops.backend import barrier
from funnet.ops.native import as_rows, kernel, runs_on_kernels
from funnet.utils.origins import Unpacked, origin_of
from funnet.utils.padded import Mask, real_mean


class Activation(IntEnum):
    """What follows a norm in the same pass over the values."""

    NONE = 0
    RELU = 1
    SILU = 2


class Normalized(NamedTuple):
    """An input, with the statistics and the weights that a call used on it. `inverse` is 1 / s."""

    x: Array
    mean: Array
    inverse: Array
    scale: Array
    bias: Array


class NormCache(NamedTuple):
    """`share` is 1 / n, for the n values that share a mean. It is `None` if the statistics are constants."""

    given: Normalized
    share: Array | None
    activation: Static[Activation]
    overwrites: bool | None = None

    def reusing_x(self) -> "NormCache":
        """If `x` was unpacked for this backward alone, `dx` `overwrites` it. So XLA must make it once."""
        if not (isinstance(origin_of(x := self.given.x), Unpacked) and runs_on_kernels(x)):
            return self
        x = barrier(x.reshape(as_rows(x.shape))).reshape(x.shape)
        return self._replace(given=self.given._replace(x=x), overwrites=True)

    def output(self) -> Array:
        """The norm's output, which is cheap to make again."""
        return _normalize(*self.given, activation=self.activation.value)

    def sums(self, dy: Array) -> tuple[Array, Array]:
        """`Σ dy × x̂` and `Σ dy`, shaped like the statistics."""
        return _sums(*self.given, dy, activation=self.activation.value)

    def input_gradient(
        self, dy: Array, scale: Array, mean_g: Array | None, mean_g_x_hat: Array | None
    ) -> Array:
        """`(g − mean(g) − x̂ × mean(g × x̂)) / s`, with `g = dy × scale`. Constant statistics have no means."""
        settings = dict[str, Any](activation=self.activation.value, measured=mean_g is not None)
        settings["overwrites"] = self.overwrites is not None
        return _input_gradient(*self.given, dy, scale, mean_g, mean_g_x_hat, **settings)


@kernel("moments", as_rows, gains=lambda x, mask, by_example: mask is None)
def moments(x: Array, mask: Mask, *, by_example: bool) -> tuple[Array, Array]:
    """The mean and the variance of each channel."""
    axes = range(by_example, x.ndim - 1)
    mean = real_mean(x, axes, mask)
    return mean, real_mean((x - mean) ** 2, axes, mask)


@kernel("channel_norm", as_rows)
def _normalize(x: Array, mean: Array, inverse: Array, scale: Array, bias: Array, *, activation: int) -> Array:
    y = (x - mean) * inverse * scale + bias
    return (y, jax.nn.relu(y), jax.nn.silu(y))[activation]


def _before_activation(given: Normalized, dy: Array, activation: int) -> tuple[Array, Array]:
    """x̂, and the gradient of the norm's own output."""
    x_hat = (given.x - given.mean) * given.inverse
    y = x_hat * given.scale + given.bias
    if activation == Activation.RELU:
        return x_hat, jnp.where(y > 0, dy, 0)
    return x_hat, dy * silu_derivative(y) if activation == Activation.SILU else dy


@kernel("channel_norm_sums", as_rows)
def _sums(*arrays: Array, activation: int) -> tuple[Array, Array]:
    given = Normalized(*arrays[:5])
    x_hat, dy = _before_activation(given, arrays[5], activation)
    axes = [axis for axis in range(dy.ndim - 1) if given.mean.shape[axis] == 1]
    return jnp.sum(dy * x_hat, axes, keepdims=True), jnp.sum(dy, axes, keepdims=True)


@kernel("channel_norm_input_gradient", as_rows, in_place=lambda overwrites=False, **others: overwrites)
def _input_gradient(*arrays: Any, activation: int, measured: bool, overwrites: bool = False) -> Array:
    given, (dy, scale, mean_g, mean_g_x_hat) = Normalized(*arrays[:5]), arrays[5:]
    x_hat, dy = _before_activation(given, dy, activation)
    return (dy * scale - (mean_g + x_hat * mean_g_x_hat) if measured else dy * scale) * given.inverse
