"""The bounds that a traced program's values keep to, whatever its inputs are.

They tell probabilities from logits, whichever layer, wrapper or lifted function has made them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from funnet.utils.jaxprs import follow, programs_in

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
