"""A built-in layer with a formula on the kernels, inside the guards of its own formula."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.builtin import marked, unedited, with_formula
from funnet.core.gradients import is_float
from funnet.core.layer import Inside, Layer, with_inside
from funnet.core.mode import Mode
from funnet.core.state import Wrapped, record
from funnet.core.types import Cache, Tree, Weights

Formula = Callable[[Layer], Layer]
"""From a bare layer, with its settings, to one that computes the same on the kernels."""


@record
class _NativeCache(Wrapped):
    """Says that the kernels made the cache inside it."""


def swapped(layer: Layer, formula: Formula) -> Layer:
    """`layer`, which runs `formula` on arrays that suit the kernels, and is as it was on any others."""
    fast = guarded_formula(layer, formula)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if not suit_the_kernels(weights, x):
            return layer.forward(weights, x, mode)
        y, cache = fast.forward(weights, x, mode)
        return y, _NativeCache(cache)

    @functools.wraps(layer.backward)
    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        if isinstance(cache, _NativeCache):
            return fast.backward(weights, cache.inner, dy)
        return layer.backward(weights, cache, dy)

    changed = dataclasses.replace(layer, forward=forward, backward=backward, plain=layer.plain or layer)
    changed = marked(changed, f"native {unedited(layer)}", layer.settings, like=layer)
    return with_inside(changed, Inside(layer, lambda other: swapped(other, formula), "native"))


def guarded_formula(layer: Layer, formula: Formula) -> Layer:
    """`formula` inside the guards of `layer`."""
    return with_formula(layer, lambda bare: formula(bare.replace(settings=layer.settings)))


def kind_of(layer: Layer) -> str:
    """The constructor of a built-in that is unedited, or that only `swapped` has changed. Otherwise ''."""
    return (unedited(layer) or "").removeprefix("native ")


def suit_the_kernels(weights: Weights, x: Tree) -> bool:
    """Whether all are arrays of known sizes on one device, with something in them, and all floats float32."""

    def suits(leaf: Any) -> bool:
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            return False
        if not all(isinstance(size, int) and size > 0 for size in leaf.shape):
            return False
        return leaf.dtype == bool or (is_float(leaf) and jnp.result_type(leaf) == jnp.float32)

    return all(map(suits, jax.tree.leaves((weights, x)))) and on_one_device((weights, x))


def on_one_device(tree: Tree) -> bool:
    """Whether no mesh is in force, and no array of `tree` is on one. XLA cannot divide a kernel."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)
    return all(mesh.empty for mesh in meshes)
