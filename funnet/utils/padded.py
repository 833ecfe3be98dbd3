"""Sequences of unequal length in one batch. A mask is true on real steps, and `None` means no padding.

Padding is removed by selection and never by a product, so NaN in it is harmless.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from funnet.utils.arguments import whole_number
from funnet.utils.errors import LayerError, Verbatim, describe, shapes
from funnet.utils.foreign import as_arrays
from funnet.utils.jit import known
from funnet.utils.origins import Masked, noted, origin_of
from funnet.utils.trees import Tree, serializable

Mask: TypeAlias = jax.Array | None


def masked(values: Any, mask: Mask, fill: Any = 0) -> Any:
    """`values`, with `fill` wherever `mask`, which covers their first axes, is false."""
    if mask is None or values is None:
        return values
    result = jnp.where(expand(mask, values.ndim), values, jnp.asarray(fill, jnp.result_type(values)))
    return (
        noted(result, Masked(values, mask))
        if origin_of(values) and type(fill) is int and not fill
        else result
    )


def where_real(mask: Mask, real: Tree, other: Tree) -> Tree:
    """The arrays of `real` where `mask` is true, and those of `other` elsewhere."""
    if mask is None:
        return real
    return jax.tree.map(lambda a, b: jnp.where(expand(mask, a.ndim), a, b), real, other)


def expand(mask: Any, rank: int) -> Any:
    """`mask`, with axes of size 1 after its own."""
    return mask.reshape(mask.shape + (1,) * (rank - mask.ndim))


def count_real(shape: tuple[int, ...], axes: Sequence[int], mask: Mask) -> jax.Array:
    """How many real values an array of this shape has along `axes`, which are kept with size 1."""
    real = jnp.ones((1,) * len(shape), bool) if mask is None else expand(mask, len(shape))
    return jnp.sum(real, axes, keepdims=True) * math.prod(shape[at] for at in axes if real.shape[at] == 1)


def real_mean(values: jax.Array, axes: Sequence[int], mask: Mask) -> jax.Array:
    """The mean of the real values along `axes`, which are kept with size 1. The mean of none is zero."""
    total = jnp.sum(masked(values, mask), axes, keepdims=True)
    return total / jnp.maximum(count_real(values.shape, axes, mask), 1)


def common_mask(masks: Sequence[Mask]) -> Mask:
    """The steps that are real in all of several inputs."""
    given = [mask for mask in masks if mask is not None]
    if len({mask.shape for mask in given}) > 1:
        raise LayerError(f"the masks must have one shape, but are {describe(given)}")
    return reduce(operator.and_, given) if given else None


def step_numbers(mask: jax.Array) -> jax.Array:
    """The number, from 0, that each real step has in its sequence alone."""
    return jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1


def at_the_front(mask: jax.Array) -> jax.Array:
    """The mask of sequences as long as these, with all their padding at the end."""
    return jnp.arange(mask.shape[1])[None] < mask.sum(axis=1, keepdims=True)


def moved(values: Any, source: Mask, target: Mask, fill: Any = 0) -> Any:
    """`values`, with each sequence's n-th step under `source` moved to its n-th under `target`.

    A step without a partner is `fill`. Moving back is the gradient.
    """
    if values is None or source is None or target is None or source is target or source.ndim == 1:
        return values
    numbers = step_numbers(target)
    has_partner = target & (numbers < source.sum(axis=1, keepdims=True))
    return masked(_take_steps(values, _times(source, jnp.maximum(numbers, 0))), has_partner, fill)


def reversed_steps(values: jax.Array, mask: Mask) -> jax.Array:
    """Each sequence with its real steps in reverse order. The padding stays where it is."""
    if mask is None:
        return jnp.flip(values, axis=1)
    from_the_end = mask.sum(axis=1, keepdims=True) - 1 - step_numbers(mask)
    mirrored = _times(mask, jnp.where(mask, from_the_end, 0))
    return _take_steps(values, jnp.where(mask, mirrored, jnp.arange(mask.shape[1])[None]))


def _times(mask: jax.Array, numbers: jax.Array) -> jax.Array:
    """Where each sequence's real steps with these numbers are."""
    return _take_steps(jnp.argsort(~mask, axis=1, stable=True), numbers)


def _take_steps(values: jax.Array, times: jax.Array) -> jax.Array:
    """`values[n, times[n, t]]`."""
    return jnp.take_along_axis(values, expand(times, values.ndim), axis=1, mode="promise_in_bounds")


@serializable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """A batch of sequences of unequal length, padded to one length, with a mask that marks the real steps.

    The gradient of a `Padded` input is `Padded(dvalues, None)`, because a mask has no gradient.

    Attributes:
        values: The sequences, of shape `(batch, time, ...)`. What they hold on padded steps is never used.
        mask: Booleans of shape `(batch, time)`, which are true on real steps and false on padding.
    """

    values: Any
    mask: Any

    def __post_init__(self) -> None:
        """Take a masked array that hides only padding. Any other is refused where it is used."""
        values = self.values
        if isinstance(values, np.ma.MaskedArray) and np.shape(self.mask) == values.shape[:2]:
            real = known(as_arrays(self.mask))
            if real is not None and not np.ma.is_masked(values[real.astype(bool)]):
                object.__setattr__(self, "values", values.filled(0))

    @staticmethod
    def stack(sequences: Iterable[Any], length: int | None = None) -> "Padded":
        """Make one batch from sequences of any lengths, by padding the end of each with zeros.

        Args:
            sequences: Arrays or lists, each with time on its first axis.
            length: The length to pad to. By default, it is that of the longest sequence.

        Examples:
            >>> Padded.stack([[7, 8, 9], [5]]).values
            array([[7, 8, 9],
                   [5, 0, 0]])
        """
        arrays = [np.asarray(as_arrays(sequence)) for sequence in sequences]
        for at, array in enumerate(arrays):
            if not array.ndim or array.dtype.kind in "OSU":
                raise TypeError(f"sequence {at} must be numbers with time on the first axis, not {array!r}")
        filled = {at: array for at, array in enumerate(arrays) if len(array)}  # `[]` has no dtype of its own.
        if not filled:
            raise ValueError("there is no step to stack: give at least one sequence that is not empty")
        first, longest = min(filled), max(filled, key=lambda at: len(filled[at]))
        length = len(filled[longest]) if length is None else whole_number(length, "the length")
        if len(filled[longest]) > length:
            raise ValueError(f"sequence {longest} has {len(filled[longest])} steps, more than {length=}")
        step = filled[first].shape[1:]
        values = np.zeros((len(arrays), length, *step), np.result_type(*{a.dtype for a in filled.values()}))
        for at, array in filled.items():
            if array.shape[1:] != step:
                raise ValueError(
                    f"a step of sequence {at} has shape {array.shape[1:]}, but one of {first} has {step}"
                )
            values[at, : len(array)] = array
        return Padded(values, np.arange(length) < np.array([[len(array)] for array in arrays]))


def is_padded(node: object) -> TypeGuard[Padded]:
    """Whether `node` is a `Padded`, for use as `is_leaf`."""
    return isinstance(node, Padded)


def values_of(x: Any, needs_time: bool = False) -> Any:
    """The array in `x`, untouched. A mask that does not fit it is refused."""
    if not isinstance(x, Padded):
        return x
    if not hasattr(x.values, "shape"):
        raise LayerError(
            f"the input must be one array, but is a {type(x.values).__name__}: {describe(x.values)}"
        )
    shape, given = x.values.shape, getattr(x.mask, "shape", ())
    fits = given == shape[:2] or (given == shape[:1] and not needs_time)  # A cell gets one step's rows.
    if not (given and fits and x.mask.dtype == bool):
        raise LayerError(
            f"the mask must be booleans of shape (batch, time) = {shape[:2]}, but is {describe(x.mask)}; "
            "make it as ids != 0 or np.arange(time) < lengths[:, None], or use Padded.stack"
        )
    return x.values


def mask_of(x: Any) -> jax.Array | None:
    """The mask of `x`, or `None` if it is not padded."""
    return jnp.asarray(x.mask) if isinstance(x, Padded) else None


def with_padding(values: Any, mask: Any) -> Any:
    """`values` with this mask, or as they are if it is `None`."""
    return values if mask is None else Padded(values, mask)


def has_padded(tree: Tree) -> bool:
    """Whether there is a `Padded` anywhere in `tree`."""
    return any(map(is_padded, jax.tree.leaves(tree, is_leaf=is_padded)))


def without_masks(tree: Tree) -> Tree:
    """`tree`, with its values in place of each `Padded`."""
    return jax.tree.map(values_of, tree, is_leaf=is_padded) if has_padded(tree) else tree


class Layout(NamedTuple):
    """Where one array's real steps are `outside` the formula, and `inside` it if that differs."""

    outside: Mask = None
    inside: Mask = None

    def inward(self, given: Tree, fill: Any = 0) -> Tree:
        """The plain array of an input, or of an output's gradient."""
        values = given.values if is_padded(given) else given
        if self.inside is None:
            return masked(values, self.outside, fill)
        return moved(values, self.outside, self.inside, fill)

    def outward(self, values: Tree, is_gradient: bool = False) -> Tree:
        """An output, or an input's gradient, as the caller gets it."""
        if self.outside is None:
            return values
        mask = self.outside
        placed = masked(values, mask) if self.inside is None else moved(values, self.inside, mask)
        return Padded(placed, None if is_gradient else mask)


def paired(masks: Sequence[Mask]) -> tuple[list[Layout], Mask]:
    """How several inputs move so that their steps are paired in order, and which are then real in all.

    They are laid out as the first is, wherever their own padding was.
    """
    first = next(mask for mask in masks if mask is not None)
    inputs, aligned = [], []
    for mask in masks:
        stays = mask is None or mask is first or mask.shape != first.shape or mask.ndim == 1
        inputs.append(Layout(mask) if stays else Layout(mask, first))
        aligned.append(mask if stays else moved(mask, mask, first))
    return inputs, common_mask(aligned)


def brief_shapes(tree: Any) -> str:
    """`shapes` for a table's cell: a `Padded` is shown by its values alone."""

    def brief(node: Any) -> Any:
        return Verbatim(f"padded {shapes(node.values)}") if is_padded(node) else node

    return shapes(jax.tree.map(brief, tree, is_leaf=is_padded))
