"""Layers that merge a tuple of inputs into one. `Padded` ones give a result as long as the shortest."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree, is_float
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import Static
from funnet.core.types import Cache, Tree, Weights
from funnet.layers.shared.aligning import aligning
from funnet.layers.shared.checks import weightless
from funnet.layers.shared.masks import Mask, common_mask, padded, unpadded, unpadded_gradient


def add() -> Layer:
    """The sum of a tuple of arrays of one shape. Each term gets the whole of `dy`."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        terms, mask = _inputs(x, ("...",))
        if len({term.shape for term in terms}) > 1:
            raise LayerError(
                f"the terms must have one shape, since nothing is broadcast, but are {describe(x)}"
            )
        return padded(reduce(jnp.add, terms), mask), (mask, ShapeTree.of(x))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        mask, x = cache
        dy = unpadded_gradient(dy, mask, x.leaves[0].shape)
        return x.gradient([dy] * len(x.tree)), ()

    return aligning(weightless(forward, backward, "add"))


def concat() -> Layer:
    """A tuple of arrays, end to end along the last axis. Each gets its own stretch of `dy`."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        pieces, mask = _inputs(x, ("batch", "...", "features"))
        if len({piece.shape[:-1] for piece in pieces}) > 1:
            raise LayerError(f"the pieces must agree on every axis but the last, but are {describe(x)}")
        y = jnp.concatenate(pieces, axis=-1)
        return padded(y, mask), (mask, ShapeTree.of(x), Static(y.shape))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        mask, x, shape = cache
        ends = np.cumsum([leaf.shape[-1] for leaf in x.leaves if is_float(leaf)])
        return x.gradient(jnp.split(unpadded_gradient(dy, mask, shape.value), ends[:-1], axis=-1)), ()

    return aligning(weightless(forward, backward, "concat"))


def _inputs(x: Tree, axes: tuple[str, ...]) -> tuple[list[jax.Array], Mask]:
    if not (isinstance(x, tuple | list) and x):
        raise LayerError(
            f"the input must be a tuple of arrays, as from branch or parallel, not {describe(x)}"
        )
    values, masks = zip(*(unpadded(item, axes) for item in x), strict=True)
    return list(values), common_mask(masks)
