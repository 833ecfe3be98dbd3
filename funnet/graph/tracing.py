"""From an ordinary function to its graph, by calling it on nodes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from funnet.core import LayerError, Tree
from funnet.graph.graph import Graph, require_method
from funnet.graph.node import Node, input


def trace(function: Callable[..., Tree], *args: Tree) -> Graph:
    """Call `function` with an input node for each number or array in `args`, and return the graph it builds.

    The inputs have those values, and the names of the function's arguments.
    """
    if not callable(function):
        raise TypeError(f"trace takes a function and its arguments, not {function!r}; for a node, use Graph")
    inputs = [_inputs(name, arg) for name, arg in zip(_names(function, len(args)), args, strict=True)]
    traced = Graph(function(*inputs), inputs)
    return replace(traced, _verify=_same_at_other_shapes(function, traced))


def value_and_grad(
    function: Callable[..., Tree], method: str = "backward"
) -> Callable[..., tuple[Tree, Tree]]:
    """The function from `*args` to `function`'s value and the tuple of its partial derivatives.

    `method` is `"backward"`, `"forward"` or `"paths"`. Several outputs get a tuple each, and an
    output that is an array gets Jacobians.

    Examples:
        >>> value, partials = value_and_grad(lambda x, y: x * y + x)(3, 4)
        >>> float(value), [float(partial) for partial in partials]
        (15.0, [5.0, 3.0])
    """
    require_method(method)

    def run(*args: Tree) -> tuple[Tree, Tree]:
        found = trace(function, *args).gradient(method)
        return found.value, found.partials

    return run


def _same_at_other_shapes(
    function: Callable[..., Tree], traced: Graph
) -> Callable[[Mapping[Node, Any]], None]:
    """A function that read `len(x)` built a graph for that length alone. Tracing again shows it."""
    sources, structure = jax.tree.flatten(traced.inputs)

    def outline(node: Node, shape: Any) -> Any:
        return node.name, shape, repr(node.value) if node.kind == "const" and not shape else None

    @lru_cache(maxsize=16)
    def retraced(shapes: tuple[Any, ...]) -> list[Any]:
        resized = [_input_of_shape(node.name, shape) for node, shape in zip(sources, shapes, strict=True)]
        inputs = jax.tree.unflatten(structure, resized)
        return [outline(node, node.shape) for node in Graph(function(*inputs), inputs).nodes]

    def verify(values: Mapping[Node, Any]) -> None:
        old, new = tuple(node.shape for node in sources), tuple(values[node].shape for node in sources)
        if old == new or any(values[node].shape != node.shape for node in traced.parameters.values()):
            return
        if retraced(new) != [outline(node, values[node].shape) for node in traced.nodes]:
            raise LayerError(
                f"the function was traced on the shapes {list(old)}, and builds another graph on "
                f"{list(new)}; trace it on those, or do without len, as x.mean(0) and reshape(-1, n) do"
            )

    return verify


def _input_of_shape(name: str, shape: tuple[int, ...]) -> Node:
    """An input of zeros, or with no value if a size is symbolic, as under `jax.export`."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        return Node("input", name, shape)
    return input(name, np.zeros(shape, bool))


def _names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return named + [f"{rest}[{at}]" for at in range(count - len(named))]


def _inputs(name: str, arg: Tree) -> Tree:
    if any(isinstance(leaf, Node) for leaf in jax.tree.leaves(arg)):
        raise TypeError(f"{name} must be numbers, not a node: a graph cannot hold another's derivative")
    return jax.tree.map_with_path(lambda path, leaf: input(name + jax.tree_util.keystr(path), leaf), arg)
