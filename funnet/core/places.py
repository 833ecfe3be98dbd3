"""Where each layer of a network stands. A path alone cannot say, since a wrapper shares its part's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from funnet.core.layer import Layer, View, rewrite_as
from funnet.utils.trees import Cache, Tree


@dataclass(frozen=True)
class Place:
    """One layer at one position.

    Attributes:
        number: Its turn in `rewrite`, from 0.
        inside: The numbers of the layers inside it, at any depth.
    """

    path: str
    layer: Layer
    number: int
    inside: range

    @property
    def name(self) -> str:
        return self.layer.name


def places(net: Layer, view: View = lambda layer: layer) -> list[Place]:
    """Every layer of `net`, parts first. `view` is as in `rewrite_as`."""
    found: list[Place] = []

    def visit(path: str, layer: Layer) -> Layer:
        first = len(found)
        for _ in view(layer).parts:
            first = found[first - 1].inside.start
        found.append(Place(path, layer, len(found), range(first, len(found))))
        return layer

    rewrite_as(view, net, visit)
    return found


def rewrite_places(net: Layer, f: Callable[[Place, Layer], Layer], view: View = lambda layer: layer) -> Layer:
    """`rewrite`, with each layer's `Place` instead of its path."""
    remaining = iter(places(net, view))
    return rewrite_as(view, net, lambda path, layer: f(next(remaining), layer))


def intercepted(
    net: Layer, forward: Callable[..., tuple[Tree, Cache]], view: View = lambda layer: layer
) -> Layer:
    """`net`, in which each layer goes forward by `forward(place, layer, weights, x, mode)`."""
    return rewrite_places(
        net, lambda place, layer: layer.replace(forward=partial(forward, place, layer)), view
    )
