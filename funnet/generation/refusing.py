"""Which layers can take a sequence one step at a time. Built-ins are known, and other code is tried."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.checking.report import quote
from funnet.analysis.places import Place, places
from funnet.analysis.recording import jit_quickly
from funnet.analysis.trials import Call, calls_in, differ, random_weight
from funnet.core.builtin import unedited
from funnet.core.errors import LayerError
from funnet.core.gradients import is_float
from funnet.core.layer import Layer
from funnet.core.locate import locating
from funnet.core.mode import INFERENCE
from funnet.core.state import is_state
from funnet.core.types import Tree, Weights
from funnet.generation.past import Past, updated, with_room
from funnet.generation.stepping import CHAINS, RECURRENT, reach_of, stepping
from funnet.guards.inputs import is_pair
from funnet.guards.sliding import sliding

_KNOWN = {
    *("dense", "embedding", "position_embedding", "layer_norm", "rms_norm", "batch_norm", "dropout"),
    *("identity", "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "softplus", "tanh", "softmax"),
    *("log_softmax", "stop_gradient", "add", "concat", "last_step", "attention", "conv1d", *RECURRENT),
    *("branch", "parallel", "residual", "repeat", "reversible", "tied", "rule", *CHAINS),
}
_USERS_CODE = None, "activation", "lift", "wire"
_CANNOT = "generate cannot take it one step at a time"


def most_steps(net: Layer) -> tuple[int, str] | None:
    """The length and the path of the shortest table of positions, if there is one."""
    tables = [place for place in _along_time(net) if unedited(place.layer) == "position_embedding"]
    return min(((place.layer.settings["length"], place.path) for place in tables), default=None)


def require_stepping(net: Layer, weights: Weights, length: int) -> None:
    """Refuse a layer that might give other results step by step than on `length` steps at once."""
    every, ids = _along_time(net), jax.ShapeDtypeStruct((2, length), jnp.int32)
    for place in every:
        if reason := _known_fault(place.layer):
            raise LayerError(f"{_CANNOT}: {reason}", place.path, place.name)
    jax.eval_shape(locating(net), weights, ids)  # This names the path of any mismatch.
    calls = calls_in(net, weights, ids, INFERENCE)
    for place in every:
        if unedited(place.layer) == "attention" and any(
            is_pair(c.arguments.tree[1]) for c in calls[place.number]
        ):
            raise LayerError(
                f"{_CANNOT}: it reads from a memory, and not from itself", place.path, place.name
            )

    tried: dict[Call, str | None] = {}

    def fault_of(place: Place) -> str | None:
        for each in calls[place.number]:
            if each not in tried:
                tried[each] = _objection(each.layer, length, *each.arguments.tree)
        return next(filter(None, map(tried.get, calls[place.number])), None)

    # Only the outermost count, since inside a `wire` time may be on any axis. Their parts take the blame.
    unknown = [place for place in every if unedited(place.layer) in _USERS_CODE]
    for outer in unknown:
        if not any(outer.number in other.inside for other in unknown) and fault_of(outer):
            place = next(each for each in unknown if each.number >= outer.inside.start and fault_of(each))
            raise LayerError(f"{_CANNOT}: {fault_of(place)}", place.path, place.name)


def _along_time(net: Layer) -> list[Place]:
    """Every layer but those in the cell of a recurrence, which sees one step at a time already."""
    every = places(net)
    cells = [place.inside for place in every if unedited(place.layer) == "recurrence"]
    return [place for place in every if not any(place.number in inside for inside in cells)]


def _known_fault(layer: Layer) -> str | None:
    kind, settings = unedited(layer), layer.settings
    if kind == "attention" and not settings["causal"]:
        return "each step reads from later ones too; use causal=True"
    if kind in RECURRENT and settings["carry"]:
        return "generate carries the state itself; the layer with carry=False takes the same weights"
    if kind == "conv1d":
        place = sliding(kind, 1, *(settings[name] for name in ("window", "stride", "padding", "dilation")))
        reach = reach_of(layer)
        if place.stride != (1,) or (place.pads or ((0, reach),)) != ((reach, 0),):
            return f"it must have a stride of 1 and padding=({reach}, 0), so that no step sees a later one"
    return None if kind in (*_KNOWN, *_USERS_CODE) else "it mixes or moves the steps"


def _objection(layer: Layer, length: int, weights: Weights, x: Tree) -> str | None:
    """Run it on two random sequences at once, and on the first alone with its last steps one by one."""
    has_steps = [_has_steps(leaf, length) for leaf in jax.tree.leaves(x)]
    if not any(has_steps):
        return None  # It comes after `last_step`.
    if not all(has_steps):
        return "its input has arrays both with steps and without"
    rng = np.random.default_rng(0)
    draws = rng.normal, partial(rng.uniform, 0.1, 0.9)  # A logarithm needs positive values.
    inputs = [jax.tree.map(partial(_random_input, draw), x) for draw in draws]
    weights = jax.tree.map(partial(random_weight, rng), weights, is_leaf=is_state)
    try:
        with jax.default_matmul_precision("highest"):
            run = jit_quickly(partial(_both_ways, layer, length)).lower(weights, inputs[0]).compile()
        pairs = [pair for given in inputs for pair in jax.device_get(run(weights, given))]
    except Exception as error:  # A user's code may raise anything.
        advice = (
            "; your combinator must call its parts outside any scan or jit"
            if unedited(layer) is None and layer.parts
            else ""
        )
        return f"on part of a sequence it fails with {quote(error)}{advice}"
    if any(whole.shape != by_steps.shape or differ(whole, by_steps, 1e-4) for whole, by_steps in pairs):
        return (
            "on random input, a step's output depends on other steps, on other examples, or on its position; "
            "only attention, recurrent layers, conv1d and position_embedding may do that"
        )
    return None


def _both_ways(layer: Layer, length: int, weights: Weights, x: Tree) -> list[tuple[jax.Array, jax.Array]]:
    """Pairs of results that should be equal."""
    whole, pairs = jax.tree.leaves(layer(weights, x)), []
    first, memory, start = jnp.zeros(1, jnp.int32), None, 0
    for stop in range(max(length - 2, 1), length + 1):
        past = Past(first, start, memory)
        y = stepping(layer, past)(weights, jax.tree.map(lambda a: a[:1, start:stop], x))  # noqa: B023
        for at_once, own in zip(whole, jax.tree.leaves(y), strict=True):
            if _has_steps(at_once, length):
                pairs.append((at_once[:1, start:stop], own))
            elif stop == length:
                pairs.append((at_once[:1], own))
        memory = with_room(past.new, length) if memory is None else updated(memory, past.new, start)
        start = stop
    return pairs


def _has_steps(leaf: Any, length: int) -> bool:
    """Ids are `(batch, time)`. Floats need features too, or the layers after them would mix steps."""
    return leaf.shape[:2] == (2, length) and (leaf.ndim > 2 or not is_float(leaf))


def _random_input(draw: Any, like: Any) -> np.ndarray:
    values = draw(size=like.shape)
    return (values if is_float(like) else values > 0.5).astype(like.dtype)  # Any table has the ids 0 and 1.
