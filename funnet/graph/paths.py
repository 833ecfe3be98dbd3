"""The paths from each variable to a sink, with the product of the local derivatives along each."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.graph.node import Node
from funnet.graph.passes import Edges, Tape, from_each_entry, local_derivatives
from funnet.graph.tables import NodeTable, compact
from funnet.utils.display import counted, render

_MOST_VARIABLES, _MOST_PATHS, _MOST_NODES = 20, 10, 12  # What is printed. `.paths` has everything.


@dataclass(frozen=True, eq=False)
class PathProduct:
    """One path from a variable to the sink.

    Attributes:
        nodes: The labels of the nodes along it, the variable's first.
        locals: The local derivative on each of its edges, in the same order. Each is as in a `Step`.
        product: Their product, which is this path's share of ∂sink/∂variable.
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
            found = self._paths(tape)
        return tuple(path for variable in variables for path in found.get(variable, []))

    def __repr__(self) -> str:
        variables = [node for node in self if node._is_variable]
        shown = variables[:_MOST_VARIABLES]
        with self._taped() as tape:
            survey = _survey(tape, self._sink, variables, shown)
            found = self._paths(tape, survey.starts)
        rows = [row for node in shown for row in self._rows(node, found.get(node, []), survey.counts[node])]
        lines = [render({"path": "left", "local derivatives": "left", "product": "right"}, rows)]
        if len(variables) > len(shown):
            lines.append(f"… and {counted(len(variables) - len(shown), 'more variable')}")
        if survey.has_double_edge:
            lines.append("An operand that a node uses twice has two edges, and each is on a path of its own.")
        return "\n".join([*lines, counted(self.operations, "operation")])

    def _paths(
        self, tape: Tape, starts: Mapping[Node, set[Node]] | None = None
    ) -> dict[Node, list[PathProduct]]:
        """The paths by their variable: all of them, or the first few of those in a survey's `starts`."""
        walked: list[tuple[Node, Edges]] = []
        ended: Counter[Node] = Counter()

        def is_wanted(node: Node) -> bool:
            return starts is None or any(ended[each] < _MOST_PATHS for each in starts.get(node, ()))

        def products(change: jax.Array) -> list[jax.Array]:
            found = []
            for start, edges, product in tape.each_path(self._sink, change, is_wanted):
                if start._is_variable:
                    walked.append((start, edges))
                    found.append(product)
                    ended[start] += 1
            return found

        paths: dict[Node, list[PathProduct]] = {}
        derivatives, found = (
            cache(partial(local_derivatives, tape)),
            from_each_entry(tape.values[self._sink], products),
        )
        for (variable, edges), product in zip(walked, found, strict=True):
            nodes, along = [variable.name], []
            while edges:
                end, position, edges = edges
                nodes.append(self._labels.by_node[end])
                along.append(derivatives(end)[position].derivative)
            paths.setdefault(variable, []).append(PathProduct(tuple(nodes), tuple(along), product))
        return paths

    def _rows(self, variable: Node, paths: Sequence[PathProduct], count: int) -> Iterator[list[str]]:
        for path in paths:
            are_scalars = not any(np.shape(local) for local in path.locals)  # Jacobians do not commute.
            factors = _shortened([compact(local) for local in path.locals])
            nodes = " → ".join(_shortened(path.nodes))
            yield [nodes, (" × " if are_scalars else ", ").join(factors), compact(path.product)]
        if count > len(paths):
            yield [f"… and {counted(count - len(paths), 'more path')}", "", ""]
        derivative = f"∂{self._labels.by_node[self._sink]}/∂{variable.name}"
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


def _shortened(items: Sequence[str]) -> Sequence[str]:
    half = _MOST_NODES // 2
    return items if len(items) <= _MOST_NODES else [*items[:half], "…", *items[-half:]]
