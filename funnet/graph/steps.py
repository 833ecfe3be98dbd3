"""Backward propagation one edge at a time: the steps, their table and their picture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import jax

from funnet.graph.node import Node
from funnet.graph.passes import Deltas, Tape, from_each_entry, local_derivatives
from funnet.graph.tables import COLOURS, Labels, compact, definition, number, title
from funnet.utils.display import Arrow, Box, Picture, Printed, counted, draw, printable, render

_DIGITS = 4  # In a picture, where three numbers share an arrow.


@dataclass(frozen=True, eq=False)
class Step:
    """One edge's turn in backward propagation: upstream × local = contribution.

    Attributes:
        node: The label of the node that hands its derivative back.
        operand: The label of the operand that receives it.
        upstream: The derivative ∂sink/∂node.
        local: The derivative ∂node/∂operand, along this edge alone. Unless the step is
            `elementwise` it is a Jacobian, with the node's axes and then the operand's. A very large
            Jacobian is not computed, and a `jax.ShapeDtypeStruct` stands for it.
        contribution: What this edge adds to ∂sink/∂operand.
        total: The sum of the operand's contributions so far, this one included.
        position: Which of the node's operands it is, from 0.
        elementwise: Whether `contribution` is `upstream * local`, as it always is for scalars.
            Otherwise it is `np.tensordot(upstream, local, g.evaluate()[step.node].ndim)`.
    """

    node: str
    operand: str
    upstream: Any
    local: Any
    contribution: Any
    total: Any
    position: int
    elementwise: bool


@dataclass(frozen=True, eq=False, repr=False)
class Steps(Printed, Sequence[Step]):
    """A sequence with a `Step` for each edge, in the order of backward propagation.

    It prints as a table, and `Graph.picture` draws it. The same holds for a slice of it.
    """

    _labels: Labels
    _values: Mapping[Node, Any]
    _sink: str
    _start: Any  # The sink's derivative by itself.
    _all: tuple[Step, ...]
    _chosen: range

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> "Steps": ...
    def __getitem__(self, index: int | slice) -> "Step | Steps":
        if isinstance(index, slice):
            return replace(self, _chosen=self._chosen[index])
        try:
            return self._all[self._chosen[index]]
        except IndexError:
            raise IndexError(
                f"there is no step at index {index} among {counted(len(self), 'step')}"
            ) from None

    def __len__(self) -> int:
        return len(self._chosen)

    def __repr__(self) -> str:
        sums = []
        totals: dict[str, str] = {}
        for step in self._all:
            earlier, total = totals.get(step.operand), compact(step.total)
            sums.append(total if earlier is None else f"{earlier} + {compact(step.contribution)} = {total}")
            totals[step.operand] = total
        rows = [
            [
                str(at + 1),
                definition(self._labels.nodes[step.node], self._labels, self._values),
                step.operand,
                *_product(step, compact),
                sums[at],
            ]
            for at, step in zip(self._chosen, self, strict=True)
        ]
        columns = {"step": "right", "from": "left", "to": "left", "upstream": "right", "×": "left"}
        columns |= {"local": "right", "=": "left", "contribution": "right", "total": "right"}
        sink, lines = printable(self._sink), [render(columns, rows)]
        if self._chosen.start == 0:
            lines.insert(0, f"Start with ∂{sink}/∂{sink} = {compact(self._start)}.")
        if not all(step.elementwise for step in self):
            lines.append("At a ·, local is a Jacobian, and the product is summed over the node's entries.")
        if len(self) < len(self._all):
            lines.append(f"{len(self):,} of {counted(len(self._all), 'step')}")
        return "\n".join(lines)


def backward_steps(tape: Tape, sink: Node, labels: Labels, values: Mapping[Node, Any]) -> Steps:
    """Propagate back from `sink`, and keep the numbers on every edge."""
    edges: list[tuple[Node, int]] = []

    def walk(change: jax.Array) -> tuple[jax.Array, list[tuple[jax.Array, jax.Array, jax.Array]]]:
        start, numbers = change * 0 if sink.kind == "const" else change, []

        def keep(node: Node, position: int, contribution: jax.Array, totals: Deltas) -> None:
            edges.append((node, position))
            numbers.append((totals[node], contribution, totals[node.operands[position]]))

        tape.backward([(sink, start)], keep)
        return start, numbers

    start, numbers = from_each_entry(tape.values[sink], walk)
    derivatives = {node: local_derivatives(tape, node) for node in dict(edges)}
    steps = []
    for (node, position), (upstream, contribution, total) in zip(edges, numbers, strict=True):
        local, elementwise = derivatives[node][position]
        ends = labels.by_node[node], labels.by_node[node.operands[position]]
        steps.append(Step(*ends, upstream, local, contribution, total, position, elementwise))
    return Steps(labels, values, labels.by_node[sink], start, tuple(steps), range(len(steps)))


def steps_picture(steps: Steps) -> Picture:
    """The graph after the last of `steps`. Their arrows point back, and bear their products."""
    labels, done = steps._labels, max(steps._chosen, default=-1) + 1
    totals = {steps._sink: steps._start} | {step.operand: step.total for step in steps._all[:done]}
    waiting = {step.operand for step in steps._all[done:]}
    turns = {(step.node, step.position): at for at, step in enumerate(steps._all)}

    def derivative(label: str) -> str:
        if label not in totals:
            return "?" if label in waiting else "0"
        return number(totals[label], _DIGITS) + (" so far" if label in waiting else "")

    numbers, boxes, arrows = {node: at for at, node in enumerate(labels.by_node)}, [], []
    for node, label in labels.by_node.items():
        lines = [title(node, labels, steps._values), number(steps._values[node], _DIGITS)]
        if node.kind != "const":
            lines.append(f"∂{steps._sink}/∂{label} = {derivative(label)}")
        boxes.append(Box(numbers[node], lines, COLOURS[node.kind]))
        for position, operand in enumerate(node.operands):
            arrow = Arrow(numbers[operand], numbers[node])
            if (at := turns.get((label, position))) is not None:
                product = _product(steps._all[at], partial(number, digits=_DIGITS))
                text = f"step {at + 1}:  {' '.join(product)}"
                if at in steps._chosen:
                    is_latest = at + 1 == done < len(steps._all)
                    arrow = arrow._replace(label=text, kind="latest" if is_latest else "back")
                else:  # Blanks keep the text's room, so that the boxes stay put from one step to the next.
                    arrow = arrow._replace(label=" " * (len(text) * 3 // 2))
            arrows.append(arrow)
    return draw(boxes, arrows)


def _product(step: Step, written: Callable[[Any], str]) -> list[str]:
    upstream, local, contribution = map(written, (step.upstream, step.local, step.contribution))
    return [upstream, "×" if step.elementwise else "·", local, "=", contribution]
