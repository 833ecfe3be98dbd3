"""Operators on `Padded` values. Those that keep the steps apart keep the mask. Others are refused."""

from typing import Any

import jax.numpy as jnp

from funnet.core import Cache, Layer, LayerError, Tree, Weights, describe
from funnet.graph.node import Node
from funnet.graph.operator import Operator, is_known_zero
from funnet.utils.padded import is_padded, values_of
from funnet.validation.guarded import weightless
from funnet.validation.padding import merged

TRUTH = Operator(
    *weightless(lambda w, x, mode: (x[0] != 0, ()), lambda w, cache, dy: ((None,), ()), ""), name="truth"
)
"""Numbers as booleans."""


def on_padded(node: Node, operands: tuple[Any, ...]) -> Layer:
    """The node's operator, for operands of which some are `Padded`. The shortest sets the length."""
    operator, ranks = node.operator, [jnp.ndim(values_of(operand)) for operand in operands]
    assert operator is not None and node.shape is not None
    masks = {at: operand.mask for at, operand in enumerate(operands) if is_padded(operand)}
    mixed, mask = min(operator.first_mixed(ranks, at) for at in masks), masks[min(masks)]
    sums_time = operator.name == "sum" and mixed == 1 < mask.ndim  # Zeros add nothing, so this one may.
    if not sums_time and (mixed < mask.ndim or node.shape[: mask.ndim] != mask.shape):
        raise LayerError(
            f"{operator.name} of {describe(operands)} would mix steps, and so padding with data; on Padded, "
            "only sum may work along time, so use a layer such as global_avg_pool()"
        )

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        dx, _ = operator.backward(weights, cache, dy)
        return tuple(None if is_known_zero(change) else change for change in dx), ()

    # Elsewhere the padding is ones, since zeros would give a logarithm or a quotient an infinite derivative.
    rule = merged(fill=0, keeps_steps=False) if sums_time else merged(fill=1)
    return rule(Layer(operator.init, operator.forward, backward, name=operator.name))
