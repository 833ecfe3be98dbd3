"""Writing an update over a large run, which leaves no copy to go back to."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Tree, Weights
from funnet.core.state import Static
from funnet.ops.backend import choose, copy_of
from funnet.ops.native import using_kernels, using_xla
from funnet.trainer.formulas import LEAST_ELEMENTS, FusedUpdate
from funnet.trainer.optimizers import is_cheap, trial_update
from funnet.utils.jit import compiled

Arrays = tuple[Weights, Tree]
"""The weights, and the optimiser's state."""


def guarded_update(
    update: Callable[[], Arrays],
    old: Arrays,
    bounds: list[jax.Array],
    is_wanted: jax.Array,
    kernels: str | None,
) -> tuple[Arrays, Weights, jax.Array, list[jax.Array]]:
    """Make an update if it `is_wanted`, and would leave every weight finite. Otherwise change nothing.

    A weight with a formula is judged by the `bounds` of its arrays, and its update is computed once. Any
    other is computed twice, since keeping the first result would take a copy of it.

    It returns the arrays, which weights would not be finite, whether the update was made, and the new bounds.
    """
    leaves, structure = jax.tree.flatten(old)
    with _context(kernels):
        fused = FusedUpdate(update, old)
        of_formulas = fused.faults(bounds)
        tried, of_weights = jax.tree.flatten(nonfinite(old[0], fused.trial[0]))
        faults = jax.tree.unflatten(of_weights, [of_formulas.get(at, each) for at, each in enumerate(tried)])
        is_good = is_wanted & ~any_of(faults)
        new, new_bounds = fused.results(is_good)

    def others(arrays: Arrays) -> dict[int, jax.Array]:
        return {at: leaf for at, leaf in enumerate(jax.tree.leaves(arrays)) if at not in fused.places}

    def by_branching() -> Any:
        return jax.lax.cond(is_good, lambda: others(update()), lambda: others(old))

    def by_selecting() -> Any:  # On a GPU, the host would have to wait for the device to take a branch.
        return jax.tree.map(partial(jax.lax.select, is_good), others(fused.trial), others(old))

    new |= by_branching() if kernels else choose(cpu=by_branching, gpu=by_selecting)
    arrays = jax.tree.unflatten(structure, [new[at] for at in range(len(leaves))])
    return arrays, faults, is_good, [new_bounds.get(at, pair) for at, pair in enumerate(bounds)]


def _context(kernels: str | None) -> Any:
    return using_xla() if kernels is None else using_kernels()


class Fitness(NamedTuple):
    """Whether an optimiser's update can be guarded at all, and whether formulas do nearly all of it."""

    is_cheap: bool
    has_formulas: bool


@compiled(fixed=2)
def fitness(
    optimizer: Any, kernels: str | None, weights: Weights, state: Tree, grads: Weights
) -> Static[Fitness]:
    """The `Fitness` for arrays like these. It is only traced."""
    if not is_cheap(optimizer, weights, state):
        return Static(Fitness(False, False))
    with _context(kernels):
        fused = FusedUpdate(lambda: trial_update(optimizer, weights, state, grads), (weights, state))
    sizes = [leaf.size for leaf in jax.tree.leaves(weights)]
    return Static(
        Fitness(True, sum(size for at, size in enumerate(sizes) if at in fused.places) > 0.9 * sum(sizes))
    )


def nonfinite(old: Tree, new: Tree) -> Tree:
    """For each array, whether a value of it has become NaN or infinite. An old infinity is no fault."""

    def has_become(old: jax.Array, new: jax.Array) -> jax.Array:
        if not jnp.issubdtype(new.dtype, jnp.inexact):
            return jnp.array(False)
        return jnp.any(~jnp.isfinite(new) & (new != old))

    return jax.tree.map(has_become, old, new)


def any_of(flags: Tree) -> jax.Array:
    """Whether any of a pytree's flags is true."""
    return jnp.array(jax.tree.leaves(flags), bool).any()


def own_copy(array: jax.Array, kernels: str | None) -> jax.Array:
    """A copy that a call may use up."""
    return array.copy() if kernels is None or array.size < LEAST_ELEMENTS else _copy_by_kernel(array, kernels)


@partial(jax.jit, static_argnums=1)
def _copy_by_kernel(array: jax.Array, kernels: str) -> jax.Array:
    with using_kernels():
        return copy_of(array, shape=array.shape)


def release_freed_memory() -> None:
    """Linux's usual C library keeps freed arrays of up to 32 MB, and seldom finds that the next one fits."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
