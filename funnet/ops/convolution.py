"""A convolution and its gradients. On the kernels, a ReLU and a max pool after it may be fused with it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Weights
from funnet.ops import xla_convolution
from funnet.ops.dense import bias_of, summed_rows
from funnet.ops.native import as_images, kernel
from funnet.ops.pooling import max_and_winner, route_to_winner
from funnet.ops.window import Sizes, Window


@dataclass(frozen=True)
class Convolution:
    """A convolution on inputs of one size, and what is fused with it.

    If anything is, the output comes with its `winners`, by which the gradients go back. Each is the number of
    the place that won in a pool's window, or -1 if ReLU cut it off.

    Attributes:
        pool: The size of a max pool whose windows lie side by side, if there is one.
    """

    window: Window
    groups: int = 1
    pool: Sizes | None = None
    relu: bool = False

    def output(self, weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The output, and its winners."""
        bias = bias_of(weights, weights["kernel"].shape[-1], x)
        return _output(x, _on_four_axes(weights["kernel"]), bias, op=self)

    def input_gradient(self, weights: Weights, dy: jax.Array, winners: jax.Array | None = None) -> jax.Array:
        """The gradient of `x`."""
        return _input_gradient(_on_four_axes(weights["kernel"]), dy, winners, op=self)

    def weight_gradients(self, x: jax.Array, dy: jax.Array, winners: jax.Array | None = None) -> Weights:
        """The gradients of the kernel and the bias, in float32 or wider."""
        dkernel, dbias = _weight_gradients(x, dy, winners, op=self)
        return {"kernel": self._on_its_own_axes(dkernel), "bias": dbias}

    def unpooled(self, dy: jax.Array, winners: jax.Array | None) -> jax.Array:
        """The gradient of the convolution's own output."""
        return dy if winners is None else route_to_winner(winners, dy, window=self._tiles)

    @property
    def kernel_settings(self) -> dict[str, Any]:
        own = {"pool": (*self._tiles.size, 1)[:2], "relu": self.relu, "depthwise": self.groups > 1}
        return self.window.kernel_settings | own

    @property
    def _tiles(self) -> Window:
        ones = (1,) * len(self.window.size)
        return Window(self.window.output, self.pool or ones, self.pool or ones, ones, ((0, 0),) * len(ones))

    def _on_its_own_axes(self, kernel: jax.Array) -> jax.Array:
        return kernel.reshape(*self.window.size, *kernel.shape[-2:])


def _on_four_axes(kernel: jax.Array) -> jax.Array:
    """The kernels see a sequence as an image of width 1, and so its window too."""
    return kernel if kernel.ndim == 4 else kernel[:, None]


def _has_a_kernel(op: Convolution, *channels: int) -> bool:
    """Whether it has one group, or one for each of the channels on both sides."""
    return op.groups == 1 or set(channels) == {op.groups}


def _suits_the_weights(kernel: jax.Array, *others: Any, op: Convolution) -> bool:
    return _has_a_kernel(op, op.groups * kernel.shape[-2], kernel.shape[-1])


def _suits_the_ends(x: jax.Array, dy: jax.Array, winners: Any, *, op: Convolution) -> bool:
    return _has_a_kernel(op, x.shape[-1], dy.shape[-1])


@kernel("convolution", as_images, lambda x, kernel, bias, op: _suits_the_weights(kernel, op=op))
def _output(x: jax.Array, kernel: jax.Array, bias: jax.Array, *, op: Convolution) -> tuple[jax.Array, Any]:
    y = xla_convolution.convolve(x, op._on_its_own_axes(kernel), op.window, op.groups) + bias
    if not (op.pool or op.relu):
        return y, None
    y, winners = max_and_winner(y, window=op._tiles)
    return (jax.nn.relu(y), jnp.where(y > 0, winners, -1)) if op.relu else (y, winners)


@kernel("convolution_input_gradient", as_images, _suits_the_weights)
def _input_gradient(kernel: jax.Array, dy: jax.Array, winners: Any, *, op: Convolution) -> jax.Array:
    dy, kernel = op.unpooled(dy, winners), op._on_its_own_axes(kernel)
    return xla_convolution.input_gradient(dy, kernel, op.window, op.groups)


@kernel("convolution_weight_gradients", as_images, _suits_the_ends)
def _weight_gradients(x: jax.Array, dy: jax.Array, winners: Any, *, op: Convolution) -> tuple[jax.Array, ...]:
    dy = op.unpooled(dy, winners)
    return _on_four_axes(xla_convolution.kernel_gradient(x, dy, op.window, op.groups)), summed_rows(dy)
