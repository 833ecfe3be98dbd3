"""The forms that a layer's input may take. Each is a function that refuses any other, with the remedy.

Axes go by name, and `"..."` stands for any number of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import LayerError, Tree, describe
from funnet.utils.gradients import is_float
from funnet.utils.jit import known
from funnet.utils.padded import is_padded, values_of
from funnet.utils.trees import shapes_by_path

Takes: TypeAlias = Callable[[Tree], None]
NO_PADDED = (
    "this layer cannot take Padded sequences; put last_step(), global_avg_pool() or "
    "global_max_pool() before it, or give it .values if the padding may count as data"
)


def arrays(*axes: str, padded: bool = True) -> Takes:
    """One array with these axes, which may be `Padded` unless `padded` is false."""

    def takes(x: Tree) -> None:
        _require_axes(x.values if padded and is_padded(x) else x, axes)
        if is_padded(x):
            _require_mask(x, axes)

    return takes


def floats(*axes: str, padded: bool = True) -> Takes:
    """As `arrays`, for floats alone."""

    def takes(x: Tree) -> None:
        arrays(*axes, padded=padded)(x)
        if not jnp.issubdtype((values := values_of(x)).dtype, jnp.floating):
            raise LayerError(
                f"the input must be floats, but is {describe(values)}; convert it with astype('float32')"
            )

    return takes


def whole_examples(x: Tree) -> None:
    """A batch of examples whose axes may be mixed. Only a single step, as a cell gets, may be `Padded`."""
    arrays("batch", "...", padded=is_padded(x) and jnp.ndim(x.mask) == 1)(x)


def ids(vocabulary: int) -> Takes:
    """Integers that pick rows of a table. Those on padding may be out of range."""

    def takes(x: Tree) -> None:
        arrays("batch", "...")(x)
        if not jnp.issubdtype((values := values_of(x)).dtype, jnp.integer):
            raise LayerError(f"the input must be integer ids, but is {describe(values)}; use astype('int32')")
        mask = x.mask if is_padded(x) else None
        require_range(real_values(values, mask), vocabulary, "id", "rows in the table")

    return takes


def tuple_of(each: Takes) -> Takes:
    """A tuple of one or more inputs."""

    def takes(x: Tree) -> None:
        if not (isinstance(x, tuple | list) and x):
            raise LayerError(
                f"the input must be a tuple of arrays, as from branch or parallel, not {describe(x)}"
            )
        for item in x:
            each(item)

    return takes


def sequence_and_state(sequence: Takes, carry: bool) -> Takes:
    """A sequence or, with `carry`, the pair of a sequence and the state to start from."""

    def takes(x: Tree) -> None:
        if carry and not is_pair(x):
            raise LayerError(
                f"with carry=True the input is the pair (x, state), not {describe(x)}; "
                "a state of None is zeros"
            )
        if is_pair(x) and not carry:
            raise LayerError(
                "the input must be one sequence, but is a pair; to give (x, state), use carry=True"
            )
        sequence(x[0] if carry else x)

    return takes


def starting_state(given: Tree, zeros: Tree) -> Tree:
    """`given` in the structure and dtypes of `zeros`, which stand in for `None`."""
    if given is None:
        return zeros
    if shapes_by_path(given) != shapes_by_path(zeros) or not all(map(is_float, jax.tree.leaves(given))):
        raise LayerError(f"the state must be like {describe(zeros)}, or None, but is {describe(given)}")
    leaves, structure = jax.tree.flatten(zeros)
    pairs = zip(jax.tree.leaves(given), leaves, strict=True)
    return jax.tree.unflatten(structure, [jnp.asarray(leaf, like.dtype) for leaf, like in pairs])


def is_array(x: Any) -> bool:
    """Whether `x` is an array, or the description of one."""
    return hasattr(x, "shape") and hasattr(x, "dtype")


def is_pair(x: Tree) -> bool:
    """Whether `x` is a tuple or list of two."""
    return isinstance(x, tuple | list) and len(x) == 2


def real_values(array: Any, mask: Any) -> Any:
    """The values on the real steps of `array`, or `None` where there are no values yet, as under `jit`."""
    if any(isinstance(given, jax.ShapeDtypeStruct) for given in (array, mask)):
        return None
    if (values := known(array)) is None or mask is None:
        return values
    return None if (real := known(mask)) is None else values[real]


def require_range(values: Any, classes: int, what: str = "label", among: str = "classes") -> None:
    """Refuse a label outside `range(classes)` among these NumPy values, unless they are `None`."""
    if values is not None and values.size and (int(values.min()) < 0 or int(values.max()) >= classes):
        wrong = values.min() if values.min() < 0 else values.max()
        raise LayerError(
            f"the {what} {int(wrong)} is out of range: "
            f"with {classes} {among}, {what}s run from 0 to {classes - 1}"
        )


def _require_axes(x: Any, axes: Sequence[str]) -> None:
    if is_padded(x):
        raise LayerError(NO_PADDED)
    if not is_array(x):
        raise LayerError(f"the input must be one array, but is a {type(x).__name__}: {describe(x)}")
    least = sum(axis != "..." for axis in axes)
    if len(x.shape) < least or (len(x.shape) > least and "..." not in axes):
        remedy = "reshape it, and keep an axis of size 1 for a single example or channel"
        if "time" in axes and len(x.shape) == 2 and jnp.issubdtype(x.dtype, jnp.integer):
            remedy = f"if these are ids, put an embedding first; otherwise {remedy}"
        raise LayerError(
            f"the input must have the axes ({', '.join(axes)}), but has shape {x.shape}; {remedy}"
        )


def _require_mask(x: Tree, axes: Sequence[str]) -> None:
    shape = values_of(x, needs_time="time" in axes).shape
    if axes[-1] in ("features", "channels") and len(shape) == x.mask.ndim:
        raise LayerError(
            f"the padded values need an axis of {axes[-1]} after those of the mask, but have shape {shape}"
        )
