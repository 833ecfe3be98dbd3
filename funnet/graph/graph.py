"""A graph at a point: its values, and its derivatives by each of the three methods."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Tree
from funnet.graph import passes, tables
from funnet.graph.layer import as_layer
from funnet.graph.node import Node, as_node, numbers
from funnet.graph.passes import from_each_entry, result
from funnet.graph.paths import PathTable
from funnet.graph.steps import Step, Steps, backward_steps, steps_picture
from funnet.graph.tables import Listing, NodeTable
from funnet.utils.arguments import whole_number
from funnet.utils.display import Picture
from funnet.utils.gradients import is_float
from funnet.utils.jit import is_traced
from funnet.utils.trees import keys_of

METHODS = ("backward", "forward", "paths")


@dataclass(frozen=True)
class Gradient:
    """A graph's `value`, its `partials`, and the `operations` that they took.

    `partials` is nested as the outputs are, and holds for each a tuple with an entry for each input.
    `parameters` is the same, with a dict by name.
    """

    value: Tree
    partials: Tree
    parameters: Tree
    operations: int


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The nodes that `outputs`, a node or a pytree of them, depend on.

    `inputs` gives the order of the inputs, by default that of their first use. Below, ∂w/∂u is the
    derivative of w with respect to u, an array of the shape `w.shape + u.shape`. An operation is one product
    with a local derivative, on one edge.
    """

    outputs: Tree
    inputs: Tree = None
    _given: Mapping[Node, Any] = field(default_factory=dict, kw_only=True)
    _labels: tables.Labels = field(init=False)
    _is_ordered: bool = field(default=False, kw_only=True)
    _verify: Callable[[Mapping[Node, Any]], None] = field(default=lambda values: None, kw_only=True)

    def __post_init__(self) -> None:
        outputs = jax.tree.map(as_node, self.outputs)
        if not jax.tree.leaves(outputs):
            raise ValueError(
                f"a graph needs an output, but has {self.outputs!r}; does the function return one?"
            )
        used = [node for node in passes.ordered(jax.tree.leaves(outputs)) if node.kind == "input"]
        inputs = used if self.inputs is None else self.inputs
        inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        listed = jax.tree.leaves(inputs)
        are_inputs = all(isinstance(node, Node) and node.kind == "input" for node in listed)
        if not are_inputs or len(set(listed)) < len(listed):
            raise TypeError(f"inputs must be input nodes, each once, not {inputs!r}")
        if missing := set(used) - set(listed):
            raise ValueError(
                f"the outputs need {min(n.name for n in missing)!r}, which is not among the inputs"
            )
        if not self._given:  # Otherwise this is a copy that `at` made, whose order is as it was.
            vars(self).update(_is_ordered=self.inputs is not None or len(used) < 2)
        vars(self).update(outputs=outputs, inputs=inputs)
        vars(self).update(_labels=tables.labels(self.nodes))  # This refuses two variables with one name.

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes):,} nodes and {self.edges:,} edges>"

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after its operands."""
        return passes.ordered(jax.tree.leaves((self.inputs, self.outputs)))

    @property
    def edges(self) -> int:
        """The number of edges. An operand that is used twice has two."""
        return sum(len(node.operands) for node in self.nodes)

    @property
    def parameters(self) -> dict[str, Node]:
        """The parameter nodes by name."""
        return {node.name: node for node in self.nodes if node.kind == "parameter"}

    def at(self, /, **values: Any) -> "Graph":
        """The same graph, with other values for the inputs and parameters of these names."""
        variables = {node.name: node for node in self.nodes if node._is_variable}
        if unknown := [name for name in values if name not in variables]:
            raise ValueError(f"the graph has no input or parameter {unknown[0]!r}; it has {list(variables)}")
        given = {variables[name]: numbers(value, f"the value of {name}") for name, value in values.items()}
        return replace(self, _given={**self._given, **given})

    @property
    def value(self) -> Tree:
        """The outputs' values."""
        with self._taped() as tape:
            return jax.tree.map(lambda node: result(tape.values[node]), self.outputs)

    def evaluate(self) -> NodeTable:
        """Every node's value. Here an operation is one operator computed."""
        with self._taped() as tape:
            values = self._values(tape)
        return NodeTable(self._labels, values, values, "", len(tape.layers))

    def forward(self, source: Node | str) -> NodeTable:
        """∂w/∂source for every node w, by forward-mode differentiation."""
        node = tables.find(self._labels, source)
        return self._table(node, lambda tape, change: tape.forward(node, change), is_sink=False)

    def backward(self, sink: Node | str | None = None) -> NodeTable:
        """∂sink/∂u for every node u, by reverse mode. The sink defaults to the only output."""
        node = self._sink(sink)
        return self._table(node, lambda tape, change: tape.backward([(node, change)]), is_sink=True)

    def steps(self, sink: Node | str | None = None) -> Steps:
        """Backward propagation one edge at a time, each with its upstream × local = contribution."""
        node = self._sink(sink)
        with self._taped() as tape:
            return backward_steps(tape, node, self._labels, self._values(tape))

    def paths(self, sink: Node | str | None = None, *, max_paths: int = 100_000) -> PathTable:
        """As `backward`, by the sum over paths, which the result also lists.

        It counts the paths first, and refuses more than `max_paths`.
        """
        node = self._sink(sink)
        if (count := passes.count_paths(self.nodes, node)) > whole_number(max_paths, "max_paths"):
            number = f"{count:,}" if count < 10**24 else f"over 2^{count.bit_length() - 1}"
            raise ValueError(
                f"{number} paths end at this node, more than max_paths={max_paths:,}; "
                f"backward propagation needs only a step for each of the {self.edges:,} edges"
            )
        table = self._table(node, lambda tape, change: tape.paths(node, change), is_sink=True)
        return PathTable(**vars(table), _sink=node, _taped=self._taped)

    def gradient(self, method: str = "backward") -> Gradient:
        """Each output's derivatives: a pass for each output or, going forward, for each variable."""
        require_method(method)
        variables, outputs = (self.inputs, self.parameters), jax.tree.leaves(self.outputs)
        starts = dict.fromkeys(jax.tree.leaves(variables) if method == "forward" else outputs)
        tables = {node: getattr(self, method)(node) for node in starts}

        def derivatives(by: Tree) -> Tree:
            def of(w: Node) -> Tree:
                return jax.tree.map(lambda u: tables[u][w] if method == "forward" else tables[w][u], by)

            return jax.tree.map(of, self.outputs)

        operations = sum(table.operations for table in tables.values())
        return Gradient(self.value, derivatives(self.inputs), derivatives(self.parameters), operations)

    def listing(self, sink: Node | str | None = None) -> Listing:
        """Each node's type, value and ∂sink/∂node, with its operands indented below it."""
        roots = jax.tree.leaves(self.outputs) if sink is None else [self._sink(sink)]
        return Listing(
            "\n".join(line for root in roots for line in tables.indented(root, self.backward(root)))
        )

    def picture(self, table: NodeTable | Steps | None = None) -> Picture:
        """Draw the graph with its values and a table's derivatives, by default those of its only output.

        Given `steps()` or a slice of them, it writes each step on its edge.
        """
        if table is None:
            table = self.backward() if len(jax.tree.leaves(self.outputs)) == 1 else self.evaluate()
        if any(isinstance(each, Step) for each in (table if isinstance(table, list | tuple) else [table])):
            raise TypeError(
                "picture takes a slice of the steps, such as steps[:3] for the first three, "
                "and not one step or a list of steps"
            )
        if not (isinstance(table, NodeTable | Steps) and table._labels is self._labels):
            raise TypeError(
                "picture takes a table of this very graph, such as g.forward(source) or g.steps()"
            )
        return steps_picture(table) if isinstance(table, Steps) else tables.picture(table)

    def layer(self, name: str = "graph") -> Layer:
        """The layer that runs this graph. Its weights are the parameters, by name.

        Several inputs come as a tuple, in the order of the function's arguments or of `inputs=`. On inputs of
        other shapes, a traced function is called again, and is refused if it builds another graph.
        """
        if not self._is_ordered:
            raise ValueError(
                "a layer takes its inputs by position, so give their order: Graph(outputs, inputs=[...])"
            )
        parts = {node: (self._labels.by_node[node], layer) for node, layer in self._layers.items()}
        return as_layer(self.inputs, self.outputs, self._leaves, parts, self._verify, name)

    @property
    def _leaves(self) -> dict[Node, Any]:
        return {node: self._given.get(node, node.value) for node in self.nodes if node.operator is None}

    @property
    def _layers(self) -> dict[Node, Layer]:
        return {node: node.operator for node in self.nodes if node.operator is not None}

    @contextmanager
    def _taped(self) -> Iterator[passes.Tape]:
        """The evaluation, in the variables' dtype. Outside jit, float64 is enabled for it."""
        leaves = self._leaves
        if missing := [node.name for node, value in leaves.items() if value is None]:
            raise ValueError(f"the input {missing[0]} has no value; give it one with .at({missing[0]}=...)")
        traced = is_traced(list(leaves.values()))
        with nullcontext() if traced else jax.enable_x64(True):
            if traced or "_tape" not in vars(self):
                floats = [value for node, value in leaves.items() if node.kind != "const" and is_float(value)]
                dtype, layers = jnp.result_type(*floats, float), self._layers
                values = {node: jnp.asarray(value, dtype) for node, value in leaves.items()}
                try:
                    tape = passes.evaluate(layers, values, INFERENCE.split(len(layers)))
                except (TypeError, IndexError) as error:
                    raise LayerError(f"the graph cannot be evaluated on these values: {error}") from error
                self._verify(tape.values)
                if not traced:
                    vars(self)["_tape"] = tape
            yield tape if traced else vars(self)["_tape"]

    def _values(self, tape: passes.Tape) -> dict[Node, Any]:
        return {node: result(tape.values[node]) for node in self.nodes}

    def _sink(self, sink: Node | str | None) -> Node:
        (keys, first), *others = jax.tree.leaves_with_path(self.outputs)
        if sink is None and others:
            raise ValueError(
                f"the graph has {len(others) + 1} outputs, so name the sink: "
                f"pass one of them, such as g.outputs{jax.tree_util.keystr(keys)}"
            )
        if isinstance(sink, str | int) and sink not in self._labels.nodes:
            for at, _ in (keys, first), *others:
                if keys_of(at[-1:]) == [str(sink)]:
                    raise KeyError(
                        f"{sink!r} is a key of the outputs, and not a node's label; "
                        f"pass g.outputs{jax.tree_util.keystr(at)}"
                    )
        return first if sink is None else tables.find(self._labels, sink)

    def _table(self, fixed: Node, walk: Callable[[passes.Tape, jax.Array], Any], is_sink: bool) -> NodeTable:
        """Walk from `fixed` with a change of 1, or for an array with one in each entry, side by side."""
        with self._taped() as tape:
            start, counts = tape.values[fixed], []

            def changes(change: jax.Array) -> list[jax.Array | None]:
                deltas, operations = walk(tape, change) if fixed.kind != "const" else (passes.Deltas(), 0)
                counts.append(operations * start.size)
                return [deltas.get(node) for node in self.nodes]

            found = from_each_entry(start, changes)
        values, deltas = self._values(tape), {}
        for node, delta in zip(self.nodes, found, strict=True):
            if delta is None:
                delta = np.zeros(start.shape + tape.values[node].shape, start.dtype)
            source_last = np.roll(range(delta.ndim), -start.ndim).tolist()
            deltas[node] = result(delta if is_sink else delta.transpose(source_last))
        name = self._labels.by_node[fixed]
        return NodeTable(self._labels, values, deltas, f"∂{name}/∂·" if is_sink else f"∂·/∂{name}", counts[0])


def require_method(method: object) -> None:
    """Refuse anything but the name of one of the three methods."""
    if method not in METHODS:
        raise ValueError(f"the method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
