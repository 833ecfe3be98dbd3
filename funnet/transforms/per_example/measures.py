"""What is measured of the examples' gradients of one weight, from the products of all its uses.

An example's gradient of a kernel is `g = Σₚ leftₚᵀ × rightₚ`, over its positions p. Its squared length is

    |g|² = Σₚ Σ_q (leftₚ · left_q) × (rightₚ · right_q)

which needs no `g`. That is the cheaper way if there are few positions, and forming `g` is if there are many.
A weight's further uses are further positions, so the terms between two uses count too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Tree
from funnet.core.channels import Message
from funnet.ops.products import Each, Outer, Product, product_of
from funnet.ops.rows import add_to_rows
from funnet.utils.gradients import wide
from funnet.utils.jit import map_in_turn, scan
from funnet.utils.padded import masked


class Factors(NamedTuple):
    """The two matrices with which the K-FAC optimiser approximates the curvature for one kernel.

    Their Kronecker product approximates the mean of `g gᵀ`, where `g` is one example's flattened gradient.
    Below, `input` is the layer's input, and `doutput` is the gradient of an example's loss with respect to
    the layer's output. A position is a place where the kernel is applied, such as a pixel or a step.

    With the true labels, that mean is the empirical Fisher matrix. A grouped convolution's factors have a
    first axis for the groups, and those in a `repeat` one for the blocks. A bias, a norm's scale and a tied
    table have none.

    Attributes:
        inputs: The mean of `inputᵀ × input` over all the positions that are not padding. For an embedding
            table, this matrix is diagonal, and only its diagonal is given.
        outputs: `doutputᵀ × doutput`, summed over each example's positions and averaged over the examples.
    """

    inputs: jax.Array
    outputs: jax.Array


@dataclass(frozen=True)
class Uses:
    """The messages with one weight's products, which give each example's share of the mean gradient."""

    shape: tuple[int, ...]
    messages: Sequence[Message]

    def squared_norms(self) -> tuple[jax.Array, jax.Array | None]:
        """The squared length of each example's share, and the sum of its positions' if they could cancel."""
        return jax.tree.map(_over_blocks, self._for_each_block(_squared_norms))

    def squared_norms_by_forming(self) -> jax.Array:
        """The same lengths, from one example's gradient at a time."""
        return _over_blocks(
            self._for_each_block(partial(map_in_turn, lambda one: _squares_of_one(one).sum()))
        )

    def summed_squares(self) -> jax.Array:
        """The sum over the examples of their shares, squared."""
        return self._for_each_block(_summed_squares).reshape(self.shape)

    def total(self, scales: jax.Array) -> jax.Array:
        """The sum of the examples' shares, each times its scale."""
        return self._for_each_block(partial(_total, scales=scales)).reshape(self.shape)

    @property
    def has_factors(self) -> bool:
        """False for a weight that is no kernel, and for a table that is also used as one."""
        products = [each.value for each in self.messages]
        if any(isinstance(product, Each) for product in products):
            return False
        is_lookup = {jnp.issubdtype(jax.tree.leaves(product)[0].dtype, jnp.integer) for product in products}
        return len(is_lookup) == 1

    def factors(self) -> Factors:
        """K-FAC's matrices."""
        return self._for_each_block(_factors)

    def positions(self) -> jax.Array:
        """How many of the batch's positions are not padding. All the blocks of a stack have the same."""
        return self._for_each_block(lambda products: _positions(_outers(products))).ravel()[0]

    def _for_each_block(self, measure: Callable[[list[Product]], Tree]) -> Tree:
        """`measure` of the uses. If the weight is a stack, each block in it is measured on its own."""
        arranged = [_blocks_first(each) for each in self.messages]
        stack_axes = self.messages[0].seal.ndim - len(self.messages[0].shared)

        def of_one_block(products: list[Product]) -> Tree:
            each = zip(products, self.messages, strict=True)
            return measure([_as_positions(product, len(message.shared)) for product, message in each])

        function: Any = of_one_block
        for _ in range(stack_axes):
            function = jax.vmap(function)
        return function(arranged)


def _over_blocks(values: jax.Array) -> jax.Array:
    return values.reshape(-1, values.shape[-1]).sum(axis=0)


def _blocks_first(message: Message) -> Product:
    """The product, with the axes of the weight's stacks before those of calls that share a block."""
    rank = message.seal.ndim
    shared = sorted(rank + axis for axis in message.shared)
    last = list(range(rank - len(shared), rank))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, shared, last), message.value)


def _as_positions(product: Product, call_axes: int) -> Product:
    """One product, for the calls on the first axes of `product`."""
    if not call_axes:
        return product
    calls = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, call_axes), product)
    if isinstance(calls, Each):
        return Each(calls.each().sum(axis=0))
    outers = jax.vmap(lambda call: call.outer())(calls)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 1, 3), outers)


def _is_formed(products: list[Product]) -> bool:
    """Whether an example's gradient is smaller than its factors. Forming it is then the cheaper way."""
    if any(isinstance(product, Each) for product in products):
        return True
    outers = jax.eval_shape(_outers, products)
    factors = sum(math.prod(outer.left.shape[1:]) + math.prod(outer.right.shape[1:]) for outer in outers)
    return outers[0].inputs * math.prod(outers[0].right.shape[2:]) <= factors


def _outers(products: list[Any]) -> list[Outer]:
    return [product.outer() for product in products]


def _each(products: Sequence[Product]) -> jax.Array:
    """The examples' gradients, as `(batch, size)`."""
    first, *others = (jax.lax.collapse(product.each()[..., None], 1) for product in products)
    return sum(others, first)


def _squares_of_one(example: Sequence[Product]) -> jax.Array:
    """One example's gradient, squared. Its products have no axis for the batch."""
    return _each(jax.tree.map(lambda leaf: leaf[None], example))[0] ** 2


def _squared_norms(products: list[Product]) -> tuple[jax.Array, jax.Array | None]:
    if _is_formed(products):
        each = _each(products)
        return jnp.einsum("nw,nw->n", each, each, precision="highest"), None
    outers = _outers(products)
    squared = sum(
        (1 if at == other_at else 2) * _inner_products(outer, other)
        for at, outer in enumerate(outers)
        for other_at, other in enumerate(outers[: at + 1])
    )
    is_one_position = len(outers) == 1 and outers[0].real.shape[1] == 1
    return jnp.asarray(squared), None if is_one_position else jnp.asarray(sum(map(_positions_apart, outers)))


def _positions_apart(outer: Outer) -> jax.Array:
    """For each example, the sum of the squared lengths of its positions' gradients."""

    def squared(rows: jax.Array) -> jax.Array:
        return product_of("...i,...i->...", rows, rows)

    return _summed((1 if outer.is_lookup else squared(outer.left)) * squared(outer.right))


def _summed(terms: jax.Array) -> jax.Array:
    return terms.sum(axis=range(1, terms.ndim))


def _inner_products(first: Outer, second: Outer) -> jax.Array:
    """For each example, the inner product of its gradients by two uses."""
    if second.is_lookup and not first.is_lookup:
        return _inner_products(second, first)
    if second.is_lookup:
        lefts = first.left[:, :, None] == second.left[:, None, :]
    elif first.is_lookup:  # A one-hot row picks one entry of each of the other's rows.
        lefts = jnp.take_along_axis(second.left, first.left[:, None, :].astype(int), axis=2, mode="clip").mT
    else:
        lefts = _between_positions(first.left, second.left)
    return _summed(lefts * _between_positions(first.right, second.right))


def _between_positions(first: jax.Array, second: jax.Array) -> jax.Array:
    """The inner products. A huge one is NaN, since the other factor's could matter even if it underflows."""
    with jax.default_matmul_precision("highest"):
        inner = product_of("np...i,nq...i->n...pq", first, second)
    return jnp.where(abs(inner) < 1e14, inner, jnp.nan)


def _total(products: list[Product], scales: jax.Array) -> jax.Array:
    if _is_formed(products):
        return jnp.einsum("n,nw->w", scales, _each(products), precision="highest")
    first, *others = (product.total(scales) for product in products)
    return sum(others, first)


def _summed_squares(products: list[Product]) -> jax.Array:
    if _is_formed(products):
        return (_each(products) ** 2).sum(axis=0)
    [first, *others] = outers = _outers(products)
    left, right = first.left, first.right.astype(wide(first.right.dtype))
    if first.is_lookup and not others:  # A row's gradient is the sum over the positions that have its id.
        rows = jnp.matmul((left[:, :, None] == left[:, None, :]).astype(right.dtype), right)
        return add_to_rows((first.inputs, right.shape[-1]), left, right * rows)
    if left.shape[1] == 1 and not others:
        return Outer(left.astype(right.dtype) ** 2, right**2, first.real, first.inputs).total()

    def add(total: jax.Array, example: list[Outer]) -> tuple[jax.Array, None]:
        return total + _squares_of_one(example), None

    return scan(add, jnp.zeros(first.inputs * math.prod(right.shape[2:]), right.dtype), outers)[0]


def _positions(outers: list[Outer]) -> jax.Array:
    return jnp.asarray(sum(outer.real.sum() for outer in outers))


def _factors(products: list[Product]) -> Factors:
    outers = _outers(products)
    batch, positions = len(outers[0].real), _positions(outers)

    def squared(rows: jax.Array) -> jax.Array:
        rows = jax.lax.collapse(rows, 0, 2)
        return product_of("p...i,p...j->...ij", rows, rows)

    def of_inputs(outer: Outer) -> jax.Array:
        if outer.is_lookup:
            counts = outer.real[..., None].astype(outer.right.dtype)
            return add_to_rows((outer.inputs, 1), outer.left, counts)[:, 0]
        return squared(masked(outer.left, outer.real))

    inputs = sum(map(of_inputs, outers)) / jnp.maximum(positions, 1)
    outputs = sum(squared(outer.right) for outer in outers) * batch  # Each row is a share of the mean's.
    return Factors(jnp.asarray(inputs), jnp.asarray(outputs))
