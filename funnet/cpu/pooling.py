"""Pools on the kernels of `native/pooling.cc`."""

import math
from typing import NamedTuple

import jax

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Static
from funnet.core.types import Cache, Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.shapes import as_images, like_images_of, over_images
from funnet.cpu.swapping import kind_of
from funnet.guards.sliding import Sliding, sliding
from funnet.kernels import pooling as on_xla
from funnet.kernels.window import MOST_SLICES, Window
from funnet.layers.pooling import counts
from funnet.padding.masks import Mask

MOST_TAPS = 127  # A winner is one byte.


@kernel
def max_pool(x: jax.Array, *, window: Window) -> tuple[jax.Array, jax.Array]:
    return on_xla.max_and_winner(x, window)


@kernel
def max_pool_gradient(winners: jax.Array, dy: jax.Array, *, window: Window) -> jax.Array:
    return on_xla.route_to_winner(winners, dy, window)


@kernel
def sum_pool(x: jax.Array, *, window: Window) -> jax.Array:
    return on_xla.window_sum(x, window)


@kernel
def sum_pool_gradient(dy: jax.Array, *, window: Window) -> jax.Array:
    return on_xla.share_out(dy, window)


class _Cache(NamedTuple):
    window: Static[Window]
    winners: jax.Array | None = None
    mask: Mask = None


def place_of(pool: Layer) -> Sliding:
    """A pool's window, from its settings."""
    size, stride, padding = (pool.settings[name] for name in ("window", "stride", "padding"))
    rank = 1 if (kind_of(pool) or pool.name).endswith("1d") else 2  # A bare layer has only its name.
    return sliding(pool.name, rank, size, size if stride is None else stride, padding)


def max_gains(pool: Layer) -> bool:
    """XLA is as fast on a window of 2 × 2."""
    return 4 < math.prod(place_of(pool).size) <= MOST_TAPS


def average_gains(pool: Layer) -> bool:
    """XLA is faster on any window that it takes as a sum of slices, since it divides in the same pass."""
    return math.prod(place_of(pool).size) > MOST_SLICES


def max_formula(bare: Layer) -> Layer:
    """`max_pool1d` or `max_pool2d`."""
    place = place_of(bare)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        y, winners = max_pool(as_images(x), window=over_images(place(x.shape)))
        return like_images_of(x, y), _Cache(Static(place(x.shape)), winners)

    def backward(weights: Weights, cache: _Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        assert cache.winners is not None
        dx = max_pool_gradient(cache.winners, as_images(dy), window=over_images(cache.window.value))
        return like_images_of(dy, dx), ()

    return bare.replace(forward=forward, backward=backward)


def average_formula(bare: Layer) -> Layer:
    """`avg_pool1d` or `avg_pool2d`."""
    place = place_of(bare)

    def forward(weights: Weights, x: jax.Array, mode: Mode, mask: Mask = None) -> tuple[jax.Array, Cache]:
        window = place(x.shape)
        sums = like_images_of(x, sum_pool(as_images(x), window=over_images(window)))
        return sums / counts(window, mask), _Cache(Static(window), mask=mask)

    def backward(weights: Weights, cache: _Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        window = cache.window.value
        shares = as_images(dy / counts(window, cache.mask))
        return like_images_of(dy, sum_pool_gradient(shares, window=over_images(window))), ()

    return bare.replace(forward=forward, backward=backward)
