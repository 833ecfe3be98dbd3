"""Whether a loss or a score suits a network's output, from the bounds that its traced values keep to.

The bounds tell probabilities from logits, whichever layer, wrapper or lifted function has made them. Nothing
runs, and each answer is remembered. Code that cannot be traced is given the benefit of the doubt.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Mode, Tree, Weights
from funnet.core.part import weights_of
from funnet.core.state import Static
from funnet.utils.jaxprs import follow, programs_in
from funnet.utils.jit import compiled

LOGITS, DISTRIBUTION = "funnet.logits", "funnet.distribution"
"""What a loss needs. It says so by naming its prediction, with `jax.ad_checkpoint.checkpoint_name`."""


def require_suitable_output(
    net: Layer, loss: Layer, weights: Weights, x: Tree, target: Tree, mode: Mode
) -> None:
    """Refuse a network whose output cannot be what its loss needs."""
    fault = None
    with suppress(Exception):  # The real call will say what else is wrong.
        fault = _fault.eval_shape(net, loss, weights, x, target, INFERENCE).value
        if fault and mode.training:  # A network may end with a softmax at inference alone.
            fault = _fault.eval_shape(net, loss, weights, x, target, mode).value
    if fault:
        raise LayerError(fault, "", loss.name)


def gives_probabilities(net: Layer, weights: Weights, x: Tree) -> bool:
    """Whether the network's output is always from 0 to 1, as after a sigmoid."""
    return bool(_gives_probabilities.eval_shape(net, weights, x).value)


def has_a_cross_entropy(net: Layer, weights: Weights, x: Tree) -> bool:
    """Whether some loss in `net` says what it needs. Its targets must then be from 0 to 1."""
    named: list[tuple[str, Bounds]] = []
    with suppress(Exception):
        bounds_in(jax.make_jaxpr(net)(weights, x).jaxpr, named)
    return any(name in (LOGITS, DISTRIBUTION) for name, _ in named)


@compiled(fixed=2)
def _fault(net: Layer, loss: Layer, weights: Weights, x: Tree, target: Tree, mode: Mode) -> Static[Any]:
    def losses() -> Tree:
        output = net(weights, x, mode)
        return loss(weights_of(loss, output, target), (output, target), mode)

    named: list[tuple[str, Bounds]] = []
    bounds_in(jax.make_jaxpr(losses)().jaxpr, named)
    for name, bounds in named:
        if name == LOGITS and bounds.are_probabilities:
            return Static(
                "this loss takes logits, but the network's output is always from 0 to 1; remove the softmax "
                "or sigmoid at its end, since the loss applies that itself"
            )
        if name == DISTRIBUTION and bounds.operation in ("logistic", "tanh"):
            return Static(
                "this loss takes probabilities that sum to 1, which a sigmoid or tanh does not give; end the "
                "network with softmax(), or for yes-or-no questions give logits to sigmoid_cross_entropy"
            )
    return Static(None)


@compiled(fixed=1)
def _gives_probabilities(net: Layer, weights: Weights, x: Tree) -> Static[bool]:
    return Static(bool(bounds_in(jax.make_jaxpr(lambda: net(weights, x))().jaxpr, [])[0].are_probabilities))


_MOVES = """
    broadcast_in_dim convert_element_type copy dynamic_slice gather name reduce_max
    reduce_min reshape rev sharding_constraint slice split squeeze stop_gradient transpose
"""

# Each of these is at its least and its greatest where its operands are at their bounds.
_MONOTONIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}


@dataclass(frozen=True, eq=False)
class Bounds:
    """What is known of an array's values, and the `operation` and `operands` that computed them."""

    low: float = -np.inf
    high: float = np.inf
    operation: str = ""
    operands: Sequence["Bounds"] = ()

    @property
    def are_probabilities(self) -> bool:
        """Whether the values vary, but never leave the range from 0 to 1."""
        return 0 <= self.low < self.high <= 1 + 1e-6  # A mean's factor is rounded.


def bounds_in(program: Any, named: list[tuple[str, Bounds]], given: Sequence[Bounds] = ()) -> list[Bounds]:
    """The bounds of a program's results. Those of each `checkpoint_name` are added to `named`."""

    def constant(variable: Any) -> Bounds:
        is_a_number = (
            hasattr(variable, "val") and variable.aval.shape == () and variable.aval.dtype.kind in "biuf"
        )
        return Bounds(float(variable.val), float(variable.val)) if is_a_number else Bounds()

    def results(step: Any, operands: list[Bounds]) -> list[Bounds]:
        name = step.primitive.name
        if name == "name":
            named.append((step.params["name"], operands[0]))
        if name in ("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "scan"):
            return bounds_in(
                next(programs_in(step.params.values())), named, () if name == "scan" else operands
            )
        if name in _MOVES.split():
            return operands[:1] * len(step.outvars)
        return [Bounds(*_limits(step, operands), name, operands)]

    return follow(program, given, results, constant)


def _limits(step: Any, operands: list[Bounds]) -> tuple[float, float]:
    name, ends = step.primitive.name, [(each.low, each.high) for each in operands]
    if name == "div" and _is_a_share(*operands):
        return 0, 1
    if name in ("concatenate", "select_n"):
        values = np.array(ends[1:] if name == "select_n" else ends)
    elif name == "reduce_sum":
        terms = step.invars[0].aval.size // max(step.outvars[0].aval.size, 1)
        values = np.array(ends if terms else [(0, 0)]) * terms
    elif name in _MONOTONIC and not (name == "div" and operands[1].low <= 0):
        with np.errstate(all="ignore"):
            values = np.array([_MONOTONIC[name](*corner) for corner in itertools.product(*ends)])
    else:
        return -np.inf, np.inf
    return (-np.inf, np.inf) if np.isnan(values).any() else (values.min(), values.max())


def _is_a_share(part: Bounds, whole: Bounds) -> bool:
    """Whether `whole` is a sum of `part` and other terms, none of them negative, as in a softmax."""
    is_sum = whole.operation in ("add", "reduce_sum")
    return is_sum and part in whole.operands and all(term.low >= 0 for term in whole.operands)
