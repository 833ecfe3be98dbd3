"""NumPy's functions on nodes. NumPy hands each call over, and Python's operators come the same way."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from funnet.graph import arrays, products, reductions
from funnet.graph import elementwise as each
from funnet.graph.operator import Symbolic

OTHER_FUNCTIONS = (
    "in wire, any JAX function can be one of the layers, as fn.lift(function); "
    "an elementwise one can also become an operator, with graph.primitive"
)
COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_AND, _OR = each.step("and", 2, jnp.logical_and, "&"), each.step("or", 2, jnp.logical_or, "|")
_NOT = each.step("not", 1, jnp.logical_not, "~")
_SAME_NAME = (
    "add subtract multiply divide power remainder negative maximum minimum logaddexp exp log log1p log2"
)


def is_boolean(value: Any) -> bool:
    """Whether `value` is a bool, or an array or list of them."""
    return bool((value if hasattr(value, "dtype") else np.asarray(value)).dtype == np.bool_)


def _of_tests(logical: Callable[..., Any]) -> Callable[..., Any]:
    """`& | ~` work on bits in NumPy. Only on truth values is that the logic that a graph has."""

    def checked(*operands: Any) -> Any:
        for x in operands:
            if not (x._is_truth if isinstance(x, Symbolic) else is_boolean(x)):
                raise TypeError("& | and ~ take comparisons and booleans; for other nodes use np.logical_and")
        return logical(*operands)

    return checked


UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{
        getattr(np, name): getattr(each, name)
        for name in f"{_SAME_NAME} tanh sqrt abs sin cos floor sign".split()
    },
    **{
        getattr(np, name): each.step(name, 2, getattr(jnp, name), symbol)
        for name, symbol in COMPARISONS.items()
    },
    np.ceil: each.step("ceil", 1, jnp.ceil),
    np.floor_divide: each.step("floor_divide", 2, jnp.floor_divide, "//"),
    np.logical_and: _AND,
    np.bitwise_and: _of_tests(_AND),
    np.logical_or: _OR,
    np.bitwise_or: _of_tests(_OR),
    np.logical_not: _NOT,
    np.invert: _of_tests(_NOT),
    np.matmul: products.matmul,
    np.positive: lambda x: x,
    np.fabs: each.abs,
    np.square: lambda x: each.power(x, 2),
    np.exp2: lambda x: each.power(2, x),
}


def _dot(a: Any, b: Any) -> Any:
    ranks = [len(shape) for x in (a, b) if (shape := np.shape(x)) is not None]
    if max(ranks, default=0) > 2:
        raise TypeError("np.dot of graph nodes takes scalars, vectors and matrices; for more axes use @")
    return each.multiply(a, b) if 0 in ranks else products.matmul(a, b)


def _clip(x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    x = x if a_min is None else each.maximum(x, a_min)
    return x if a_max is None else each.minimum(x, a_max)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: reductions.sum,
    np.mean: reductions.mean,
    np.max: reductions.largest,
    np.amax: reductions.largest,
    np.min: reductions.smallest,
    np.amin: reductions.smallest,
    np.var: reductions.var,
    np.std: reductions.std,
    np.reshape: arrays.reshape,
    np.ravel: lambda x: arrays.reshape(x, -1),
    np.expand_dims: arrays.expand_dims,
    np.squeeze: arrays.squeeze,
    np.transpose: arrays.transpose,
    np.swapaxes: arrays.swapaxes,
    np.broadcast_to: arrays.broadcast_to,
    np.repeat: arrays.repeat,
    np.pad: arrays.pad,
    np.astype: each.astype,
    np.einsum: products.einsum,
    np.split: arrays.split,
    np.concatenate: arrays.concatenate,
    np.stack: arrays.stack,
    np.where: lambda condition, a, b: each.where(condition, a, b),
    np.dot: _dot,
    np.clip: _clip,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
}


def call_ufunc(ufunc: np.ufunc, method: str, operands: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """The node for a call such as `np.exp(node)`, or `array + node`."""
    if ufunc not in UFUNCS or method != "__call__":
        raise _unsupported(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")
    if options:
        raise TypeError(
            f"np.{ufunc.__name__} of graph nodes takes no {', '.join(options)}, "
            "and an array cannot hold a node: write total = total + node"
        )
    return UFUNCS[ufunc](*operands)


def call_function(function: Callable[..., Any], args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """The result of a call such as `np.sum(node, axis=0)`."""
    if function not in FUNCTIONS:
        raise _unsupported(f"{function.__module__}.{function.__name__}".removeprefix("numpy."))
    signature = inspect.signature(FUNCTIONS[function])
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise TypeError(f"np.{function.__name__} of graph nodes takes only ({names}): {error}") from None
    return FUNCTIONS[function](*args, **options)


def _unsupported(name: str) -> TypeError:
    return TypeError(f"np.{name} has no graph operator; {OTHER_FUNCTIONS}")
