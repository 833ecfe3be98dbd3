"""Where a block of a stacked array came from, so that a kernel can read it there.

A scan copies each block's weights out of their stack. With few rows, that takes longer than their products.
So while a scan's body is traced, each such copy is noted with its place. A kernel that asks for the place
reads the stack itself, and XLA drops the copy that nothing uses. The results are the same either way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax


class Block(NamedTuple):
    """The place of `stack[number]`."""

    stack: jax.Array
    number: jax.Array


_PLACES: dict[int, Block] = {}  # By the id of the copy, which lives for as long as its entry does.


@contextmanager
def noting_places(blocks: Any, stacks: Any, number: jax.Array) -> Iterator[None]:
    """Note that each array of the pytree `blocks` is block `number` of its counterpart in `stacks`."""
    pairs = zip(jax.tree.leaves(blocks), jax.tree.leaves(stacks), strict=True)
    own = {id(block): Block(stack, number) for block, stack in pairs}
    _PLACES.update(own)
    try:
        yield
    finally:
        for key in own:
            _PLACES.pop(key, None)


def place_of(array: jax.Array) -> Block | None:
    """Where this very array was copied from, if that was noted."""
    return _PLACES.get(id(array))
