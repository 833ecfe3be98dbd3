"""Per-example gradients of one weight, which are its gradient with the sum over the examples left undone.

A kernel's gradient is `Σ inputᵀ × doutput`, over examples and positions. `Outer` holds those two factors, and
`Convolved` what they are made from. A small weight, such as a bias, has `Each` example's gradient in full.
All results are float32 or wider, and a kernel's are matrices of `(inputs, outputs)`.
"""

import dataclasses
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp

from funnet.core import Backward, Cache, Layer, LayerError, Tree, Weights, describe
from funnet.core.channels import message, sent
from funnet.core.layer import set_fields, tap_around
from funnet.core.state import without_state
from funnet.core.stepwise import OnRealSteps
from funnet.ops.convolution import Convolution
from funnet.ops.dense import weight_gradients
from funnet.ops.im2col import all_patches
from funnet.ops.native import as_images, kernel, runs_on_kernels, using_kernels, using_xla
from funnet.ops.rows import add_to_rows
from funnet.utils.gradients import is_float, wide, zero_gradient
from funnet.utils.trees import by_path, join, keys_of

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


@kernel("convolution_example_gradients", as_images, lambda *arrays, op: op.groups == 1)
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


def showing(layer: Layer) -> Layer | None:
    """`layer`, sending its products, or `None` if it has none. It has the same forward and the same cache."""
    if (inside := tap_around(layer)) is not None:
        shown = showing(inside.layer)
        return shown and inside.again(shown)
    if layer.products is None:
        return None
    shown = dataclasses.replace(layer, backward=_Sending(layer.products))
    return set_fields(shown, made_by=layer.made_by)  # It can still be fused with its neighbours.


def is_showing(layer: Layer) -> bool:
    """Whether `showing` made this layer."""
    return isinstance(layer.backward, _Sending)


@dataclass(frozen=True)
class _Sending:
    """A backward that adds up the products, and sends them too."""

    products: Backward

    def __call__(self, weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        dx, given = self.products(weights, cache, dy)
        found = _by_weight(weights, given)
        grads = [
            found[path].total().reshape(weight.shape).astype(weight.dtype) if path in found else weight
            for path, weight in by_path(zero_gradient(weights)).items()
        ]
        messages = [message("product", path, product) for path, product in found.items()]
        return dx, sent(jax.tree.unflatten(jax.tree.structure(weights), grads), messages)


def _by_weight(weights: Weights, given: Tree) -> dict[str, Product]:
    """The products by path. State needs none, and one for an optional weight that is absent is dropped."""
    if isinstance(given, OnRealSteps):
        masks = {False: given.output, True: given.last_input}
        return {
            path: each if (mask := masks[getattr(each, "along_memory", False)]) is None else each.only(mask)
            for path, each in _by_weight(weights, given.products).items()
        }
    shapes = {path: jnp.shape(weight) for path, weight in by_path(weights).items()}

    def is_entry(key_path: jax.tree_util.KeyPath[Any], node: Any) -> bool:
        return is_product(node) or join(*keys_of(key_path)) in shapes

    leaves = jax.tree.leaves_with_path(given, is_leaf=is_entry, is_leaf_takes_path=True)
    found = {join(*keys_of(key_path)): node for key_path, node in leaves}
    for path in by_path(without_state(weights)):
        if path not in found:
            raise LayerError(f"products must have an entry for every weight, but {path} is missing")
    return {path: _product(path, found[path], shapes[path]) for path in by_path(without_state(weights))}


def _product(path: str, given: Any, shape: tuple[int, ...]) -> Product:
    """A user's layer gives the pair `(input, doutput)`, or an array with each example's gradient."""
    if isinstance(given, Product):
        return given
    if getattr(given, "shape", ())[1:] == shape and getattr(given, "ndim", 0):
        return Each(given)
    if isinstance(given, tuple | list) and len(given) == 2 and len(shape) == 2:
        x, dy = map(jnp.asarray, given)
        places = dy.shape[:-1]
        if places and dy.shape[-1] == shape[1]:
            if is_float(x) and x.shape == (*places, shape[0]):
                return Outer.of(x, dy)
            if not is_float(x) and x.shape == places:
                return Outer.of(x, dy, rows=shape[0])
    raise LayerError(
        f"the products for {path}, of shape {shape}, must be the pair (input, doutput), each with the batch "
        f"first and its features last, or an array with each example's gradient, but are {describe(given)}"
    )
