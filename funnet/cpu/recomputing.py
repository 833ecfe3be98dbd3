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
    """Stands in a cache for the layer's input. The number tells it from the marks of chains inside."""

    number: int


@record
class _WithoutInput(Wrapped):
    norm: BatchCache
    mark: _Input


def batch_cache_in(cache: Cache) -> BatchCache | None:
    """The cache of a batch norm that ran on the kernels, if `cache` is one inside its guards."""
    while isinstance(cache, Wrapped):
        cache = cache.inner
    return cache.rest if isinstance(cache, Kept) and isinstance(cache.rest, BatchCache) else None


def without_input(cache: Cache, x: jax.Array, norm: BatchCache) -> Cache:
    """`cache`, with a mark wherever it holds the very array `x`, which `norm` can make again."""
    if not any(leaf is x for leaf in jax.tree.leaves(cache)):
        return cache
    mark = _Input(sum(map(_is_mark, jax.tree.leaves(cache, is_leaf=_is_mark))))
    return _WithoutInput(jax.tree.map(lambda leaf: mark if leaf is x else leaf, cache), norm, mark)


def with_input(cache: Cache, dy: Tree) -> Cache:
    """Undo `without_input`.

    The input is made once `dy` exists. Otherwise XLA would see the same work twice, and keep the first.
    """
    if not isinstance(cache, _WithoutInput):
        return cache
    channels = cache.norm.channels._replace(scale=barrier(cache.norm.channels.scale, dy))
    x = cache.norm._replace(channels=channels).output()
    return jax.tree.map(
        lambda leaf: x if _is_mark(leaf) and leaf == cache.mark else leaf, cache.inner, is_leaf=_is_mark
    )


def _is_mark(node: object) -> bool:
    return isinstance(node, _Input)
