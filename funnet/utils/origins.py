"""What an array was made of, so that an operation can use that in its place.

A scan copies each block's arrays out of their stack, and an adapter adds a product to a kernel. With few
rows, either takes about as long as the layer does. So while a layer is traced, such an array is noted with
its origin. An operation that asks for the origin reads the parts, and XLA drops the array that nothing uses.
Any other code takes the array as it is, and the results differ only by rounding.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Block(NamedTuple):
    """`stack[number]`."""

    stack: jax.Array
    number: jax.Array


class LowRank(NamedTuple):
    """`base + down @ up`."""

    base: jax.Array
    down: jax.Array
    up: jax.Array


class Copy(NamedTuple):
    """The values of `source`, perhaps in another dtype, or as a constant."""

    source: jax.Array


class Unpacked(Copy):
    """Nearly the values of `source`, made again for one layer's backward, which may write over them."""


class Transposed(NamedTuple):
    """`source.T`."""

    source: jax.Array


class Scattered(NamedTuple):
    """Zeros, to which each value of `source` was added in one place."""

    source: jax.Array


class Masked(NamedTuple):
    """`source`, with zeros where `mask` is false."""

    source: jax.Array
    mask: jax.Array


# Each array with its origin, by the array's id. While it is kept here, no other array can have that id.
_ORIGINS = ContextVar[dict[int, tuple[jax.Array, Any]] | None]("origins", default=None)


@contextmanager
def noting(origins: Iterable[tuple[jax.Array, Any]] = ()) -> Iterator[None]:
    """For the length of a `with`, know these arrays' origins, and any that are given to `noted`."""
    outer, new = _ORIGINS.get(), {id(pair[0]): pair for pair in origins}
    token = _ORIGINS.set(outer if outer is not None and not new else (outer or {}) | new)
    try:
        yield
    finally:
        _ORIGINS.reset(token)


def noted(array: jax.Array, origin: Any) -> jax.Array:
    """`array`, whose origin is now known if this is inside `noting` and under `jit`."""
    if (origins := _ORIGINS.get()) is not None and isinstance(array, jax.core.Tracer):
        origins.setdefault(id(array), (array, origin))
    return array


def noting_blocks(blocks: Any, stacks: Any, number: jax.Array) -> AbstractContextManager[None]:
    """Note that each array of the pytree `blocks` is block `number` of its counterpart in `stacks`."""
    pairs = zip(jax.tree.leaves(blocks), jax.tree.leaves(stacks), strict=True)
    return noting((block, Block(stack, number)) for block, stack in pairs)


def origin_of(array: Any) -> Any:
    """What this very array was made of, or `None` if that was not noted."""
    return (_ORIGINS.get() or {}).get(id(array), (None, None))[1]


def in_its_stack(array: Any) -> Any:
    """The `Block` that a float32 array is, or else the array."""
    origin = origin_of(array)
    return origin if isinstance(origin, Block) and array.dtype == jnp.float32 else array


def copied_out(tree: Any) -> Any:
    """`tree`, with an array in place of each `Block`."""
    return jax.tree.map(lambda a: a.stack[a.number] if is_block(a) else a, tree, is_leaf=is_block)


def is_block(node: Any) -> bool:
    """For use as `is_leaf`."""
    return isinstance(node, Block)


def cast(array: Any, dtype: Any) -> jax.Array:
    """`jnp.asarray`, with its origin noted."""
    return _copy(jnp.asarray(array, dtype), array)


def as_constants(tree: Any) -> Any:
    """`stop_gradient`, with the origins noted."""
    return jax.tree.map(_copy, jax.lax.stop_gradient(tree), tree)


def _copy(new: jax.Array, source: Any) -> jax.Array:
    return new if new is source else noted(new, Copy(source))


def unrounded(array: jax.Array) -> jax.Array:
    """`array` in float32. If it was rounded from that dtype, both casts are saved."""
    origin = origin_of(array)
    if array.dtype != jnp.float32 and isinstance(origin, Copy) and origin.source.dtype == jnp.float32:
        return jnp.asarray(origin.source)
    if array.dtype != jnp.float32 and isinstance(origin, Block) and origin_of(origin.stack):
        stack = unrounded(origin.stack)
        return noted(stack[origin.number], Block(stack, origin.number))
    return cast(array, jnp.float32)


def added(first: jax.Array, second: jax.Array) -> jax.Array:
    """`first + second`. The CPU widens bfloat16 to add it, so there it takes the unrounded values."""
    is_narrow = jnp.result_type(first) == jnp.result_type(second) == jnp.bfloat16
    if is_narrow and origin_of(first) and jax.default_backend() == "cpu":
        return cast(unrounded(first) + unrounded(second), jnp.bfloat16)
    return jnp.add(first, second)


def original(array: jax.Array) -> jax.Array:
    """The array of which this one is a copy, or a copy of a copy, or else this one."""
    return original(origin.source) if isinstance(origin := origin_of(array), Copy) else array


def is_same(first: jax.Array, second: jax.Array) -> bool:
    """Whether the origins show that two arrays have the same values, up to rounding."""
    first, second = original(first), original(second)
    origins = origin_of(first), origin_of(second)
    if all(isinstance(origin, Transposed) for origin in origins):
        return is_same(*(origin.source for origin in origins))
    return first is second
