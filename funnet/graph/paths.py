"""The paths from each variable to a sink, with the product of the local derivatives along each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.display.table import counted, render
from funnet.graph.edges import from_each_entry, local_derivatives
from funnet.graph.node import Node
from funnet.graph.passes import Tape
from funnet.graph.showing import NodeTable, compact

_MOST_VARIABLES, _MOST_PATHS, _MOST_NODES = 20, 10, 12  # What is printed. `.paths` has everything.

# A path's variable, its edges from there on as (node, the operand's position), and its product.
_Walked = tuple[Node, list[tuple[Node, int]], Any]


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
        variables = [node for node in self if node._is_variable]
        with self._taped() as tape:
            found = self._paths(tape, _walk(tape, self._sink, lambda node, ended: True))
        return tuple(path for variable in variables for path in found.get(variable, []))

    def __repr__(self) -> str:
        variables = [node for node in self if node._is_variable]
        shown = variables[:_MOST_VARIABLES]
        with self._taped() as tape:
            survey = _survey(tape, self._sink, variables, shown)

            def is_wanted(node: Node, ended: Counter[Node]) -> bool:
                return any(ended[variable] < _MOST_PATHS for variable in survey.starts.get(node, ()))

            found = self._paths(tape, _walk(tape, self._sink, is_wanted))
        rows = [row for node in shown for row in self._rows(node, found.get(node, []), survey.counts[node])]
        lines = [render({"path": "left", "local derivatives": "left", "product": "right"}, rows)]
        if len(variables) > len(shown):
            lines.append(f"… and {counted(len(variables) - len(shown), 'more variable')}")
        if survey.has_double_edge:
            lines.append("An operand that a node uses twice has two edges, and each is on a path of its own.")
        return "\n".join([*lines, counted(self.operations, "operation")])

    def _paths(self, tape: Tape, walked: Iterator[_Walked]) -> dict[Node, list[PathProduct]]:
        """The paths of a walk, by the variable that they start from."""
        found: dict[Node, list[PathProduct]] = {}
        derivatives = cache(partial(local_derivatives, tape))
        for variable, edges, product in walked:
            nodes = tuple(self._labels.by_node[node] for node in (variable, *(end for end, _ in edges)))
            along = tuple(derivatives(end)[position].derivative for end, position in edges)
            found.setdefault(variable, []).append(PathProduct(nodes, along, product))
        return found

    def _rows(self, variable: Node, paths: Sequence[PathProduct], count: int) -> Iterator[list[str]]:
        for path in paths:
            are_scalars = not any(np.shape(local) for local in path.locals)  # Jacobians do not commute.
            factors = _shortened([compact(local) for local in path.locals])
            nodes = " → ".join(_shortened(path.nodes))
            yield [nodes, (" × " if are_scalars else ", ").join(factors), compact(path.product)]
        if count > len(paths):
            yield [f"… and {counted(count - len(paths), 'more path')}", "", ""]
        derivative = f"Δ({variable.name}, {self._labels.by_node[self._sink]})"
        yield [derivative, f"the sum of {counted(count, 'path')}", compact(self[variable])]


class _Survey(NamedTuple):
    """What can be known of the paths without walking them.

    Attributes:
        counts: How many paths lead from each node to the sink.
        starts: For each node that a variable leads to, which of the shown variables do.
        has_double_edge: Whether some path passes a node that uses one operand twice.
    """

    counts: Counter[Node]
    starts: dict[Node, set[Node]]
    has_double_edge: bool


def _survey(tape: Tape, sink: Node, variables: Sequence[Node], shown: Sequence[Node]) -> _Survey:
    """This takes one step an edge, however many paths there are."""
    counts, operands = Counter({sink: 1}), {}
    for node in reversed(list(tape.layers)):
        if node in counts:
            operands[node] = [operand for _, operand, _ in tape.pull(node, jnp.ones_like(tape.values[node]))]
            for operand in operands[node]:
                counts[operand] += counts[node]
    starts = {variable: {variable}.intersection(shown) for variable in variables}
    has_double_edge = False
    for node in reversed(operands):
        if reached := [operand for operand in operands[node] if operand in starts]:
            starts[node] = {variable for operand in reached for variable in starts[operand]}
            has_double_edge |= len(set(reached)) < len(reached)
    return _Survey(counts, starts, has_double_edge)


def _walk(tape: Tape, sink: Node, is_wanted: Callable[[Node, Counter[Node]], bool]) -> Iterator[_Walked]:
    """The paths to `sink`. It goes past a node only if `is_wanted(node, each variable's paths so far)`."""
    paths: list[tuple[Node, list[tuple[Node, int]]]] = []
    ended: Counter[Node] = Counter()

    def products(change: jax.Array) -> list[jax.Array]:
        found = []
        open_paths: list[tuple[Node, list[tuple[Node, int]], jax.Array]] = [(sink, [], change)]
        while open_paths:
            start, edges, product = open_paths.pop()
            if not is_wanted(start, ended):
                continue
            if start._is_variable:
                paths.append((start, edges))
                found.append(product)
                ended[start] += 1
            elif start in tape.layers:
                for position, operand, longer in reversed(list(tape.pull(start, product))):
                    open_paths.append((operand, [(start, position), *edges], longer))
        return found

    found = from_each_entry(tape.values[sink], products)
    return ((*path, product) for path, product in zip(paths, found, strict=True))


def _shortened(items: Sequence[str]) -> Sequence[str]:
    half = _MOST_NODES // 2
    return items if len(items) <= _MOST_NODES else [*items[:half], "…", *items[-half:]]
