"""Arithmetic on masks, which are true on real steps. A mask of `None` stands for no padding at all.

Padding is removed by selection and never by a product, so NaN in it is harmless.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import LayerError, Tree, describe

Mask: TypeAlias = jax.Array | None


def masked(values: Any, mask: Mask, fill: Any = 0) -> Any:
    """`values`, with `fill` wherever `mask`, which covers their first axes, is false."""
    if mask is None or values is None:
        return values
    return jnp.where(expand(mask, values.ndim), values, jnp.asarray(fill, jnp.result_type(values)))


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
