"""A network's layers, with their output shapes and numbers of weights."""

import math
from dataclasses import dataclass

import jax

from funnet.core import INFERENCE, Cache, Layer, Mode, Tree, Weights
from funnet.core.part import input_like, output_like, weights_like
from funnet.core.places import Place, intercepted
from funnet.core.plain import next_shapes
from funnet.core.state import is_state
from funnet.utils.display import Printed, render
from funnet.utils.gradients import abstract
from funnet.utils.padded import brief_shapes


@dataclass(frozen=True)
class SummaryRow:
    """The shapes and sizes of one call of one layer. A combinator's counts include those of its parts.

    Attributes:
        path: The layer's path in the network.
        name: The kind of layer.
        input: The shapes and dtypes of its input, as `ShapeDtypeStruct`s.
        output: The shapes and dtypes of its output.
        weights: How many numbers its weights hold, not counting state.
        state: How many numbers it keeps in `State`, such as running statistics.
    """

    path: str
    name: str
    input: Tree
    output: Tree
    weights: int
    state: int


@dataclass(frozen=True, repr=False)
class Summary(Printed):
    """The result of `summary`. It prints as a table.

    Attributes:
        rows: A row for the whole network, and then one for each layer, in the order that they are called.
        weights: How many numbers the network's weights hold, not counting state.
        state: How many numbers it keeps in `State`, such as running statistics.
        bytes: The size of the weights and the state together.
        trainable: How many of the weights are trained. Frozen weights and the base of a `lora` are not.
    """

    rows: tuple[SummaryRow, ...]
    weights: int
    state: int
    bytes: int
    trainable: int

    def __repr__(self) -> str:
        whole, *parts = self.rows
        cells = [["", "input", brief_shapes(whole.input), ""]]
        cells += (
            [row.path, row.name, brief_shapes(row.output), f"{row.weights:,}"] for row in parts or [whole]
        )
        table = render({"path": "left", "layer": "left", "output": "left", "weights": "right"}, cells)
        state = f" and {self.state:,} more as state" if self.state else ""
        trainable = "" if self.trainable == self.weights else f" ({self.trainable:,} trainable)"
        return f"{table}\n{self.weights:,} weights{trainable}{state}, {self.bytes:,} bytes"


def summary(net: Layer, x: Tree) -> Summary:
    """List a network's layers, with the output shape and the number of weights of each.

    It works from shapes alone, so it needs no weights, and nothing is computed or allocated.

    Args:
        x: An example of the input, as arrays or `ShapeDtypeStruct`s.
    """
    rows: list[SummaryRow] = []

    def forward(place: Place, layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        first = len(rows)  # A combinator's row goes before those of its parts.
        y, cache = layer.forward(weights, x, mode)
        rows.insert(first, SummaryRow(place.path, layer.name, abstract(x), abstract(y), *_counts(weights)))
        return y, cache

    weights = weights_like(net, x)
    output_like(intercepted(net, forward), weights, input_like(x))
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))
    held = next_shapes(net.forward, weights, input_like(x), INFERENCE)
    frozen = jax.tree.map(lambda w, new: None if new is None else w, weights, held, is_leaf=is_state)
    learnt, state = _counts(weights)
    return Summary(tuple(rows), learnt, state, size, learnt - _counts(frozen)[0])


def _counts(weights: Weights) -> tuple[int, int]:
    """How many numbers are learnt, and how many are state."""
    state = [leaf for leaf in jax.tree.leaves(weights, is_leaf=is_state) if is_state(leaf)]
    every, kept = (sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree)) for tree in (weights, state))
    return every - kept, kept
