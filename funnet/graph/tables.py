"""A graph's numbers for people: tables by node, the indented listing, and the picture."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from funnet.graph.node import Node
from funnet.graph.passes import ordered
from funnet.utils.display import Arrow, Box, Picture, Printed, counted, draw, printable, render

_DEEPEST = 40  # A listing is not indented further, or a long chain's would grow with its square.
_LONGEST = 60  # The characters of a formula that a box or a step shows.
COLOURS = {"input": "source", "parameter": "weighted", "const": "faint", "operator": "plain"}


class Labels(NamedTuple):
    """The label of a variable or a named node is its name. Any other node's is `#` and its number."""

    by_node: dict[Node, str]
    nodes: dict[str, Node]


def labels(nodes: Sequence[Node]) -> Labels:
    """Label `nodes`, and refuse two with one name."""
    by_label: dict[str, Node] = {}
    for number, node in enumerate(nodes):
        label = node.name if node._is_variable else node._label or f"#{number}"
        if by_label.setdefault(label, node) is not node:
            raise ValueError(f"two nodes have the name {label!r}; rename one, or use one node in both places")
    return Labels({node: label for label, node in by_label.items()}, by_label)


def find(known: Labels, key: Node | str) -> Node:
    """The node that is `key`, or has it as its label."""
    if isinstance(key, Node) and key in known.by_node:
        return key
    if isinstance(key, str) and key in known.nodes:
        return known.nodes[key]
    variables = [label for label, node in known.nodes.items() if node._is_variable]
    named = [label for label, node in known.nodes.items() if node._label]
    others = f", and whose named nodes are {named}" if named else ""
    raise KeyError(f"{key!r} is not in this graph, whose variables are {variables}{others}")


@dataclass(frozen=True, eq=False, repr=False)
class NodeTable(Printed, Mapping[Node, Any]):
    """An entry for each node, to be looked up by the node or its label, and the `operations` it all took."""

    _labels: Labels
    _values: Mapping[Node, Any]
    _entries: Mapping[Node, Any]
    _heading: str
    operations: int

    def __getitem__(self, key: Node | str) -> Any:
        return self._entries[find(self._labels, key)]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        names = self._labels.by_node
        columns = {"node": "left", "is": "left", "value": "right"} | (
            {self._heading: "right"} if self._heading else {}
        )
        rows = (
            [names[node], _formula(node, names), number(self._values[node]), number(self[node])][
                : len(columns)
            ]
            for node in self
        )
        return f"{render(columns, rows)}\n{counted(self.operations, 'operation')}"


class Listing(Printed, str):
    """Text that shows as it prints, at a prompt or in a notebook too."""

    def __repr__(self) -> str:
        return str(self)


def indented(root: Node, table: NodeTable) -> Iterator[str]:
    """A line for each use of a node. A named or shared node shows its label, and its operands once."""
    uses = Counter(operand for node in ordered([root]) for operand in node.operands)
    stack, seen = [(root, 0)], set()
    while stack:
        node, depth = stack.pop()
        margin = "  " * depth if depth <= _DEEPEST else "  " * _DEEPEST + f"(depth {depth}) "
        line = f"{margin}{printable(node.name)}  {number(table._values[node])}  {number(table[node])}"
        if node._label or (node.operands and uses[node] > 1):
            label = printable(table._labels.by_node[node])
            line += f"  ({label}, as above)" if node in seen else f"  ({label})"
        yield line
        if node not in seen:
            seen.add(node)
            stack += [(operand, depth + 1) for operand in reversed(node.operands)]


def picture(table: NodeTable) -> Picture:
    """A box for each node. The arrows from several operands are numbered, since their order may matter."""
    numbers, boxes, arrows = {node: at for at, node in enumerate(table)}, [], []
    for node, at in numbers.items():
        label = table._labels.by_node[node]
        lines = [title(node, table._labels, table._values), number(table._values[node])]
        if table._heading:
            lines.append(f"{table._heading.replace('·', label)} = {number(table[node])}")
        boxes.append(Box(at, lines, COLOURS[node.kind]))
        numbered = len(node.operands) > 1 and node.name not in ("+", "*")
        for position, operand in enumerate(node.operands, start=1):
            arrows.append(Arrow(numbers[operand], at, f"operand {position}" if numbered else ""))
    return draw(boxes, arrows)


def number(value: Any, digits: int | None = None) -> str:
    """A scalar, by default to 8 digits (6 in float32). A small array on one line, a larger by its shape."""
    shape = np.shape(value)
    if not shape:
        digits = digits or (8 if np.asarray(value).itemsize > 4 else 6)
        return f"{float(value) + 0:.{digits}g}"
    if math.prod(shape) > 6 or isinstance(value, jax.ShapeDtypeStruct):
        return f"{'×'.join(map(str, shape))} values"
    return f"[{' '.join(number(entry, digits) for entry in value)}]"


def compact(value: Any) -> str:
    """`number`, with fewer digits for an array's entries, where a line holds several arrays."""
    return number(value, 4 if np.shape(value) else None)


def title(node: Node, labels: Labels, values: Mapping[Node, Any]) -> str:
    """The first line of a node's box."""
    if node.operands:
        return definition(node, labels, values)
    return node.name if node._is_variable else f"{labels.by_node[node]}:  {node.name}"


def definition(node: Node, labels: Labels, values: Mapping[Node, Any]) -> str:
    """An operator's node as `s = a + 3`. A scalar constant without a name is written as its value."""

    def written(operand: Node) -> str:
        if operand.kind != "const" or operand._label or operand.shape:
            return labels.by_node[operand]
        value = number(values[operand])
        return f"({value})" if value.startswith("-") else value

    formula = _formula(node, {operand: written(operand) for operand in node.operands})
    return f"{labels.by_node[node]} = {formula if len(formula) <= _LONGEST else formula[:_LONGEST] + '…'}"


def _formula(node: Node, names: Mapping[Node, str]) -> str:
    operands = [names[operand] for operand in node.operands]
    if not operands:
        return node.kind
    if node.name.startswith("["):
        return operands[0] + node.name
    is_infix = len(operands) > 1 and not node.name[0].isidentifier()
    return f" {node.name} ".join(operands) if is_infix else f"{node.name}({', '.join(operands)})"
