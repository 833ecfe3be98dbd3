"""Sequences of unequal length in one batch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import LayerError, describe
from funnet.core.arguments import whole_number
from funnet.core.errors import shapes
from funnet.core.exporting import serializable
from funnet.core.foreign import as_arrays
from funnet.core.tracers import known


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


def brief_shapes(tree: Any) -> str:
    """`shapes` for a table's cell: a `Padded` is shown by its values alone."""
    return re.sub(r"Padded\(values=(\w+\([\d, ]*\)), mask=bool\([\d, ]*\)\)", r"padded \1", shapes(tree))
