"""A layer whose backward sends the terms of each weight's gradient, as its `products` gives them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Backward, Cache, Layer, LayerError, Tree, Weights, describe
from funnet.core.builtin import marked, unedited
from funnet.core.channels import message, sent
from funnet.core.gradients import is_float, zero_gradient
from funnet.core.layer import tap_around
from funnet.core.paths import by_path, join, keys_of
from funnet.core.state import without_state
from funnet.ops.per_example import Each, Outer, Product, is_product


def showing(layer: Layer) -> Layer | None:
    """`layer`, sending its products, or `None` if it has none. It has the same forward and the same cache."""
    if (inside := tap_around(layer)) is not None:
        shown = showing(inside.layer)
        return shown and inside.again(shown)
    if layer.products is None:
        return None
    shown = layer.replace(backward=_Sending(layer.products), products=layer.products)
    kind = unedited(layer)  # It still counts as the built-in, so that it can be fused with its neighbours.
    return marked(shown, kind, layer.settings) if kind else shown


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
