"""A network's layers, with their output shapes and numbers of weights."""

import math
from dataclasses import dataclass

import jax

from funnet.core.calls import input_like, output_like
from funnet.core.gradients import abstract
from funnet.core.layer import Layer, rewrite
from funnet.core.locate import weights_like
from funnet.core.mode import INFERENCE, Mode
from funnet.core.plain import next_shapes
from funnet.core.state import is_state
from funnet.core.types import Cache, Tree, Weights
from funnet.display.table import Printed, render
from funnet.padding.padded import brief_shapes


@dataclass(frozen=True)
class SummaryRow:
    """One call of one layer. A combinator's counts include its parts'.

    Attributes:
        path: Where the layer is.
        name: Its kind.
        input: The shapes and dtypes of its input, as `ShapeDtypeStruct`s.
        output: Those of its output.
        weights: How many numbers it learns.
        state: How many numbers it keeps in `State`.
    """

    path: str
    name: str
    input: Tree
    output: Tree
    weights: int
    state: int


@dataclass(frozen=True, repr=False)
class Summary(Printed):
    """The result of `summary`.

    Attributes:
        rows: In the order that the layers are called, the whole network first.
        weights: How many numbers the network has, other than state.
        state: How many it keeps in `State`.
        bytes: The size of both.
        trainable: How many of the weights are neither frozen nor the base of a `lora`.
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
    """Describe `net` on inputs like `x`, arrays or `ShapeDtypeStruct`s. Nothing is computed or allocated."""
    calls: list[list[SummaryRow]] = []

    def recording(path: str, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            calls.append(place := [])  # A combinator's row goes before those of its parts.
            y, cache = layer.forward(weights, x, mode)
            place.append(SummaryRow(path, layer.name, abstract(x), abstract(y), *_counts(weights)))
            return y, cache

        return layer.replace(forward=forward)

    weights = weights_like(net, x)
    output_like(rewrite(net, recording), weights, input_like(x))
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))
    held = next_shapes(net.forward, weights, input_like(x), INFERENCE)
    rows, (learnt, state) = tuple(row for place in calls for row in place), _counts(weights)
    frozen = _counts(
        jax.tree.map(lambda w, new: None if new is None else w, weights, held, is_leaf=is_state)
    )[0]
    return Summary(rows, learnt, state, size, learnt - frozen)


def _counts(weights: Weights) -> tuple[int, int]:
    """How many numbers are learnt, and how many are state."""
    state = [leaf for leaf in jax.tree.leaves(weights, is_leaf=is_state) if is_state(leaf)]
    every, kept = (sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree)) for tree in (weights, state))
    return every - kept, kept
