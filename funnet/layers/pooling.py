"""Pooling."""

import jax

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Static
from funnet.core.types import Cache, Weights
from funnet.kernels.pooling import max_and_winner, route_to_winner, window_max
from funnet.layers.common import floats, gradient, require_floats, weightless
from funnet.layers.sliding import IMAGE, Padding, Size, sliding


def max_pool2d(window: Size, stride: Size | None = None, padding: Padding = "valid") -> Layer:
    """Keep the largest element of each window of `(batch, height, width, channels)`.

    The stride defaults to the window. Padding is not data, so it counts as −∞.

    Each output is a copy of one input, its window's winner, so `dy` goes to the winner and the
    others get zero. Of equal elements the first wins. Where windows overlap, gradients add up.
    """
    place = sliding("max_pool2d", 2, window, window if stride is None else stride, padding, pooled=True)

    def init(key: jax.Array, x: jax.ShapeDtypeStruct) -> Weights:
        require_floats(x, IMAGE)
        place(x.shape)
        return ()

    def plain(weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        x = floats(x, IMAGE)
        return window_max(x, place(x.shape))

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, Cache]:
        x = floats(x, IMAGE)
        placed = place(x.shape)
        y, winner = max_and_winner(x, placed)
        return y, (winner, Static(placed))

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[jax.Array, Weights]:
        winner, placed = cache
        return route_to_winner(winner, gradient(dy, winner.shape), placed.value), ()

    return weightless(forward, backward, "max_pool2d", plain).replace(init=init)
