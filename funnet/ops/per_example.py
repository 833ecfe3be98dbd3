"""A weight's gradient with the sum over the examples left undone.

A kernel's gradient is `Σ inputᵀ × doutput`, over examples and positions. `Outer` holds those two factors, and
`Convolved` what they are made from. A small weight, such as a bias, has `Each` example's gradient in full.
All results are float32 or wider, and a kernel's are matrices of `(inputs, outputs)`.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core.gradients import wide
from funnet.cpu.kernel import as_images, kernel, runs_on_kernels, using_kernels, using_xla
from funnet.ops.convolution import Convolution, has_one_group
from funnet.ops.dense import weight_gradients
from funnet.ops.patches import all_patches
from funnet.ops.rows import add_to_rows

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Each:
    """The gradient from each example, on a first axis."""

    values: jax.Array

    @classmethod
    def summing(cls, rows: jax.Array) -> Self:
        """For a weight whose gradient is the sum of `rows (batch, ..., features)`."""
        return cls(jnp.sum(rows, axis=range(1, rows.ndim - 1), dtype=wide(rows.dtype)))

    def each(self) -> jax.Array:
        return self.values.astype(wide(self.values.dtype))

    def total(self, scales: jax.Array | None = None) -> jax.Array:
        """The sum of the examples' gradients, each times its scale."""
        return scaled(self.each(), scales).sum(axis=0)

    def only(self, mask: jax.Array) -> Self:
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outer:
    """The two factors of a kernel's gradient.

    Attributes:
        left: The input, as `(batch, positions, inputs)`. A table's is ids, which stand for one-hot rows.
        right: The output's gradient, as `(batch, positions, outputs)`. A kernel in groups has an axis for
            them before the last, in both factors.
        real: Which of `(batch, positions)` are not padding. On padding, `right` is zero.
        inputs: The number of the kernel's rows.
        is_native: Whether it was made on the kernels, which then also multiply it out.
        along_memory: Whether the positions are the steps of attention's memory, and not of its output.
    """

    left: jax.Array
    right: jax.Array
    real: jax.Array
    inputs: int = field(metadata=_STATIC)
    is_native: bool = field(default=False, metadata=_STATIC)
    along_memory: bool = field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, x: jax.Array, dy: jax.Array, rows: int | None = None) -> Self:
        """From `(batch, ..., features)` of each. For a table of that many `rows`, `x` is `(batch, ...)`."""
        places = dy.shape[0], math.prod(dy.shape[1:-1])
        left = x.reshape(places) if rows else x.reshape(*places, x.shape[-1])
        right = dy.reshape(*places, dy.shape[-1])
        return cls(left, right, jnp.ones(places, bool), rows or x.shape[-1], runs_on_kernels(x, dy))

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2

    def each(self) -> jax.Array:
        if self.is_lookup:
            shape = self.inputs, self.right.shape[-1]
            return jax.vmap(lambda ids, rows: add_to_rows(shape, ids, rows))(self.left, self.right)
        with _as_it_was_made(self):
            return _outer_products(self.left, self.right)

    def total(self, scales: jax.Array | None = None) -> jax.Array:
        """The sum of the examples' gradients, each times its scale."""
        right = scaled(self.right, scales)
        if self.is_lookup:
            return add_to_rows((self.inputs, right.shape[-1]), self.left, right)
        if right.ndim == 4:
            return product_of("npgi,npgo->igo", self.left, right).reshape(self.inputs, -1)
        with _as_it_was_made(self):
            return weight_gradients(self.left, right)[0]

    def outer(self) -> "Outer":
        return self

    def only(self, mask: jax.Array) -> Self:
        """With the examples, or the steps, where `mask` is false marked as padding."""
        return replace(self, real=_and(self.real, mask))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Convolved:
    """A convolution's `Outer`, whose left factor is the patches of `x`. They are made only if needed."""

    x: jax.Array
    dy: jax.Array
    winners: jax.Array | None
    real: jax.Array
    op: Convolution = field(metadata=_STATIC)
    is_native: bool = field(metadata=_STATIC)

    def each(self) -> jax.Array:
        with _as_it_was_made(self):
            each = _patch_products(self.x, self.dy, self.winners, op=self.op)
        return each.reshape(each.shape[0], each.shape[1] // self.dy.shape[-1], self.dy.shape[-1])

    def total(self, scales: jax.Array | None = None) -> jax.Array:
        """The sum of the examples' gradients, each times its scale."""
        with _as_it_was_made(self):
            total = self.op.weight_gradients(self.x, scaled(self.dy, scales), self.winners)["kernel"]
        return total.reshape(-1, total.shape[-1])

    def outer(self) -> Outer:
        return replace(_patches_and_dy(self.x, self.dy, self.winners, self.op), real=self.real)

    def only(self, mask: jax.Array) -> Self:
        """With the examples, or the steps, where `mask` is false marked as padding."""
        return replace(self, real=_and(self.real, mask))


Product: TypeAlias = Each | Outer | Convolved


def is_product(node: object) -> bool:
    """For use as `is_leaf`."""
    return isinstance(node, Product)


def convolution_products(
    op: Convolution, x: jax.Array, dy: jax.Array, winners: Any = None
) -> dict[str, Product]:
    """Those of a convolution's kernel and bias. If anything is fused with it, `dy` is that of the end."""
    real = jnp.ones((x.shape[0], math.prod(op.window.output)), bool)
    passed = dy if winners is None else jnp.where(winners >= 0, dy, 0)
    return {
        "kernel": Convolved(x, dy, winners, real, op, runs_on_kernels(x, dy)),
        "bias": Each.summing(passed),
    }


def _patches_and_dy(x: jax.Array, dy: jax.Array, winners: Any, op: Convolution) -> Outer:
    whole = Outer.of(all_patches(x, op.window), op.unpooled(dy, winners))
    if op.groups == 1:
        return whole
    places, inputs = whole.real.shape, whole.inputs // op.groups
    left = whole.left.reshape(*places, op.window.area, op.groups, -1).swapaxes(2, 3)
    right = whole.right.reshape(*places, op.groups, -1)
    return Outer(left.reshape(*places, op.groups, inputs), right, whole.real, inputs)


@kernel("dense_example_gradients", gains=lambda left, right: right.shape[-1] > 1)
def _outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    each = product_of("np...i,np...o->ni...o", left, right)
    return each.reshape(*each.shape[:2], math.prod(each.shape[2:]))


@kernel("convolution_example_gradients", as_images, has_one_group)
def _patch_products(x: jax.Array, dy: jax.Array, winners: Any, *, op: Convolution) -> jax.Array:
    return jax.lax.collapse(_patches_and_dy(x, dy, winners, op).each(), 1)


def _as_it_was_made(product: Outer | Convolved) -> AbstractContextManager[Any]:
    return using_kernels() if product.is_native else using_xla()


def scaled(values: jax.Array, scales: jax.Array | None) -> jax.Array:
    """Each example's `values` times its scale."""
    if scales is None:
        return values
    return (values * scales.reshape(-1, *(1,) * (values.ndim - 1))).astype(values.dtype)


def product_of(axes: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """`einsum`, summed in float32 or wider."""
    return jnp.einsum(axes, first, second, preferred_element_type=wide(first.dtype))


def _and(real: jax.Array, mask: jax.Array) -> jax.Array:
    """`mask` has a value for each example or each step, and a step may be several positions."""
    steps = mask[:, None] if mask.ndim == 1 else mask.reshape(mask.shape[0], math.prod(mask.shape[1:]))
    spread = jnp.repeat(steps, real.shape[-1] // max(steps.shape[1], 1), axis=1)
    return real & jnp.broadcast_to(spread, real.shape)
