"""New backward rules for the layers of an existing network."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from funnet.analysis.places import places, rewrite_places
from funnet.core.calls import Ends, forward_with_ends
from funnet.core.layer import Layer, plain_of
from funnet.core.types import Tree, Weights


@dataclass(frozen=True)
class Seen:
    """What a rule is given in place of the layer's cache, whose layout is private.

    Attributes:
        path: Where the layer is.
        x: Its input.
        y: Its output.
        backward: Its own backward on this pass, as `(weights, dy) -> (dx, grads)`.
    """

    path: str
    x: Tree
    y: Tree
    backward: Callable[[Weights, Tree], tuple[Tree, Weights]]


Rule = Callable[[Weights, Seen, Tree], tuple[Tree, Weights]]


def swap_backward(
    net: Layer,
    rule: Rule,
    *,
    path: str | int | Iterable[str | int] | None = None,
    name: str | Iterable[str] | None = None,
    exact: bool = False,
) -> Layer:
    """`net`, with `rule(weights, seen, dy) -> (dx, grads)` as the backward of the chosen layers.

    Choose by one or several paths, by one or several names, or by both at once. Of a wrapper and
    its part, a path alone chooses the wrapper. Weights and outputs stay as they are. Pass
    `exact=True` for a rule that `check` should hold to the true gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> def guided(weights, seen, dy):
        ...     return seen.backward(weights, jnp.maximum(dy, 0))
        >>> net = swap_backward(fn.dense(8) >> fn.relu() >> fn.dense(2), guided, name="relu")
    """
    if not callable(rule):
        raise TypeError(f"the rule must be a function of (weights, seen, dy), not {rule!r}")
    if path is None and name is None:
        raise ValueError("choose the layers with path=, name= or both; the whole network's path is ''")
    chosen = places(net)
    for field, wanted in ("path", path), ("name", name):
        if wanted is None:
            continue
        values = [str(value) for value in ([wanted] if isinstance(wanted, str | int) else wanted)]
        present = list(dict.fromkeys(getattr(place, field) for place in chosen))
        if missing := [value for value in values if value not in present]:
            among = " at that path" if field == "name" and path is not None else ""
            raise ValueError(f"no layer{among} has the {field} {missing[0]!r}; the {field}s are {present}")
        chosen = [place for place in chosen if getattr(place, field) in values]
    if name is None:
        chosen = list({place.path: place for place in chosen}.values())  # A wrapper comes after its part.
    return rewrite_places(
        net, lambda place, layer: _swapped(place.path, layer, rule, exact) if place in chosen else layer
    )


def _swapped(path: str, layer: Layer, rule: Rule, exact: bool) -> Layer:
    def own(cache: Tree, weights: Weights, dy: Tree) -> tuple[Tree, Weights]:
        return layer.backward(weights, cache, dy)

    def backward(weights: Weights, cache: Ends, dy: Tree) -> tuple[Tree, Weights]:
        return rule(weights, Seen(path, cache.x, cache.y, partial(own, cache.inner)), dy)

    return layer.replace(
        forward=partial(forward_with_ends, layer), backward=backward, plain=plain_of(layer), exact=exact
    )
