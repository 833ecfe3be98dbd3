"""Operators that move, take apart and join arrays. Going back, each entry of `dy` returns to its source."""

import numbers
from collections.abc import Callable, Sequence
from itertools import pairwise, takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from funnet.core import LayerError
from funnet.core.arguments import whole_number
from funnet.graph.operator import Arrays, Axis, Changes, Operator, Symbolic, along, moving, require_fixed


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


def concatenate(parts: Sequence[Any], axis: int | None = 0) -> Any:
    """`parts`, end to end along `axis`. Each gets its own stretch of `dy`."""
    if axis is None:
        return concatenate([reshape(part, -1) for part in parts])

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return jax.lax.split(dy, [x.shape[axis] for x in operands], axis % dy.ndim)

    return moving("concatenate", lambda *xs: jnp.concatenate(xs, axis), pull, along(axis))(*parts)


def stack(parts: Sequence[Any], axis: int = 0) -> Any:
    """`parts`, side by side along a new axis."""

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return jnp.unstack(dy, axis=axis)

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        return axis % (ranks[at] + 1)

    return moving("stack", lambda *xs: jnp.stack(xs, axis), pull, first_mixed)(*parts)


def index(x: Any, key: Any, length: int | None = None) -> Any:
    """`x[key]`, as in NumPy. An entry that is taken twice gets both gradients."""
    keys = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Symbolic) for part in jax.tree.leaves(keys)):
        raise TypeError("an index must be fixed, not a node; close over an array of indices, or use np.where")
    keys = tuple(np.array(part) if isinstance(part, list | np.ndarray | jax.Array) else part for part in keys)

    def value(x: jax.Array) -> jax.Array:
        if length is not None and x.shape[:1] != (length,):
            raise LayerError(f"it unpacks {length} values, but is given the shape {x.shape}")
        _require_in_range(keys, x.shape)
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

    return moving("index", value, pull, first_mixed, f"[{', '.join(map(_shown, keys))}]")(x)


def unpack(x: Any, length: int) -> list[Any]:
    """The rows of `x`, of which there must be `length` whenever the graph runs."""
    return [index(x, row, length) for row in range(length)]


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """`x`, cut along `axis` into so many equal pieces, or at these indices."""
    require_fixed(indices_or_sections, "where np.split cuts")
    if not isinstance(indices_or_sections, numbers.Number):
        cuts = [None, *np.asarray(indices_or_sections).tolist(), None]
        return [index(x, _on_axis(axis, slice(start, stop))) for start, stop in pairwise(cuts)]
    count = whole_number(indices_or_sections, "the number of pieces")

    def in_pieces(x: jax.Array) -> jax.Array:
        at = normalize_axis_index(axis, x.ndim)
        if x.shape[at] % count != 0:
            raise ValueError(f"axis {axis} has the size {x.shape[at]}, which is no multiple of {count}")
        return x.reshape(*x.shape[:at], count, x.shape[at] // count, *x.shape[at + 1 :])

    pieces = reshaping("split", in_pieces)(x)
    return [index(pieces, _on_axis(axis if axis >= 0 else axis - 1, piece)) for piece in range(count)]


def _on_axis(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis, and takes the others whole."""
    whole = (slice(None),)
    return (*whole * axis, key) if axis >= 0 else (..., key, *whole * (-axis - 1))


def _require_in_range(keys: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    """NumPy refuses an index out of range, which JAX would clamp. A symbolic size may be as small as 1."""

    def stand_in(key: Any) -> Any:
        ends = (key.start, key.stop, key.step) if isinstance(key, slice) else ()
        return slice(None) if any(map(is_symbolic_dim, ends)) else key

    try:
        np.broadcast_to(False, [1 if is_symbolic_dim(n) else n for n in shape])[tuple(map(stand_in, keys))]
    except IndexError as error:
        if any(map(is_symbolic_dim, shape)):
            raise IndexError(f"{error}, where each symbolic size counts as 1") from None
        raise


def _shown(key: Any) -> str:
    if isinstance(key, slice):
        ends = ("" if n is None else str(n) for n in (key.start, key.stop, key.step))
        return ":".join(ends).removesuffix(":")
    if isinstance(key, np.ndarray):
        return str(key.tolist()) if key.size <= 8 else f"{key.size} indices"
    return "..." if key is Ellipsis else str(key)
