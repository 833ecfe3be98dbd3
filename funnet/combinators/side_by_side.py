"""Combinators whose parts run side by side, and give a tuple of outputs."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax

from funnet.core.calls import call, checked_backward, input_like, run_forward
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import ShapeTree, add_gradients
from funnet.core.layer import Layer
from funnet.core.locate import locating
from funnet.core.mode import Mode, require_key, require_mode
from funnet.core.parts import Parts
from funnet.core.types import Cache, Tree, Weights


def parallel(*layers: Layer, **named: Layer) -> Layer:
    """Give each layer its own entry of a tuple, in the order written. Weights nest as in `connect`.

    The entries never meet, so each layer's `dx` is that entry's gradient.
    """
    parts = Parts.of("parallel", layers, named)
    return _side_by_side(parallel, parts, lambda x: _one_each(x, parts, "the input"), tuple)


def branch(*layers: Layer, **named: Layer) -> Layer:
    """Give one input to every layer, and return their outputs in a tuple. Weights nest as in `connect`.

    The input reaches the loss by every branch, so its gradient is the sum of their `dx`.
    """
    parts = Parts.of("branch", layers, named)
    return _side_by_side(
        branch, parts, lambda x: [x] * len(parts.layers), lambda dxs: reduce(add_gradients, dxs)
    )


def _side_by_side(
    combinator: Callable[..., Layer],
    parts: Parts,
    share: Callable[[Tree], Sequence[Tree]],
    gather: Callable[[Sequence[Tree]], Tree],
) -> Layer:
    """`share` makes the parts' inputs of the combinator's, and `gather` makes its `dx` of theirs."""
    name, layers = combinator.__name__, parts.layers
    if not layers:
        raise ValueError(f"{name} needs at least one layer")

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        each = zip(layers.items(), jax.random.split(key, len(layers)), share(input_like(x)), strict=True)
        return parts.nest({at: call(layer, "init", key, x) for (at, layer), key, x in each})

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        parts.require_weights(weights)
        require_mode(mode)
        ys, cache = {}, {}
        for (at, layer), own, own_mode in zip(layers.items(), share(x), mode.split(len(layers)), strict=True):
            ys[at], cache[at] = run_forward(layer, weights[at], own, own_mode)
        return tuple(ys.values()), parts.cache(cache, ShapeTree.of(x))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        parts.require_weights(weights)
        x, dxs, grads = parts.fact(cache), {}, {}
        for (at, layer), own, d in zip(
            layers.items(), share(x.tree), _one_each(dy, parts, "dy"), strict=True
        ):
            dxs[at], grads[at] = checked_backward(layer, weights[at], cache[at], d, ShapeTree.of(own), at)
        return x.gradient(jax.tree.leaves(gather(list(dxs.values())))), parts.nest(grads)

    return locating(
        Layer(init, forward, backward, name=name, parts=layers, rebuild=parts.rebuilder(combinator))
    )


def _one_each(tree: Tree, parts: Parts, what: str) -> Sequence[Tree]:
    if not (isinstance(tree, tuple | list) and len(tree) == len(parts.layers)):
        raise LayerError(
            f"{what} must be a tuple of {len(parts.layers)}, one entry for each part, not {describe(tree)}"
        )
    return tree
