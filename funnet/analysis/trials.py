"""What a trial of a user's layer on random values needs: its calls, weights, and who takes the blame."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from funnet.analysis.places import Place, intercepted
from funnet.core import Cache, Layer, Mode, Tree, Weights
from funnet.core.calls import call
from funnet.core.gradients import ShapeTree
from funnet.core.layer import under_rules
from funnet.core.state import is_state


class Call(NamedTuple):
    """A layer, and the shapes of its weights and its input."""

    layer: Layer
    arguments: ShapeTree
    is_training: bool


def calls_in(net: Layer, weights: Weights, x: Tree, mode: Mode) -> dict[int, list[Call]]:
    """The calls of each layer, by the number of its place."""
    calls: dict[int, list[Call]] = defaultdict(list)

    def forward(place: Place, layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        calls[place.number].append(Call(place.layer, ShapeTree.of((weights, x)), mode.training))
        return call(layer, "forward", weights, x, mode)

    jax.eval_shape(intercepted(net, forward, under_rules), weights, x, mode)
    return calls


def first_fault(
    suspects: Sequence[Place], calls: Mapping[int, Sequence[Call]], objection: Callable[[Call], str | None]
) -> tuple[Place, str] | None:
    """The layer to blame and the reason, if a call of one of the outermost suspects meets an objection.

    Only the outermost count, since inside a `wire` the axes may be in any order. Their parts take the blame.
    """
    tried = functools.cache(objection)

    def fault_of(place: Place) -> str | None:
        return next(filter(None, [tried(each) for each in calls[place.number]]), None)

    for outer in suspects:
        if not any(outer.number in other.inside for other in suspects) and fault_of(outer):
            place = next(each for each in suspects if each.number >= outer.inside.start and fault_of(each))
            return place, str(fault_of(place))
    return None


def random_weight(rng: np.random.Generator, like: Any) -> Any:
    """A weight that keeps values near 1 in size, or a state that could be a variance."""
    if is_state(like):
        return jax.tree.map(lambda a: rng.uniform(0.5, 1, a.shape).astype(a.dtype), like)
    return np.asarray(rng.normal(size=like.shape) / np.sqrt(max(like.shape[-2:], default=1)), like.dtype)
