"""Chains: `connect` and `>>`."""

from collections.abc import Mapping, Sequence

import jax

from funnet.core.calls import (
    call,
    gradient_shapes,
    input_like,
    output_like,
    require_dx,
    run_backward,
    run_forward,
)
from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer, require_layer
from funnet.core.locate import locating
from funnet.core.mode import Mode, require_key, require_mode
from funnet.core.state import Static
from funnet.core.types import Cache, Key, Tree, Weights


def connect(*layers: Layer, **named: Layer) -> Layer:
    """Run layers one after another, in the order written.

    `connect(a, b)` has the weights `(wa, wb)`, and `connect(encoder=a, head=b)` has a dict.

    The backward pass is the chain rule: the gradient of a layer's input is the gradient of the
    output of the layer before it, so the same layers run in reverse, each on its own cache.
    """
    if layers and named:
        raise ValueError("connect takes layers by position or by name, not both: name all of them or none")
    if "" in named:
        raise ValueError("a part of connect cannot have an empty name")
    parts: dict[Key, Layer] = dict(named.items()) if named else dict(enumerate(layers))
    inputs: Key = "" if named else len(parts)  # The cache's one extra entry: the shapes that each part got.

    def nest(values: Mapping[Key, Tree]) -> Tree:
        return dict(values) if named else tuple(values[at] for at in range(len(values)))

    def nests(tree: Tree, keys: Sequence[Key]) -> bool:
        if named:
            return isinstance(tree, Mapping) and tree.keys() == set(keys)
        return isinstance(tree, Sequence) and len(tree) == len(keys)

    def require_weights(weights: Weights) -> None:
        if not nests(weights, list(parts)):
            needed = f"a dict with the keys {list(parts)}" if named else f"a tuple of {len(parts)}"
            raise LayerError(
                f"the weights must be {needed}, one entry for each part, not {_outline(weights)}; "
                "pass the weights that this network made"
            )

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        weights, x = {}, input_like(x)
        for (at, part), part_key in zip(parts.items(), jax.random.split(key, len(parts)), strict=True):
            weights[at] = call(part, "init", part_key, x)
            x = output_like(part, weights[at], x)
        return nest(weights)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        require_weights(weights)
        require_mode(mode)
        cache, shapes = {}, []
        for (at, part), part_mode in zip(parts.items(), mode.split(len(parts)), strict=True):
            shapes.append(gradient_shapes(x))
            x, cache[at] = run_forward(part, weights[at], x, part_mode)
        return x, nest(cache | {inputs: Static(tuple(shapes))})

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        require_weights(weights)
        if not (nests(cache, [*parts, inputs]) and isinstance(cache[inputs], Static)):
            raise LayerError(f"the cache must be one that this network's forward made, not {_outline(cache)}")
        grads = dict.fromkeys(parts)
        for at, shapes in zip(reversed(parts), reversed(cache[inputs].value), strict=True):
            dy, grads[at] = run_backward(parts[at], weights[at], cache[at], dy)
            require_dx(dy, shapes, str(at), parts[at].name)
        return dy, nest(grads)

    rebuild = _by_name if named else _by_position
    return locating(Layer(init, forward, backward, name="connect", parts=parts, rebuild=rebuild))


def splice(left: Layer, right: Layer) -> Layer:
    """`left >> right`: one chain, in which an unedited positional chain on either side is opened up."""
    require_layer(right, "the right side of >>")
    sides = (side.parts.values() if side.rebuild is _by_position else [side] for side in (left, right))
    return connect(*(layer for side in sides for layer in side))


def _by_position(parts: dict[Key, Layer]) -> Layer:
    return connect(*parts.values())


def _by_name(parts: dict[Key, Layer]) -> Layer:
    return connect(**{str(key): part for key, part in parts.items()})


def _outline(tree: Tree) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else describe(tree)
