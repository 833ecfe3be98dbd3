"""A scan that writes its large results into their stacks with the kernels.

`lax.scan` first fills each stack with zeros, writes each block on one thread, and stacks an array twice if a
cache holds it twice. In a transformer, that is a tenth of the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Tree
from funnet.ops.backend import put_block
from funnet.ops.native import kernel, runs_on_kernels
from funnet.utils import jit

_LEAST_ELEMENTS = 2**14


class _Stack(NamedTuple):
    """XLA would make one array of two calls with the same settings, so each has a number."""

    shape: tuple[int, ...]
    dtype: Any
    number: int

    @property
    def kernel_settings(self) -> dict[str, int]:
        return {"number": self.number}


@kernel("unset")
def unset(after: Tree, *, stack: _Stack) -> jax.Array:
    """An array whose values must not be read. It is made anew whenever the arrays of `after` are."""
    return jnp.zeros(stack.shape, stack.dtype)


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]], first: Tree, each: Tree, reverse: bool = False
) -> Any:
    """As `lax.scan`."""
    layouts = []

    def distinct_step(carried: Tree, own: Tree) -> tuple[Tree, list[jax.Array]]:
        carried, result = step(carried, own)
        leaves, structure = jax.tree.flatten(result)
        distinct = {id(leaf): leaf for leaf in leaves}
        layouts.append((structure, [list(distinct).index(id(leaf)) for leaf in leaves]))
        return carried, list(distinct.values())

    loop = _scan_on_kernels if runs_on_kernels() and jit.is_traced(()) else jit.scan
    last, stacks = loop(distinct_step, first, each, reverse=reverse)
    structure, places = layouts[-1]
    return last, jax.tree.unflatten(structure, [stacks[at] for at in places])


def _scan_on_kernels(step: Callable[[Tree, Tree], Tree], first: Tree, each: Tree, reverse: bool) -> Any:
    times, flat_step = len(jax.tree.leaves(each)[0]), jax.jit(step)  # So it is traced only once.

    def turn(loop: Tree, numbered: Tree) -> tuple[Tree, Tree]:
        (carried, stacks), (number, own) = loop, numbered
        carried, results = flat_step(carried, own)
        stacks = {at: put_block(stack, results[at][None], number) for at, stack in stacks.items()}
        return (carried, stacks), {at: result for at, result in enumerate(results) if at not in stacks}

    one = jax.tree.map(lambda stack: jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype), each)
    after = [leaf for leaf in jax.tree.leaves(first) if hasattr(leaf, "dtype")]
    stacks = {
        at: unset.compiled(after, stack=_Stack((times, *like.shape), like.dtype, at))  # type: ignore[attr-defined]
        for at, like in enumerate(flat_step.eval_shape(first, one)[1])
        if isinstance(like.size, int)
        and like.size >= _LEAST_ELEMENTS
        and like.dtype in ("float32", "bfloat16")
    }
    numbered = jnp.arange(times, dtype=jnp.int32), each
    (last, stacks), others = jax.lax.scan(turn, (first, stacks), numbered, reverse=reverse)
    return last, stacks | others
