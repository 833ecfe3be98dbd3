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
from funnet.layers.shared.aligning import aligning
from funnet.layers.shared.checks import weightless
from funnet.layers.shared.masks import (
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
    """`operator`, for operands of which some are `Padded`. The result is as long as the shortest of those."""

    def forward(weights: Weights, x: tuple[Any, ...], mode: Mode) -> tuple[Tree, Cache]:
        values, flags = [values_of(operand) for operand in x], tuple(map(is_padded, x))
        mask, ranks = common_mask([mask_of(operand) for operand in x]), [jnp.ndim(value) for value in values]
        assert mask is not None
        mixed = min(operator.first_mixed(ranks, at) for at, flag in enumerate(flags) if flag)
        sums_time = operator.name == "sum" and mixed == 1 < mask.ndim  # Zeros add nothing, so this one may.
        fill = 0 if sums_time else 1  # Zeros would give a logarithm or a quotient an infinite slope.
        filled = (zeroed(v, mask, fill) if flag else v for v, flag in zip(values, flags, strict=True))
        y, cache = operator.forward((), tuple(filled), mode)
        if not sums_time and (mixed < mask.ndim or y.shape[: mask.ndim] != mask.shape):
            raise LayerError(
                f"{operator.name} of {describe(x)} would mix steps, and so padding with data; on Padded, "
                "only sum may work along time, so use a layer such as global_avg_pool()"
            )
        kept = None if sums_time else mask
        return padded(y, kept), (cache, mask, kept, Static(flags))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        own, mask, kept, flags = cache
        dx = (
            None if is_known_zero(d) else d
            for d in operator.backward((), own, unpadded_gradient(dy, kept))[0]
        )
        each = zip(dx, flags.value, strict=True)
        return tuple(padded_gradient(d, mask) if flag else d for d, flag in each), ()

    return aligning(weightless(forward, backward, operator.name))
