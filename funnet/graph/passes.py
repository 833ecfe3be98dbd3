"""Walks over a graph: evaluation, and the three ways to a derivative. None of them recurses.

A change is an array shaped like its node's value. A node that no change reaches has no entry.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Cache, Layer, LayerError, Mode, describe
from funnet.core.part import call
from funnet.graph.elementwise import power
from funnet.graph.node import Node
from funnet.graph.operator import is_known_zero
from funnet.utils.gradients import add_gradients, has_floats
from funnet.utils.jit import known

Deltas = dict[Node, jax.Array]
Edges = tuple[()] | tuple[Node, int, "Edges"]
"""A path's edges: the node that the first leads into, its operand's position there, and the rest."""

_LARGEST_JACOBIAN = 2**20  # Entries. Propagation never needs one, so a larger one is not made just for show.


def ordered(roots: Iterable[Node], beyond: Container[Node] = ()) -> tuple[Node, ...]:
    """Every node that `roots` depend on, once, and after its operands. The walk stops at those `beyond`."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done and node not in beyond:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return tuple(done)


def evaluate(layers: Mapping[Node, Layer], leaves: Mapping[Node, Any], modes: Sequence[Mode]) -> "Tape":
    """Run each node's layer once. `layers` has the operator nodes, operands first.

    The floats among the leaves have one dtype, and `astype` only rounds them.
    """
    values, caches = dict(leaves), {}
    for (node, layer), mode in zip(layers.items(), modes, strict=True):
        operands = operands_of(node, values)
        values[node], caches[node] = call(layer, "forward", (), operands, mode)
        if node.operator is not None and node.operator.name == "astype" and has_floats(operands):
            values[node] = values[node].astype(operands[0].dtype)
    return Tape(layers, values, caches)


@dataclass(frozen=True)
class Tape:
    """What an evaluation leaves behind. Each walk returns its changes and its count of operations."""

    layers: Mapping[Node, Layer]
    values: Mapping[Node, jax.Array]
    caches: Mapping[Node, Cache]

    def forward(self, source: Node, change: jax.Array) -> tuple[Deltas, int]:
        """Operands first: ∂w/∂u = Σ over w's operands v of ∂w/∂v × ∂v/∂u."""
        deltas, operations = {source: change}, 0
        for node in self.layers:
            changes = [deltas.get(operand) for operand in node.operands]
            reached = sum(change is not None for change in changes)
            if reached and (pushed := self._push(node, changes)) is not None:
                deltas[node] = pushed
                operations += reached
        return deltas, operations

    def backward(
        self,
        sinks: Iterable[tuple[Node, jax.Array]],
        after_edge: Callable[[Node, int, jax.Array, Deltas], None] | None = None,
    ) -> tuple[Deltas, int]:
        """Consumers first: ∂w/∂u = Σ over u's consumers v of ∂w/∂v × ∂v/∂u.

        `after_edge` gets each edge's node, its operand's position, its contribution, and the totals so far.
        """
        deltas: Deltas = {}
        operations = 0
        for sink, change in sinks:
            _add(deltas, sink, change)
        for node in reversed(list(self.layers)):
            if node in deltas:
                for position, operand, change in self.pull(node, deltas[node]):
                    _add(deltas, operand, change)
                    operations += 1
                    if after_edge:
                        after_edge(node, position, change, deltas)
        return deltas, operations

    def paths(self, sink: Node, change: jax.Array) -> tuple[Deltas, int]:
        """∂w/∂u = Σ over the paths from u to w of the product along the path, one path at a time."""
        deltas: Deltas = {}
        operations = -1
        for start, _, product in self.each_path(sink, change):
            _add(deltas, start, product)
            operations += 1
        return deltas, operations

    def each_path(
        self, sink: Node, change: jax.Array, is_wanted: Callable[[Node], bool] = lambda node: True
    ) -> Iterator[tuple[Node, Edges, jax.Array]]:
        """The first node, the edges and the product of each path to `sink` whose nodes are all wanted."""
        open_paths: list[tuple[Node, Edges, jax.Array]] = [(sink, (), change)]
        while open_paths:
            start, edges, product = open_paths.pop()
            if is_wanted(start):
                yield start, edges, product
                if start in self.layers:  # Each of these is this path, one edge longer.
                    pulled = reversed(list(self.pull(start, product)))
                    open_paths += [(operand, (start, at, edges), longer) for at, operand, longer in pulled]

    def pull(self, node: Node, dy: jax.Array) -> Iterator[tuple[int, Node, jax.Array]]:
        """For each edge into `node`: its position, its operand, and `dy` times its local derivative.

        An edge is left out if its operand is a constant, or if its derivative is always zero.
        """
        layer = self.layers[node]
        dx = call(layer, "backward", (), self.caches[node], dy)[0]
        if not (isinstance(dx, tuple | list) and len(dx) == len(node.operands)):
            raise LayerError(f"dx must be a tuple, one for each operand, not {describe(dx)}", "", layer.name)
        for position, (operand, change) in enumerate(zip(node.operands, dx, strict=True)):
            if operand.kind != "const" and jax.tree.leaves(change) and not is_known_zero(change):
                yield position, operand, change

    def _push(self, node: Node, changes: Sequence[jax.Array | None]) -> jax.Array | None:
        y = self.values[node]
        if push := getattr(self.layers[node], "push", None):
            return push([self.values[operand] for operand in node.operands], y, changes)
        rows = jax.vmap(lambda dy: self.layers[node].backward((), self.caches[node], dy)[0])(basis(y))
        terms = [
            jnp.tensordot(row, dx, dx.ndim) for row, dx in zip(rows, changes, strict=True) if dx is not None
        ]
        return jnp.stack(terms).sum(0).reshape(y.shape)


def count_paths(nodes: Sequence[Node], sink: Node) -> int:
    """How many paths end at `sink`, from any node but a constant. This takes one step an edge."""
    counts: dict[Node, int] = {}
    for node in nodes:
        counts[node] = sum(1 + counts[operand] for operand in node.operands if operand.kind != "const")
    return counts[sink]


def basis(value: jax.Array) -> jax.Array:
    """A change of 1 in each entry of `value` in turn."""
    return jnp.eye(value.size, dtype=value.dtype).reshape(value.size, *value.shape)


def operands_of(node: Node, values: Mapping[Node, Any]) -> tuple[Any, ...]:
    """The operands' values.

    A whole constant exponent is an integer, since a negative base gives it no gradient. A comparison of
    floats is boolean beside integers, so that they stay integers.
    """
    operands = tuple(values[operand] for operand in node.operands)
    if node.operator is power and node.operands[1].kind == "const":
        exponent = known(node.operands[1].value)
        if exponent is not None and (abs(exponent) < 2**31).all() and (exponent % 1 == 0).all():
            return operands[0], jnp.asarray(exponent, jnp.int32)
    if any(operand.kind != "const" and not has_floats(values[operand]) for operand in node.operands):
        return tuple(
            jax.tree.map(lambda a: a != 0, x) if operand.operands and operand._is_truth else x
            for operand, x in zip(node.operands, operands, strict=True)
        )
    return operands


def _add(deltas: Deltas, node: Node, change: jax.Array) -> None:
    deltas[node] = add_gradients(deltas[node], change) if node in deltas else change


class Local(NamedTuple):
    """The derivative of a node by one operand: a number for each entry, a Jacobian, or a Jacobian's shape."""

    derivative: Any
    elementwise: bool


def local_derivatives(tape: Tape, node: Node) -> dict[int, Local]:
    """The local derivative on each edge into `node` that carries a gradient, by the operand's position."""
    y, operands = tape.values[node], [tape.values[operand] for operand in node.operands]

    def pulled(dy: jax.Array) -> dict[int, jax.Array]:
        return {position: change for position, _, change in tape.pull(node, dy)}

    def is_elementwise(x: jax.Array) -> bool:
        return x.shape == y.shape and (not y.ndim or getattr(tape.layers[node], "is_elementwise", False))

    derivatives = pulled(jnp.ones_like(y))
    found = {
        at: Local(result(derivative), True)
        for at, derivative in derivatives.items()
        if is_elementwise(operands[at])
    }
    if others := [at for at in derivatives if at not in found]:
        if y.size * (y.size + sum(x.size for x in operands)) <= _LARGEST_JACOBIAN or not y.ndim:
            jacobians = from_each_entry(y, pulled)
        else:
            jacobians = {at: jax.ShapeDtypeStruct(y.shape + operands[at].shape, y.dtype) for at in others}
        found |= {at: Local(jacobians[at], False) for at in others}
    return found


def from_each_entry(start: jax.Array, walk: Callable[[jax.Array], Any]) -> Any:
    """Walk from a change of 1 in each entry of `start`. Each result gains the axes of `start` first."""
    if not start.ndim:
        return jax.tree.map(result, walk(jnp.ones_like(start)))
    found = jax.vmap(walk)(basis(start))
    return jax.tree.map(lambda rows: result(rows).reshape(start.shape + rows.shape[1:]), found)


def result(array: Any) -> Any:
    """A NumPy array or scalar, which unlike JAX's stays float64. A tracer is left as it is."""
    values = known(array)
    return array if values is None else values[()]
