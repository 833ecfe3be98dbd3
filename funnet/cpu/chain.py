"""A chain whose neighbours may run as one kernel. Its parts, paths, weights and keys are those of `connect`.

A batch norm's output is cheap to make again from its cache, so the layer after it need not keep it.

The backward pass goes by the cache, and not by the parts. So a copy whose parts are wrapped, as when an
error is being located, can still go back from a fused forward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax

from funnet.core import chain
from funnet.core.builtin import marked
from funnet.core.calls import Part, PartCache, output_like
from funnet.core.combinator import Parts
from funnet.core.errors import LayerError
from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.paths import join
from funnet.core.state import Kept, Static, Wrapped, record
from funnet.core.types import Cache, PartKey, Tree, Weights
from funnet.cpu import convolution, norms
from funnet.cpu.barrier import barrier
from funnet.cpu.norms import BatchCache
from funnet.cpu.pooling import place_of
from funnet.cpu.swapping import guarded_formula, kind_of, suit_the_kernels
from funnet.guards.guarded import checked_dy
from funnet.guards.inputs import is_array
from funnet.kernels.window import Sizes

_LARGEST_POOL = 11


@record
class _Fused(Wrapped):
    """The cache of a fused run, at its first part."""

    layer: Static[Layer]


@record
class _Absorbed:
    """The cache of the run's other parts."""

    y: ShapeTree


def connect(*layers: Layer, **named: Layer) -> Layer:
    """`fn.connect`, with fusion, and with batch norms' outputs left out of the cache."""
    parts = Parts(connect, layers, named, conform=False)
    keys, ordered = list(parts), list(parts.layers.values())
    fusions = {at: fusion_of(ordered[number : number + 3]) for number, at in enumerate(keys)}

    def run_from(number: int, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, dict[PartKey, PartCache]]:
        """Run this part, and any that are fused with it."""
        first = keys[number]
        if (fusion := fusions[first]) is None or not (is_array(x) and suit_the_kernels(weights[first], x)):
            y, cache = parts[first].forward(weights[first], x, mode)
            return y, {first: cache}
        run, like = keys[number : number + fusion.length], x
        for at in run:  # Each part refuses here what it would refuse alone.
            like = output_like(parts[at].layer, weights[at], like, mode)
        y, cache = Part(fusion.layer).forward(weights[first], x, mode)
        caches = dict.fromkeys(run, replace(cache, inner=_Absorbed(ShapeTree.of(y))))
        return y, caches | {first: replace(cache, inner=_Fused(cache.inner, Static(fusion.layer)))}

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        modes, cache, norm = mode.split(len(keys)), dict[PartKey, PartCache](), None
        while (number := len(cache)) < len(keys):
            at, (y, caches) = keys[number], run_from(number, weights, x, modes[number])
            cache |= caches
            if norm is not None:
                cache[at] = replace(cache[at], inner=_without_input(cache[at].inner, x, norm))
            x, norm = y, _batch_cache_in(caches[at]) if kind_of(ordered[number]) == "batch_norm" else None
        return x, cache

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        grads = {}
        for at in reversed(keys):
            own = _with_input(cache[at].inner, dy)
            if isinstance(own, _Absorbed):
                dy, grads[at] = _checked(dy, own.y.tree, parts[at]), ()
            elif isinstance(own, _Fused):
                dy, grads[at] = own.layer.value.backward(weights[at], own.inner, dy)
            else:
                dy, grads[at] = parts[at].backward(weights[at], replace(cache[at], inner=own), dy)
        return dy, grads

    return marked(parts.combine(chain.chained_init(parts), forward, backward), "native connect", {})


def _checked(dy: Tree, y: jax.ShapeDtypeStruct, part: Part) -> Tree:
    try:
        return checked_dy(dy, y)
    except LayerError as error:
        raise LayerError(error.reason, join(part.key), part.layer.name) from None


class Fusion(NamedTuple):
    """A layer with the weights of the first of `length` neighbours, and the output of the last."""

    layer: Layer
    length: int


def fusion_of(layers: Sequence[Layer]) -> Fusion | None:
    """The longest run at the start of `layers` that has a kernel. Only the first of a run has weights."""
    first, kinds = layers[0], [*map(kind_of, layers[:3]), "", ""]
    if kinds[:2] == ["batch_norm", "relu"]:
        return Fusion(guarded_formula(first, partial(norms.batch_formula, relu=True)), 2)
    if kinds[0] not in ("conv1d", "conv2d") or first.settings["groups"] != 1:
        return None
    # ReLU keeps the order of values, so it gives the same before a max pool as after it.
    pool, relu, count = None, False, 1
    for layer in layers[1:3]:
        if kind_of(layer) == "relu" and not relu:
            relu = True
        elif kind_of(layer) == kinds[0].replace("conv", "max_pool") and not pool and _tile(layer):
            pool = _tile(layer)
        else:
            break
        count += 1
    formula = partial(convolution.formula, pool=pool or convolution.NO_POOL, relu=relu)
    return Fusion(guarded_formula(first, formula), count) if count > 1 else None


def _tile(pool: Layer) -> Sizes | None:
    """The height and width of a pool's windows, if they lie side by side with no padding."""
    place = place_of(pool)
    is_unpadded = place.pads is not None and not any(map(any, place.pads))
    fits = is_unpadded and place.size == place.stride and 1 < max(place.size) <= _LARGEST_POOL
    return (*place.size, 1)[:2] if fits else None


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Input:
    """Stands in a cache for the layer's input. The number tells it from the marks of chains inside."""

    number: int


@record
class _WithoutInput(Wrapped):
    norm: BatchCache
    mark: _Input


def _batch_cache_in(cache: Cache) -> BatchCache | None:
    """The cache of a batch norm that ran on the kernels, if `cache` is one inside its guards."""
    while isinstance(cache, Wrapped):
        cache = cache.inner
    return cache.rest if isinstance(cache, Kept) and isinstance(cache.rest, BatchCache) else None


def _without_input(cache: Cache, x: jax.Array, norm: BatchCache) -> Cache:
    """`cache`, with a mark wherever it holds the very array `x`, which `norm` can make again."""
    if not any(leaf is x for leaf in jax.tree.leaves(cache)):
        return cache
    mark = _Input(sum(map(_is_mark, jax.tree.leaves(cache, is_leaf=_is_mark))))
    return _WithoutInput(jax.tree.map(lambda leaf: mark if leaf is x else leaf, cache), norm, mark)


def _with_input(cache: Cache, dy: Tree) -> Cache:
    """Undo `_without_input`.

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
