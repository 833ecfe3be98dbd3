"""Operators that move or copy entries. Going back, an entry gets the sum of its copies' gradients."""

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
from funnet.graph.operator import (
    Arrays,
    Axis,
    Changes,
    Operator,
    Symbolic,
    along,
    moving,
    operator,
    require_fixed,
)
from funnet.utils.arguments import whole_number
from funnet.utils.gradients import unbroadcast, wide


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


_COPYING_MODES = "edge", "reflect", "symmetric", "wrap"


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Any:
    """`x`, copied along new leading axes and along those of size 1."""
    sizes = as_shape(shape)

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        return [unbroadcast(dy, operands[0].shape)]

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        return ranks[at] if ranks[at] == len(sizes) else 0

    return moving("broadcast_to", lambda x: jnp.broadcast_to(x, sizes), pull, first_mixed)(x)


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Any:
    """Each entry along `axis` several times in a row. `repeats` is one count, or one for each entry."""
    if axis is None:
        return repeat(reshape(x, -1), repeats, 0)
    counts: Any = repeats if is_symbolic_dim(repeats) else _counts(repeats, "np.repeat's counts")

    def value(x: jax.Array) -> jax.Array:
        return jnp.repeat(x, counts, normalize_axis_index(axis, x.ndim))

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        shape, at = operands[0].shape, axis % dy.ndim
        if isinstance(counts, np.ndarray):
            return [_to_sources(dy, at, shape[at], lambda places: jnp.repeat(places, counts))]
        copies = dy.reshape(*shape[: at + 1], counts, *shape[at + 1 :])  # This is faster than a scatter.
        return [jnp.sum(copies, at + 1, wide(dy.dtype))]

    return moving("repeat", value, pull, along(axis))(x)


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """`x` with a border, which holds a constant or, in the other modes, copies of entries of `x`."""
    if mode not in ("constant", *_COPYING_MODES):
        raise ValueError(
            f"np.pad of graph nodes has the modes constant, {', '.join(_COPYING_MODES)}; not {mode!r}"
        )
    require_fixed(constant_values, "np.pad's constant")
    if mode != "constant" and np.any(constant_values):
        raise ValueError(f"constant_values goes with np.pad's mode 'constant', not {mode!r}")
    given = _counts(pad_width, "np.pad's widths")

    def widths(rank: int) -> list[list[int]]:
        """The border before and after each axis."""
        try:
            return np.broadcast_to(given, (rank, 2)).tolist()
        except ValueError:
            raise ValueError(
                f"give one width, one pair, or a pair for each of {rank} axes: {pad_width}"
            ) from None

    def padded(x: jax.Array, fill: Any) -> jax.Array:
        options = {"constant_values": fill} if mode == "constant" else {}
        return jnp.pad(x, widths(x.ndim), mode, **options)

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        for axis, (size, width) in enumerate(zip(operands[0].shape, widths(dy.ndim), strict=True)):
            dy = _unpadded(dy, axis, size, width, mode) if any(width) else dy
        return [dy]

    def push(operands: Arrays, y: jax.Array, changes: Any) -> jax.Array:
        return padded(changes[0], 0)  # A constant does not change.

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        return next((axis for axis, width in enumerate(widths(ranks[at])) if any(width)), ranks[at])

    return operator("pad", lambda x: padded(x, constant_values), pull, push, first_mixed, "", "moves")(x)


def _unpadded(dy: jax.Array, axis: int, size: int, width: list[int], mode: str) -> jax.Array:
    """The gradient before one axis of this size was padded."""
    if mode == "constant":
        return jax.lax.slice_in_dim(dy, width[0], width[0] + size, axis=axis)
    return _to_sources(dy, axis, size, lambda places: jnp.pad(places, width, mode))


def _to_sources(dy: jax.Array, axis: int, size: int, copy: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Add each entry of `dy` to the one that it is a copy of. Copying the places `0, 1, ...` shows which."""
    zeros = jnp.zeros((*dy.shape[:axis], size, *dy.shape[axis + 1 :]), wide(dy.dtype))
    return zeros.at[(*[slice(None)] * axis, copy(jnp.arange(size)))].add(dy.astype(zeros.dtype))


def _counts(value: Any, what: str) -> Any:
    """`value` as an int, or as an array of them that is the caller's no longer."""
    require_fixed(value, what)
    counts = np.array(value)
    if counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ValueError(f"{what} must be whole numbers, 0 or more, not {value!r}")
    return counts.item() if counts.size == 1 else counts
