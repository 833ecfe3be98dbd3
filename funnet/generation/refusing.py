"""Which layers can take a sequence one step at a time. Built-ins are known. Other code is tried and read."""

from typing import Any

import jax
import jax.numpy as jnp

from funnet.analysis.checking.report import quote
from funnet.analysis.places import Place, places, rewrite_places
from funnet.analysis.trials import calls_in, first_fault
from funnet.core.builtin import unedited
from funnet.core.errors import LayerError
from funnet.core.layer import Layer
from funnet.core.locate import locating
from funnet.core.mode import INFERENCE, Mode
from funnet.core.programs import programs_in
from funnet.core.types import Cache, Tree, Weights
from funnet.generation.stepping import CHAINS, RECURRENT, reach_of
from funnet.generation.trial import ONLY_BUILT_INS, objection
from funnet.guards.inputs import is_pair
from funnet.guards.sliding import sliding
from funnet.padding.padded import is_padded

_ALONG_TIME = "attention", "conv1d", "position_embedding", "last_step", *RECURRENT
_KNOWN = {
    *("dense", "embedding", "layer_norm", "rms_norm", "batch_norm", "dropout"),
    *("identity", "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "softplus", "tanh", "softmax"),
    *("log_softmax", "stop_gradient", "add", "concat", *_ALONG_TIME),
    *("branch", "parallel", "residual", "repeat", "reversible", "tied", "rule", *CHAINS),
}
_USERS_CODE = None, "activation", "lift", "wire"
_CANNOT = "generate cannot take it one step at a time"
_PLAIN = "give it a network that takes plain arrays"

_BATCH, _LENGTH = 1013, 1009

_ALONG_ONE_AXIS = {"iota": "dimension", "sort": "dimension", "concatenate": "dimension", "rev": "dimensions"}
_ALONG_ONE_AXIS |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
_WINDOWS = "conv_general_dilated", "reduce_window", "fft"


class _Refused(Exception):
    """Carries an error that has its path already past the combinators around the layer."""


def most_steps(net: Layer) -> tuple[int, str] | None:
    """The length and the path of the shortest table of positions, if there is one."""
    tables = [place for place in _along_time(net) if unedited(place.layer) == "position_embedding"]
    return min(((place.layer.settings["length"], place.path) for place in tables), default=None)


def require_stepping(net: Layer, weights: Weights, length: int) -> None:
    """Refuse a layer that might give other results step by step than on `length` steps at once."""
    for place in _along_time(net):
        if reason := _known_fault(place.layer):
            raise _refusal(place, reason)
    _try_users_code(net, weights, length)
    _read_users_code(net, weights)


def _try_users_code(net: Layer, weights: Weights, length: int) -> None:
    """A trial finds what a program's text does not show, such as a constant for each position."""
    every, ids = _along_time(net), jax.ShapeDtypeStruct((2, length), jnp.int32)
    jax.eval_shape(locating(rewrite_places(net, _on_plain_arrays)), weights, ids)  # It names any mismatch.
    unknown = [place for place in every if unedited(place.layer) in _USERS_CODE]
    calls = calls_in(net, weights, ids, INFERENCE)
    if fault := first_fault(unknown, calls, lambda call: objection(call.layer, length, *call.arguments.tree)):
        raise _refusal(*fault)


def _on_plain_arrays(place: Place, layer: Layer) -> Layer:
    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if any(map(is_padded, jax.tree.leaves(x, is_leaf=is_padded))):
            raise LayerError(f"{_CANNOT}: it is given Padded, but generate does the padding itself; {_PLAIN}")
        if unedited(place.layer) == "attention" and is_pair(x):
            raise LayerError(f"{_CANNOT}: it reads from a memory, and not from itself")
        try:
            return layer.forward(weights, x, mode)
        except AttributeError as error:  # It may have been written for `Padded` alone.
            raise LayerError(f"{_CANNOT}: it fails with {quote(error)}; {_PLAIN}") from error

    return layer.replace(forward=forward)


def _read_users_code(net: Layer, weights: Weights) -> None:
    """Its program shows what a trial may miss, such as steps that are mixed only after some token.

    The built-ins that work along time are stood in for, once they are seen to get the steps themselves.
    """
    along_time = {place.number for place in _along_time(net)}

    def watched(place: Place, layer: Layer) -> Layer:
        kind = unedited(place.layer)

        def standing_in(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            if x.shape[:2] != (_BATCH, _LENGTH):
                raise _Refused(
                    _refusal(place, "the first axes of its input are not the prompts and the steps")
                )
            like = x if kind == "position_embedding" else jax.eval_shape(layer, weights, x)
            return jnp.zeros(like.shape, like.dtype), ()

        def reading(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            program, like = jax.make_jaxpr(layer, return_shape=True)(weights, x)
            if reason := _crossing(program.jaxpr):
                raise _Refused(_refusal(place, f"{reason}; {ONLY_BUILT_INS}"))
            return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like), ()

        if kind in _ALONG_TIME and place.number in along_time:
            return layer.replace(forward=standing_in)
        return layer.replace(forward=reading) if kind in _USERS_CODE else layer

    try:
        jax.eval_shape(
            rewrite_places(net, watched), weights, jax.ShapeDtypeStruct((_BATCH, _LENGTH), jnp.int32)
        )
    except _Refused as refused:
        raise refused.args[0] from None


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


def _refusal(place: Place, reason: str) -> LayerError:
    return LayerError(f"{_CANNOT}: {reason}", place.path, place.name)


def _crossing(program: Any) -> str | None:
    """The first operation in a jaxpr that mixes or counts the steps or the examples, in words.

    The program is traced with two large primes as the batch and the length. An axis then runs along time
    exactly if the length divides its size, however the code has moved or merged the axes, and
    likewise for the batch.
    """
    for operation in program.eqns:
        for size, what in (_LENGTH, "steps"), (_BATCH, "examples"):
            if _crosses(operation, size):
                return f"its operation {operation.primitive.name} works across the {what}"
        for inner in programs_in(operation.params.values()):
            if found := _crossing(inner):
                return found
    return None


def _crosses(operation: Any, size: int) -> bool:
    def marked_axes(variable: Any) -> list[int]:
        return [axis for axis, n in enumerate(getattr(variable.aval, "shape", ())) if n and n % size == 0]

    name, settings = operation.primitive.name, operation.params
    outputs, is_given = list(map(marked_axes, operation.outvars)), any(map(marked_axes, operation.invars))
    if name == "scan":
        return bool(settings["length"] % size == 0)
    if any(programs_in(settings.values())) and not name.startswith(("reduce", "scatter")):
        return False  # It only calls other programs, which are read in their turn.
    if name in _ALONG_ONE_AXIS:
        along = settings[_ALONG_ONE_AXIS[name]]
        if not set(outputs[0]).isdisjoint(along if isinstance(along, tuple) else [along]):
            return True
    if name.startswith(_WINDOWS) and size == _LENGTH:
        return is_given
    # A sum or a slice loses the axis or changes its size, and a table of pairs of steps has it twice.
    return any(len(axes) > 1 or (is_given and not axes) for axes in outputs)
