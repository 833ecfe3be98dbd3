"""Arrays of other libraries, such as a PyTorch tensor or a pandas DataFrame, read without importing those."""

from typing import Any

import jax
import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.types import Tree


def as_arrays(tree: Tree) -> Tree:
    """`tree`, with a NumPy array for each array of another library."""
    return _converted(tree, _is_foreign)


def with_known_dtypes(tree: Tree) -> Tree:
    """`as_arrays` for an example, whose values are not needed. An array with a NumPy dtype is not read."""
    return _converted(
        tree, lambda leaf: _is_foreign(leaf) and not isinstance(getattr(leaf, "dtype", None), np.dtype)
    )


def _is_foreign(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _converted(tree: Tree, is_chosen: Any) -> Tree:
    if not any(map(is_chosen, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: _as_numpy(leaf) if is_chosen(leaf) else leaf, tree)


def _as_numpy(leaf: Any) -> np.ndarray:
    try:  # PyTorch hands over a tensor only once it is off the GPU and out of its autodiff.
        array = np.asarray(leaf.detach().cpu() if hasattr(type(leaf), "detach") else leaf)
    except TypeError as error:
        raise LayerError(f"NumPy cannot read {describe(leaf)}: {error}") from error
    if array.dtype.kind in "OSUMm":
        raise LayerError(
            f"{describe(leaf)} must hold numbers of one kind, but NumPy reads it as {array.dtype}; "
            "leave out any text, and convert the rest with astype('float32')"
        )
    return array
