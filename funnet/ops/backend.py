"""Steering XLA: which form of an operation a platform gets, when it is computed, and where it is written.

On the CPU, XLA computes a cheap value again wherever it is used, and so keeps that value's inputs in place of
it. And it starts work as early as it can. `lax.optimization_barrier` stops neither. The kernel of
`csrc/barrier.cc` prevents both, and moves no data.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import jax.numpy as jnp

from funnet.core import Tree, Weights
from funnet.ops.native import as_vector, kernel, runs_on_kernels, suit_the_kernels, using_kernels

# JAX keeps this value in its cache keys, so a program that was traced for one back end never serves another.
_FORCED = jax.make_user_context(default_value=None)
_USUAL_BATCH = 32


def backend(name: Literal["cpu", "gpu"]) -> AbstractContextManager[Any]:
    """A context in which every kernel takes its form for this back end, on any device and at any size."""
    if name not in ("cpu", "gpu"):
        raise ValueError(f"the back end must be 'cpu' or 'gpu', not {name!r}")
    return _FORCED(name)


def choose(*args: Any, cpu: Callable[..., Any], gpu: Callable[..., Any], is_small: bool = False) -> Any:
    """Run the form for the platform that the program is lowered for.

    The GPU's form is the plainer one, so the CPU takes it too for work that `is_small`.
    """
    if _FORCED.value == "cpu":
        return cpu(*args)
    if _FORCED.value == "gpu" or is_small:
        return gpu(*args)
    return jax.lax.platform_dependent(*args, cpu=cpu, default=gpu)


def expected_size(size: Any) -> int:
    """`size`, or a usual batch if it is symbolic. It may choose among ways to one result, and no more.

    Under `jax.export`, a batch is no Python integer. So read it as `x.shape[0]`, and never as `len(x)`.
    """
    return _USUAL_BATCH if jax.export.is_symbolic_dim(size) else size


@kernel("barrier", in_place=lambda: 1)
def barrier(x: jax.Array, after: Tree = ()) -> jax.Array:
    """`x`. On the kernels, it is computed once, and is not available until the arrays of `after` are."""
    return x


def only_after(tree: Tree, other: Tree) -> Tree:
    """`tree`, from which nothing is computed until `other` has been."""
    if not runs_on_kernels():
        return jax.lax.optimization_barrier((tree, other))[0]
    held = vars(barrier)["compiled"]  # The kernel takes bfloat16 too.
    return jax.tree.map(lambda leaf: held(leaf, other) if suit_the_kernels(leaf) else leaf, tree)


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, behind the strongest barrier that the CPU has here. A GPU gains more by fusing it."""
    if runs_on_kernels(x):
        return barrier(x)
    return choose(x, cpu=jax.lax.optimization_barrier, gpu=lambda x: x)


@kernel("copy_of", as_vector)
def copy_of(x: jax.Array, *, shape: tuple[int, ...], number: int = 0) -> jax.Array:
    """A new array of this shape, from one like it or from a scalar. XLA would merge calls of one `number`."""
    return jnp.broadcast_to(x, shape).copy()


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


@kernel("put_block", gains=lambda stack, *others: stack.dtype == jnp.float32, in_place=lambda: 1)
def put_block(stack: jax.Array, block: jax.Array, number: jax.Array) -> jax.Array:
    """`stack`, with `block` at `stack[number : number + 1]`. XLA writes on one thread, the kernel on all."""
    return jax.lax.dynamic_update_slice_in_dim(stack, block, number, 0)
