"""A term of the loss that comes from the middle of a network."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.analysis.automatic import lift
from funnet.core import Layer, LayerError, Mode, Tree, Weights, describe
from funnet.core.builtin import builtin
from funnet.core.calls import Part, PartCache
from funnet.core.gradients import abstract, add_gradients, as_gradient, is_float
from funnet.core.notes import PenaltyNote
from funnet.guards.guarded import weightless


class _PenaltyCache(NamedTuple):
    note: PenaltyNote
    own: PartCache


@builtin
def penalty(f: Callable[[Tree], jax.Array] | Layer, *, name: str = "penalty") -> Layer:
    """A layer that returns its input `x` unchanged, and adds `f(x)` to the loss.

    `backprop`, `train` and `mean_loss` include the penalty in the loss. Anywhere else, the layer acts as
    `identity`. `x` reaches the loss in two ways, so `dx` is `dy` plus the gradient that comes back through
    `f`.

    Args:
        f: A JAX function, which autodiff differentiates, or a layer without weights. It must return one value
            for each example.
        name: The name under which `backprop` and `train` report the penalty.

    Examples:
        >>> import funnet as fn
        >>> sparse = penalty(lambda h: 0.01 * abs(h).sum(axis=1), name="sparsity")
        >>> net = fn.dense(8) >> fn.relu() >> sparse >> fn.dense(2)
    """
    if not callable(f):
        raise TypeError(f"a penalty takes a function of x, or a layer, not {f!r}")
    if not (isinstance(name, str) and name):
        raise ValueError(f"a penalty's name must be a string that is not empty, not {name!r}")
    part = Part(f if isinstance(f, Layer) else lift(f))

    def no_weights_for(x: Tree) -> Weights:
        weights = jax.eval_shape(lambda x: part.init(jax.random.key(0), x), abstract(x))
        if jax.tree.leaves(weights):
            raise LayerError(
                "its layer cannot have weights; put those before the penalty, in a branch or wire"
            )
        return weights

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, _PenaltyCache]:
        values, own = part.forward(no_weights_for(x), x, mode)
        batch = jnp.shape(jax.tree.leaves(x)[0])[:1]
        if getattr(values, "shape", None) != batch or not batch or not is_float(values):
            raise LayerError(
                f"it must give one float an example, but turns {describe(x)} into {describe(values)}; "
                "sum the other axes, and leave the mean over the batch to the loss"
            )
        return x, _PenaltyCache(PenaltyNote(values, jnp.ones(batch, bool), None, name), own)

    def backward(weights: Weights, cache: _PenaltyCache, dy: Tree) -> tuple[Tree, Weights]:
        if cache.note.dvalues is None:
            return dy, ()
        x = cache.own.x.tree
        through_f, _ = part.backward(no_weights_for(x), cache.own, cache.note.dvalues)
        return add_gradients(as_gradient(dy, x), through_f), ()

    return weightless(forward, backward, "penalty")
