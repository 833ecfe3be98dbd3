"""Data as users give it: the pair `(x, target)`, or an iterable of such batches."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Tree, describe
from funnet.utils.foreign import as_arrays

Batch: TypeAlias = tuple[Tree, Tree]
Data: TypeAlias = Batch | Iterable[Batch]

_FORMS = "the pair (x, target), or an iterable of such batches (a list, not a tuple)"


def is_pair(data: Data) -> bool:
    """Whether `data` is one `(x, target)` pair, as opposed to an iterable of batches."""
    if isinstance(data, list):
        return len(data) == 2 and all(item is None or hasattr(item, "shape") for item in data)
    if not isinstance(data, Iterable) or isinstance(data, str | dict) or hasattr(data, "shape"):
        raise TypeError(f"data must be {_FORMS}, not {describe(data)}; with no target, pass (x, None)")
    return isinstance(data, tuple)


def on_host(tree: Tree, what: str) -> Tree:
    """`tree` as NumPy arrays with one batch axis in common. Those already so are not copied."""
    leaves = jax.tree.leaves(tree := as_arrays(tree))
    if not leaves or not all(getattr(leaf, "ndim", 0) > 0 for leaf in leaves):
        are_arrays = leaves and all(hasattr(leaf, "ndim") for leaf in leaves)
        hint = "; a loader must yield batches, not single examples" if are_arrays else ""
        raise TypeError(f"{what} must be arrays whose first axis is the batch, not {describe(tree)}{hint}")
    if len({len(leaf) for leaf in leaves}) > 1:
        raise ValueError(f"the arrays in {what} have unequal numbers of examples: {describe(tree)}")
    try:
        arrays = jax.tree.map(np.asarray, tree)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{what} cannot be traced here; under jit or vmap, use backprop or net(weights, x)"
        ) from None
    for leaf in jax.tree.leaves(arrays):
        if leaf.dtype.kind in "OSU":
            raise TypeError(f"{what} must be numbers, not {describe(arrays)}")
        if leaf.dtype.kind in "iu" and leaf.size and (held := jnp.result_type(leaf)) != leaf.dtype:
            for value in int(leaf.min()), int(leaf.max()):  # JAX would wrap it around silently.
                if not np.iinfo(held).min <= value <= np.iinfo(held).max:
                    raise ValueError(f"{what} holds {value}, which does not fit JAX's {held}")
    return arrays


def as_batch(pair: Any) -> Batch:
    """`(x, target)` on the host, with as many targets as examples, or with the target `None`."""
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError(f"data must be {_FORMS}, but this is not a pair: {describe(pair)}")
    x, target = as_arrays(pair)
    if target is None:
        return on_host(x, "x"), None
    x, target = on_host(x, "x"), on_host(target, "the target")
    if count(x) != count(target):
        raise ValueError(f"unequal numbers of examples and targets: {count(x)} and {count(target)}")
    return x, target


def count(tree: Tree) -> int:
    """The number of examples in arrays that `on_host` has passed."""
    return len(jax.tree.leaves(tree)[0])


def take(tree: Tree, rows: slice | np.ndarray) -> Tree:
    """These examples of every array."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def slices(tree: Tree, size: int) -> Iterator[Tree]:
    """The examples in order, `size` at a time, and then whatever is left."""
    return (take(tree, slice(start, start + size)) for start in range(0, count(tree), size))


def batches(data: Data, epoch: int = 1) -> Iterator[Batch]:
    """One pass over `data`, in which a pair is a single batch. It must yield some example."""
    empty = True
    for pair in [data] if is_pair(data) else data:
        batch = as_batch(pair)
        if count(batch):
            empty = False
            yield batch
    if empty and epoch > 1:
        raise ValueError(f"the data was dry by epoch {epoch}: its __iter__ must start again each time")
    if empty:
        dry = "" if is_pair(data) else "; if it is an iterator, an earlier pass may have used it up"
        raise ValueError(f"the data is empty: it has no examples{dry}")


def require_repeatable(data: Data | None, what: str) -> None:
    """Refuse a generator or built-in iterator now, rather than after the first epoch's work."""
    if isinstance(data, Iterator) and not inspect.isfunction(type(data).__iter__):
        raise ValueError(
            f"{what} is a {type(data).__name__}, which can be read only once and would be dry by the second "
            "epoch; pass a list of batches, or an object whose __iter__ starts again"
        )
