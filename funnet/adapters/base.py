"""The base of each `lora` in a network, which training keeps away from the optimiser and out of its loop."""

import jax

from funnet.core import Layer, Tree, Weights
from funnet.core.builtin import every_layer, unedited
from funnet.core.paths import join, replaced, subtree
from funnet.core.state import is_state


def loras_in(net: Layer) -> dict[str, Layer]:
    """Each `lora` by its path."""
    return {path: layer for path, layer in every_layer(net) if unedited(layer) == "lora"}


def without_bases(net: Layer, tree: Tree) -> Tree:
    """`tree`, which nests as the weights do, with `None` for each weight of a base."""
    return replaced(tree, jax.tree.map(lambda leaf: None, _bases(net, tree), is_leaf=is_state))


def with_bases(net: Layer, tree: Tree, source: Weights) -> Tree:
    """`tree`, with the bases of `source`."""
    return replaced(tree, _bases(net, source))


def _bases(net: Layer, tree: Tree) -> dict[str, Tree]:
    return {join(path, "base"): subtree(tree, join(path, "base")) for path in loras_in(net)}
