"""Gradients as pytrees: shaped like their values, with `None` for each integer or boolean leaf."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from funnet.utils.errors import LayerError, describe
from funnet.utils.origins import added, cast
from funnet.utils.trees import Tree, by_path, join, shapes_by_path


@jax.tree_util.register_static
@dataclass(frozen=True)
class ShapeTree:
    """A pytree's structure, shapes and dtypes, which a cache can keep for nothing."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Tree) -> Self:
        leaves, structure = jax.tree.flatten(abstract(tree))
        return cls(structure, tuple(leaves))

    @property
    def tree(self) -> Tree:
        """The pytree, of `ShapeDtypeStruct`s."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def gradient(self, arrays: Iterable[Any]) -> Tree:
        """The pytree's gradient, given one array for each of its float leaves in turn."""
        given = iter(arrays)
        return jax.tree.map(lambda a: cast(next(given), a.dtype) if is_float(a) else None, self.tree)


def abstract(tree: Tree) -> Tree:
    """The shapes and dtypes that `tree` has once it is inside JAX."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), tree)


def is_float(leaf: Any) -> bool:
    """Whether `leaf` has a gradient."""
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.inexact))


def has_floats(tree: Tree) -> bool:
    """Whether any leaf has a gradient."""
    return any(is_float(leaf) for leaf in jax.tree.leaves(tree))


def float_dtype(x: Tree) -> Any:
    """The dtype that the floats in `x` have in common, or JAX's default."""
    return jnp.result_type(*(leaf for leaf in jax.tree.leaves(x) if is_float(leaf)), float)


def wide(dtype: Any) -> Any:
    """The dtype for a long sum: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def require_dx(dx: Tree, x: Tree, path: str, name: str) -> None:
    """Refuse a `dx` that the layer before would broadcast, or be blamed for."""
    given = shapes_by_path(dx)
    for at, shape in _float_shapes(x).items():
        if given.get(at) != shape:
            raise LayerError(
                f"backward must return (dx, grads), with {join('dx', at)} of the input's shape {shape}, "
                f"but dx is {describe(dx)}",
                path,
                name,
            )


def as_gradient(dy: Tree, y: Tree) -> Tree:
    """`dy` with the structure and dtypes of `y`. One that lacks a float leaf's shape is refused."""
    needed, given = _float_shapes(y), by_path(dy)
    if not needed.items() <= shapes_by_path(dy).items():
        raise LayerError(f"dy must be shaped like the output, {describe(y)}, but is {describe(dy)}")
    return ShapeTree.of(y).gradient(given[path] for path in needed)


def zero_gradient(tree: Tree) -> Tree:
    """The gradient of a `tree` on which nothing depends."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype) if is_float(a) else None, abstract(tree))


def add_gradients(first: Tree, second: Tree) -> Tree:
    """The gradient of a value that was used twice: the sum of the two uses' gradients."""
    return jax.tree.map(added, first, second)


def unbroadcast(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undo broadcasting: an entry that was copied along an axis gets the sum of its copies' gradients."""
    if array.shape == shape:
        return array
    extra = array.ndim - len(shape)
    axes = [axis for axis in range(array.ndim) if axis < extra or shape[axis - extra] == 1]
    return jnp.sum(array, axes, wide(array.dtype)).reshape(shape).astype(array.dtype)


def _float_shapes(x: Tree) -> dict[str, tuple[int, ...]]:
    return {path: jnp.shape(leaf) for path, leaf in by_path(x).items() if is_float(leaf)}
