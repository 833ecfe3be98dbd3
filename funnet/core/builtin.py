"""What a built-in layer knows of its origin: its constructor's arguments, and that nobody has edited it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec

from funnet.core.layer import Layer, layers_in

P = ParamSpec("P")


def builtin(constructor: Callable[P, Layer]) -> Callable[P, Layer]:
    """Give each layer that `constructor` makes its `settings`, and mark it as unedited."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def make(*args: P.args, **named: P.kwargs) -> Layer:
        layer, given = constructor(*args, **named), signature.bind(*args, **named)
        given.apply_defaults()
        return marked(layer, constructor.__name__, given.arguments)

    return make


def marked(layer: Layer, constructor: str, settings: Mapping[str, Any]) -> Layer:
    """`layer`, as the unedited result of a constructor."""
    copy = dataclasses.replace(layer, settings={name: _immutable(value) for name, value in settings.items()})
    object.__setattr__(copy, "_unedited", constructor)
    return copy


def unedited(layer: Layer) -> str | None:
    """The name of the constructor that made `layer`, or `None` if it is a user's own or has been edited.

    A rewrite may trust such a layer to compute just what its settings say. It cannot trust `name`,
    which anyone may choose. Every way of copying a layer clears the mark, except a new `name` or `exact`.
    """
    return layer._unedited


def kind_inside(layer: Layer) -> str | None:
    """`unedited` of the layer under any rules and taps. Its forward is that layer's."""
    return unedited(layer) if layer._inside is None else kind_inside(layer._inside.layer)


def every_layer(net: Layer, path: str = "") -> Iterator[tuple[str, Layer]]:
    """`layers_in`, with those in an automatic twin too."""
    for at, layer in layers_in(net, path):
        yield at, layer
        if unedited(layer) == "automatic":
            yield from every_layer(layer.settings["net"], at)


def _immutable(value: Any) -> Any:
    """`value` with tuples for lists and read-only copies of dicts, so that no later change reaches it."""
    if type(value) is dict:
        return MappingProxyType({key: _immutable(item) for key, item in value.items()})
    return tuple(map(_immutable, value)) if type(value) in (list, tuple) else value
