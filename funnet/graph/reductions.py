"""Operators that reduce some axes of an array to one value. Going back, `dy` is copied along those axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from funnet.graph.elementwise import sqrt
from funnet.graph.operator import Arrays, Axis, Changes, Operator, along, linear, operator
from funnet.utils.arguments import real_number
from funnet.utils.gradients import wide


def sum(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The sum over `axis`, by default all. Every term gets the sum's gradient."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [_restored(dy, operands[0], axis)]

    return linear("sum", lambda x: jnp.sum(x, axis, keepdims=keepdims), pull, along(axis))(x)


def mean(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The mean over `axis`, by default all. Every term gets an equal share of its gradient."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        [x] = operands
        return [_restored(dy, x, axis) / _count(x, axis)]

    return linear("mean", lambda x: jnp.mean(x, axis, keepdims=keepdims), pull, along(axis))(x)


def largest(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The largest entry over `axis`. The first of equal ones takes the whole gradient."""
    return _chosen("amax", jnp.max, jnp.argmax, axis, keepdims)(x)


def smallest(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """As `largest`, for the smallest."""
    return _chosen("amin", jnp.min, jnp.argmin, axis, keepdims)(x)


def var(x: Any, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """`Σ (x − mean)² / (n − ddof)` over `axis`, by default all.

    Its derivative is `2 (x − mean) / (n − ddof)`. The mean moves too, but the deviations sum to zero, so
    that adds nothing.
    """
    ddof = real_number(ddof, "ddof")

    def value(x: jax.Array) -> jax.Array:
        return jnp.sum(deviations(x) ** 2, axis, keepdims=keepdims) / divisor(x)

    def deviations(x: jax.Array) -> jax.Array:
        x = x.astype(wide(x.dtype))
        return x - jnp.mean(x, axis, keepdims=True)

    def divisor(x: jax.Array) -> jax.Array:
        return jnp.maximum(_count(x, axis) - ddof, 0)

    def derivatives(x: jax.Array) -> jax.Array:
        return 2 * deviations(x) / divisor(x)

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        [x] = operands
        return [derivatives(x) * _restored(dy, x, axis)]

    def push(operands: Arrays, y: jax.Array, changes: Any) -> jax.Array:
        return jnp.sum(derivatives(operands[0]) * changes[0], axis, keepdims=keepdims).astype(y.dtype)

    return operator("var", value, pull, push, along(axis))(x)


def std(x: Any, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    """The square root of `var`."""
    return sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


def _chosen(name: str, reduce: Any, position: Any, axis: Axis, keepdims: bool) -> Operator:
    def winners(x: jax.Array) -> jax.Array:
        axes = sorted(_axes(x, axis))
        moved = jnp.moveaxis(x, axes, range(len(axes)))
        rows = moved.reshape(-1, *moved.shape[len(axes) :])
        mask = jax.lax.broadcasted_iota(int, rows.shape, 0) == position(rows, 0, keepdims=True)
        return jnp.moveaxis(mask.reshape(moved.shape), range(len(axes)), axes)

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [jnp.where(winners(operands[0]), _restored(dy, operands[0], axis), 0)]

    def push(operands: Arrays, y: jax.Array, changes: Any) -> jax.Array:
        return jnp.sum(jnp.where(winners(operands[0]), changes[0], 0), axis, keepdims=keepdims)

    return operator(name, lambda x: reduce(x, axis, keepdims=keepdims), pull, push, along(axis), "", "moves")


def _axes(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _count(x: jax.Array, axis: Axis) -> int:
    return math.prod(x.shape[at] for at in _axes(x, axis))


def _restored(dy: jax.Array, x: jax.Array, axis: Axis) -> jax.Array:
    """`dy`, copied along the axes that a reduction took from `x`."""
    axes = _axes(x, axis)
    return jnp.broadcast_to(dy.reshape([1 if at in axes else n for at, n in enumerate(x.shape)]), x.shape)
