"""What each step says is happening. Where a value came from is told only if the values bear it out."""

import inspect
import textwrap
from contextlib import suppress

import jax

from funnet.core.layer import Layer, made_under
from funnet.core.state import State, is_state
from funnet.inspect.probe import ProbedCall
from funnet.inspect.recording import fingerprints
from funnet.inspect.stepper.arrays import Named
from funnet.layers.dropout import dropout
from funnet.utils.display import counted, label, printable
from funnet.utils.trees import join, keys_of


def is_chain(call: ProbedCall) -> bool:
    """Whether it only hands values from part to part, and so has no step of its own."""
    return call.reading.name == "connect" and bool(call.parts)


def title(call: ProbedCall) -> str:
    """The layer, as a sentence names it. A wrapper at the root shares its empty path with its part."""
    if call.reading.path:
        return label(call.reading.path, call.reading.name)
    return f"{'the inner layer' if call.parent else 'the whole network'} ({printable(call.reading.name)})"


def going_forward(call: ProbedCall) -> str:
    """The sentences of a layer's forward step."""
    if call.parts:
        action = "Its parts have run, and it gives y as the output of the whole."
    elif jax.tree.leaves(call.weights):
        action = "The layer computes y from x and its weights."
    elif made_under(call.place.layer) is dropout:
        in_training = "In training, the layer sets a random share of x to zero, and scales up the rest."
        action = in_training if call.is_training else "In inference, the layer drops nothing, so y is x."
    else:  # Any layer may also draw random numbers, so y need not come from x alone.
        action = "The layer has no weights, and computes y from x."
    skipped = " Its backward will not run, since no gradient reaches it." if call.reading.dy is None else ""
    return f"{_source_of_x(call)} {action}{skipped}"


def going_back(call: ProbedCall, has_loss: bool) -> str:
    """The sentences of a layer's backward step."""
    subject = "Its parts have gone back, and it" if call.parts else "The layer"
    if jax.tree.leaves(call.reading.dx):
        action = f"{subject} turns dy into dx, the gradient with respect to its input x."
    else:
        action = f"{subject} gives no dx, since only an input of floats has a gradient."
    if jax.tree.leaves(call.reading.grads) and not call.parts:
        action += " It computes grads, the gradient with respect to its weights."
    return f"{_source_of_dy(call, has_loss)} {action}"


def formula_of(layer: Layer, direction: str) -> str:
    """The formula that the layer states for this direction, or else the source of a user's function."""
    while layer.wrapping and (direction == "forward" or layer.wrapping.by == "tap"):
        layer = layer.wrapping.layer
    if stated := layer.formula[direction == "backward"]:
        return stated
    function = inspect.unwrap(getattr(layer, direction))
    is_funnet_s = str(getattr(function, "__module__", "")).startswith("funnet.")
    # A lambda's source would be its whole line, with whatever else stands there.
    if inspect.isfunction(function) and function.__name__ != "<lambda>" and not is_funnet_s:
        with suppress(OSError):  # Code that was typed at a plain prompt has no source.
            return textwrap.dedent(inspect.getsource(function)).rstrip()
    return ""


def on_cache(cache: list[Named], has_parts: bool) -> str:
    """A sentence to add on the size of a cache."""
    whose = "Besides its parts' caches, its cache" if has_parts else "Its cache"
    if not cache:
        return f" {whose} holds no array."
    size = counted(sum(each.array.nbytes for each in cache), "byte")
    return f" {whose} holds {counted(len(cache), 'array')}, of {size}."


def on_state(call: ProbedCall, shown: list[Named]) -> str:
    """A sentence to add on those of the `shown` weights or gradients that belong to state, if any do."""
    leaves = jax.tree.leaves_with_path(call.weights, is_leaf=is_state)
    paths = {join(*keys_of(keys)) for keys, leaf in leaves if type(leaf) is State}
    state = [each for each in shown if each.path in paths]
    names = " and ".join(each.name for each in state)
    if not state:
        return ""
    if state[0].value == "weights":
        return f" It keeps state in {names}. The forward pass updates state, and no gradient trains it."
    if any(each.array.any() for each in state):
        return ""
    return f" It gives zeros for {names}, because no gradient trains state. The forward pass updates it."


def _source_of_x(call: ProbedCall) -> str:
    outer, before = _neighbour(call, 0)
    if before and fingerprints(before.reading.y) == fingerprints(call.reading.x):
        return f"This x is the y of {title(before)}, the layer before."
    if around := _combinator_around(outer):
        is_same = fingerprints(around.reading.x) == fingerprints(call.reading.x)
        return f"This x {'is the x of' if is_same else 'comes from'} {title(around)}, which runs this layer."
    return "This x is the network's input."


def _source_of_dy(call: ProbedCall, has_loss: bool) -> str:
    outer, after = _neighbour(call, -1)
    if after and fingerprints(after.reading.dx) == fingerprints(call.reading.dy):
        return f"This dy is the dx of {title(after)}, the layer after."
    if around := _combinator_around(outer):
        is_same = fingerprints(around.reading.dy) == fingerprints(call.reading.dy)
        return (
            f"This dy {'is the dy of' if is_same else 'comes from'} {title(around)}, which runs this layer."
        )
    if after:
        return f"This dy comes from {title(after)}, the layer after."
    return "This dy is the gradient that the loss gave." if has_loss else "This dy is the one that you gave."


def _neighbour(call: ProbedCall, end: int) -> tuple[ProbedCall, ProbedCall | None]:
    """The outermost chain with `call` at its `end` (0 or -1), or else `call`, and the layer beyond it."""
    while call.parent and is_chain(call.parent):
        parts = call.parent.parts
        if call is not parts[end]:
            neighbour = parts[parts.index(call) + (-1 if end == 0 else 1)]
            while is_chain(neighbour):
                neighbour = neighbour.parts[-1 - end]
            return call, neighbour
        call = call.parent
    return call, None


def _combinator_around(call: ProbedCall) -> ProbedCall | None:
    around = call.parent
    while around and is_chain(around):
        around = around.parent
    return around
