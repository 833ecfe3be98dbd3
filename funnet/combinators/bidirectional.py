"""A sequence, read in both directions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from funnet.combinators.side_by_side import branch
from funnet.combinators.wrappers import wrapper
from funnet.core import Cache, Cursor, Layer, LayerError, Mode, Part, PartKey, Tree, Weights, builtin, formula
from funnet.core.building import as_made_by
from funnet.core.combinator import ONLY_ROUTES
from funnet.core.layer import require_layer, walk
from funnet.core.part import locating
from funnet.core.state import Static, Wrapped, record
from funnet.layers.pooling import global_avg_pool, global_max_pool, last_step
from funnet.layers.shapes import concat, flatten
from funnet.utils.gradients import abstract
from funnet.utils.padded import Mask, is_padded, mask_of, reversed_steps, values_of
from funnet.validation.inputs import arrays

_CONCAT = concat()


@record
class _JoinedCache(Wrapped):
    concat: Cache


@record
class _ReversedCache(Wrapped):
    x_mask: Mask
    y_mask: Mask
    y_is_sequence: Static[bool]


@builtin
@formula(
    "y = concatenate([layer(x), flip(reverse(flip(x)))], axis=-1)",
    "dx = layer.backward(dy_left) + flip(reverse.backward(flip(dy_right)))",
)
def bidirectional(layer: Layer, reverse: Layer | None = None) -> Layer:
    """Read a sequence in both directions, and concatenate the features of the two results.

    The weights are a dict with the keys `forward` and `backward`, one for each direction.

    If `reverse` returns a sequence, its steps are put back in the original order, so that the two results
    line up. To get each direction's last state, end the layer itself with `last_step()`.

    Reversing a sequence only moves its steps, so the backward pass reverses the gradients in the same way.

    Whether an output's second axis is time is learned by tracing the layer on other lengths. If it takes only
    one length, the axis counts as time, unless it has another size and the layer holds `last_step`, a global
    pool or `flatten`.

    Args:
        layer: The layer that reads from the first step to the last, such as an `lstm`.
        reverse: The layer that reads from the last step to the first. By default it is `layer` again, with
            weights of its own.
    """
    reverse = layer if reverse is None else reverse
    for given in layer, reverse:
        require_layer(given, "what bidirectional is given")
    return _bidirectional(layer, reverse, original=reverse)


def _bidirectional(layer: Layer, reverse: Layer, original: Layer) -> Layer:
    """`original` is `reverse` as it was before any `rewrite`."""
    both = branch(forward=layer, backward=_against_time(reverse, original))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        pair, cache = both.forward(weights, x, mode)
        y, concat_cache = _CONCAT.forward((), pair, mode)
        return y, _JoinedCache(cache, concat_cache)

    def backward(weights: Weights, cache: _JoinedCache, dy: Tree) -> tuple[Tree, Weights]:
        dpair, _ = _CONCAT.backward((), cache.concat, dy)
        return both.backward(weights, cache.inner, dpair)

    def rebuild(parts: dict[PartKey, Layer]) -> Layer:
        settings = {"layer": parts["forward"], "reverse": parts["backward"]}
        return as_made_by(bidirectional, _bidirectional(**settings, original=original), settings)

    def decode(weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
        raise LayerError("each step reads from later ones too; read in one direction only")

    fields: dict[str, Any] = ONLY_ROUTES | {
        "parts": {"forward": layer, "backward": reverse},
        "independent": "examples",
    }
    return locating(
        Layer(both.init, forward, backward, name="bidirectional", rebuild=rebuild, decode=decode, **fields)
    )


def _against_time(layer: Layer, original: Layer) -> Layer:
    part = Part(layer, conform=False)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        arrays("batch", "time", "...")(x)
        y, inner = part.forward(weights, _reversed(x, mask_of(x)), mode)
        is_sequence = is_padded(y) or _has_time(y, (original, layer), weights, x)
        cache = _ReversedCache(inner, mask_of(x), mask_of(y), Static(is_sequence))
        return _reversed(y, mask_of(y)) if is_sequence else y, cache

    def backward(weights: Weights, cache: _ReversedCache, dy: Tree) -> tuple[Tree, Weights]:
        dy = _reversed(dy, cache.y_mask) if cache.y_is_sequence.value else dy
        dx, grads = part.backward(weights, cache.inner, dy)
        return _reversed(dx, cache.x_mask), grads

    again = partial(_against_time, original=original)
    return locating(wrapper("bidirectional", layer, again, part.init, forward, backward))


def _reversed(x: Tree, mask: Mask) -> Tree:
    if is_padded(x):
        return replace(x, values=_reversed(x.values, mask))
    return None if x is None else reversed_steps(x, mask)


def _has_time(y: Tree, layers: Sequence[Layer], weights: Weights, x: Tree) -> bool:
    """Whether the second axis of `y` is time, which it is if its size depends on the length of `x`.

    Other lengths are traced, and never run. The first of `layers` that gives the shape of `y` is asked, so
    that a report, or a user's hook, which has wrapped the original sees no call that did not happen.
    """
    if getattr(y, "ndim", 0) < 3:
        return False
    time = values_of(x).shape[1]

    def shape_at(layer: Layer, steps: int) -> tuple[int, ...] | None:
        like = jax.tree.map(lambda a: a.update(shape=(a.shape[0], steps, *a.shape[2:])), abstract(x))
        try:
            return jax.eval_shape(layer, abstract(weights), like).shape
        except Exception:  # Whatever a layer raises for a length that it cannot take.
            return None

    layer = layers[0] if layers[0] is layers[1] or shape_at(layers[0], time) == y.shape else layers[1]
    takes_others = False
    for steps in 2 * time, time - 1, time // 2, 1:
        if steps not in (0, time) and (shape := shape_at(layer, steps)) is not None:
            if shape[1:2] != y.shape[1:2]:
                return True
            takes_others = True
    return not takes_others and (y.shape[1] == time or not _ends_time(layer))


def _ends_time(layer: Layer) -> bool:
    """For a layer that takes only one length: whether a built-in inside it leaves no time axis."""
    return any(
        each.made_by in (last_step, global_avg_pool, global_max_pool, flatten) for _, each in walk(layer)
    )
