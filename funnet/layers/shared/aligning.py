"""Padded sequences that meet are paired step by step, as they would be alone, wherever their padding is."""

from typing import Any

import jax.numpy as jnp

from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.padded import Padded, is_padded
from funnet.core.types import Cache, Tree, Weights
from funnet.layers.shared.masks import Mask, real_first, step_numbers, take_steps, values_of, zeroed


def realigned(values: Any, source: Mask, target: Mask) -> Any:
    """`values`, with each sequence's n-th step under `source` moved to its n-th under `target`.

    A step without a partner is zero. Moving back is the gradient.
    """
    if values is None or source is None or target is None or source is target or source.ndim == 1:
        return values
    numbers = step_numbers(target)
    moved = take_steps(values, take_steps(real_first(source), jnp.maximum(numbers, 0)))
    return zeroed(moved, target & (numbers < source.sum(axis=1, keepdims=True)))


def aligning(layer: Layer) -> Layer:
    """`layer`, which takes a tuple, with each `Padded` in it laid out as the first is."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        items = list(x) if isinstance(x, tuple | list) else []
        values = [values_of(item) for item in items]
        masks = {at: item.mask for at, item in enumerate(items) if is_padded(item)}
        first, moves = next(iter(masks.values()), None), {}
        for at, mask in masks.items():
            if first is not None and mask is not first and mask.shape == first.shape:
                moves[at] = jnp.asarray(mask), jnp.asarray(first)
                items[at] = Padded(*(realigned(array, *moves[at]) for array in (values[at], mask)))
        y, cache = layer.forward(weights, type(x)(items) if moves else x, mode)
        return y, (cache, moves)

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        (dx, grads), moves = layer.backward(weights, cache[0], dy), cache[1]
        back = {
            at: Padded(realigned(dx[at].values, target, source), None)
            for at, (source, target) in moves.items()
        }
        return type(dx)(back.get(at, d) for at, d in enumerate(dx)) if moves else dx, grads

    return Layer(layer.init, forward, backward, name=layer.name)
