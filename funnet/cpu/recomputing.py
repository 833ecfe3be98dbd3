"""A batch norm's output is cheap to make again from its cache, so the layer after it need not keep it."""

import dataclasses

import jax

from funnet.core.state import Kept, Wrapped, record
from funnet.core.types import Cache, Tree
from funnet.cpu.barrier import barrier
from funnet.cpu.norms import BatchCache


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
    """Stands in a cache for the layer's input."""


@record
class _WithoutInput(Wrapped):
    norm: BatchCache


def batch_cache_in(cache: Cache) -> BatchCache | None:
    """The cache of a batch norm that ran on the kernels, if `cache` is one inside its guards."""
    while isinstance(cache, Wrapped):
        cache = cache.inner
    return cache.rest if isinstance(cache, Kept) and isinstance(cache.rest, BatchCache) else None


def without_input(cache: Cache, x: jax.Array, norm: BatchCache) -> Cache:
    """`cache`, with a mark wherever it holds the very array `x`, which `norm` can make again."""
    if not any(leaf is x for leaf in jax.tree.leaves(cache)):
        return cache
    return _WithoutInput(jax.tree.map(lambda leaf: _Input() if leaf is x else leaf, cache), norm)


def with_input(cache: Cache, dy: Tree) -> Cache:
    """Undo `without_input`.

    The input is made once `dy` exists. Otherwise XLA would see the same work twice, and keep the first.
    """
    if not isinstance(cache, _WithoutInput):
        return cache
    channels = cache.norm.channels._replace(scale=barrier(cache.norm.channels.scale, dy))
    x, is_mark = cache.norm._replace(channels=channels).output(), lambda node: isinstance(node, _Input)
    return jax.tree.map(lambda leaf: x if is_mark(leaf) else leaf, cache.inner, is_leaf=is_mark)
