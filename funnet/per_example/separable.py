"""Whether each example has a gradient of its own. It has none if a layer lets one example affect another."""

from typing import Any
from weakref import WeakKeyDictionary

from funnet.analysis.places import places
from funnet.analysis.trials import Call, calls_in, first_fault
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

    def objection_to(call: Call) -> str | None:
        own, given = call.arguments.tree
        return objection(call.layer, own, given, call.is_training) if batch_of(given) == batch_of(x) else None

    unknown = [place for place in every if not is_plain_builtin(place.layer)]
    if fault := first_fault(unknown, calls, objection_to):
        place, reason = fault
        raise LayerError(reason, place.path, place.name)
    _PASSED[net].add(signature)


def _is_batch_norm(layer: Layer) -> bool:
    return kind_inside(layer) == "batch_norm"
