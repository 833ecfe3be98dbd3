"""Fully sharded weights are gathered one layer at a time.

Where the axis that divides the batch also divides a weight, each device needs the whole weight for a moment.
Left alone, XLA gathers every weight at the start of a step, keeps them for the backward pass, and sums all
the whole gradients at its end. Each device would then hold the model twice. So here each gather is made to
depend on what its layer is given, and the backward pass goes on only once a gradient is divided again.
"""

import jax
import jax.numpy as jnp

from funnet.core import Cache, Layer, Mode, Tree, Weights
from funnet.core.builtin import unedited
from funnet.core.gradients import is_float
from funnet.core.messages import opened, sent
from funnet.learning.training.calls import with_each_call
from funnet.learning.training.shards import Shards

# A repeat's loop already gathers one block at a time, and an embedding needs only the rows that it looks up.
_LEFT_ALONE = "repeat", "embedding", "lora"


def gathering_in_turn(net: Layer, shards: Shards) -> Layer:
    """`net`, in which each layer with fully sharded weights gathers them just when it needs them."""

    def change(path: str, layer: Layer) -> Layer:
        if unedited(layer) in _LEFT_ALONE or not shards.needs_gathering(path):
            return layer

        def held(tree: Weights) -> Weights:
            return shards.held({path: tree})[path]

        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            return layer.forward(held(_after(x, weights)), x, mode)

        def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
            dx, grads = layer.backward(held(_after(dy, weights)), cache, dy)
            grads, messages = opened(grads)
            grads = held(grads)
            return _after(grads, dx), sent(grads, messages)

        return layer.replace(forward=forward, backward=backward)

    return with_each_call(net, change)


def _after(earlier: Tree, tree: Tree) -> Tree:
    """`tree`, which XLA cannot compute before `earlier`.

    It is chosen by a test that every float passes, though XLA cannot tell. `lax.optimization_barrier` would
    say the same, but JAX 0.10 drops that too soon on the CPU.
    """
    firsts = [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(earlier) if is_float(leaf) and leaf.size]
    is_ready = jnp.array([(first == first) | (first != first) for first in firsts], bool).all()
    return jax.tree.map(lambda leaf: jnp.where(is_ready, leaf, 0) if is_float(leaf) else leaf, tree)
