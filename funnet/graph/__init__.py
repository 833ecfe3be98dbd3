"""Formula graphs: the chain rule, one operation at a time.

>>> from funnet import graph
>>> print(graph.trace(lambda a: 2 * a + 3, 5).listing())
+  13  1
  *  10  1
    const  2  0
    a  5  2
  const  3  0
"""

from funnet.graph.elementwise import (
    abs,
    add,
    cos,
    exp,
    floor,
    log,
    maximum,
    minimum,
    multiply,
    primitive,
    relu,
    sigmoid,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from funnet.graph.graph import Graph
from funnet.graph.node import Node, constant, input, parameter
from funnet.graph.tracing import trace, value_and_grad

# fmt: off
__all__ = [  # noqa: RUF022
    # Graphs and nodes
    "Graph", "Node", "input", "parameter", "constant", "trace", "value_and_grad", "primitive",
    # Operators
    "abs", "add", "cos", "exp", "floor", "log", "maximum", "minimum", "multiply", "relu", "sigmoid", "sign",
    "sin", "sqrt", "tanh", "where",
]
# fmt: on
