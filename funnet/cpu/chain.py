"""A chain whose neighbours may run as one kernel. Its parts, paths, weights and keys are those of `connect`.

The backward pass goes by the cache, and not by the parts. So a copy whose parts are wrapped, as when an
error is being located, can still go back from a fused forward pass.
"""

import jax

from funnet.core import chain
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
from funnet.cpu.swapping import suit_the_kernels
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
    """`fn.connect`, with fusion."""
    parts = Parts(connect, layers, named, conform=False)
    keys, ordered = list(parts), list(parts.layers.values())
    fusions = {at: fusion_of(ordered[number : number + 3]) for number, at in enumerate(keys)}

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        cache: dict[PartKey, PartCache] = {}
        for number, (at, part_mode) in enumerate(zip(keys, mode.split(len(keys)), strict=True)):
            if at in cache:
                continue
            if (fusion := fusions[at]) is None or not (is_array(x) and suit_the_kernels(weights[at], x)):
                x, cache[at] = parts[at].forward(weights[at], x, part_mode)
                continue
            run, like = keys[number : number + fusion.length], x
            for key in run:  # Each part refuses here what it would refuse alone.
                like = output_like(parts[key].layer, weights[key], like, part_mode)
            x, own = Part(fusion.layer).forward(weights[at], x, part_mode)
            absorbed = PartCache(_Absorbed(ShapeTree.of(x)), own.x, own.has_gradient)
            cache |= dict.fromkeys(run, absorbed)
            cache[at] = PartCache(_Fused(own.inner, Static(fusion.layer)), own.x, own.has_gradient)
        return x, cache

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        grads = {}
        for at in reversed(keys):
            own = cache[at].inner
            if isinstance(own, _Absorbed):
                dy, grads[at] = _checked(dy, own.y.tree, parts[at]), ()
            elif isinstance(own, _Fused):
                dy, grads[at] = own.layer.value.backward(weights[at], own.inner, dy)
            else:
                dy, grads[at] = parts[at].backward(weights[at], cache[at], dy)
        return dy, grads

    return parts.combine(chain.chained_init(parts), forward, backward)


def _checked(dy: Tree, y: jax.ShapeDtypeStruct, part: Part) -> Tree:
    try:
        return checked_dy(dy, y)
    except LayerError as error:
        raise LayerError(error.reason, join(part.key), part.layer.name) from None
