"""Making layers: recording a constructor's arguments, and putting code around a layer's functions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec

from funnet.core.layer import Layer, set_fields
from funnet.core.mode import Mode
from funnet.utils.trees import Cache, Tree, Weights

P = ParamSpec("P")


def builtin(function: Callable[P, Layer]) -> Callable[P, Layer]:
    """Give each layer that `function` makes its arguments as `settings`, and `function` as `made_by`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def make(*args: P.args, **named: P.kwargs) -> Layer:
        layer, given = function(*args, **named), signature.bind(*args, **named)
        given.apply_defaults()
        return as_made_by(make, layer, given.arguments)

    return make


def formula(forward: str, backward: str) -> Callable[[Callable[P, Layer]], Callable[P, Layer]]:
    """Give each layer that a constructor makes this `formula`, with a line for each part between `; `."""
    texts = forward.replace("; ", "\n"), backward.replace("; ", "\n")

    def decorate(function: Callable[P, Layer]) -> Callable[P, Layer]:
        @functools.wraps(function)
        def make(*args: P.args, **named: P.kwargs) -> Layer:
            return set_fields(function(*args, **named), formula=texts)

        return make

    return decorate


def as_made_by(maker: Callable[..., Any] | None, layer: Layer, settings: Mapping[str, Any]) -> Layer:
    """A copy of `layer` with this origin. A rewrite may trust it to compute just what its settings say."""
    copy = dataclasses.replace(layer, settings={name: _immutable(value) for name, value in settings.items()})
    return set_fields(copy, made_by=maker, wrapping=layer.wrapping)


def _immutable(value: Any) -> Any:
    """`value` with tuples for lists and read-only copies of dicts, so that no later change reaches it."""
    if type(value) is dict:
        return MappingProxyType({key: _immutable(item) for key, item in value.items()})
    return tuple(map(_immutable, value)) if type(value) in (list, tuple) else value


Around = Callable[..., tuple[Tree, Tree]]
"""It takes one of a layer's functions, and then that function's arguments."""


def wrap(layer: Layer, around_forward: Around, around_backward: Around, **changes: Any) -> Layer:
    """`layer`, with `around_forward(layer.forward, weights, x, mode)` as its forward, and likewise back.

    A plain definition is wrapped as a forward that keeps nothing, and `products` as a backward.
    `inspect.getsource` of the new forward or backward shows the old one, which has the formula.
    """
    definition: Any = layer.plain

    def keeping_nothing(*args: Any, **named: Any) -> tuple[Tree, Cache]:
        return definition(*args, **named), ()

    def plain(weights: Weights, x: Tree, mode: Mode, **named: Any) -> Tree:
        return around_forward(keeping_nothing, weights, x, mode, **named)[0]

    functions: dict[str, Any] = dict(
        forward=functools.wraps(layer.forward)(functools.partial(around_forward, layer.forward)),
        backward=functools.wraps(layer.backward)(functools.partial(around_backward, layer.backward)),
        plain=definition and plain,
        products=layer.products and functools.partial(around_backward, layer.products),
    )
    return dataclasses.replace(layer, **functions | changes)
