"""A network in which every layer sends the terms of its weights' gradients, example by example."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from funnet.core import Cache, Layer, Mode, Part, Tree, Weights, no_weights
from funnet.core.channels import (
    Note,
    PenaltyNote,
    map_notes,
    message,
    notes_in,
    of_kind,
    opened,
    sent,
    with_notes,
)
from funnet.core.layer import Opened, own_independence, rewrite_as, tap_around, unwrapping
from funnet.core.part import call, round_trip
from funnet.core.state import Static, Wrapped, find_next_values, is_state, record
from funnet.ops.products import Each, showing
from funnet.transforms.lora import lora, showing_adapters
from funnet.utils.gradients import abstract, zero_gradient
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import map_in_turn
from funnet.utils.padded import masked
from funnet.utils.trees import by_path


def showing_products(net: Layer) -> Layer:
    """`net`, with the same results. Its backward also sends products for every weight that is trained."""
    return rewrite_as(_opened, net, lambda path, layer: layer if _opened(layer).parts else _shown(layer))


def _opened(layer: Layer) -> Layer | Opened:
    """A tap or a built-in combinator needs only its parts' products. Another may have its own weights."""
    if tap_around(layer) is not None:
        return unwrapping("tap")(layer)
    return layer if layer.made_by not in (None, lora) and own_independence(layer) else Opened()


def _shown(layer: Layer) -> Layer:
    """A layer without `products` falls back on its backward, for any weights that its parts do not show."""
    if layer.made_by is lora:
        return showing_adapters(layer) or _with_fallback(layer, None)
    if (shown := showing(layer)) is not None or layer.init is no_weights:
        return shown or layer
    parts = {at: showing_products(part) for at, part in layer.parts.items()}
    return _with_fallback(layer, layer.rebuild and layer.rebuild(parts))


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
        each = by_path(_example_gradients(layer, weights, cache.x, cache.mode, notes_in(cache.inner), dy))
        return dx, sent(
            grads, messages + [message("product", at, Each(each[at])) for at in cache.left_over.value]
        )

    return layer.replace(forward=forward, backward=backward, takes_padded=True, independent=layer.independent)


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


def _example_gradients(
    layer: Layer, weights: Weights, x: Tree, mode: Mode, notes: Sequence[Note], dy: Tree
) -> Weights:
    """Each example's gradients, from a layer's forward and backward. `notes` are those of the batch's pass.

    Each example runs alone, under `vmap`, with the `dy` of its own loss and not of the batch's mean. That is
    right even for a rule with a term that does not depend on `dy`. But alone it would get other random
    numbers than in the batch. So a layer that draws any goes back through the whole batch once for each
    example, with the others' `dy` zero.
    """
    part, batch = Part(layer), batch_of(x)

    def alone(number: jax.Array) -> Weights:
        own_x, own_dy = jax.tree.map(lambda leaf: jnp.asarray(leaf)[number][None], (x, dy))

        def only_its_own(note: PenaltyNote) -> PenaltyNote:
            own = jax.tree.map(lambda a: a[..., number, None], note)
            return replace(own, dvalues=batch * own.dvalues)

        _, cache = part.forward(weights, own_x, mode)
        cache = with_notes(cache, map_notes(notes, PenaltyNote, only_its_own))
        _, grads = part.unchecked_backward(weights, cache, jax.tree.map(lambda d: batch * d, own_dy))
        return jax.tree.map(lambda grad: grad / batch, opened(grads)[0])

    if not _is_random(layer, weights, x, mode):
        return jax.vmap(alone)(jnp.arange(batch))
    _, cache = part.forward(weights, x, mode)

    def within_the_batch(number: jax.Array) -> Weights:
        is_own = jnp.arange(batch) == number

        def only_its_own(note: PenaltyNote) -> PenaltyNote:
            assert note.dvalues is not None
            return replace(
                note, dvalues=jnp.where(jnp.broadcast_to(is_own, note.real.shape), note.dvalues, 0)
            )

        own_cache = with_notes(cache, map_notes(notes, PenaltyNote, only_its_own))
        own_dy = jax.tree.map(lambda leaf: masked(leaf, is_own), dy)
        return opened(part.unchecked_backward(weights, own_cache, own_dy)[1])[0]

    return map_in_turn(within_the_batch, jnp.arange(batch))


def _is_random(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> bool:
    """Whether the layer draws from its key, forward or back."""

    def run(weights: Weights, x: Tree) -> Tree:
        own = Mode(mode.training, jax.random.key(0))
        return round_trip(layer, weights, x, own, zero_gradient(jax.eval_shape(layer, weights, x, own)))

    operations = () if mode.key is None else operations_in(jax.make_jaxpr(run)(*abstract((weights, x))).jaxpr)
    return any(each.primitive.name in ("random_bits", "random_gamma", "random_unwrap") for each in operations)


def batch_of(x: Tree) -> int:
    """The length of the first axis."""
    return (*jax.numpy.shape(jax.tree.leaves(x)[0]), 0)[0]


def with_batch(x: Tree, batch: int) -> Tree:
    """The shapes of `x` for another number of examples."""
    size = batch_of(x)
    return jax.tree.map(
        lambda a: a.update(shape=(batch, *a.shape[1:])) if a.shape[:1] == (size,) else a, abstract(x)
    )
