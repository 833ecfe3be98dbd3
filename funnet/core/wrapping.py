"""Put code around a layer's functions, and keep all else about it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from funnet.core.functions import Backward
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights


def wrap(
    layer: Layer, around: Callable[..., tuple[Tree, Cache]], backward: Backward, **changes: Any
) -> Layer:
    """`layer`, with this `backward`, and with `around(layer.forward, weights, x, mode)` as its forward.

    A plain definition runs inside `around` too, as a forward that keeps nothing. `inspect.getsource`
    of the new backward shows the old one, which has the formula.
    """
    definition: Any = layer.plain

    def keeping_nothing(*args: Any, **named: Any) -> tuple[Tree, Cache]:
        return definition(*args, **named), ()

    def plain(weights: Weights, x: Tree, mode: Mode, **named: Any) -> Tree:
        return around(keeping_nothing, weights, x, mode, **named)[0]

    return dataclasses.replace(
        layer,
        forward=functools.partial(around, layer.forward),
        backward=functools.wraps(layer.backward)(backward),
        plain=None if definition is None else plain,
        **changes,
    )
