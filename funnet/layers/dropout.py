"""Dropout."""

import numbers

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_mode
from funnet.core.types import Weights
from funnet.layers.shared.checks import checked_dy, floats, weightless
from funnet.layers.shared.masks import stepwise


def dropout(rate: float) -> Layer:
    """In training, zero each element with probability `rate`; at inference, do nothing.

    The survivors are divided by 1 − rate, which keeps the mean. For a given mask that is a product
    with a constant, so `dy` goes through the same mask and the same division.
    """
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise ValueError(f"dropout's rate must be at least 0 and less than 1, not {rate!r}")
    keep = 1 - float(rate)

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array | None]:
        x = floats(x)
        require_mode(mode)
        if not mode.training or keep == 1:
            return x, None
        if mode.key is None:
            raise LayerError("dropout needs a key in training; pass fn.training(key) as the mode")
        mask = jax.random.uniform(mode.key, x.shape, jnp.float32) < keep
        return jnp.where(mask, x / keep, 0), mask

    def backward(weights: Weights, mask: jax.Array | None, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy if mask is None else jnp.where(mask, checked_dy(dy, mask.shape) / keep, 0), ()

    return stepwise(weightless(forward, backward, "dropout"))
