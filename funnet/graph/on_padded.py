"""Operators on `Padded` values. Those that keep the steps apart keep the mask. Others are refused."""

from typing import Any

import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.padded import is_padded
from funnet.core.state import Static
from funnet.core.types import Cache, Tree, Weights
from funnet.graph.operator import Operator, is_known_zero
from funnet.layers.common import weightless
from funnet.layers.padding import (
    common_mask,
    mask_of,
    padded,
    padded_gradient,
    unpadded_gradient,
    values_of,
    zeroed,
)

TRUTH = Operator(
    *weightless(lambda w, x, mode: (x[0] != 0, ()), lambda w, cache, dy: ((None,), ()), ""), name="truth"
)
"""Numbers as booleans."""


def on_padded(operator: Operator) -> Layer:
    """`operator`, for operands of which some are `Padded`. A step is real where it is in all of those."""

    def forward(weights: Weights, x: tuple[Any, ...], mode: Mode) -> tuple[Tree, Cache]:
        values, flags = [values_of(operand) for operand in x], tuple(map(is_padded, x))
        mask, ranks = common_mask([mask_of(operand) for operand in x]), [jnp.ndim(value) for value in values]
        assert mask is not None
        # Ones, where zeros would give a logarithm or a quotient an infinite slope.
        filled = (
            zeroed(value, mask, 1) if flag else value for value, flag in zip(values, flags, strict=True)
        )
        y, cache = operator.forward((), tuple(filled), mode)
        mixed = min(operator.first_mixed(ranks, at) for at, flag in enumerate(flags) if flag)
        if mixed < mask.ndim or y.shape[: mask.ndim] != mask.shape:
            raise LayerError(
                f"{operator.name} of {describe(x)} would mix steps, and so padding with data; on Padded, "
                "operators may change only the axes after time, so use a layer such as global_avg_pool()"
            )
        return padded(y, mask), (cache, mask, Static(flags))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        own, mask, flags = cache
        dx = (
            None if is_known_zero(d) else d
            for d in operator.backward((), own, unpadded_gradient(dy, mask))[0]
        )
        return tuple(
            padded_gradient(d, mask) if flag else d for d, flag in zip(dx, flags.value, strict=True)
        ), ()

    return weightless(forward, backward, operator.name)
