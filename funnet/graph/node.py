"""Nodes: inputs, parameters, constants, and operators applied to other nodes."""

import math
from abc import ABCMeta
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.nn.initializers import Initializer

from funnet.core import LayerError, describe
from funnet.core.part import output_like
from funnet.graph import arrays, elementwise, protocols, reductions
from funnet.graph.operator import Operator, Symbolic

_ADVICE = f"use funnet.graph's or NumPy's function, such as np.exp; {protocols.OTHER_FUNCTIONS}"


class _Advising(ABCMeta):
    """JAX has no protocol by which to hand a node back. It refuses one by its type, so that advises."""

    def __repr__(cls) -> str:
        return f"<class 'funnet.graph.Node', which jax.numpy cannot take: {_ADVICE}>"


@dataclass(frozen=True, eq=False, repr=False)
class Node(np.lib.mixins.NDArrayOperatorsMixin, Symbolic, metaclass=_Advising):
    """One immutable step of a formula. Python's operators and NumPy's functions make new nodes of it.

    As an array does, it has `ndim`, `size`, `T`, `reshape`, `transpose`, `swapaxes`, `squeeze`, `repeat`,
    `astype`, `sum`, `mean`, `max`, `min`, `var` and `std`.

    `pad` has the modes `constant`, `edge`, `reflect`, `symmetric` and `wrap`, and `einsum` takes its
    subscripts as a string. A comparison of floats gives 1 or 0, with no gradient. A name cannot start with
    `#` or contain `/`, and no two nodes of a graph may share one.

    Attributes:
        kind: `"input"`, `"parameter"`, `"const"` or `"operator"`.
        name: An input's or parameter's name, or an operator's symbol.
        shape: That of its value, or `None` if it depends on an input that has none.
        operator: The layer that computes it from the tuple of its operands' values.
        operands: Nodes, in order. One may be there twice.
        value: What an input, parameter or constant was given.
        init: How a layer draws a parameter.
    """

    kind: str
    name: str
    shape: tuple[int, ...] | None
    operator: Operator | None = None
    operands: tuple["Node", ...] = ()
    value: Any = None
    init: Initializer | None = None
    _label: str = ""

    __hash__ = object.__hash__  # `==` makes a node, as the other comparisons do.

    def __repr__(self) -> str:
        shape = f" of shape {self.shape}" if self.shape else ""
        label = f" named {self._label}" if self._label else ""
        return f"<{self.kind} node {self.name}{label}{shape}>"

    def named(self, name: str) -> "Node":
        """A node like this one, which tables and pictures call `name` in place of a label such as `#2`.

        Nodes are immutable, so use the node that this returns: `s = (a + 3).named("s")`.
        """
        if self._is_variable:
            raise TypeError(f"the {self.kind} {self.name} has a name already; named is for other nodes")
        if not isinstance(name, str):
            raise TypeError(f"a node's name must be a string, not {name!r}")
        if not name or name.startswith("#") or "/" in name:
            raise ValueError(
                f"a node cannot be named {name!r}: a name must not be empty, start with # as the numbered "
                "labels do, or hold the / that joins the keys of a layer's path"
            )
        return replace(self, _label=name)

    def __deepcopy__(self, memo: object) -> "Node":
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Node":
        return protocols.call_ufunc(ufunc, method, operands, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return protocols.call_function(function, args, options)

    def __getitem__(self, key: Any) -> "Node":
        return arrays.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("a graph node is immutable; make a new one with np.where or np.concatenate")

    def __getattr__(self, name: str) -> NoReturn:
        is_function = any(function.__name__ == name for function in protocols.FUNCTIONS)
        advice = f"; try np.{name}(node)" if is_function else ""
        raise AttributeError(f"a graph node has no attribute {name!r}{advice}")

    def __iter__(self) -> Iterator["Node"]:
        return iter(arrays.unpack(self, len(self)))

    def __len__(self) -> int:
        if not self._known_shape:
            raise TypeError("a scalar node has no length, and cannot be unpacked")
        if is_symbolic_dim(length := self._known_shape[0]):
            raise TypeError(f"len cannot give the symbolic size {length}; write x.shape[0] for len(x)")
        return length

    @property
    def ndim(self) -> int:
        return len(self._known_shape)

    @property
    def size(self) -> int:
        return math.prod(self._known_shape)

    @property
    def T(self) -> "Node":
        return arrays.transpose(self)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> "Node":
        return reductions.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> "Node":
        return reductions.mean(self, axis, keepdims=keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> "Node":
        return reductions.largest(self, axis, keepdims=keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> "Node":
        return reductions.smallest(self, axis, keepdims=keepdims)

    def var(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> "Node":
        return reductions.var(self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> "Node":
        return reductions.std(self, axis, ddof=ddof, keepdims=keepdims)

    def reshape(self, *shape: Any) -> "Node":
        return arrays.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *order: Any) -> "Node":
        is_packed = len(order) == 1 and not isinstance(order[0], int | np.integer)
        return arrays.transpose(self, order[0] if is_packed else order or None)

    def swapaxes(self, axis1: int, axis2: int) -> "Node":
        return arrays.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Any = None) -> "Node":
        return arrays.squeeze(self, axis)

    def repeat(self, repeats: Any, axis: int | None = None) -> "Node":
        return arrays.repeat(self, repeats, axis)

    def astype(self, dtype: Any) -> "Node":
        return elementwise.astype(self, dtype)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a graph node is neither true nor false, so if, while, and, or, max() and min() cannot use it; "
            "choose with np.where(condition, a, b), np.maximum or np.minimum, and join tests with & and |"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(f"a graph node is no number for float() or the math module: {_ADVICE}")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(
            f"an array cannot hold a graph node: join nodes with np.stack, and otherwise {_ADVICE}"
        )

    @staticmethod
    def _applied(operator: Operator, operands: tuple[Any, ...]) -> "Node":
        """The node for `operator` on `operands`. Shapes that do not fit are refused here."""
        nodes = tuple(map(as_node, operands))
        shapes = tuple(node.shape for node in nodes)
        shape = None if None in shapes else _output_shape(operator, shapes)
        return Node("operator", operator.symbol or operator.name, shape, operator, nodes)

    @property
    def _is_variable(self) -> bool:
        return self.kind in ("input", "parameter")

    @property
    def _is_truth(self) -> bool:
        if self.operands:
            return self.name in (*protocols.COMPARISONS.values(), "&", "|", "~", "bool")
        return protocols.is_boolean(self.value)

    @property
    def _known_shape(self) -> tuple[int, ...]:
        if self.shape is None:
            raise TypeError("this needs the node's shape; give every input an example value")
        return self.shape


# The mixin's `x += y` would write into x. Without it, Python makes that `x = x + y`.
for _name in "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor":
    setattr(Node, f"__i{_name}__", lambda self, other: NotImplemented)


def input(name: str, value: Any = None) -> Node:
    """A variable that the graph is a function of. Its value may come later, from `Graph.at`."""
    return _leaf("input", name, value) if value is not None else Node("input", _named(name), None)


def parameter(name: str, value: Any, *, init: Initializer | None = None) -> Node:
    """A variable that becomes a weight of `Graph.layer`. It starts at `value`, unless `init` draws it."""
    if not (init is None or callable(init)):
        raise TypeError(f"init must be a function of (key, shape, dtype), not {init!r}")
    return _leaf("parameter", name, value, init)


def constant(value: Any) -> Node:
    """A fixed value, whose derivatives are 0 by definition. A number beside a node becomes one."""
    return _leaf("const", "const", value)


def as_node(value: Any) -> Node:
    """`value`, or a constant of it."""
    return value if isinstance(value, Node) else constant(value)


def numbers(value: Any, what: str) -> Any:
    """`value` as a Python number or an array that nobody can alter."""
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return value
    if is_symbolic_dim(value):  # Under `jax.export`, as in `x / x.shape[0]`.
        return jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask a graph would lose; use its .filled(0)")
    array = value if isinstance(value, jax.Array) else np.array(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{what} must be a real number or an array of them, not {describe(value)}")
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def _leaf(kind: str, name: str, value: Any, init: Initializer | None = None) -> Node:
    value = numbers(value, "an operand" if kind == "const" else f"the value of {_named(name)}")
    return Node(kind, name, np.shape(value), value=value, init=init)


def _named(name: object) -> str:
    if not (isinstance(name, str) and name):
        raise TypeError(f"the name comes first, and must be a string that is not empty, not {name!r}")
    return name


@lru_cache(maxsize=1024)
def _output_shape(operator: Operator, shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    try:
        return output_like(operator, (), tuple(jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes)).shape
    except jax.errors.JAXTypeError as error:
        reason = "its function must be written with jax.numpy, and cannot branch on values"
        raise LayerError(reason, "", operator.name) from error
    except (ValueError, TypeError, IndexError) as error:
        reason = f"it cannot take operands of the shapes {', '.join(map(str, shapes))}: {error}"
        raise LayerError(reason, "", operator.name) from None
