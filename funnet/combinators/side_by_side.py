"""Combinators whose parts run side by side, and give a tuple of outputs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax

from funnet.core import Cache, Layer, LayerError, Mode, Tree, Weights, builtin, describe, formula
from funnet.core.combinator import Parts
from funnet.utils.gradients import add_gradients


@builtin
@formula("y[i] = parts[i](x[i])", "dx[i] = parts[i].backward(dy[i])")
def parallel(*layers: Layer, **named: Layer) -> Layer:
    """Take a tuple of inputs, give each to its own layer, and return a tuple of the outputs.

    Inputs and layers are paired in the order written. As in `connect`, the weights are a tuple, or a dict if
    you name the layers. The inputs never meet, so the gradient of each is its own layer's `dx`.
    """
    parts = Parts(parallel, layers, named)
    return _side_by_side("parallel", parts, share=lambda x: _one_each(x, parts, "the input"), gather=tuple)


@builtin
@formula("y = [part(x) for part in parts]", "dx = sum(part.backward(dy[i]) for i, part in enumerate(parts))")
def branch(*layers: Layer, **named: Layer) -> Layer:
    """Give the same input to every layer, and return a tuple of their outputs.

    As in `connect`, the weights are a tuple, or a dict if you name the layers. The input reaches the loss
    through every branch, so its gradient is the sum of their `dx`.
    """
    parts = Parts(branch, layers, named)
    return _side_by_side(
        "branch", parts, share=lambda x: [x] * len(parts), gather=partial(reduce, add_gradients)
    )


def _side_by_side(
    name: str, parts: Parts, share: Callable[[Tree], Sequence[Tree]], gather: Callable[[Sequence[Tree]], Tree]
) -> Layer:
    """`share` makes the parts' inputs of the combinator's, and `gather` makes its `dx` of theirs."""
    if not parts:
        raise ValueError(f"{name} needs at least one layer")

    def init(key: jax.Array, x: Tree) -> Weights:
        each = zip(parts, jax.random.split(key, len(parts)), share(x), strict=True)
        return {at: parts[at].init(part_key, part_x) for at, part_key, part_x in each}

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        ys, cache = {}, {}
        for at, part_x, part_mode in zip(parts, share(x), mode.split(len(parts)), strict=True):
            ys[at], cache[at] = parts[at].forward(weights[at], part_x, part_mode)
        return tuple(ys.values()), cache

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        dxs, grads = {}, {}
        for at, part_dy in zip(parts, _one_each(dy, parts, "dy"), strict=True):
            dxs[at], grads[at] = parts[at].backward(weights[at], cache[at], part_dy)
        return gather(list(dxs.values())), grads

    return parts.combine(init, forward, backward)


def _one_each(tree: Tree, parts: Parts, what: str) -> Sequence[Tree]:
    if not (isinstance(tree, tuple | list) and len(tree) == len(parts)):
        raise LayerError(
            f"{what} must be a tuple of {len(parts)}, one entry for each part, not {describe(tree)}"
        )
    return tree
