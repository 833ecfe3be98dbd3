"""Whether a loss or a score suits a network's output, as their traced programs show.

Nothing runs, and each answer is remembered. Code that cannot be traced is given the benefit of the doubt.
"""

from contextlib import suppress
from typing import Any

import jax

from funnet.core import INFERENCE, Layer, LayerError, Mode, Tree, Weights
from funnet.core.part import weights_of
from funnet.core.state import Static
from funnet.utils.jit import compiled
from funnet.validation.bounds import Bounds, bounds_in

LOGITS, DISTRIBUTION = "funnet.logits", "funnet.distribution"
"""What a loss needs. It says so by naming its prediction, with `jax.ad_checkpoint.checkpoint_name`."""


def require_suitable_output(
    net: Layer, loss: Layer, weights: Weights, x: Tree, target: Tree, mode: Mode
) -> None:
    """Refuse a network whose output cannot be what its loss needs."""
    fault = None
    with suppress(Exception):  # The real call will say what else is wrong.
        fault = _fault.eval_shape(net, loss, weights, x, target, INFERENCE).value
        if fault and mode.training:  # A network may end with a softmax at inference alone.
            fault = _fault.eval_shape(net, loss, weights, x, target, mode).value
    if fault:
        raise LayerError(fault, "", loss.name)


def gives_probabilities(net: Layer, weights: Weights, x: Tree) -> bool:
    """Whether the network's output is always from 0 to 1, as after a sigmoid."""
    return bool(_gives_probabilities.eval_shape(net, weights, x).value)


def has_a_cross_entropy(net: Layer, weights: Weights, x: Tree) -> bool:
    """Whether some loss in `net` says what it needs. Its targets must then be from 0 to 1."""
    named: list[tuple[str, Bounds]] = []
    with suppress(Exception):
        bounds_in(jax.make_jaxpr(net)(weights, x).jaxpr, named)
    return any(name in (LOGITS, DISTRIBUTION) for name, _ in named)


@compiled(fixed=2)
def _fault(net: Layer, loss: Layer, weights: Weights, x: Tree, target: Tree, mode: Mode) -> Static[Any]:
    def losses() -> Tree:
        output = net(weights, x, mode)
        return loss(weights_of(loss, output, target), (output, target), mode)

    named: list[tuple[str, Bounds]] = []
    bounds_in(jax.make_jaxpr(losses)().jaxpr, named)
    for name, bounds in named:
        if name == LOGITS and bounds.are_probabilities:
            return Static(
                "this loss takes logits, but the network's output is always from 0 to 1; remove the softmax "
                "or sigmoid at its end, since the loss applies that itself"
            )
        if name == DISTRIBUTION and bounds.operation in ("logistic", "tanh"):
            return Static(
                "this loss takes probabilities that sum to 1, which a sigmoid or tanh does not give; end the "
                "network with softmax(), or for yes-or-no questions give logits to sigmoid_cross_entropy"
            )
    return Static(None)


@compiled(fixed=1)
def _gives_probabilities(net: Layer, weights: Weights, x: Tree) -> Static[bool]:
    return Static(bool(bounds_in(jax.make_jaxpr(lambda: net(weights, x))().jaxpr, [])[0].are_probabilities))
