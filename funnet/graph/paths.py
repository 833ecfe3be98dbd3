"""The paths from each variable to a sink, with the product of the local derivatives along each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from funnet.display.table import counted, render
from funnet.graph.edges import from_each_entry, local_derivatives
from funnet.graph.node import Node
from funnet.graph.passes import Tape
from funnet.graph.showing import NodeTable, number

_MOST_VARIABLES, _MOST_PATHS, _MOST_NODES = 20, 10, 12  # What is printed. `.paths` has everything.


@dataclass(frozen=True, eq=False)
class PathProduct:
    """One path from a variable to the sink.

    Attributes:
        nodes: The labels of the nodes along it, the variable's first.
        locals: The local derivative on each of its edges, in the same order. Each is as in a `Step`.
        product: Their product, which is this path's share of the derivative of the sink by the variable.
    """

    nodes: tuple[str, ...]
    locals: tuple[Any, ...]
    product: Any


@dataclass(frozen=True, eq=False, repr=False)
class PathTable(NodeTable):
    """A `NodeTable` of the sink's derivatives, which prints the paths that they are the sums of."""

    _sink: Node
    _taped: Callable[[], AbstractContextManager[Tape]]

    @cached_property
    def paths(self) -> tuple[PathProduct, ...]:
        """Every path from an input or a parameter to the sink. Those of one variable are together."""
        order = {label: at for at, label in enumerate(self._labels.nodes)}
        found = []
        with self._taped() as tape:
            derivatives = cache(partial(local_derivatives, tape))
            for variable, edges, product in _walk(tape, self._sink):
                nodes = tuple(self._labels.by_node[node] for node in (variable, *(end for end, _ in edges)))
                along = tuple(derivatives(end)[position].derivative for end, position in edges)
                found.append(PathProduct(nodes, along, product))
        return tuple(sorted(found, key=lambda path: order[path.nodes[0]]))

    def __repr__(self) -> str:
        starting: dict[str, list[PathProduct]] = {node.name: [] for node in self if node._is_variable}
        for path in self.paths:
            starting[path.nodes[0]].append(path)
        rows = [row for name in list(starting)[:_MOST_VARIABLES] for row in self._rows(name, starting[name])]
        lines = [render({"path": "left", "local derivatives": "left", "product": "right"}, rows)]
        if len(starting) > _MOST_VARIABLES:
            lines.append(f"… and {counted(len(starting) - _MOST_VARIABLES, 'more variable')}")
        if len({path.nodes for path in self.paths}) < len(self.paths):
            lines.append("An operand that a node uses twice has two edges, and each is on a path of its own.")
        return "\n".join([*lines, counted(self.operations, "operation")])

    def _rows(self, variable: str, paths: Sequence[PathProduct]) -> Iterator[list[str]]:
        for path in paths[:_MOST_PATHS]:
            are_scalars = not any(np.shape(local) for local in path.locals)  # Jacobians do not commute.
            factors = _shortened([number(local) for local in path.locals])
            nodes = " → ".join(_shortened(path.nodes))
            yield [nodes, (" × " if are_scalars else ", ").join(factors), number(path.product)]
        if len(paths) > _MOST_PATHS:
            yield [f"… and {counted(len(paths) - _MOST_PATHS, 'more path')}", "", ""]
        derivative = f"Δ({variable}, {self._labels.by_node[self._sink]})"
        yield [derivative, f"the sum of {counted(len(paths), 'path')}", number(self[variable])]


def _walk(tape: Tape, sink: Node) -> Iterator[tuple[Node, list[tuple[Node, int]], Any]]:
    """Each path's variable, its edges from there on as (node, the operand's position), and its product."""
    paths: list[tuple[Node, list[tuple[Node, int]]]] = []

    def products(change: jax.Array) -> list[jax.Array]:
        found = []
        open_paths: list[tuple[Node, list[tuple[Node, int]], jax.Array]] = [(sink, [], change)]
        while open_paths:
            start, edges, product = open_paths.pop()
            if start._is_variable:
                paths.append((start, edges))
                found.append(product)
            elif start in tape.layers:
                for position, operand, longer in reversed(list(tape.pull(start, product))):
                    open_paths.append((operand, [(start, position), *edges], longer))
        return found

    found = from_each_entry(tape.values[sink], products)
    return ((*path, product) for path, product in zip(paths, found, strict=True))


def _shortened(items: Sequence[str]) -> Sequence[str]:
    half = _MOST_NODES // 2
    return items if len(items) <= _MOST_NODES else [*items[:half], "…", *items[-half:]]
