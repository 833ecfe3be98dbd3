"""Writing one block of a stack. XLA does that on one thread, and the kernel of `native/gather.cc` on all."""

from functools import partial

import jax
import jax.numpy as jnp

from funnet.cpu.kernel import kernel
from funnet.cpu.swapping import suit_the_kernels


@partial(kernel, in_place=True)
def put_block(stack: jax.Array, block: jax.Array, number: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, block, number, 0)


def with_block(stack: jax.Array, block: jax.Array, number: jax.Array | int) -> jax.Array:
    """`stack`, with `block` at `stack[number : number + 1]`."""
    if suit_the_kernels((stack, block), ()) and jnp.issubdtype(stack.dtype, jnp.floating):
        return put_block(stack, block, jnp.int32(number))
    return jax.lax.dynamic_update_slice_in_dim(stack, block, number, 0)
