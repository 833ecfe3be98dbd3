"""What a weight was made of, so that a kernel can use that in its place.

A scan copies each block's weights out of their stack, and an adapter adds a product to a kernel. With few
rows, either takes about as long as the layer does. So while a layer is traced, such a weight is noted with
its origin. A kernel that asks for the origin reads the parts, and XLA drops the weight that nothing uses. Any
other code takes the weight as it is, and the results differ only by rounding.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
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


# By the id of the weight. Each thread has its own, which is empty outside `noting`.
_ORIGINS = ContextVar[Mapping[int, Block | LowRank]]("origins", default=MappingProxyType({}))


@contextmanager
def noting(origins: Iterable[tuple[jax.Array, Block | LowRank]]) -> Iterator[None]:
    """Note each of these arrays with its origin, for the length of a `with`."""
    alive = list(origins)  # While it lives, no other array can have its id.
    token = _ORIGINS.set({**_ORIGINS.get(), **{id(array): origin for array, origin in alive}})
    try:
        yield
    finally:
        _ORIGINS.reset(token)


def noting_blocks(blocks: Any, stacks: Any, number: jax.Array) -> AbstractContextManager[None]:
    """Note that each array of the pytree `blocks` is block `number` of its counterpart in `stacks`."""
    pairs = zip(jax.tree.leaves(blocks), jax.tree.leaves(stacks), strict=True)
    return noting((block, Block(stack, number)) for block, stack in pairs)


def origin_of(array: jax.Array) -> Block | LowRank | None:
    """What this very array was made of, if that was noted."""
    return _ORIGINS.get().get(id(array))


def as_block(array: jax.Array) -> Block:
    """Where `array` lies. One that is from no stack is the only block of its own."""
    origin = origin_of(array)
    return origin if isinstance(origin, Block) else Block(array[None], jnp.int32(0))
