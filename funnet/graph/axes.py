"""Operators that give the same entries other axes. Going back, `dy` gets the operand's axes again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from funnet.graph.operator import Arrays, Axis, Changes, Operator, moving, require_fixed


def reshape(x: Any, shape: int | Sequence[int]) -> Any:
    """The same entries in another shape."""
    sizes = as_shape(shape)
    return reshaping("reshape", lambda x: x.reshape(sizes))(x)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Any:
    """`x`, with new axes of size 1 at these places."""
    return reshaping("expand_dims", lambda x: jnp.expand_dims(x, axis))(x)


def squeeze(x: Any, axis: Axis = None) -> Any:
    """`x` without these axes of size 1, by default all of them."""
    return reshaping("squeeze", lambda x: jnp.squeeze(x, axis))(x)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """The axes in the order `axes`, by default reversed."""
    order = None if axes is None else normalize_axis_tuple(tuple(axes), len(axes))
    return _permuting("transpose", lambda rank: range(rank)[::-1] if order is None else order)(x)


def swapaxes(x: Any, axis1: int, axis2: int) -> Any:
    """`x`, in which two axes have traded places."""

    def order(rank: int) -> list[int]:
        first, second = normalize_axis_index(axis1, rank), normalize_axis_index(axis2, rank)
        return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]

    return _permuting("swapaxes", order)(x)


def reshaping(name: str, value: Callable[[jax.Array], jax.Array]) -> Operator:
    """An operator that keeps the entries in their order. Leading axes that keep their sizes stay apart."""
    return moving(name, value, lambda xs, y, dy: [dy.reshape(xs[0].shape)], lambda ranks, at: ranks[at])


def as_shape(shape: Any) -> tuple[Any, ...]:
    """One size or several, as a tuple. Under `jax.export`, a size may be symbolic."""
    require_fixed(shape, "a shape")
    return tuple(np.atleast_1d(shape).tolist())


def _permuting(name: str, order: Callable[[int], Sequence[int]]) -> Operator:
    """An operator that puts the axes in `order(rank)`. The inverse permutation puts them back."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [jnp.transpose(dy, np.argsort(order(dy.ndim)).tolist())]

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        return next((place for place, axis in enumerate(order(ranks[at])) if place != axis), ranks[at])

    return moving(name, lambda x: jnp.transpose(x, order(x.ndim)), pull, first_mixed)
