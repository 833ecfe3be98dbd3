"""Chains: `connect` and `>>`."""

import jax

from funnet.core.calls import call, input_like, output_like, run_backward, run_forward
from funnet.core.gradients import gradient_shapes, require_dx
from funnet.core.layer import Layer, require_layer
from funnet.core.locate import locating
from funnet.core.mode import Mode, require_key, require_mode
from funnet.core.parts import Parts
from funnet.core.types import Cache, PartKey, Tree, Weights


def connect(*layers: Layer, **named: Layer) -> Layer:
    """Run layers one after another, in the order written.

    `connect(a, b)` has the weights `(wa, wb)`, and `connect(encoder=a, head=b)` has a dict.

    The backward pass is the chain rule: the gradient of a layer's input is the gradient of the
    output of the layer before it, so the same layers run in reverse, each on its own cache.
    """
    parts = Parts.of("connect", layers, named)
    chain = parts.layers

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        weights, x = {}, input_like(x)
        for (at, part), part_key in zip(chain.items(), jax.random.split(key, len(chain)), strict=True):
            weights[at] = call(part, "init", part_key, x)
            x = output_like(part, weights[at], x)
        return parts.nest(weights)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        parts.require_weights(weights)
        require_mode(mode)
        cache, inputs = {}, []
        for (at, part), part_mode in zip(chain.items(), mode.split(len(chain)), strict=True):
            inputs.append(gradient_shapes(x))
            x, cache[at] = run_forward(part, weights[at], x, part_mode)
        return x, parts.cache(cache, tuple(inputs))

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        parts.require_weights(weights)
        grads = dict.fromkeys(chain)
        for at, shapes in zip(reversed(chain), reversed(parts.fact(cache)), strict=True):
            dy, grads[at] = run_backward(chain[at], weights[at], cache[at], dy)
            require_dx(dy, shapes, str(at), chain[at].name)
        return dy, parts.nest(grads)

    rebuild = parts.rebuilder(connect) if named else _by_position
    return locating(Layer(init, forward, backward, name="connect", parts=chain, rebuild=rebuild))


def splice(left: Layer, right: Layer) -> Layer:
    """`left >> right`: one chain, in which an unedited positional chain on either side is opened up."""
    require_layer(right, "the right side of >>")
    sides = (side.parts.values() if side.rebuild is _by_position else [side] for side in (left, right))
    return connect(*(layer for side in sides for layer in side))


def _by_position(parts: dict[PartKey, Layer]) -> Layer:
    return connect(*parts.values())
