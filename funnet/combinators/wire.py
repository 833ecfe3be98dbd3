"""Any acyclic network, written as an ordinary function. Its graph is built while that function runs.

A call is a node. Its operands are its weights and its arguments, and its value is the list of its
outputs, from which other nodes pick. So the walk that differentiates a formula serves here too.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from funnet.core import (
    INFERENCE,
    Cache,
    Layer,
    LayerError,
    Mode,
    Part,
    Tree,
    Weights,
    builtin,
    describe,
    formula,
)
from funnet.core.channels import Message, after_messages, of_kind, opened, sent, under
from funnet.core.combinator import Parts, Rebuild, combinator
from funnet.core.context import as_context, is_context
from funnet.core.part import PartCache, call
from funnet.core.state import Kept, RuleState, after_call, latest_values, state_of, with_state
from funnet.graph.layer import initial_value
from funnet.graph.node import Node, as_node
from funnet.graph.on_padded import TRUTH, on_padded
from funnet.graph.passes import Tape, operands_of, ordered
from funnet.utils.errors import MissingArgument, outline
from funnet.utils.gradients import (
    ShapeTree,
    abstract,
    add_gradients,
    as_gradient,
    float_dtype,
    is_float,
    zero_gradient,
)
from funnet.utils.padded import Padded, is_padded, mask_of, values_of, with_padding
from funnet.utils.trees import shapes_by_path
from funnet.validation.guarded import weightless


@builtin
@formula(
    "y = function(x, **layers)",
    "du = sum(v.backward(dv) for v in users_of(u))  # For each node u, last first.",
)
def wire(function: Callable[..., Tree], /, **layers: Layer) -> Layer:
    """The layer that computes `function(x, **layers)`. Its weights are a dict by name.

    `x` holds a graph node for each array or `Padded` of the input. Each layer is a function from
    nodes to nodes, and `funnet.graph`'s operators work between the calls.

    The backward pass is backward propagation on that graph. A node that is used twice gets the sum
    of two gradients. So do the weights of a layer that is called twice, which the calls share.

    Every call of a shared layer needs an input of one width. Each gets its own random key, and updates any
    running statistics in turn.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> def gated(x, gate, value):
        ...     return x + fn.graph.sigmoid(gate(x)) * value(x)
        >>> net = wire(gated, gate=fn.dense(3), value=fn.dense(3))
        >>> sorted(net.init(jax.random.key(0), jnp.ones((2, 3))))
        ['gate', 'value']
    """
    if isinstance(function, Layer) or not callable(function):
        raise TypeError(
            f"wire takes a function of (x, **layers) and then the layers by name, not {function!r}"
        )
    parts, identity = Parts(wire, (), layers), object()

    def run(x: Tree, mode: Mode, find: Callable[[str, Maker], Weights]) -> tuple[Tree, Kept]:
        wiring = Wiring(x, mode, find, reserved=layers.keys())
        try:
            result = function(wiring.inputs, **{at: partial(wiring.call, parts[at]) for at in layers})
        except MissingArgument as error:
            raise LayerError("the function may call only the layers that wire is given by name") from error
        y, kept = wiring.finish(result, identity)
        if idle := [at for at in layers if at not in kept.next]:
            raise LayerError(f"the function never calls {idle[0]}; call it, or leave it out")
        return y, kept

    def init(key: jax.Array, x: Tree) -> Weights:
        makers: dict[str, Maker] = {}

        def find(name: str, maker: Maker) -> Weights:
            return makers.setdefault(name, maker)(key)

        jax.eval_shape(lambda x: run(x, INFERENCE, find)[0], x)
        keys = jax.random.split(key, len(makers))
        return {name: make(key) for (name, make), key in zip(makers.items(), keys, strict=True)} or ()

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        def refuse(fault: str) -> LayerError:
            return LayerError(f"{fault} {outline(weights)}; pass the weights that this network made")

        def find(name: str, maker: Maker) -> Weights:
            if not (isinstance(weights, dict) and name in weights):
                raise refuse(f"the weights must be a dict with an entry for {name}, not")
            return weights[name]

        y, kept = run(x, mode, find)
        if len(weights) > len(kept.next):
            raise refuse(f"the weights must have only the keys {list(kept.next)}, but are")
        return y, kept

    rebuild = Rebuild(partial(wire, function), by_name=True)
    fields: dict[str, Any] = dict(parts=parts.layers, rebuild=rebuild, takes_padded=True, routing="shared")
    return combinator(Layer(init, forward, propagate, name="wire", **fields))


OPERATION = "funnet.operation "
"""How the name of each operation's result begins in a traced program. That is where `diagram` finds them."""

Maker = Callable[[jax.Array], Weights]
"""From a key to the first weights of one layer or parameter."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Plan:
    """The graph, without its values. Runs of one function on equal shapes have equal plans."""

    identity: Hashable
    x: ShapeTree
    y: ShapeTree
    layers: dict[Node, Layer] = field(compare=False)
    inputs: Tree = field(compare=False)
    outputs: Tree = field(compare=False)
    weights: list[Node] = field(compare=False)


@dataclass(frozen=True, eq=False, repr=False)
class _Pick(Node):
    """One output of a call. It knows which, so that the copy that `named` makes can be evaluated too."""

    _index: int = 0


class _CallCache(NamedTuple):
    """The running statistics that one call was given, and its layer's cache."""

    running: Tree
    part: PartCache


class Wiring:
    """One run of a function. `find` gives the weights of a name, and `reserved` has the layers' names."""

    def __init__(
        self, x: Tree, mode: Mode, find: Callable[[str, Maker], Weights], reserved: Collection[str]
    ) -> None:
        self._x, self._mode, self._find, self._reserved = x, mode, find, reserved
        self._values: dict[Node, Any] = {}
        self._layers: dict[Node, Layer] = {}
        self._caches: list[Cache] = []
        self._first: dict[str, Weights] = {}
        self._first_input: dict[str, Tree] = {}
        self._latest: dict[str, Weights] = {}
        self._next_values: dict[str, Tree] = {}
        self._calls = 0
        self.inputs = jax.tree.map(partial(self._leaf, "input", "x"), x, is_leaf=is_padded)

    def call(self, part: Part, first: Tree, *others: Tree) -> Tree:
        """Run `part` on nodes, and return the nodes of its output. Several arguments make a tuple."""
        name = str(part.key)
        arguments, structure = jax.tree.flatten(self._evaluated((first, *others) if others else first))
        x = jax.tree.unflatten(structure, [self._values[node] for node in arguments])
        if name not in self._first:
            like = self._first_input[name] = abstract(x)
            self._first[name] = self._latest[name] = self._find(name, lambda key: part.init(key, like))
        running = state_of(self._latest[name])
        weights = with_state(self._first[name], running)
        key, self._calls = self._mode.key, self._calls + 1
        mode = Mode(self._mode.training, None if key is None else jax.random.fold_in(key, self._calls - 1))
        try:
            y, cache = part.forward(weights, x, mode)
        except Exception:
            _require_one_width(part, self._first_input[name], x, weights)
            raise
        self._latest[name] = after_call(self._latest[name], cache)
        self._next_values[name] = latest_values(self._latest[name], cache)

        outputs, nesting = jax.tree.flatten(y, is_leaf=is_padded)
        node = Node("call", name, None, None, (self._leaf("parameter", name, None), *arguments))
        self._record(node, _called(part, structure, nesting), outputs, _CallCache(running, cache))
        picks = [
            _Pick("operator", name, jnp.shape(values_of(output)), None, (node,), _index=index)
            for index, output in enumerate(outputs)
        ]
        return jax.tree.unflatten(nesting, self._evaluated(picks))

    def finish(self, result: Tree, identity: Hashable) -> tuple[Tree, Kept]:
        """The values of the function's `result`, and the cache for `propagate`."""
        outputs = self._evaluated(result)
        if not jax.tree.leaves(outputs):
            raise LayerError(f"the function must return its output, but returned {result!r}")
        y = jax.tree.map(self._values.get, outputs)
        bare: dict[Node, Node] = {}  # A constant's value may be a tracer, which must not outlive its trace.
        for node in self._values:
            bare[node] = replace(node, operands=tuple(bare[operand] for operand in node.operands), value=None)
        plan = _Plan(
            (identity, tuple(node.name for node in bare)),
            ShapeTree.of(self._x),
            ShapeTree.of(y),
            {bare[node]: layer for node, layer in self._layers.items()},
            jax.tree.map(bare.get, self.inputs),
            jax.tree.map(bare.get, outputs),
            [node for node in bare.values() if node.kind == "parameter"],
        )
        return y, Kept(self._next_values, (self._caches, plan))

    def _evaluated(self, tree: Tree) -> Tree:
        """`tree` as nodes, all of which now have values."""
        tree = jax.tree.map(as_node, jax.tree.map(_with_boolean_mask, tree, is_leaf=is_padded))
        for node in ordered(jax.tree.leaves(tree), self._values):
            if node.operator is not None:
                operands = operands_of(node, self._values)
                dtype = float_dtype(
                    [x for x, n in zip(operands, node.operands, strict=True) if n.kind != "const"]
                )
                operands = tuple(  # A constant must not widen the values beside it.
                    jnp.asarray(x, dtype) if n.kind == "const" and is_float(x) else x
                    for x, n in zip(operands, node.operands, strict=True)
                )
                is_plain = not any(map(is_padded, operands))
                operation = node.operator if is_plain else on_padded(node, operands)
                self._run(node, operation, operands)
                title = f"{node._label} = {operation.name}" if node._label else operation.name
                values = checkpoint_name(values_of(y := self._values[node]), OPERATION + title)
                self._values[node] = with_padding(values, mask_of(y))
                pairs = zip(operands, node.operands, strict=True)
                if all(is_context(x) or n.kind in ("const", "parameter") for x, n in pairs):
                    as_context(values)
            elif isinstance(node, _Pick):
                self._run(node, _picker(node._index), (self._values[node.operands[0]],))
            elif node.kind == "parameter":
                self._values[node] = self._parameter(node)
            elif node.kind == "const":
                self._values[node] = jnp.asarray(node.value)
            else:
                raise LayerError(f"the node {node.name} is from another graph; every input must come from x")
        return tree

    def _parameter(self, node: Node) -> jax.Array:
        if node.name in self._reserved:
            raise LayerError(f"a parameter and a layer share the name {node.name}; rename one")
        dtype = float_dtype(self._x)
        value = self._find(node.name, partial(initial_value, node, node.value, dtype))
        if getattr(value, "shape", None) != node.shape:
            raise LayerError(f"the weight {node.name} must have shape {node.shape}, but is {describe(value)}")
        self._next_values[node.name] = None
        return jnp.asarray(value, dtype)

    def _leaf(self, kind: str, name: str, value: Any) -> Node:
        node = Node(kind, name, None if value is None else jnp.shape(values_of(value)))
        self._values[node] = value
        return node

    def _run(self, node: Node, layer: Layer, operands: tuple[Any, ...]) -> None:
        self._record(node, layer, *call(layer, "forward", (), operands, INFERENCE))

    def _record(self, node: Node, layer: Layer, value: Any, cache: Cache) -> None:
        self._values[node], self._layers[node] = value, layer
        self._caches.append(cache)


def propagate(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
    """The backward pass of the run that left this cache."""
    caches, plan = kept.rest
    messages: list[Message] = []
    given = {
        node: (weights[node.name], cache, messages) if node.kind == "call" else cache
        for node, cache in zip(plan.layers, caches, strict=True)
    }
    nesting: Any = jax.tree.structure(plan.outputs)
    sinks = zip(
        jax.tree.leaves(plan.outputs), nesting.flatten_up_to(as_gradient(dy, plan.y.tree)), strict=True
    )
    deltas, _ = Tape(plan.layers, {}, given).backward(sink for sink in sinks if jax.tree.leaves(sink[1]))

    def total(nodes: list[Node], like: Tree) -> Tree:
        found = [as_gradient(deltas[node], like) for node in nodes if node in deltas]
        return reduce(add_gradients, found) if found else zero_gradient(like)

    uses: dict[str, list[Node]] = {}
    for node in plan.weights:
        uses.setdefault(node.name, []).append(node)
    dx = jax.tree.map(lambda node, like: total([node], like), plan.inputs, plan.x.tree)
    grads = {name: total(nodes, weights[name]) for name, nodes in uses.items()} or ()
    return dx, sent(grads, messages)


def _called(part: Part, arguments: Any, outputs: Any) -> Layer:
    """`part` as an operator on `(weights, *arguments)`.

    Its cache is its weights, its own cache, and the messages of the calls so far, to which it adds its own.
    """

    def backward(_: Weights, cache: Cache, dy: list[Tree]) -> tuple[Tree, Weights]:
        weights, own, messages = cache
        # Running statistics are as this call found them, and a rule's state as the later calls left it.
        rule_state = after_messages({part.key: state_of(weights, RuleState)}, messages)[part.key]
        weights = with_state(with_state(weights, own.running), rule_state)
        dx, grads = part.backward(weights, own.part, jax.tree.unflatten(outputs, dy))
        grads, new = opened(grads)
        new = under(part.key, new)  # The calls come last first, and a later state replaces an earlier one.
        moved_on = {each.path for each in of_kind("state", new)}
        messages[:] = new + [each for each in messages if each.kind != "state" or each.path not in moved_on]
        return (grads, *arguments.flatten_up_to(dx)), ()

    return Layer(part.init, part.forward, backward, name=part.layer.name)


def _require_one_width(part: Part, first: Tree, x: Tree, weights: Weights) -> None:
    """Explain a call that failed, if it needs other weights than the layer's first call did."""
    if ShapeTree.of(first) != ShapeTree.of(x):
        needed = jax.eval_shape(lambda: part.init(jax.random.key(0), abstract(x)))
        if shapes_by_path(needed) != shapes_by_path(weights):
            raise LayerError(
                f"it is called on {describe(first)} and then on {describe(x)}, but its calls share one set "
                "of weights; to get two sets, give the layer two names",
                str(part.key),
                part.layer.name,
            )


def _picker(index: int) -> Layer:
    """One output of a call. The others get no gradient this way."""

    def forward(_: Weights, x: tuple[list[Tree]], mode: Mode) -> tuple[Tree, ShapeTree]:
        return x[0][index], ShapeTree.of(x[0])

    def backward(_: Weights, outputs: ShapeTree, dy: Tree) -> tuple[Tree, Weights]:
        return ([dy if at == index else zero_gradient(y) for at, y in enumerate(outputs.tree)],), ()

    return weightless(forward, backward, "pick")


def _with_boolean_mask(leaf: Any) -> Any:
    """A comparison of nodes gives ones and zeros, as in `Padded(ids, ids != 0)`."""
    if isinstance(leaf, Padded) and isinstance(leaf.mask, Node):
        return Padded(leaf.values, TRUTH(leaf.mask))
    return leaf
