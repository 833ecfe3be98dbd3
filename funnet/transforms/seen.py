"""What a rule or a tap is shown of one call of its layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from funnet.combinators.reversible import reversible
from funnet.combinators.wrappers import recompute
from funnet.core import Backward, Cache, Forward, Layer, LayerError, Mode, Tree, Weights
from funnet.core.channels import CallNote, Message, of_kind, opened
from funnet.core.layer import rewrite_as, unwrapping
from funnet.core.part import Ends, call
from funnet.core.state import Wrapped, record
from funnet.ops.products import Each, showing
from funnet.utils.padded import masked
from funnet.utils.trees import replaced, subtree


@dataclass(frozen=True)
class Seen:
    """What a rule or a tap can see of one call of its layer. It takes the place of the layer's private cache.

    Attributes:
        path: The layer's path, in the network that was given to `swap_backward` or `tap`.
        x: The layer's input.
        y: The layer's output.
        backward: The layer's original backward for this pass, as `(weights, dy) -> (dx, grads)`.
        mode: The mode of this call, with the random key that the layer got.
        call: An int32 that numbers the calls with the same `path`. In a `repeat` it is the number of the
            block, and in a `recurrence` that of the step.
        forward: The layer's forward, as `(weights, x, mode) -> (y, cache)`.
        settings: The arguments that the layer was made with.
        products: A function of `dy` that gives each weight's gradient before it is summed over the examples,
            in a dict by path. A kernel has the pair `(input, doutput)`, each of shape
            `(batch, positions, features)`. Any other weight has one gradient for each example.
        state: The rule's own state, if `swap_backward` was given `init=`.
    """

    path: str
    x: Tree
    y: Tree
    backward: Callable[[Weights, Tree], tuple[Tree, Weights]]
    mode: Mode
    call: jax.Array
    forward: Forward
    settings: Mapping[str, Any]
    products: Callable[[Tree], dict[str, Any]]
    _state: Tree = None

    @property
    def state(self) -> Tree:
        """The rule's own state. It exists only if `swap_backward` was given `init=`."""
        if self._state is None:
            raise LayerError("seen.state is only for a rule that was swapped in with init=")
        return self._state


@record
class Watched(Ends):
    """A layer's cache, with all that `Seen` shows."""

    mode: Mode
    note: CallNote


def watched_forward(
    layer: Layer, series: tuple[str, str], weights: Weights, x: Tree, mode: Mode
) -> tuple[Tree, Watched]:
    """`layer.forward`, as the first call of its `series`. The combinators around it number the calls."""
    y, cache = call(layer, "forward", weights, x, mode)
    return y, Watched(cache, x, y, mode, CallNote(jnp.int32(0), series))


def seen_of(
    layer: Layer, weights: Weights, cache: Watched, heard: list[list[Message]], state: Tree = None
) -> Seen:
    """The user's code gets plain gradients. The messages of each call of `backward` are added to `heard`."""

    def backward(weights: Weights, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = call(layer, "backward", weights, cache.inner, dy)
        grads, messages = opened(grads)
        heard.append(messages)
        return dx, grads

    (_, path), products = cache.note.series, partial(_products, layer, weights, cache.inner)
    facts = cache.mode, cache.note.number, layer.forward, layer.settings
    return Seen(path, cache.x, cache.y, backward, *facts, products, state)


def _products(layer: Layer, weights: Weights, cache: Cache, dy: Tree) -> dict[str, Any]:
    if not jax.tree.leaves(weights):
        return {}
    if (shown := showing(layer)) is None:
        raise LayerError(
            "it has no products to show. A combinator, a batch norm and an edited layer have none, and "
            "your own layer has them if it is given products="
        )

    def plainly(product: Any) -> Any:
        if isinstance(product, Each):
            return product.each()
        outer = product.outer()
        return masked(outer.left, outer.real), outer.right

    _, messages = opened(shown.backward(weights, cache, dy)[1])
    return {each.path: plainly(each.value) for each in of_kind("product", messages)}


@record
class _WithWeights(Wrapped):
    weights: Weights


def keeping_forward_weights(net: Layer) -> Layer:
    """`net`, whose backward may be given other weights even where it runs a part forward again."""

    def change(path: str, layer: Layer) -> Layer:
        # No other built-in runs a part again. With no `routing`, nothing says which weights are a part's.
        may_rerun = layer.made_by in (None, recompute, reversible) and layer.parts and not layer.wrapping
        return _rerunning_with_forward_weights(layer) if may_rerun and layer.routing else layer

    return rewrite_as(unwrapping("tap"), net, change)


def _rerunning_with_forward_weights(layer: Layer) -> Layer:
    """`layer`, whose parts run forward on the weights of the forward pass, even when it is going back."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        y, cache = layer.forward(weights, x, mode)
        return y, _WithWeights(cache, weights)

    def backward(weights: Weights, cache: _WithWeights, dy: Tree) -> tuple[Tree, Weights]:
        assert layer.rebuild is not None
        before = {at: subtree(cache.weights, str(at)) for at in layer.parts}
        if layer.routing == "stacked":  # The scan must take its block out of both.
            weights = replaced(weights, {str(at): (before[at], subtree(weights, str(at))) for at in before})
            parts = {at: _on_a_pair(part) for at, part in layer.parts.items()}
        else:
            parts = {at: _forward_on(before[at], part) for at, part in layer.parts.items()}
        return layer.rebuild(parts).backward(weights, cache.inner, dy)

    return _with_passes(layer, forward, backward)


def _forward_on(weights: Weights, part: Layer) -> Layer:
    return _with_passes(part, lambda _, x, mode: part.forward(weights, x, mode), part.backward)


def _on_a_pair(part: Layer) -> Layer:
    return _with_passes(
        part,
        lambda pair, x, mode: part.forward(pair[0], x, mode),
        lambda pair, cache, dy: part.backward(pair[1], cache, dy),
    )


def _with_passes(layer: Layer, forward: Forward, backward: Backward) -> Layer:
    """`layer` with passes that compute the same, so what it has declared still holds."""
    declared: dict[str, Any] = dict(independent=layer.independent, takes_padded=layer.takes_padded)
    return layer.replace(forward=forward, backward=backward, **declared)
