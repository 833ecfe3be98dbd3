"""The plain definition of a whole network: the function that autodiff is given."""

from typing import Any

import jax

from funnet.core.calls import call, forward_without_cache
from funnet.core.layer import Layer, Plain
from funnet.core.mode import Mode
from funnet.core.rewrite import rewrite
from funnet.core.state import Kept, is_state, offered
from funnet.core.types import Tree, Weights


def plain_of(net: Layer) -> Plain:
    """`(weights, x, mode) -> y`, with every tuned layer in `net` computed the plain way."""
    return lambda weights, x, mode: run_plain(net, weights, x, mode)[0]


def run_plain(net: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Tree]:
    """The plain output, and the next values that `net` offers. State and frozen weights are constants."""
    y, cache = rewrite(net, _plainly).forward(constant(weights, _offers(net, weights, x, mode)), x, mode)
    return y, cache.next


def constant(weights: Weights, offers: Tree) -> Weights:
    """`weights`, with no gradient through state, or through any weight that is offered a next value."""

    def hold(weight: Any, offer: Any) -> Any:
        return jax.lax.stop_gradient(weight) if offer is not None or is_state(weight) else weight

    return jax.tree.map(hold, weights, offers, is_leaf=is_state)


def _plainly(path: str, layer: Layer) -> Layer:
    """`layer` with a forward that keeps only next values. As an edited layer, it is never fused."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        if layer.plain is None:
            return forward_without_cache(layer, weights, x, mode)
        offers = _offers(layer, weights, x, mode)
        if jax.tree.leaves(offers):  # Only the tuned forward knows their values.
            offers = offered(weights, layer.forward(*jax.lax.stop_gradient((weights, x)), mode)[1])
        return layer.plain(weights, x, mode), Kept(offers, ())

    return layer.replace(forward=forward)


def _offers(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> Tree:
    """The shapes of the next values that `layer` offers."""
    if not jax.tree.leaves(weights):
        return weights
    return jax.eval_shape(lambda w, x: offered(w, call(layer, "forward", w, x, mode)[1]), weights, x)
