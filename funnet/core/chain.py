"""Chains: `connect` and `>>`."""

from typing import Any

import jax

from funnet.core.building import builtin
from funnet.core.combinator import Parts, Rebuild
from funnet.core.decoding import Cursor
from funnet.core.functions import Decode, Init
from funnet.core.layer import Layer, require_layer
from funnet.core.mode import Mode
from funnet.core.part import output_like
from funnet.utils.trees import Cache, Tree, Weights


@builtin
def connect(*layers: Layer, **named: Layer) -> Layer:
    """Chain layers, so that they run one after another in the order written.

    The weights of `connect(a, b)` are a tuple with an entry for each layer. If you name the layers, as in
    `connect(encoder=a, head=b)`, the weights are a dict.

    The backward pass is the chain rule. The layers run in reverse, each on its own cache, and each layer's
    `dx` becomes the `dy` of the layer before it.
    """
    parts = Parts(connect, layers, named, conform=False)  # Each dx goes on as it is, with no cast.

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        cache = {}
        for at, part_mode in zip(parts, mode.split(len(parts)), strict=True):
            x, cache[at] = parts[at].forward(weights[at], x, part_mode)
        return x, cache

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        grads = {}
        for at in reversed(parts):
            dy, grads[at] = parts[at].backward(weights[at], cache[at], dy)
        return dy, grads

    # For numbered parts, it turns the dicts into tuples.
    return parts.combine(chained_init(parts), forward, backward, decode=chained_decode(parts))


def chained_init(parts: Parts) -> Init:
    """A chain's `init`. Each part's example has the shapes of the output before it."""

    def init(key: jax.Array, x: Tree) -> Weights:
        weights = {}
        for at, part_key in zip(parts, jax.random.split(key, len(parts)), strict=True):
            weights[at] = parts[at].init(part_key, x)
            x = output_like(parts[at].layer, weights[at], x)
        return weights

    return init


def chained_decode(parts: Parts) -> Decode:
    """A chain's `decode`. Its state is a list, with that of each part."""

    def decode(weights: Weights, x: Tree, states: Tree, at: Cursor) -> tuple[Tree, Tree]:
        parts.require_weights(weights)
        along_time = [n for n, part in enumerate(parts.values()) if part.layer.independent != "steps"]
        new = []
        for n, (key, part) in enumerate(parts.items()):
            is_last = not along_time or n >= along_time[-1]
            x, state = part.decode(weights[key], x, None if states is None else states[n], at, is_last)
            new.append(state)
        return x, new

    return decode


def _splice(self: Layer, other: Layer) -> Layer:
    """`self >> other`: one chain, in which an unedited positional chain on either side is opened up."""
    require_layer(other, "the right side of >>")
    return _Spliced(self, other)


Layer.__rshift__ = _splice  # type: ignore[method-assign]


class _Spliced(Layer):
    """Two sides that become their chain when any attribute is first read.

    Making a chain takes a step for each part. If each `net = net >> layer` of a loop made one, the loop
    would take time in proportion to the square of its length.
    """

    def __init__(self, left: Layer, right: Layer) -> None:
        _fields(self)["sides"] = left, right

    def __getattribute__(self, name: str) -> Any:
        layers: list[Layer] = []
        waiting: list[Layer] = [self]
        while waiting:
            side = waiting.pop()
            if sides := _fields(side).get("sides"):
                waiting += reversed(sides)
            else:
                layers += side.parts.values() if _is_open(side.rebuild) else [side]
        _fields(self).update(vars(connect(*layers)))
        object.__setattr__(self, "__class__", Layer)
        _fields(self).pop("sides", None)
        return getattr(self, name)


def _fields(layer: Layer) -> dict[str, Any]:
    """`vars(layer)`, which leaves a `_Spliced` as it is."""
    return object.__getattribute__(layer, "__dict__")


def _is_open(rebuild: object) -> bool:
    """It goes by the constructor's name, since `native` has a `connect` of its own."""
    if not isinstance(rebuild, Rebuild) or rebuild.by_name:
        return False
    return getattr(rebuild.constructor, "__name__", None) == "connect"
