"""Which arrays of a decoding pass come from `generate`'s context alone, and so are the same in every pass.

They are known by identity. A combinator that only routes them hands on the very arrays, and a layer or a
graph operator that reads nothing else makes more of them. Whatever other code computes counts as a step's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

from funnet.utils.padded import is_padded
from funnet.utils.trees import Tree

# By id. While an array is kept here, no other can have its id.
_ARRAYS = ContextVar[dict[int, Any] | None]("context", default=None)


@contextmanager
def with_context(context: Tree) -> Iterator[None]:
    """For the length of one pass, follow what is made of `context`, unless that is `None`."""
    token = _ARRAYS.set(None if context is None else {})
    try:
        as_context(context)
        yield
    finally:
        _ARRAYS.reset(token)


def as_context(tree: Tree) -> Tree:
    """`tree`, whose arrays are now known to come from the context alone."""
    if (arrays := _ARRAYS.get()) is not None:
        arrays.update((id(leaf), leaf) for leaf in jax.tree.leaves(tree))
    return tree


def is_context(x: Any) -> bool:
    """Whether this very array, or the values of this `Padded`, come from the context alone."""
    return id(x.values if is_padded(x) else x) in (_ARRAYS.get() or {})
