"""Whether a network can take a sequence one step at a time, as its traced program shows."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from funnet.analysis.checking.report import quote
from funnet.analysis.places import Place, intercepted, places
from funnet.core import Cache, Layer, LayerError, Mode, Tree, Weights
from funnet.core.builtin import unedited
from funnet.core.calls import locating
from funnet.core.programs import shapes_in
from funnet.cpu.kernel import using_xla
from funnet.generation.crossing import IN_ORDER, LAST_STEP, Reader
from funnet.generation.past import CANNOT
from funnet.generation.stepping import RECURRENT, reach_of
from funnet.guards.inputs import is_pair
from funnet.guards.sliding import sliding
from funnet.padding.padded import is_padded

_ALONG_TIME = "attention", "conv1d", "position_embedding", "last_step", *RECURRENT
_LEAVE_IT = "leave work along time to attention, recurrent layers, conv1d, position_embedding and last_step"
_PLAIN = "give it a network that takes plain arrays"
_SCOPE = "funnet_place_"


def most_steps(net: Layer) -> tuple[int, str] | None:
    """The length and the path of the shortest table of positions, if there is one."""
    tables = [place for place in _along_time(net) if unedited(place.layer) == "position_embedding"]
    return min(((place.layer.settings["length"], place.path) for place in tables), default=None)


def require_stepping(net: Layer, weights: Weights, prompts: int, longest: int) -> None:
    """Refuse a layer that might give other results on one step of these prompts than on a whole sequence."""
    shorts = _traced(net, weights, prompts, 1), _traced(net, weights, 1, 2)
    sizes = {size for shape in shapes_in(shorts[0].jaxpr) for size in shape if size}
    batch = _prime_apart_from(sizes, 37)
    length = _prime_apart_from(sizes | {batch}, longest)
    try:
        long = _traced(net, weights, batch, length)
    except LayerError as error:
        reason = f"{CANNOT}: it fails on {batch} prompts of {length} steps: {error.reason}"
        raise LayerError(reason, error.path, error.name) from error
    steps, *others = (Reader("steps", 1, length).read(program) for program in (long, *shorts))
    crossings = steps.crossings + Reader("examples", 0, batch).read(long).crossings
    faults = [(_innermost(scopes), reason) for reason, scopes in crossings]
    uses = [{(_innermost(use[0]), use[1:]) for use in each.uses} for each in (steps, *others)]
    for number, _ in sorted(set.union(*uses) - set.intersection(*uses)):
        faults.append((number, "it uses the number of the steps or of the examples"))
    for number, reason in faults:
        place = places(net)[number]
        raise LayerError(f"{CANNOT}: {reason}; {_LEAVE_IT}", place.path, place.name)


def _innermost(scopes: str) -> int:
    """The number of the place that an operation stands in. Parts come before their combinators."""
    return min((int(scope.partition("_")[0]) for scope in scopes.split(_SCOPE)[1:]), default=-1)


def _traced(net: Layer, weights: Weights, batch: int, length: int) -> Any:
    """The network's program, in which the layers that `stepping` will replace only mark their arrays."""
    replaced = {place.number for place in _along_time(net) if unedited(place.layer) in _ALONG_TIME}

    def forward(place: Place, layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if any(map(is_padded, jax.tree.leaves(x, is_leaf=is_padded))):
            raise LayerError(f"{CANNOT}: it is given Padded, but generate does the padding itself; {_PLAIN}")
        with jax.named_scope(f"{_SCOPE}{place.number}_"):
            if place.number in replaced:
                return _stand_in(place.layer, layer, weights, x, (batch, length)), ()
            try:
                return layer.forward(weights, x, mode)
            except AttributeError as error:  # It may have been written for `Padded` alone.
                raise LayerError(f"{CANNOT}: it fails with {quote(error)}; {_PLAIN}") from error
            except AssertionError as error:
                raise LayerError(quote(error)) from error

    def logits(weights: Weights, ids: jax.Array) -> Tree:
        y = locating(intercepted(net, forward))(weights, checkpoint_name(ids, IN_ORDER))
        return checkpoint_name(y, IN_ORDER)

    with using_xla():
        return jax.make_jaxpr(logits)(weights, jax.ShapeDtypeStruct((batch, length), jnp.int32))


def _stand_in(original: Layer, layer: Layer, weights: Weights, x: Tree, sizes: tuple[int, int]) -> jax.Array:
    if reason := _known_fault(original, x):
        raise LayerError(f"{CANNOT}: {reason}")
    kind = unedited(original)
    like = x if kind == "position_embedding" else jax.eval_shape(original, weights, x)
    if x.shape[:2] != sizes:
        raise LayerError(f"{CANNOT}: the first axes of its input are not the prompts and the steps")
    checkpoint_name(x, IN_ORDER)
    y = jnp.zeros(like.shape, like.dtype)
    if original.parts:  # A cell sees one step at a time already, but it might mix the examples.
        y += layer(weights, checkpoint_name(jnp.zeros((len(x), 1, *x.shape[2:]), x.dtype), IN_ORDER))
    return checkpoint_name(y, LAST_STEP if kind == "last_step" else IN_ORDER)


def _prime_apart_from(sizes: set[int], least: int) -> int:
    """The first prime from `least` on that divides none of these sizes."""
    primes = (n for n in itertools.count(least) if all(n % divisor for divisor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _along_time(net: Layer) -> list[Place]:
    """Every layer but those in the cell of a recurrence, which sees one step at a time already."""
    every = places(net)
    cells = [place.inside for place in every if unedited(place.layer) == "recurrence"]
    return [place for place in every if not any(place.number in inside for inside in cells)]


def _known_fault(layer: Layer, x: Tree) -> str | None:
    kind, settings = unedited(layer), layer.settings
    if kind == "attention" and not settings["causal"]:
        return "each step reads from later ones too; use causal=True"
    if kind == "attention" and is_pair(x):
        return "it reads from a memory, and not from itself"
    if kind in RECURRENT and settings["carry"]:
        return "generate carries the state itself; the layer with carry=False takes the same weights"
    if kind == "conv1d":
        place = sliding(kind, 1, *(settings[name] for name in ("window", "stride", "padding", "dilation")))
        reach = reach_of(layer)
        if place.stride != (1,) or (place.pads or ((0, reach),)) != ((reach, 0),):
            return f"it must have a stride of 1 and padding=({reach}, 0), so that no step sees a later one"
    return None
