"""Which neighbours in a chain run as one kernel. Only the first of them ever has weights."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from funnet.core.layer import Layer
from funnet.cpu import convolution, norms
from funnet.cpu.pooling import place_of
from funnet.cpu.swapping import guarded_formula, kind_of
from funnet.kernels.window import Sizes

_LARGEST_POOL = 11


class Fusion(NamedTuple):
    """A layer with the weights of the first of `length` neighbours, and the output of the last."""

    layer: Layer
    length: int


def fusion_of(layers: Sequence[Layer]) -> Fusion | None:
    """The longest run at the start of `layers` that has a kernel."""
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
