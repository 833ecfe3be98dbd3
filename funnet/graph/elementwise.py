"""Elementwise operators. Each is its value and its derivatives, and the chain rule does the rest.

backward:  dxᵢ = dy × derivativeᵢ, summed over the axes along which xᵢ was broadcast
forward:   dy  = Σᵢ derivativeᵢ × dxᵢ
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import LayerError
from funnet.graph.operator import Arrays, Changes, OnIntegers, Operator, along, operator
from funnet.utils.display import counted
from funnet.utils.gradients import unbroadcast

Derivatives = Callable[..., Sequence[Any]]
"""`(y, *operands)` to a derivative for each operand, or `None` where it is always zero."""


def elementwise(
    name: str,
    count: int | None,
    value: Callable[..., Any],
    derivatives: Derivatives,
    symbol: str = "",
    integers: OnIntegers = "floats",
) -> Operator:
    """An operator of `count` operands, or of any number, which are broadcast together."""

    def broadcast(operands: Arrays) -> Arrays:
        if count is not None and count != len(operands):
            raise TypeError(f"{name} takes {counted(count, 'operand')}, not {len(operands)}")
        return operands if len({x.shape for x in operands}) == 1 else jnp.broadcast_arrays(*operands)

    def checked(*operands: jax.Array) -> Any:
        y = value(*(operands := tuple(broadcast(operands))))
        if jnp.shape(y) not in (operands[0].shape, ()):
            raise LayerError(f"its value must be elementwise or a scalar, but has shape {jnp.shape(y)}")
        return y

    def products(operands: Arrays, y: jax.Array, factors: Changes) -> Changes:
        shape = (operands := broadcast(operands))[0].shape
        pairs = zip(derivatives(y, *operands), factors, strict=True)
        return [None if s is None or f is None else _spread(s, shape) * _spread(f, shape) for s, f in pairs]

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        terms = zip(products(operands, y, [dy] * len(operands)), operands, strict=True)
        return [None if term is None else unbroadcast(term, x.shape) for term, x in terms]

    def push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array | None:
        terms = [term for term in products(operands, y, changes) if term is not None]
        return unbroadcast(functools.reduce(jnp.add, terms), y.shape).astype(y.dtype) if terms else None

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        """Broadcasting moves every axis of an operand that has fewer than the others."""
        return ranks[at] if ranks[at] == max(ranks) else 0

    return operator(name, checked, pull, push, first_mixed, symbol, integers, is_elementwise=True)


def primitive(*derivatives: Callable[..., Any] | None) -> Callable[[Callable[..., Any]], Operator]:
    """Make an operator of a function, given its partial derivative for each operand, or `None` for zero.

    Each derivative takes the function's own arguments. Write them all with `jax.numpy`. The
    function is elementwise, or gives one scalar. The operator is a layer, so `check` takes it.

    Examples:
        >>> @primitive(lambda x, y: x / jnp.hypot(x, y), lambda x, y: y / jnp.hypot(x, y))
        ... def hypot(x, y):
        ...     return jnp.hypot(x, y)
        >>> from funnet import graph
        >>> [float(partial) for partial in graph.value_and_grad(hypot)(3, 4)[1]]
        [0.6, 0.8]
    """
    if not derivatives or not all(derivative is None or callable(derivative) for derivative in derivatives):
        raise TypeError("primitive takes a derivative for each operand, as in @graph.primitive(jnp.cos)")

    def evaluated(y: jax.Array, *operands: jax.Array) -> list[Any]:
        return [None if derivative is None else derivative(*operands) for derivative in derivatives]

    def decorate(function: Callable[..., Any]) -> Operator:
        if not callable(function):
            raise TypeError("primitive needs its derivatives in brackets, as in @graph.primitive(jnp.cos)")
        made = elementwise(getattr(function, "__name__", "primitive"), len(derivatives), function, evaluated)
        facts: dict[str, Any] = {
            name: getattr(function, name) for name in functools.WRAPPER_ASSIGNMENTS if hasattr(function, name)
        }
        vars(made).update(facts, __wrapped__=function)  # `functools.wraps` cannot write to a frozen layer.
        return made

    return decorate


def astype(x: Any, dtype: Any) -> Any:
    """`x` in another dtype. To a float its derivative is 1, and to integers or booleans 0."""
    named = jnp.dtype(dtype)
    if not any(jnp.issubdtype(named, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"a graph node holds floats, integers or booleans, so it cannot become {named}")

    def value(x: jax.Array) -> jax.Array:
        return x.astype(jax.dtypes.canonicalize_dtype(named))

    def push(operands: Arrays, y: jax.Array, changes: Any) -> jax.Array | None:
        return changes[0].astype(y.dtype) if jnp.issubdtype(named, jnp.floating) else None

    return operator("astype", value, lambda xs, y, dy: [dy], push, along(()), named.name, "moves")(x)


def _spread(factor: Any, shape: tuple[int, ...]) -> Any:
    return factor if jnp.shape(factor) == shape else jnp.broadcast_to(factor, shape)


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _other_factors(y: jax.Array, *operands: jax.Array) -> list[Any]:
    """The product of the operands before each, times that of those after. `y / x` would fail at zero."""
    before = itertools.accumulate(operands[:-1], jnp.multiply, initial=jnp.ones_like(y))
    after = list(itertools.accumulate(operands[:0:-1], jnp.multiply, initial=jnp.ones_like(y)))
    return [left * right for left, right in zip(before, reversed(after), strict=True)]


def _first_equal(y: jax.Array, *operands: jax.Array) -> list[Any]:
    """1 for the operand that was chosen. Of equal ones, the first takes the whole gradient."""
    taken, derivatives = jnp.zeros(y.shape, bool), []
    for x in operands:
        derivatives.append(((x == y) | jnp.isnan(x)) & ~taken)
        taken |= derivatives[-1]
    return derivatives


def _power_derivatives(y: jax.Array, base: jax.Array, exponent: jax.Array) -> list[Any]:
    """`n xⁿ⁻¹` takes no logarithm, so a negative base is fine. `x⁰` and `0ⁿ` are flat."""
    by_base = exponent * base ** jnp.where(exponent == 0, 1, exponent - 1)
    return [by_base, y * jnp.log(jnp.where(base == 0, 1, base))]


arithmetic = functools.partial(elementwise, integers="computes")
"""An elementwise operator that makes integers of integers, so that ids stay ids."""


def step(name: str, count: int, value: Callable[..., Any], symbol: str = "") -> Operator:
    """An operator that is constant between its jumps, and so has no gradient. True is 1 and false is 0."""
    return arithmetic(name, count, value, lambda y, *operands: [None] * count, symbol)


add = arithmetic("add", None, _folded(jnp.add), lambda y, *operands: [1] * len(operands), "+")
multiply = arithmetic("multiply", None, _folded(jnp.multiply), _other_factors, "*")
maximum = arithmetic("maximum", None, _folded(jnp.maximum), _first_equal, "max")
minimum = arithmetic("minimum", None, _folded(jnp.minimum), _first_equal, "min")
subtract = arithmetic("subtract", 2, jnp.subtract, lambda y, a, b: [1, -1], "-")
divide = elementwise("divide", 2, jnp.divide, lambda y, a, b: [1 / b, -y / b], "/")
power = elementwise("power", 2, jnp.power, _power_derivatives, "**")
remainder = arithmetic("remainder", 2, jnp.remainder, lambda y, a, b: [1, -(a // b)], "%")
logaddexp = elementwise("logaddexp", 2, jnp.logaddexp, lambda y, a, b: [jnp.exp(a - y), jnp.exp(b - y)])
where = arithmetic("where", 3, jnp.where, lambda y, test, a, b: [None, test != 0, test == 0])
negative = arithmetic("negative", 1, jnp.negative, lambda y, x: [-1], "neg")
exp = elementwise("exp", 1, jnp.exp, lambda y, x: [y])
log = elementwise("log", 1, jnp.log, lambda y, x: [1 / x])
log1p = elementwise("log1p", 1, jnp.log1p, lambda y, x: [1 / (1 + x)])
log2 = elementwise("log2", 1, jnp.log2, lambda y, x: [1 / (x * math.log(2))])
tanh = elementwise("tanh", 1, jnp.tanh, lambda y, x: [(1 - y) * (1 + y)])
relu = arithmetic("relu", 1, jax.nn.relu, lambda y, x: [x > 0])
sigmoid = elementwise("sigmoid", 1, jax.nn.sigmoid, lambda y, x: [y * (1 - y)])
sqrt = elementwise("sqrt", 1, jnp.sqrt, lambda y, x: [0.5 / y])
abs = arithmetic("abs", 1, jnp.abs, lambda y, x: [jnp.sign(x)])
sin = elementwise("sin", 1, jnp.sin, lambda y, x: [jnp.cos(x)])
cos = elementwise("cos", 1, jnp.cos, lambda y, x: [-jnp.sin(x)])
floor = step("floor", 1, jnp.floor)
sign = step("sign", 1, jnp.sign)
