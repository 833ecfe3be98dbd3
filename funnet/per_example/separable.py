"""Whether each example has a gradient of its own. It has none if a layer lets one example affect another."""

from typing import Any
from weakref import WeakKeyDictionary

from funnet.analysis.places import Place, places
from funnet.analysis.trials import Call, calls_in
from funnet.core.builtin import kind_inside
from funnet.core.errors import LayerError
from funnet.core.gradients import ShapeTree
from funnet.core.layer import Layer, layers_in, under_rules
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights
from funnet.per_example.batches import batch_of, is_plain_builtin
from funnet.per_example.trial import NO_OWN_GRADIENT, objection

_PASSED = WeakKeyDictionary[Layer, set[Any]]()


def require_separable(net: Layer, weights: Weights, x: Tree, mode: Mode) -> None:
    """Refuse the innermost layer that ties examples together.

    Of the built-ins, only a batch norm in training does. Other code is tried on random examples.
    """
    if all(is_plain_builtin(layer) and not _is_batch_norm(layer) for _, layer in layers_in(net)):
        return
    signature = ShapeTree.of((weights, x)), mode.training
    if signature in _PASSED.setdefault(net, set()):
        return
    every, calls = places(net, under_rules), calls_in(net, weights, x, mode)
    for place in every:
        if _is_batch_norm(place.layer) and any(each.is_training for each in calls[place.number]):
            advice = "use layer_norm or group_norm, or freeze it"
            reason = f"its batch statistics tie the examples together, {NO_OWN_GRADIENT}; {advice}"
            raise LayerError(reason, place.path, place.name)

    tried: dict[Call, str | None] = {}

    def fault_of(place: Place) -> str | None:
        for each in calls[place.number]:
            if each not in tried and batch_of(each.arguments.tree[1]) == batch_of(x):
                own, given = each.arguments.tree
                tried[each] = objection(each.layer, own, given, each.is_training)
        return next(filter(None, map(tried.get, calls[place.number])), None)

    # Only the outermost count, since inside a `wire` the first axis may be any. Their parts take the blame.
    unknown = [place for place in every if not is_plain_builtin(place.layer)]
    for outer in unknown:
        if not any(outer.number in other.inside for other in unknown) and fault_of(outer):
            place = next(each for each in unknown if each.number >= outer.inside.start and fault_of(each))
            raise LayerError(str(fault_of(place)), place.path, place.name)
    _PASSED[net].add(signature)


def _is_batch_norm(layer: Layer) -> bool:
    return kind_inside(layer) == "batch_norm"
