"""Two things that XLA does on the CPU cost memory, and `lax.optimization_barrier` stops neither.

It computes a cheap value again wherever it is used, and so keeps that value's inputs in place of it. And it
starts work as early as it can. The kernel of `native/barrier.cc` prevents both, and moves no data.
"""

from functools import partial

import jax
import jax.numpy as jnp

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.types import Tree, Weights
from funnet.cpu.kernel import kernel
from funnet.cpu.swapping import kind_of, suit_the_kernels


@partial(kernel, in_place=True)
def barrier(x: jax.Array, after: Tree = ()) -> jax.Array:
    """`x`, computed once, and not available until the arrays of `after` are."""
    return x


def all_at_once(grads: Weights) -> Weights:
    """`grads`, none of which is available before the last.

    An update then follows every use of its weight, so XLA can write it in place, with no copy.
    """
    if not suit_the_kernels(grads, ()):
        return grads
    # A selection, since a product with 1 could be fused into the update's sum and change how that rounds.
    are_ready = barrier(jnp.bool_(True), grads)
    return jax.tree.map(lambda grad: jnp.where(are_ready, grad, 0), grads)


def grads_after_dx(layer: Layer) -> Layer:
    """`layer`, whose gradients wait for its `dx`. That is its weights' last use, so updates need no copy."""
    if kind_of(layer) not in ("dense", "attention", "rnn", "lstm", "gru"):
        return layer  # The others have few weights or no `dx`, and an edit would keep them from being fused.

    def backward(weights: Weights, cache: Tree, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = layer.backward(weights, cache, dy)
        if not suit_the_kernels(grads, dx):
            return dx, grads
        return dx, jax.tree.map(lambda grad: barrier(grad, dx), grads)

    return layer.replace(backward=backward)


def relu_formula(bare: Layer) -> Layer:
    """`relu`, which keeps its output. The next layer usually keeps that too, so it costs nothing."""

    def forward(weights: Weights, x: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        y = barrier(jax.nn.relu(x))
        return y, y

    def backward(weights: Weights, y: jax.Array, dy: jax.Array) -> tuple[jax.Array, Weights]:
        return jnp.where(y > 0, dy, 0), ()

    return bare.replace(forward=forward, backward=backward)
