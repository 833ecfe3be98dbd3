"""A graph as a combinator, whose parts are its operators and whose weights are its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Mode, PartKey, Tree, Weights, describe
from funnet.core.combinator import combinator, conforming
from funnet.core.state import Kept
from funnet.graph.node import Node
from funnet.graph.passes import Tape, evaluate
from funnet.utils.gradients import ShapeTree, float_dtype, is_float
from funnet.utils.trees import differences, shapes_by_path


def as_layer(
    inputs: tuple[Tree, ...],
    outputs: Tree,
    leaves: Mapping[Node, Any],
    parts: Mapping[Node, tuple[PartKey, Layer]],
    verify: Callable[[Mapping[Node, Any]], None],
    name: str,
) -> Layer:
    """`leaves` has the values of the nodes without operands, and `parts` each other node's key and layer.

    `verify` is shown every evaluation, and may refuse it.
    """
    nested = inputs[0] if len(inputs) == 1 else inputs
    sources, structure = jax.tree.flatten(nested)
    if not sources:
        raise ValueError("a layer needs an input, and this graph has none")
    parameters = {node.name: node for node in leaves if node.kind == "parameter"}
    layers = {node: layer for node, (_, layer) in parts.items()}

    def arrays(x: Tree) -> list[Any]:
        given, found = jax.tree.flatten(x)
        if len({found, structure}) > 1:
            raise LayerError(
                f"the input must nest as {jax.tree.map(lambda n: n.name, nested)}, not as {describe(x)}"
            )
        for node, array in zip(sources, given, strict=True):
            if (rank := np.ndim(leaves[node])) and rank != np.ndim(array):
                raise LayerError(
                    f"{node.name} has shape {np.shape(array)}, but the graph was built for "
                    f"{np.shape(leaves[node])}; build it on a batch, with the batch axis first"
                )
        return given

    def init(key: jax.Array, x: Tree) -> Weights:
        keys = jax.random.split(key, len(parameters))
        weights = {
            at: initial_value(node, leaves[node], float_dtype(x), key)
            for (at, node), key in zip(parameters.items(), keys, strict=True)
        }
        jax.eval_shape(forward, weights or (), x, INFERENCE)
        return weights or ()

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        if faults := differences(
            shapes_by_path(weights), {at: np.shape(leaves[n]) for at, n in parameters.items()}
        ):
            raise LayerError(
                f"the weights do not fit: {faults}; pass the weights that this layer's init made"
            )
        given = {**leaves, **{node: weights[at] for at, node in parameters.items()}}
        given |= zip(sources, arrays(x), strict=True)
        dtype, takes_integers = float_dtype(x), not all(map(is_float, jax.tree.leaves(x)))
        values = {
            n: jnp.asarray(v, None if takes_integers and not is_float(v) else dtype) for n, v in given.items()
        }
        tape = evaluate(layers, values, mode.split(len(layers)))
        verify(tape.values)
        y = jax.tree.map(tape.values.get, outputs)
        return y, Kept((), (list(tape.caches.values()), ShapeTree.of(x)))

    def backward(weights: Weights, cache: Kept, dy: Tree) -> tuple[Tree, Weights]:
        caches, x = cache.rest
        tape = Tape(layers, {}, dict(zip(layers, caches, strict=True)))
        deltas, _ = tape.backward(zip(jax.tree.leaves(outputs), jax.tree.leaves(dy), strict=True))

        def gradient(node: Node, like: Any) -> jax.Array | None:
            if not is_float(like):
                return None
            return (
                jnp.asarray(deltas[node], jnp.result_type(like)) if node in deltas else jnp.zeros_like(like)
            )

        dx = list(map(gradient, sources, x.leaves))
        return dx, {at: gradient(node, weights[at]) for at, node in parameters.items()} or ()

    def rebuild(new: dict[PartKey, Layer]) -> Layer:
        return as_layer(
            inputs, outputs, leaves, {node: (at, new[at]) for node, (at, _) in parts.items()}, verify, name
        )

    bare = Layer(init, forward, backward, name=name, parts=dict(parts.values()), rebuild=rebuild)
    return combinator(conforming(bare))


def initial_value(parameter: Node, value: Any, dtype: Any, key: jax.Array) -> jax.Array:
    """A parameter as a weight: `value`, unless its `init` draws one of that shape."""
    return jnp.array(value if parameter.init is None else parameter.init(key, np.shape(value), dtype), dtype)
