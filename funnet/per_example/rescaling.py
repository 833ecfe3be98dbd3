"""One example's products, with a power of two taken out of its gradient so that the square stays in range.

In float32, the square of 1e20 is infinite and that of 1e-20 is zero. Divided by `2 ** exponent`, a gradient
has its largest term near 1. Such a division rounds nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core.messages import Message
from funnet.kernels.per_example import Each, Product
from funnet.kernels.precision import wide


def rescaled(messages: Sequence[Message], example: jax.Array) -> tuple[list[Message], jax.Array]:
    """The messages of this example alone, with its gradient divided by `2 ** exponent`, and that exponent."""
    split = [_split_calls(each, example) for each in messages]
    largest = jnp.nan_to_num(jnp.stack([own.max(initial=-jnp.inf) for _, own in split]).max())
    products = [_times(product, 2 ** (own - largest)) for product, own in split]
    return [replace(each, value=product) for each, product in zip(messages, products, strict=True)], largest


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
