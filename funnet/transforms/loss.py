"""Terms of the objective that are made of a user's formula: a loss, and a penalty inside the network."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Layer, LayerError, Mode, Part, Tree, Weights, builtin, describe, formula, no_weights
from funnet.core.channels import PenaltyNote
from funnet.core.part import PartCache, output_like, weights_of
from funnet.transforms.automatic import lift
from funnet.utils.arguments import require_flag
from funnet.utils.errors import MISMATCHES
from funnet.utils.gradients import ShapeTree, abstract, add_gradients, as_gradient, has_floats, is_float, wide
from funnet.utils.padded import Mask, masked
from funnet.validation.guarded import guarded, weightless
from funnet.validation.inputs import floats, is_pair
from funnet.validation.padding import real_in_both
from funnet.validation.targets import as_values, prediction_and_target


class _LossCache(NamedTuple):
    own: PartCache
    target: ShapeTree
    terms: ShapeTree
    mask: Mask


@builtin
@formula("losses = sum(function(prediction, target))", "dprediction = function.backward(dlosses)")
def loss(function: Callable[[jax.Array, jax.Array], jax.Array] | Layer) -> Layer:
    """Make a loss from a formula of your own. An example's loss is the sum of `function(prediction, target)`.

    The function gets two arrays of the prediction's shape, in float32 or wider. An integer label becomes a
    one-hot row, and a target `(n,)` is reshaped to fit a prediction `(n, 1)`. Nothing is broadcast. If the
    data has no target, the function gets `None` for it.

    It returns a term for each element, or it may sum over the last axes itself. Terms on padding are left
    out. The terms are added up, so each gets its example's `dy`, which then goes back through `function`.

    Args:
        function: A JAX function of `(prediction, target)`, which autodiff differentiates. Or a layer without
            weights, whose input is that pair.

    Examples:
        >>> quartic = loss(lambda y, t: (y - t) ** 4)
        >>> quartic((), (jnp.array([[1.0], [3.0]]), jnp.ones(2))).tolist()
        [0.0, 16.0]
    """
    if not callable(function):
        raise TypeError(f"a loss takes a function of (prediction, target), or a layer, not {function!r}")
    layer = function if isinstance(function, Layer) else lift(lambda pair: function(*pair))
    part = Part(layer)

    def forward(weights: Weights, x: Tree, mode: Mode, mask: Mask = None) -> tuple[jax.Array, _LossCache]:
        prediction, target = x
        y = prediction.astype(wide(prediction.dtype))
        with jax.numpy_rank_promotion("allow"):
            t = None if target is None else as_values(target, y, "values")
        terms, own = part.forward(weights_of(layer, y, t), (y, t), mode)
        _require_terms(terms, y.shape, mask)
        _require_kept_axes(layer, y, terms, mask)
        losses = jnp.sum(masked(terms, mask), axis=range(1, terms.ndim))
        return losses, _LossCache(own, ShapeTree.of(target), ShapeTree.of(terms), mask)

    def backward(weights: Weights, cache: _LossCache, dy: jax.Array) -> tuple[Tree, Weights]:
        target, terms = cache.target.tree, cache.terms.tree
        dterms = jnp.broadcast_to(jnp.expand_dims(dy, range(1, terms.ndim)), terms.shape)
        own_weights = weights_of(layer, *cache.own.x.tree)
        (dprediction, dt), _ = part.backward(own_weights, cache.own, masked(dterms, cache.mask))
        return (dprediction, dt.reshape(target.shape) if has_floats(target) else None), ()

    bare = Layer(
        no_weights, forward, backward, name="loss", parts={"": layer}, rebuild=lambda parts: loss(parts[""])
    )
    return guarded(bare, takes=_prediction_and_any_target, padding=real_in_both, independent="examples")


def _prediction_and_any_target(x: Tree) -> None:
    if is_pair(x) and x[1] is None:
        return floats("batch", "...")(x[0])
    return prediction_and_target("values")(x)


def _require_kept_axes(layer: Layer, y: jax.Array, terms: jax.Array, mask: Mask) -> None:
    """Where two axes are equally long, only a trace at other sizes can tell which one was summed."""
    kept = 1 if mask is None else mask.ndim
    if terms.shape == y.shape or len(set(y.shape)) == y.ndim:
        return
    other = jax.ShapeDtypeStruct((*(1013, 1009)[:kept], *y.shape[kept:]), y.dtype)
    try:
        other_terms = output_like(layer, weights_of(layer, other, other), (other, other))
    except MISMATCHES:  # It holds constants of the batch's own shape.
        return
    if other_terms.shape[:kept] != other.shape[:kept]:
        raise LayerError(
            f"its function sums over the {'batch' if kept == 1 else 'batch or the steps'}; keep the first "
            f"axes {y.shape[:kept]}, and sum only over the last ones"
        )


def _require_terms(terms: Tree, shape: tuple[int, ...], mask: Mask) -> None:
    """The terms must have the prediction's first axes: the batch, and the steps if some are padding."""
    kept = 1 if mask is None else mask.ndim
    allowed = [shape[:rank] for rank in range(kept, len(shape) + 1)]
    allowed += [(*shape[:rank], 1) for rank in range(kept, len(shape))]  # As from `keepdims=True`.
    if getattr(terms, "shape", None) not in allowed or not is_float(terms):
        reason = "the mean over the batch is taken later" if kept == 1 else "padding must be left out"
        raise LayerError(
            f"its function must give floats of the prediction's shape {shape}, or their sum over the last "
            f"axes, but gives {describe(terms)}; keep the first axes {shape[:kept]}, since {reason}"
        )


class _PenaltyCache(NamedTuple):
    note: PenaltyNote
    own: PartCache


@builtin
@formula("y = x; losses += f(x)", "dx = dy + f.backward(dlosses)")
def penalty(
    f: Callable[[Tree], jax.Array] | Layer, *, name: str = "penalty", whole_batch: bool = False
) -> Layer:
    """A layer that returns its input `x` unchanged, and adds `f(x)` to the loss.

    `backprop`, `train` and `mean_loss` include the penalty in the loss. Anywhere else, the layer acts as
    `identity`. `x` reaches the loss in two ways, so `dx` is `dy` plus the gradient that comes back through
    `f`.

    Penalties with one name are added together. On a `Padded`, `f` must leave out the padding itself. With
    `whole_batch`, `f` sees one microbatch at a time, and per-example gradients are refused.

    Args:
        f: A JAX function, which autodiff differentiates, or a layer without weights. It must return one value
            for each example.
        name: The name under which `backprop` and `train` report the penalty.
        whole_batch: If true, `f` returns one number for the whole batch, as a load-balancing loss does.

    Examples:
        >>> import funnet as fn
        >>> sparse = penalty(lambda h: 0.01 * abs(h).sum(axis=1), name="sparsity")
        >>> net = fn.dense(8) >> fn.relu() >> sparse >> fn.dense(2)
    """
    if not callable(f):
        raise TypeError(f"a penalty takes a function of x, or a layer, not {f!r}")
    if not (isinstance(name, str) and name):
        raise ValueError(f"a penalty's name must be a string that is not empty, not {name!r}")
    require_flag(whole_batch, "a penalty's whole_batch")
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
        if whole_batch:
            if getattr(values, "shape", None) != () or not is_float(values):
                raise LayerError(f"with whole_batch=True it must give one float, not {describe(values)}")
            values = jnp.broadcast_to(values, batch)  # Each example has it, so their mean does.
        if getattr(values, "shape", None) != batch or not batch or not is_float(values):
            raise LayerError(
                f"it must give one float an example, but turns {describe(x)} into {describe(values)}; "
                "sum the other axes, and leave the mean over the batch to the loss, or pass whole_batch=True"
            )
        return x, _PenaltyCache(PenaltyNote(values, jnp.ones(batch, bool), None, name), own)

    def backward(weights: Weights, cache: _PenaltyCache, dy: Tree) -> tuple[Tree, Weights]:
        if cache.note.dvalues is None:
            return dy, ()
        x, dvalues = cache.own.x.tree, cache.note.dvalues
        through_f, _ = part.backward(no_weights_for(x), cache.own, dvalues.sum() if whole_batch else dvalues)
        return add_gradients(as_gradient(dy, x), through_f), ()

    return weightless(forward, backward, "penalty", decode=lambda weights, x, state, at: (x, ()))
