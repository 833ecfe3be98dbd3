"""Put code around a layer's functions, and keep all else about it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights

Around = Callable[..., tuple[Tree, Tree]]
"""It takes one of a layer's functions, and then that function's arguments."""


def wrap(layer: Layer, around_forward: Around, around_backward: Around, **changes: Any) -> Layer:
    """`layer`, with `around_forward(layer.forward, weights, x, mode)` as its forward, and likewise back.

    A plain definition is wrapped as a forward that keeps nothing, and `products` as a backward.
    `inspect.getsource` of the new backward shows the old one, which has the formula.
    """
    definition: Any = layer.plain

    def keeping_nothing(*args: Any, **named: Any) -> tuple[Tree, Cache]:
        return definition(*args, **named), ()

    def plain(weights: Weights, x: Tree, mode: Mode, **named: Any) -> Tree:
        return around_forward(keeping_nothing, weights, x, mode, **named)[0]

    functions: dict[str, Any] = dict(
        forward=functools.partial(around_forward, layer.forward),
        backward=functools.wraps(layer.backward)(functools.partial(around_backward, layer.backward)),
        plain=definition and plain,
        products=layer.products and functools.partial(around_backward, layer.products),
    )
    return dataclasses.replace(layer, **functions | changes)
