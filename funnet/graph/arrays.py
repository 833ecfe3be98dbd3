"""Operators that move or combine the entries of arrays.

Most are linear, and so are their own forward rule. Their backward rule is their transpose, which
returns each entry of `dy` to where it came from.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funnet.core.errors import LayerError
from funnet.graph.operator import Arrays, Changes, FirstMixed, Operator, Pull, Symbolic, operator, unbroadcast

Axis = int | tuple[int, ...] | None


def sum(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The sum over `axis`, by default all. Every term gets the sum's gradient."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [_restored(dy, operands[0], axis)]

    return _linear("sum", lambda x: jnp.sum(x, axis, keepdims=keepdims), pull, _along(axis))(x)


def mean(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The mean over `axis`, by default all. Every term gets an equal share of its gradient."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        [x] = operands
        return [_restored(dy, x, axis) / math.prod(x.shape[at] for at in _axes(x, axis))]

    return _linear("mean", lambda x: jnp.mean(x, axis, keepdims=keepdims), pull, _along(axis))(x)


def largest(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The largest entry over `axis`. The first of equal ones takes the whole gradient."""
    return _chosen("amax", jnp.max, jnp.argmax, axis, keepdims)(x)


def smallest(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """As `largest`, for the smallest."""
    return _chosen("amin", jnp.min, jnp.argmin, axis, keepdims)(x)


def reshape(x: Any, shape: int | Sequence[int]) -> Any:
    """The same entries in another shape."""
    shape = tuple(np.atleast_1d(shape).tolist())
    return _moving(
        "reshape",
        lambda x: x.reshape(shape),
        lambda xs, y, dy: [dy.reshape(xs[0].shape)],
        lambda ranks, at: ranks[at],
    )(x)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """The axes in the order `axes`, by default reversed."""
    order = None if axes is None else normalize_axis_tuple(tuple(axes), len(axes))
    back = None if order is None else np.argsort(order).tolist()
    moved = _along(None if order is None else tuple(at for at, axis in enumerate(order) if at != axis))
    return _moving(
        "transpose", lambda x: jnp.transpose(x, order), lambda xs, y, dy: [jnp.transpose(dy, back)], moved
    )(x)


def concatenate(parts: Sequence[Any], axis: int | None = 0) -> Any:
    """`parts`, end to end along `axis`. Each gets its own stretch of `dy`."""
    if axis is None:
        return concatenate([reshape(part, -1) for part in parts])

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return jnp.split(dy, np.cumsum([x.shape[axis] for x in operands[:-1]], dtype=int), axis)

    return _moving("concatenate", lambda *xs: jnp.concatenate(xs, axis), pull, _along(axis))(*parts)


def stack(parts: Sequence[Any], axis: int = 0) -> Any:
    """`parts`, side by side along a new axis."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return jnp.unstack(dy, axis=axis)

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        return axis % (ranks[at] + 1)

    return _moving("stack", lambda *xs: jnp.stack(xs, axis), pull, first_mixed)(*parts)


def index(x: Any, key: Any, length: int | None = None) -> Any:
    """`x[key]`, as in NumPy. An entry that is taken twice gets both gradients."""
    keys = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Symbolic) for part in jax.tree.leaves(keys)):
        raise TypeError("an index must be fixed, not a node; close over an array of indices, or use np.where")
    keys = tuple(np.array(part) if isinstance(part, list | np.ndarray | jax.Array) else part for part in keys)

    def value(x: jax.Array) -> jax.Array:
        if length is not None and x.shape[:1] != (length,):
            raise LayerError(f"it unpacks {length} values, but is given the shape {x.shape}")
        np.broadcast_to(False, x.shape)[keys]  # NumPy refuses an index out of range, which JAX would clamp.
        return x[keys]

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [jnp.zeros_like(operands[0]).at[keys].add(dy)]

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        whole = len(list(takewhile(lambda part: isinstance(part, slice) and part == slice(None), keys)))
        if whole < len(keys) and keys[whole] is Ellipsis:
            taken = [
                part.ndim if getattr(part, "dtype", None) == np.bool_ else part is not None for part in keys
            ]
            return ranks[0] - int(np.sum(taken[whole + 1 :]))
        return whole if whole < len(keys) else ranks[0]

    return _moving("index", value, pull, first_mixed, f"[{', '.join(map(_shown, keys))}]")(x)


def unpack(x: Any, length: int) -> list[Any]:
    """The rows of `x`, of which there must be `length` whenever the graph runs."""
    return [index(x, row, length) for row in range(length)]


def _matmul_pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
    """`da = dy @ bᵀ` and `db = aᵀ @ dy`, with a vector as one row on the left or one column on the right."""
    a, b = operands
    if b.ndim == 1:
        b, dy = b[:, None], dy[..., None]
    if a.ndim == 1:
        a, dy = a[None], dy[..., None, :]
    gradients = unbroadcast(dy @ b.mT, a.shape), unbroadcast(a.mT @ dy, b.shape)
    return [gradient.reshape(x.shape) for gradient, x in zip(gradients, operands, strict=True)]


def _matmul_push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array:
    (a, b), (da, db) = operands, changes
    return jnp.zeros_like(y) + (0 if da is None else da @ b) + (0 if db is None else a @ db)


def _matmul_mixes(ranks: Sequence[int], at: int) -> int:
    """Times one matrix on the right, each row on the left stays apart."""
    return ranks[0] - 1 if at == 0 and ranks[1] <= 2 else 0


matmul = operator("matmul", jnp.matmul, _matmul_pull, _matmul_push, _matmul_mixes, "@")


def _linear(
    name: str,
    value: Callable[..., jax.Array],
    pull: Pull,
    mixed: FirstMixed,
    symbol: str = "",
    moves: bool = False,
) -> Operator:
    def push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array:
        return value(
            *(jnp.zeros_like(x) if dx is None else dx for x, dx in zip(operands, changes, strict=True))
        )

    return operator(name, value, pull, push, mixed, symbol, moves)


_moving = partial(_linear, moves=True)


def _along(axis: Axis) -> FirstMixed:
    """For an operator that works along these axes, by default all."""
    return lambda ranks, at: (
        0 if axis is None else min(normalize_axis_tuple(axis, ranks[at]), default=ranks[at])
    )


def _chosen(name: str, reduce: Any, position: Any, axis: Axis, keepdims: bool) -> Operator:
    def winners(x: jax.Array) -> jax.Array:
        axes = sorted(_axes(x, axis))
        moved = jnp.moveaxis(x, axes, range(len(axes)))
        rows = moved.reshape(-1, *moved.shape[len(axes) :])
        mask = jax.nn.one_hot(position(rows, 0), len(rows), dtype=bool, axis=0)
        return jnp.moveaxis(mask.reshape(moved.shape), range(len(axes)), axes)

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [jnp.where(winners(operands[0]), _restored(dy, operands[0], axis), 0)]

    def push(operands: Arrays, y: jax.Array, changes: Any) -> jax.Array:
        return jnp.sum(jnp.where(winners(operands[0]), changes[0], 0), axis, keepdims=keepdims)

    return operator(name, lambda x: reduce(x, axis, keepdims=keepdims), pull, push, _along(axis))


def _axes(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _restored(dy: jax.Array, x: jax.Array, axis: Axis) -> jax.Array:
    """`dy`, copied along the axes that a reduction took from `x`."""
    axes = _axes(x, axis)
    return jnp.broadcast_to(dy.reshape([1 if at in axes else n for at, n in enumerate(x.shape)]), x.shape)


def _shown(key: Any) -> str:
    if isinstance(key, slice):
        ends = ("" if n is None else str(n) for n in (key.start, key.stop, key.step))
        return ":".join(ends).removesuffix(":")
    if isinstance(key, np.ndarray):
        return str(key.tolist()) if key.size <= 8 else f"{key.size} indices"
    return "..." if key is Ellipsis else str(key)
