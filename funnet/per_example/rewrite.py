"""A network in which every layer sends the terms of its weights' gradients, example by example."""

from collections.abc import Sequence

import jax

from funnet.adapters.lora import showing_adapters
from funnet.core.builtin import unedited
from funnet.core.calls import Part, call
from funnet.core.gradients import abstract, zero_gradient
from funnet.core.layer import Layer, tap_around
from funnet.core.messages import message, of_kind, opened, sent
from funnet.core.mode import Mode
from funnet.core.notes import notes_in
from funnet.core.paths import by_path
from funnet.core.state import Static, Wrapped, find_next_values, is_state, record
from funnet.core.types import Cache, Tree, Weights
from funnet.guards.showing import showing
from funnet.kernels.per_example import Each
from funnet.per_example.batches import batch_of, is_plain_builtin, with_batch
from funnet.per_example.fallback import example_gradients


def showing_products(layer: Layer) -> Layer:
    """`layer`, with the same results. Its backward also sends products for every weight that is trained."""
    if (inside := tap_around(layer)) is not None:
        return inside.again(showing_products(inside.layer))
    if (shown := showing(layer)) is not None:
        return shown
    if unedited(layer) == "lora":
        return showing_adapters(layer) or _with_fallback(layer, None)
    if layer.rebuild is None:
        has_no_weights = is_plain_builtin(layer) and not (unedited(layer) or "").endswith("batch_norm")
        return layer if has_no_weights else _with_fallback(layer, None)
    rebuilt = layer.rebuild({at: showing_products(part) for at, part in layer.parts.items()})
    return rebuilt if is_plain_builtin(layer) else _with_fallback(layer, rebuilt)


@record
class _Cache(Wrapped):
    """`left_over` has the paths of the weights that are left to the fallback."""

    x: Tree
    mode: Mode
    is_rebuilt: Static[bool]
    left_over: Static[tuple[str, ...]]


def _with_fallback(layer: Layer, rebuilt: Layer | None) -> Layer:
    """A layer that funnet knows nothing of. `rebuilt` has parts that show their products, which may serve."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        shown = None if rebuilt is None else _weights_shown_by(rebuilt, weights, x, mode)
        y, cache = call(layer if shown is None or rebuilt is None else rebuilt, "forward", weights, x, mode)
        left_over = tuple(path for path in _trained(weights, cache) if path not in (shown or ()))
        return y, _Cache(cache, x, mode, Static(shown is not None), Static(left_over))

    def backward(weights: Weights, cache: _Cache, dy: Tree) -> tuple[Tree, Weights]:
        used = rebuilt if cache.is_rebuilt.value and rebuilt is not None else layer
        dx, grads = call(used, "backward", weights, cache.inner, dy)
        if not cache.left_over.value:
            return dx, grads
        grads, messages = opened(grads)
        each = by_path(example_gradients(layer, weights, cache.x, cache.mode, notes_in(cache.inner), dy))
        return dx, sent(
            grads, messages + [message("product", at, Each(each[at])) for at in cache.left_over.value]
        )

    return layer.replace(forward=forward, backward=backward)


def _trained(weights: Weights, cache: Cache) -> Sequence[str]:
    """The paths of the weights that are neither state nor frozen."""

    def unless_held(weight: Tree, next_value: Tree) -> Tree:
        return None if is_state(weight) or next_value is not None else weight

    return list(
        by_path(jax.tree.map(unless_held, weights, find_next_values(weights, cache), is_leaf=is_state))
    )


def _weights_shown_by(rebuilt: Layer, weights: Weights, x: Tree, mode: Mode) -> set[str] | None:
    """The weights for which a combinator's parts send products, or `None` if those are of no use.

    They are of use if the combinator hands them on untouched, and if every part's first axis is the batch. A
    trace at another batch size tells that axis from one that is as long by chance.
    """
    batch = batch_of(x) + 1

    def products(weights: Weights, x: Tree, mode: Mode) -> Tree:
        y, cache = Part(rebuilt).forward(weights, x, mode)
        return of_kind(
            "product", opened(Part(rebuilt).unchecked_backward(weights, cache, zero_gradient(y))[1])[1]
        )

    try:
        messages = jax.eval_shape(products, abstract(weights), with_batch(x, batch), mode)
    except Exception:  # Whatever a user's combinator raises on gradients that are not plain arrays.
        return None
    for each in messages:
        if jax.tree.leaves(each.value)[0].shape[each.seal.ndim] != batch:
            return None
    return {each.path for each in messages}
