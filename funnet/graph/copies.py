"""Operators that make an array larger. Going back, an entry gets the sum of its copies' gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from numpy.lib.array_utils import normalize_axis_index

from funnet.core.gradients import wide
from funnet.graph.arrays import as_shape, reshape
from funnet.graph.operator import Arrays, Changes, along, moving, operator, require_fixed, unbroadcast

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
