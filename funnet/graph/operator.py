"""An operator: a layer without weights, from a tuple of operands to one array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from funnet.core import Cache, Layer, Mode, Tree, Weights
from funnet.utils.gradients import is_float
from funnet.validation.guarded import checked_dy, weightless

Axis = int | tuple[int, ...] | None
Arrays = Sequence[jax.Array]
Changes = Sequence[jax.Array | None]
"""One for each operand, and `None` for zero."""

Pull = Callable[[Arrays, jax.Array, jax.Array], Changes]
"""`(operands, y, dy)` to each operand's gradient: the rule of backward propagation."""

Push = Callable[[Arrays, jax.Array, Changes], jax.Array | None]
"""`(operands, y, each operand's change)` to the change in `y`: the rule of forward propagation."""

FirstMixed = Callable[[Sequence[int], int], int]
"""`(the operands' ranks, one's position)` to the first of its axes along which entries move or meet."""

OnIntegers = Literal["moves", "computes", "floats"]
"""What an operator does if none of its operands is a float.

- `"moves"`: it only moves, copies or casts entries, so it takes them in their own dtype.
- `"computes"`: it works in integers of at least 32 bits, so that a `uint8` pixel minus 128 does not wrap.
- `"floats"`: it turns them into floats.
"""


class Symbolic(ABC):
    """An operand that stands for a value. `Node` is one, and it is built on the operators."""

    shape: tuple[int, ...] | None

    @staticmethod
    @abstractmethod
    def _applied(operator: "Operator", operands: tuple[Any, ...]) -> Any:
        """What stands for the result of `operator` on `operands`."""

    @property
    @abstractmethod
    def _is_truth(self) -> bool:
        """Whether it stands for booleans."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operator(Layer):
    """A layer that is also a function: of nodes it makes a node, and of numbers a number.

    Attributes:
        symbol: How a listing shows it, if not by name.
        push: Its forward rule. Without one, forward propagation takes the Jacobian from `backward`.
        first_mixed: Tells whether it keeps a sequence's steps apart, as `Padded` operands need.
        is_elementwise: Whether its Jacobian is diagonal, by any operand of the output's shape.
    """

    symbol: str = ""
    push: Push | None = None
    first_mixed: FirstMixed = lambda ranks, at: 0
    is_elementwise: bool = False

    def __call__(self, *operands: Any) -> Any:
        if operands and isinstance(operands[0], tuple) and not operands[0]:  # Empty weights: a layer's call.
            return super().__call__(*operands)
        for operand in operands:
            if isinstance(operand, Symbolic):
                return operand._applied(self, operands)
        return super().__call__((), operands)

    def replace(self, **changes: Any) -> Layer:
        """As for any layer. An edit holds for forward propagation too."""
        if changes.keys() & {"forward", "backward"}:
            changes = {"push": None, "is_elementwise": False} | changes
        return super().replace(**changes)


def operator(
    name: str,
    value: Callable[..., jax.Array],
    pull: Pull,
    push: Push,
    first_mixed: FirstMixed,
    symbol: str = "",
    integers: OnIntegers = "floats",
    is_elementwise: bool = False,
) -> Operator:
    """The operator `y = value(*operands)`. As a layer it takes their tuple, or a lone operand bare."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
        if integers == "moves":
            y = value(*_promoted(x, bool))
        elif integers == "floats" or any(map(is_float, _listed(x))):
            operands = _promoted(x, float)
            y = jnp.asarray(value(*operands), operands[0].dtype)
        else:
            is_narrow = jnp.result_type(*_listed(x)).itemsize < 4  # A uint32 would not fit in an int32.
            y = value(*_promoted(x, jnp.int32 if is_narrow else bool))
        return y, (x, y)

    def backward(weights: Weights, cache: Cache, dy: jax.Array) -> tuple[Tree, Weights]:
        x, y = cache
        changes = pull(_promoted(x, float), y, checked_dy(dy, y)) if is_float(y) else [None] * len(_listed(x))
        dx = [_like(given, change) for given, change in zip(_listed(x), changes, strict=True)]
        return type(x)(dx) if type(x) in (tuple, list) else dx[0], ()

    functions = weightless(forward, backward, name)
    return Operator(
        *functions,
        name=name,
        symbol=symbol,
        push=push,
        first_mixed=first_mixed,
        is_elementwise=is_elementwise,
    )


def linear(
    name: str,
    value: Callable[..., jax.Array],
    pull: Pull,
    mixed: FirstMixed,
    symbol: str = "",
    integers: OnIntegers = "computes",
) -> Operator:
    """The operator `y = value(*operands)`, which is its own forward rule. `pull` is its transpose."""

    def push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array:
        return value(
            *(jnp.zeros_like(x) if dx is None else dx for x, dx in zip(operands, changes, strict=True))
        )

    return operator(name, value, pull, push, mixed, symbol, integers)


moving = partial(linear, integers="moves")
"""A linear operator that only moves or copies entries, and so leaves integers as they are."""


def along(axis: Axis) -> FirstMixed:
    """For an operator that works along these axes, by default all."""
    return lambda ranks, at: (
        0 if axis is None else min(normalize_axis_tuple(axis, ranks[at]), default=ranks[at])
    )


def require_fixed(argument: Any, what: str) -> None:
    """Refuse a node where an operator needs a setting, such as a shape."""
    if any(isinstance(leaf, Symbolic) for leaf in jax.tree.leaves(argument)):
        raise TypeError(f"{what} must be fixed, and cannot be a graph node")


def _listed(x: Tree) -> Sequence[Any]:
    """The operands in an operator's input, which is their tuple, or a lone operand bare."""
    return x if type(x) in (tuple, list) else (x,)


def _promoted(x: Tree, at_least: Any) -> Arrays:
    """The operands in one dtype, which JAX's promotion chooses."""
    if not (operands := [jnp.asarray(operand) for operand in _listed(x)]):
        raise TypeError("an operator needs at least one operand")
    dtype = jnp.result_type(*operands, at_least)
    return [operand if operand.dtype == dtype else operand.astype(dtype) for operand in operands]


def is_known_zero(change: Any) -> bool:
    """Whether an operator says that a gradient is zero on any input. It says so with NumPy's zeros.

    Passing such a zero on would be wrong as well as wasteful: times an infinite derivative, it is NaN.
    """
    return isinstance(change, np.ndarray) and not change.any()


def _like(given: Any, change: jax.Array | None) -> Any:
    if not is_float(given):
        return None
    dtype = jnp.result_type(given)
    return np.broadcast_to(np.zeros((), dtype), jnp.shape(given)) if change is None else change.astype(dtype)
