"""Operations that save memory by telling XLA when to work, and where to write.

On the CPU, XLA computes a cheap value again wherever it is used, and so keeps that value's inputs in place of
it. And it starts work as early as it can. `lax.optimization_barrier` stops neither. The kernel of
`csrc/barrier.cc` prevents both, and moves no data.
"""

import jax
import jax.numpy as jnp

from funnet.core import Tree, Weights
from funnet.ops.native import kernel, runs_on_kernels, using_kernels


@kernel("barrier", in_place=True)
def barrier(x: jax.Array, after: Tree = ()) -> jax.Array:
    """`x`. On the kernels, it is computed once, and is not available until the arrays of `after` are."""
    return x


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, behind the strongest barrier that there is here."""
    return barrier(x) if runs_on_kernels(x) else jax.lax.optimization_barrier(x)


def all_at_once(grads: Weights) -> Weights:
    """`grads`, none of which is available before the last.

    An update then follows every use of its weight, so XLA can write it in place, with no copy.
    """
    with using_kernels(grads):
        if not runs_on_kernels():
            return grads
        are_ready = barrier(jnp.bool_(True), grads)
    # A selection, since a product with 1 could be fused into the update's sum and change how that rounds.
    return jax.tree.map(lambda grad: jnp.where(are_ready, grad, 0), grads)


@kernel("put_block", gains=lambda stack, *others: stack.dtype == jnp.float32, in_place=True)
def put_block(stack: jax.Array, block: jax.Array, number: jax.Array) -> jax.Array:
    """`stack`, with `block` at `stack[number : number + 1]`. XLA writes on one thread, the kernel on all."""
    return jax.lax.dynamic_update_slice_in_dim(stack, block, number, 0)
