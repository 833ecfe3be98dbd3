"""Linear operators. Each is its own forward rule, and its backward rule is its transpose."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from funnet.graph.operator import Arrays, Changes, FirstMixed, OnIntegers, Operator, Pull, operator

Axis = int | tuple[int, ...] | None


def linear(
    name: str,
    value: Callable[..., jax.Array],
    pull: Pull,
    mixed: FirstMixed,
    symbol: str = "",
    integers: OnIntegers = "computes",
) -> Operator:
    """The operator `y = value(*operands)`, whose transpose is `pull`."""

    def push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array:
        return value(
            *(jnp.zeros_like(x) if dx is None else dx for x, dx in zip(operands, changes, strict=True))
        )

    return operator(name, value, pull, push, mixed, symbol, integers)


moving = partial(linear, integers="moves")
"""A linear operator that only moves or copies entries, and so leaves integers as they are."""


def along(axis: Axis) -> FirstMixed:
    """For an operator that works along these axes, by default all."""
    return lambda ranks, at: (
        0 if axis is None else min(normalize_axis_tuple(axis, ranks[at]), default=ranks[at])
    )
