"""The examples' gradients of a whole network, from the products that its backward pass sent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Tree, Weights
from funnet.core.channels import Message, of_kind
from funnet.ops.products import Each, Product
from funnet.transforms.per_example.measures import Factors, Uses
from funnet.utils.gradients import add_gradients, as_gradient, wide
from funnet.utils.jit import cond, map_in_turn, scan
from funnet.utils.trees import by_path

_SHORTEST = 1e-10  # In a shorter gradient, the terms whose squares underflow could matter.


class ExampleGradients:
    """`grads` is the mean loss's gradient, so an example's own gradient is `batch` times its share of it.

    State and frozen weights have no products, and count as zeros.
    """

    def __init__(self, grads: Weights, messages: Sequence[Message], batch: int) -> None:
        self._grads, self._batch, self._products = grads, batch, of_kind("product", messages)
        sent: dict[str, list[Message]] = {}
        for each in self._products:
            sent.setdefault(each.path, []).append(each)
        weights = by_path(grads)
        self._uses = {path: Uses(weights[path].shape, own) for path, own in sent.items()}

    @cached_property
    def norms(self) -> jax.Array:
        """The length of each example's gradient."""
        quick = self.quick_norms
        is_sound = jnp.isfinite(quick) & (quick > _SHORTEST)

        def carefully(example: jax.Array) -> jax.Array:
            alone, exponent = self._alone(example)
            return (self._batch * alone.quick_norms[0] * 2**exponent).astype(quick.dtype)

        def norm(example: jax.Array) -> jax.Array:
            return cond(is_sound[example], lambda: quick[example], lambda: carefully(example))

        return self._if_sound(is_sound, quick, lambda: map_in_turn(norm, jnp.arange(self._batch)))

    @cached_property
    def quick_norms(self) -> jax.Array:
        """`norms`, if no square is out of range. If one is, they are not finite, or are below `_SHORTEST`."""
        zeros = jnp.zeros(self._batch, jnp.result_type("float32", *jax.tree.leaves(self._grads)))
        sure = doubtful = apart = zeros
        in_doubt: list[Uses] = []
        for uses in self._uses.values():
            squared, of_positions = uses.squared_norms()
            if of_positions is None:
                sure += squared
            else:
                doubtful += squared
                apart += of_positions
                in_doubt.append(uses)
        if in_doubt:
            # If an example's positions nearly cancel, as two close inputs of one layer do, the rounding of
            # their inner products swamps its norm. Then the gradients are formed after all.
            doubtful = cond(
                jnp.any(sure + doubtful < apart / 1000),
                lambda quick: sum((uses.squared_norms_by_forming() for uses in in_doubt), zeros),
                lambda quick: quick,
                doubtful,
            )
        return self._batch * jnp.sqrt(sure + doubtful)

    def clipped_mean(self, most_length: float) -> Weights:
        """The mean of the gradients, each first cut to this length."""
        limit = min(most_length, float(jnp.finfo(self.quick_norms.dtype).max))  # type: ignore[no-untyped-call]

        def add(total: Weights, example: jax.Array) -> tuple[Weights, None]:
            alone, exponent = self._alone(example)
            norm = self._batch * alone.quick_norms
            scale = jnp.where(norm == 0, 0, jnp.minimum(2**exponent, limit / norm))
            return add_gradients(total, alone._nested(lambda uses: uses.total(scale))), None

        def carefully() -> Weights:
            zeros = jax.tree.map(lambda grad: jnp.zeros(grad.shape, self.quick_norms.dtype), self._grads)
            return as_gradient(scan(add, zeros, jnp.arange(self._batch))[0], self._grads)

        quick = self.scaled_mean(limit / jnp.maximum(self.quick_norms, limit))
        return self._if_sound(jnp.isfinite(self.quick_norms) & (limit > _SHORTEST), quick, carefully)

    def scaled_mean(self, scales: jax.Array) -> Weights:
        """The mean of the gradients, each times its scale."""
        return jax.tree.map(
            lambda new, old: new.astype(old.dtype), self._nested(lambda uses: uses.total(scales)), self._grads
        )

    def squares(self) -> Weights:
        """The mean of the gradients squared, in float32 or wider."""
        return self._nested(lambda uses: self._batch * uses.summed_squares())

    def factors(self) -> dict[str, Factors]:
        """K-FAC's matrices, for the weights that have them."""
        return {path: uses.factors() for path, uses in self._uses.items() if uses.has_factors}

    def positions(self) -> dict[str, jax.Array]:
        """For each weight with factors, the mean number of an example's positions that are not padding."""
        return {path: uses.positions() / self._batch for path, uses in self._uses.items() if uses.has_factors}

    def _if_sound(self, is_sound: jax.Array, quick: Tree, carefully: Callable[[], Tree]) -> Tree:
        """`quick`, if it can be trusted for every example. The careful way takes them one at a time."""
        return (
            cond(is_sound.all(), lambda: quick, carefully) if self._products and self._batch != 0 else quick
        )

    def _alone(self, example: jax.Array) -> tuple["ExampleGradients", jax.Array]:
        """One example's share, divided by `2 ** exponent`, and that exponent.

        In float32, the square of 1e20 is infinite and that of 1e-20 is zero. After the division, which rounds
        nothing, the gradient has its largest term near 1.
        """
        split = [_split_calls(each, example) for each in self._products]
        largest = jnp.nan_to_num(jnp.stack([own.max(initial=-jnp.inf) for _, own in split]).max())
        products = [
            replace(each, value=_times(product, 2 ** (own - largest)))
            for each, (product, own) in zip(self._products, split, strict=True)
        ]
        return ExampleGradients(self._grads, products, 1), largest

    def _nested(self, measure: Callable[[Uses], jax.Array]) -> Weights:
        leaves = [
            measure(self._uses[path]) if path in self._uses else jnp.zeros(grad.shape, wide(grad.dtype))
            for path, grad in by_path(self._grads).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(self._grads), leaves)


def _split_calls(message: Message, example: jax.Array) -> tuple[Product, jax.Array]:
    def split(product: Product) -> tuple[Product, jax.Array]:
        return _split(jax.tree.map(lambda leaf: leaf[example][None], product))

    function: Any = split
    for _ in range(message.seal.ndim):
        function = jax.vmap(function)
    return function(message.value)


def _split(product: Product) -> tuple[Product, jax.Array]:
    """The product with rows whose largest entries are near 1, and the exponent that each position lost."""
    if isinstance(product, Each):
        rows, exponents = _split_rows(product.values.reshape(1, -1))
        return Each(rows), exponents
    outer = product.outer()
    left, of_left = (outer.left, 0) if outer.is_lookup else _split_rows(outer.left)
    right, of_right = _split_rows(outer.right)
    return replace(outer, left=left, right=right), of_left + of_right


def _split_rows(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A row of zeros has the exponent −∞. The largest floats have one whose inverse power would underflow."""
    rows = rows.astype(wide(rows.dtype))
    most = -jnp.finfo(rows.dtype).minexp  # type: ignore[no-untyped-call]
    exponents = jnp.minimum(jnp.floor(jnp.log2(abs(rows).max(axis=-1, keepdims=True, initial=0))), most)
    return rows * 2 ** -jnp.maximum(exponents, -most), exponents


def _times(product: Any, scales: jax.Array) -> Product:
    if isinstance(product, Each):
        return Each(product.values * scales)
    return replace(product, right=product.right * scales)
