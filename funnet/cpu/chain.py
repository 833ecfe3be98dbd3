"""A chain whose neighbours may run as one kernel. Its parts, paths, weights and keys are those of `connect`.

The backward pass goes by the cache, and not by the parts. So a copy whose parts are wrapped, as when an
error is being located, can still go back from a fused forward pass.
"""

from dataclasses import replace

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
from funnet.core.state import Static, Wrapped, record
from funnet.core.types import Cache, PartKey, Tree, Weights
from funnet.cpu.fusion import fusion_of
from funnet.cpu.recomputing import batch_cache_in, with_input, without_input
from funnet.cpu.swapping import kind_of, suit_the_kernels
from funnet.guards.guarded import checked_dy
from funnet.guards.inputs import is_array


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
                cache[at] = replace(cache[at], inner=without_input(cache[at].inner, x, norm))
            x, norm = y, batch_cache_in(caches[at]) if kind_of(ordered[number]) == "batch_norm" else None
        return x, cache

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        grads = {}
        for at in reversed(keys):
            own = with_input(cache[at].inner, dy)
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
