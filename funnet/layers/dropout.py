"""Dropout."""

import numbers
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Layer, LayerError, Mode, Weights, builtin, formula, no_weights
from funnet.core.mode import require_mode
from funnet.validation.guarded import guarded


@builtin
@formula("y = x * mask / (1 - rate) if training else x", "dx = dy * mask / (1 - rate) if training else dy")
def dropout(rate: float) -> Layer:
    """In training, set each element to zero with probability `rate`. At inference, do nothing.

    The elements that are kept are divided by 1 − rate, so that the expected value does not change. Once the
    mask is drawn, the layer only multiplies by constants. So `dy` goes through the same mask and the same
    division.
    """
    keep = share_kept(rate, "dropout's rate")

    def forward(weights: Weights, x: jax.Array, mode: Any) -> tuple[jax.Array, jax.Array | None]:
        if not mode.training or keep == 1:
            return x, None
        mask = jax.random.uniform(mode.key, x.shape, jnp.float32) < keep
        return jnp.where(mask, x / keep, 0), mask

    def backward(weights: Weights, mask: jax.Array | None, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return dy if mask is None else jnp.where(mask, dy / keep, 0), ()

    return guarded(
        Layer(no_weights, forward, backward, name="dropout"),
        precision="fastest",
        needs=partial(needs_a_key, keep),
        independent="steps",
    )


def share_kept(rate: float, what: str) -> float:
    """`1 − rate`, or say why `rate` cannot be `what`."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise ValueError(f"{what} must be at least 0 and less than 1, not {rate!r}")
    return 1 - float(rate)


def needs_a_key(keep: float, weights: Weights, mode: Mode) -> None:
    """Refuse a mode from which no mask could be drawn."""
    require_mode(mode)
    if mode.training and keep < 1 and mode.key is None:
        raise LayerError("dropout needs a key in training; pass fn.training(key) as the mode")
