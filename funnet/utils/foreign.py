"""The one door for users' arrays, such as a PyTorch tensor, a pandas DataFrame or a masked array.

What `np.asarray` would drop, a mask or an index, is dealt with here. No other library is imported for it.
"""

from typing import Any

import jax
import numpy as np

from funnet.utils.errors import LayerError, describe
from funnet.utils.trees import Tree


def as_arrays(tree: Tree) -> Tree:
    """`tree`, with a plain NumPy array for each array that JAX would refuse or misread.

    Arrays whose rows belong together, such as inputs and their targets, must come in one call.
    """
    if not (foreign := list(filter(_is_foreign, jax.tree.leaves(tree)))):
        return tree
    _require_one_order([leaf.index for leaf in foreign if _is_pandas(leaf)])
    return jax.tree.map(lambda leaf: _as_numpy(leaf) if _is_foreign(leaf) else leaf, tree)


def with_known_dtypes(tree: Tree) -> Tree:
    """`as_arrays` for an example, whose values are not needed. An array with a NumPy dtype is not read."""

    def example(leaf: Any) -> Any:
        if _is_foreign(leaf) and isinstance(dtype := getattr(leaf, "dtype", None), np.dtype):
            return jax.ShapeDtypeStruct(leaf.shape, dtype.newbyteorder("="))
        return as_arrays(leaf)

    return jax.tree.map(example, tree) if any(map(_is_foreign, jax.tree.leaves(tree))) else tree


def in_class_order(values: Any, what: str) -> Any:
    """`as_arrays` for an argument with a value for each class. The index of a Series says which class."""
    if _is_pandas(values):
        classes = list(values.index)
        if set(classes) != set(range(len(classes))):
            raise ValueError(
                f"the index of {what} must be the classes 0 to {len(classes) - 1}, in any order, but is "
                f"{describe(classes)}; reindex it by the classes' numbers, or pass a list in their order"
            )
        values = values.iloc[np.argsort(classes)]
    return as_arrays(values)


def _is_foreign(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return isinstance(leaf, np.ma.MaskedArray) or not leaf.dtype.isnative
    return hasattr(leaf, "__array__") and not isinstance(leaf, (jax.Array, np.generic))


def _is_pandas(leaf: Any) -> bool:
    return hasattr(leaf, "iloc")


def _require_one_order(indexes: list[Any]) -> None:
    """Refuse the same labels in two orders. Either the labels or the positions might say what pairs up."""
    if all(index.equals(indexes[0]) for index in indexes[1:]):
        return
    first_with: dict[object, Any] = {}
    for index in indexes:
        if not first_with.setdefault((len(index), frozenset(index)), index).equals(index):
            raise LayerError(
                "two pandas objects have the same index in different orders; to pair their rows by label, "
                "pass target.loc[x.index], or to pair them by position, pass target.to_numpy()"
            )


def _as_numpy(leaf: Any) -> np.ndarray:
    if _is_pandas(leaf) and leaf.ndim == 2 and not all(isinstance(dtype, np.dtype) for dtype in leaf.dtypes):
        return np.stack([_as_numpy(column) for _, column in leaf.items()], axis=1)  # Some are nullable.
    try:  # PyTorch hands over a tensor only once it is off the GPU and out of its autodiff.
        array = np.asanyarray(leaf.detach().cpu() if hasattr(type(leaf), "detach") else leaf)
    except TypeError as error:
        raise LayerError(f"NumPy cannot read {describe(leaf)}: {error}") from error
    is_nullable = hasattr(leaf, "isna") and array.ndim == 1 and not isinstance(leaf.dtype, np.dtype)
    if np.ma.is_masked(array) or (is_nullable and leaf.isna().any()):
        raise LayerError(
            f"{describe(leaf)} has masked or missing values; leave out their rows, fill them in with "
            "filled(...) or fillna(...), or mark the real steps of a sequence with Padded"
        )
    if array.dtype.kind in "OSUMm":
        raise LayerError(
            f"{describe(leaf)} must hold numbers of one kind, but NumPy reads it as {array.dtype}; "
            "leave out any text, and convert the rest with astype('float32')"
        )
    return np.asarray(array, array.dtype.newbyteorder("="))  # JAX reads only this machine's byte order.
