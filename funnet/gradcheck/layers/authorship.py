"""Whether a layer's gradients come from automatic differentiation, and not from a backward written by hand.

JAX labels each operation with the transformations that made it. An operation that the output needs does
not count, so a forward may itself take a derivative.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from funnet.core import Layer, Part
from funnet.core.layer import walk
from funnet.gradcheck.layers.bridge import is_users
from funnet.gradcheck.layers.passes import NumpyPasses
from funnet.gradcheck.report import Finding
from funnet.inspect.recording import Call
from funnet.transforms.automatic import automatic, lift
from funnet.transforms.loss import penalty
from funnet.utils.gradients import zero_gradient
from funnet.utils.jaxprs import programs_in

_CAUSE = "it gets its gradients from autodiff, such as jax.grad or jax.vjp, and is not written by hand"
_AUTOMATIC = lift, automatic
_ON_PURPOSE = *_AUTOMATIC, penalty
_PART = "funnet_part"


def autodiff_findings(layer: Layer, call: Call, by_hand: bool, in_numpy: bool) -> list[Finding]:
    """A finding if the layer itself differentiates automatically. If it is meant to, only `by_hand`."""
    finding = Finding("backward", "autodiff", _CAUSE)
    if layer.made_by in _AUTOMATIC or (in_numpy and not layer.parts):
        return [finding] if by_hand and (not in_numpy or _backward_is_labelled(layer, call)) else []
    # A rule or a tap around a layer that is automatic on purpose is not the user's doing.
    is_meant = not (by_hand or layer.parts) and any(each.made_by in _ON_PURPOSE for _, each in walk(layer))
    is_own = is_users(layer) or (by_hand and layer.made_by is penalty)
    return [finding] if is_own and not is_meant and _is_labelled(layer, call) else []


def _backward_is_labelled(layer: Layer, call: Call) -> bool:
    """A NumPy backward gets real values, and JAX records only what it is asked to do along the way."""
    passes = NumpyPasses(layer)

    def backward() -> None:
        with suppress(Exception):  # It stops where NumPy first needs one of JAX's results.
            passes.layer.backward(call.weights, cache, jax.tree.map(np.ones_like, y))

    with suppress(Exception):
        y, cache = passes.shapes(passes.layer.forward, call.weights, call.x, call.mode)
        return any(_labelled(jax.make_jaxpr(backward)().jaxpr, None))
    return False


def _is_labelled(layer: Layer, call: Call) -> bool:
    """Whether autodiff made an operation of `backward`, or one of `forward` that serves only the cache."""
    try:
        if layer.parts and layer.rebuild:
            layer = layer.rebuild({key: _marked(part) for key, part in layer.parts.items()})
        trace = jax.make_jaxpr(Part(layer).forward, return_shape=True)
        forward, (y, cache) = trace(call.weights, call.x, call.mode)
        backward = jax.make_jaxpr(Part(layer).unchecked_backward)(call.weights, cache, zero_gradient(y))
    except Exception:  # What stops the layer from being traced is another finding.
        return False
    is_y = [at < len(jax.tree.leaves(y)) for at in range(len(forward.jaxpr.outvars))]
    for_y, for_all = (set(_labelled(forward.jaxpr, needed)) for needed in (is_y, [True] * len(is_y)))
    return for_y != for_all or any(_labelled(backward.jaxpr, None))


def _marked(part: Layer) -> Layer:
    """`part`, with a label of its own on all that it does."""
    return part.replace(**{at: jax.named_scope(_PART)(getattr(part, at)) for at in ("forward", "backward")})


def _labelled(jaxpr: Any, is_needed: Sequence[bool] | None) -> Iterator[tuple[int, ...]]:
    """The position of each labelled operation that a needed result depends on or, with `None`, of all."""
    needed = {id(result) for result, wanted in zip(jaxpr.outvars, is_needed or (), strict=False) if wanted}
    for at, operation in reversed(list(enumerate(jaxpr.eqns))):
        wanted = [id(result) in needed for result in operation.outvars]
        if is_needed is not None and not any(wanted):
            continue
        needed.update(map(id, operation.invars))
        own, in_a_part, _ = str(operation.source_info.name_stack).partition(_PART)
        if "jvp(" in own or "transpose(" in own:
            yield (at,)
        if in_a_part or operation.primitive.name == "custom_linear_solve":  # It transposes on its own.
            continue
        for number, inner in enumerate(programs_in(operation.params.values())):
            inner_wanted = [True] * len(inner.outvars)
            if len(inner.outvars) == len(wanted) and operation.primitive.name != "while":
                carried = operation.params.get("num_carry", 0)  # A scan's next step needs these.
                inner_wanted[carried:] = wanted[carried:]
            for position in _labelled(inner, None if is_needed is None else inner_wanted):
                yield at, number, *position
