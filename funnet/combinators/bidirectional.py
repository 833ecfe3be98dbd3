"""A sequence, read in both directions."""

import jax
import jax.numpy as jnp

from funnet.combinators.side_by_side import branch
from funnet.combinators.wrappers import wrapper
from funnet.core.calls import run_backward, run_forward
from funnet.core.layer import Layer, require_layer
from funnet.core.locate import locating
from funnet.core.mode import Mode
from funnet.core.padded import Padded
from funnet.core.state import Kept, Static, offered
from funnet.core.types import PartKey, Tree, Weights
from funnet.layers.merging import concat
from funnet.layers.shared.checks import require_array
from funnet.layers.shared.masks import Mask, mask_of, real_first, step_numbers, take_steps, values_of

_AXES = ("batch", "time", "...")


def bidirectional(layer: Layer, reverse: Layer | None = None) -> Layer:
    """Run `layer` along time and `reverse` against it, and join their features.

    Weights: `forward` and `backward`. `reverse` is by default `layer`, with weights of its own.
    If it gives a sequence, that is turned around again, so that the two line up step by step. To
    get each direction's last state, end the layer itself with `last_step()`.

    Turning a sequence around only moves its steps, and undoes itself, so a gradient is turned too.
    """
    reverse = layer if reverse is None else reverse
    for given in layer, reverse:
        require_layer(given, "what bidirectional is given")
    both, join = branch(forward=layer, backward=_against_time(reverse)), concat()

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        pair, cache = both.forward(weights, x, mode)
        y, joined = join.forward((), pair, mode)
        return y, Kept(offered(weights, cache), (cache, joined))

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        cache, joined = kept.rest
        return both.backward(weights, cache, join.backward((), joined, dy)[0])

    def rebuild(parts: dict[PartKey, Layer]) -> Layer:
        return bidirectional(parts["forward"], parts["backward"])

    parts: dict[PartKey, Layer] = {"forward": layer, "backward": reverse}
    return locating(Layer(both.init, forward, backward, name="bidirectional", parts=parts, rebuild=rebuild))


def _against_time(layer: Layer) -> Layer:
    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        require_array(values_of(x, _AXES), _AXES)
        y, cache = run_forward(layer, weights, _reversed(x, mask_of(x)), mode)
        is_sequence = isinstance(y, Padded) or getattr(y, "ndim", 0) > 2
        rest = cache, mask_of(x), mask_of(y), Static(is_sequence)
        return _reversed(y, mask_of(y)) if is_sequence else y, Kept(offered(weights, cache), rest)

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        cache, x_mask, y_mask, is_sequence = kept.rest
        dx, grads = run_backward(layer, weights, cache, _reversed(dy, y_mask) if is_sequence.value else dy)
        return _reversed(dx, x_mask), grads

    return wrapper("bidirectional", layer, forward, backward, _against_time)


def _reversed(x: Tree, mask: Mask) -> Tree:
    """Each sequence with its real steps in reverse order. The padding stays where it is."""
    if mask is None:
        return jax.tree.map(lambda values: jnp.flip(values, axis=1), x)
    from_the_end = mask.sum(axis=1, keepdims=True) - 1 - step_numbers(mask)
    mirrored = take_steps(real_first(mask), jnp.where(mask, from_the_end, 0))
    times = jnp.where(mask, mirrored, jnp.arange(mask.shape[1])[None])
    return Padded(jax.tree.map(lambda values: take_steps(values, times), x.values), x.mask)
