"""One pass forward and one pass back, through a network and its loss."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from funnet.core.calls import Part
from funnet.core.errors import LayerError, describe
from funnet.core.gradients import abstract, require_dx
from funnet.core.layer import Layer
from funnet.core.locate import locating
from funnet.core.mode import Mode, require_mode, stacked
from funnet.core.paths import differences, nested_as, shapes_by_path
from funnet.core.types import Cache, Tree, Weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backprop:
    """What one pass found. Under `jit`, a field that is not used is not computed.

    Attributes:
        loss: The mean loss of the batch.
        grads: The gradient of that mean for the weights.
        cache: The network's cache, for `update_state`.
        output: The network's output.
        dx: The gradient of that mean for the input.
    """

    loss: jax.Array
    grads: Weights
    cache: Cache
    output: Tree
    dx: Tree


def backprop(
    net: Layer, loss: Layer, *, per_example: bool = False
) -> Callable[[Weights, Tree, Tree, Mode], Backprop]:
    """The pure function `(weights, x, target, mode) -> Backprop`, for hand-written training loops.

    With `per_example`, each example runs alone, in its own share of `mode.split`. Every field then
    has the examples on its first axis, and the gradients are those of each example's own loss.
    """
    net, loss = locating(net), locating(loss, "the loss")
    part = Part(net, conform=False)

    def run(weights: Weights, x: Tree, target: Tree, mode: Mode) -> Backprop:
        require_mode(mode)
        output, cache = part.forward(weights, x, mode)
        value, doutput = loss_and_gradient(loss, output, target, mode)
        dx, grads = part.backward(weights, cache, doutput)
        if faults := differences(shapes_by_path(grads), shapes_by_path(weights)):
            raise LayerError(f"backward must return gradients shaped like the weights, but {faults}")
        return Backprop(value, nested_as(weights, grads), cache.inner, output, dx)

    def run_each(weights: Weights, x: Tree, target: Tree, mode: Mode) -> Backprop:
        require_mode(mode)
        example_losses(loss, net(weights, x, mode), target, mode)  # Bad input is refused as in a batch.
        modes = stacked(mode, len(jax.tree.leaves(x)[0]))
        x, target = jax.tree.map(lambda leaf: leaf[:, None], (x, target))
        found = jax.vmap(run, in_axes=(None, 0, 0, 0))(weights, x, target, modes)
        output, dx = jax.tree.map(lambda leaf: leaf[:, 0], (found.output, found.dx))
        return Backprop(found.loss, found.grads, found.cache, output, dx)

    return run_each if per_example else run


def loss_and_gradient(loss: Layer, output: Tree, target: Tree, mode: Mode) -> tuple[jax.Array, Tree]:
    """The mean loss, and its gradient for `output`."""
    losses, cache = example_losses(loss, output, target, _apart(mode))
    (doutput, _), _ = loss.backward(
        _weights_of(loss, output, target), cache, jnp.full_like(losses, 1 / len(losses))
    )
    require_dx(doutput, output, "", loss.name)
    return jnp.mean(losses), doutput


def example_losses(loss: Layer, output: Tree, target: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
    """Run `loss` forward, and refuse a result that is not one value an example."""
    losses, cache = loss.forward(_weights_of(loss, output, target), (output, target), mode)
    if getattr(losses, "ndim", None) != 1:
        raise LayerError(
            f"a loss must return one value an example, not {describe(losses)}; sum its other axes",
            "",
            loss.name,
        )
    if not len(losses):
        raise ValueError("the batch is empty: a mean loss needs at least one example")
    return losses, cache


def _weights_of(loss: Layer, output: Tree, target: Tree) -> Weights:
    """The loss's empty weights, which nest when the loss is a chain."""
    weights = jax.eval_shape(lambda x: loss.init(jax.random.key(0), x), abstract((output, target)))
    if jax.tree.leaves(weights):
        raise LayerError(
            "a loss cannot have weights; move the layers that do into the network", "", loss.name
        )
    return weights


def _apart(mode: Mode) -> Mode:
    """A mode for the loss, whose key is none of those that splitting `mode` gives the network's parts."""
    return mode if mode.key is None else Mode(mode.training, jax.random.fold_in(mode.key, 2**31 - 1))
