"""A walk over the layers that a network calls once each, one after another."""

from collections.abc import Callable

from funnet.core import Layer
from funnet.core.builtin import unedited
from funnet.core.layer import tap_around
from funnet.core.paths import join

# These call each part once, and hand on its gradients as they are.
_CALL_ONCE = (
    "connect",
    "native connect",
    "branch",
    "parallel",
    "residual",
    "recompute",
    "bidirectional",
    "tied",
)


def with_each_call(layer: Layer, change: Callable[[str, Layer], Layer], path: str = "") -> Layer:
    """`layer`, with `change(path, part)` for each such part, in order. Any other combinator is one part."""
    if (inside := tap_around(layer)) is not None:
        return inside.again(with_each_call(inside.layer, change, path))
    if unedited(layer) not in _CALL_ONCE or layer.rebuild is None:
        return change(path, layer)
    parts = {at: with_each_call(part, change, join(path, at)) for at, part in layer.parts.items()}
    return layer if parts == layer.parts else layer.rebuild(parts)
