"""Convolutions on the kernels of `native/convolution.cc`, alone or with the ReLU and max pool after them."""

from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Static, record
from funnet.core.types import Cache, Tree, Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_images, as_rows, bias_of, like_images_of, over_images
from funnet.guards.sliding import sliding
from funnet.kernels import convolution as on_xla
from funnet.kernels.per_example import Convolved, Each, Outer, scaled
from funnet.kernels.pooling import max_and_winner, route_to_winner
from funnet.kernels.window import Sizes, Window

NO_POOL = (1, 1)


@kernel
def convolution(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, window: Window, pool: Sizes, relu: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The output and, with a pool or ReLU, the winners. One that ReLU cut off is -1."""
    y = on_xla.convolve_plainly(x, kernel, window, 1) + bias[None, None, None]
    if pool == NO_POOL and not relu:
        return y, None
    y, winners = max_and_winner(y, _tiles(window, pool))
    return (jax.nn.relu(y), jnp.where(y > 0, winners, -1)) if relu else (y, winners)


@kernel
def convolution_input_gradient(
    kernel: jax.Array, dy: jax.Array, winners: jax.Array | None, *, window: Window, pool: Sizes, relu: bool
) -> jax.Array:
    return on_xla.spread_and_convolve(_unpooled(dy, winners, window, pool), kernel, window, 1)


@kernel
def convolution_weight_gradients(
    x: jax.Array, dy: jax.Array, winners: jax.Array | None, *, window: Window, pool: Sizes, relu: bool
) -> tuple[jax.Array, jax.Array]:
    dy = _unpooled(dy, winners, window, pool)
    return on_xla.by_convolution(x, dy, window, 1), dy.sum(axis=(0, 1, 2))


@kernel
def convolution_example_gradients(
    x: jax.Array, dy: jax.Array, winners: jax.Array | None, *, window: Window, pool: Sizes, relu: bool
) -> jax.Array:
    """Each example's gradient of the kernel, as `(batch, patch, features)`."""
    return Convolved.of(x, _unpooled(dy, winners, window, pool), window).each()


@record
class _Convolved(Convolved):
    """`Convolved`, on the kernels. If anything was fused, `dy` is the gradient of what came after it."""

    winners: jax.Array | None
    pool: Sizes = field(metadata={"static": True})
    relu: bool = field(metadata={"static": True})

    def each(self) -> jax.Array:
        return convolution_example_gradients(self.x, self.dy, self.winners, **self._settings)

    def total(self, scales: jax.Array | None = None) -> jax.Array:
        dy = scaled(self.dy, scales)
        return as_rows(convolution_weight_gradients(self.x, dy, self.winners, **self._settings)[0])

    def outer(self) -> Outer:
        dy = _unpooled(self.dy, self.winners, self.window, self.pool)
        return Convolved(self.x, dy, self.real, self.window, 1).outer()

    @property
    def _settings(self) -> dict[str, Any]:
        return dict(window=self.window, pool=self.pool, relu=self.relu)


def _unpooled(dy: jax.Array, winners: jax.Array | None, window: Window, pool: Sizes) -> jax.Array:
    return dy if winners is None else route_to_winner(winners, dy, _tiles(window, pool))


def _tiles(window: Window, pool: Sizes) -> Window:
    return Window(window.output, pool, pool, (1, 1), ((0, 0), (0, 0)))


class _Cache(NamedTuple):
    x: jax.Array
    winners: jax.Array | None
    window: Static[Window]


def formula(bare: Layer, pool: Sizes = NO_POOL, relu: bool = False) -> Layer:
    """`conv1d` or `conv2d` in one group, and after it a max pool that tiles its output, and ReLU."""
    settings = bare.settings

    def kernel_for(weights: Weights, window: Window) -> jax.Array:
        return weights["kernel"].reshape(*window.size, *weights["kernel"].shape[-2:])

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        arguments = (settings[name] for name in ("window", "stride", "padding", "dilation"))
        window = over_images(sliding(bare.name, x.ndim - 2, *arguments)(x.shape))
        own = kernel_for(weights, window), bias_of(weights, settings["features"])
        y, winners = convolution(as_images(x), *own, window=window, pool=pool, relu=relu)
        return like_images_of(x, y), _Cache(x, winners, Static(window))

    def backward(weights: Weights, cache: _Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        x, window, upstream = cache.x, cache.window.value, (as_images(dy), cache.winners)
        kernel = kernel_for(weights, window)
        dx = convolution_input_gradient(kernel, *upstream, window=window, pool=pool, relu=relu)
        dkernel, dbias = convolution_weight_gradients(
            as_images(x), *upstream, window=window, pool=pool, relu=relu
        )
        return like_images_of(x, dx), {"kernel": dkernel.reshape(weights["kernel"].shape), "bias": dbias}

    def products(weights: Weights, cache: _Cache, dy: jax.Array) -> tuple[jax.Array, Tree]:
        x, window, winners = as_images(cache.x), cache.window.value, cache.winners
        kernel = _Convolved.of(x, as_images(dy), window, winners=winners, pool=pool, relu=relu)
        passed = kernel.dy if winners is None else jnp.where(winners >= 0, kernel.dy, 0)
        return backward(weights, cache, dy)[0], {"kernel": kernel, "bias": Each.summing(passed)}

    return bare.replace(forward=forward, backward=backward, products=products)
