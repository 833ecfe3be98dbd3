"""Calling an optax optimiser, whatever it asks for, and refusing one that `train` cannot serve."""

import itertools
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from funnet.core import Tree, Weights, describe
from funnet.utils.gradients import abstract, wide, zero_gradient
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import compiled, is_key
from funnet.utils.trees import differences, shapes_by_path

_PER_EXAMPLE = (
    "the optimizer expects a gradient for each example, as optax.contrib.dpsgd does, but train gives it the "
    "batch's mean; clip with train(clip_examples=...), and add noise with optax.add_noise"
)
_LOOKAHEAD = (
    "optax.lookahead needs a fast and a slow copy of the weights, in a LookaheadParams, and train keeps one; "
    "use train(average=...) for slow weights, or fn.backprop in a loop of your own"
)


class CannotServe(ValueError):
    """The optimiser called a function of its `Offer` that this way of training does not have."""


class Offer(NamedTuple):
    """What an optimiser may ask about a batch, under optax's names.

    Attributes:
        value: The mean loss.
        value_fn: The mean loss as a function of the weights, for a line search.
        obj_fn: The same, for an optimiser that differentiates it twice, such as Sophia.
        grad_fn: The gradient as a function of the weights and the number of an inner step, for SAM.
    """

    value: jax.Array
    value_fn: Callable[[Weights], jax.Array]
    obj_fn: Callable[[Weights], jax.Array]
    grad_fn: Callable[[Weights, int], Weights]


def require_optimizer(optimizer: object) -> None:
    """Refuse anything without optax's two functions."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"the optimizer must be optax's, such as optax.adam(1e-3), not {describe(optimizer)}")


def updated(
    optimizer: Any, grads: Weights, state: Tree, weights: Weights, objective: Offer, **statistics: Tree
) -> tuple[Weights, Tree]:
    """The weights and the optimiser's state after one update."""
    offered = {**objective._asdict(), "grad": grads}
    updates, state = _call(optimizer, (grads, state, weights), offered, statistics)
    shapes = [grad.shape for grad in jax.tree.leaves(grads)]
    has_lost_an_axis = [jnp.shape(each) for each in jax.tree.leaves(updates)] == [s[1:] for s in shapes]
    if has_lost_an_axis and any(len(shape) > 1 for shape in shapes):  # Broadcasting would hide that.
        raise ValueError(_PER_EXAMPLE)
    return optax.apply_updates(weights, updates), state


def _call(
    optimizer: Any, arguments: tuple[Tree, ...], offered: Mapping[str, Any], statistics: Mapping[str, Tree]
) -> tuple[Weights, Tree]:
    """Call `update` with those of the `offered` arguments that it wants.

    A wrapper's signature does not show what the optimisers inside it take. So the usual ones are tried, and
    then each other choice, the nearest first. This happens only while the step is traced.
    """
    takes_extras = isinstance(optimizer, optax.GradientTransformationExtraArgs)
    usual, errors = {"value", "grad", "value_fn"} if takes_extras else set[str](), []
    for count in range(len(offered) + 1):
        for changed in itertools.combinations(offered, count):
            given = {name: offered[name] for name in usual.symmetric_difference(changed)}
            try:
                return optimizer.update(*arguments, **given, **statistics)
            except CannotServe:
                raise
            except (TypeError, ValueError) as error:
                errors.append((len(traceback.extract_tb(error.__traceback__)), -len(given), error))
    *_, failure = max(errors, key=lambda each: each[:2])  # The call that got furthest says most.
    if not isinstance(failure, TypeError):
        raise failure
    raise TypeError(
        f"{failure}; train can give the optimizer only {', '.join(sorted(offered))}. It gives factors, "
        "squares and taps only with statistics=True. For anything else, use fn.backprop in a loop of your own"
    ) from failure


def first_state(optimizer: Any, weights: Weights, has_statistics: bool) -> Tree:
    """The optimiser's state before the first step, in the shapes and dtypes that it has in the long run.

    A compiled loop needs those to stay the same, but an update may widen a dtype or broadcast a shape.
    """
    state = optimizer.init(weights)
    for kind, reason in (
        (optax.contrib.DifferentiallyPrivateAggregateState, _PER_EXAMPLE),
        (optax.LookaheadState, _LOOKAHEAD),
    ):
        if _holds(state, kind):
            raise ValueError(reason)

    def fitted(leaf: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        return leaf if is_key(leaf) else jnp.broadcast_to(jnp.asarray(leaf, like.dtype), like.shape)

    # An update that needs statistics cannot be tried without a batch.
    like = abstract(state) if has_statistics else _lasting(optimizer, *abstract((weights, state)))
    return jax.tree.map(fitted, state, like)


def _lasting(optimizer: Any, weights: Weights, state: Tree) -> Tree:
    for _ in range(4):  # A wider dtype can spread from one array to the next.
        old, state = state, abstract(_trial.eval_shape(optimizer, weights, state)[1])
        if shapes_by_path(state).keys() != shapes_by_path(old).keys():
            break
        if jax.tree.flatten(state) == jax.tree.flatten(old):
            return state
    raise ValueError(
        "the optimizer's state must keep its structure and shapes, for train's compiled loop to carry it, "
        f"but after an update {differences(shapes_by_path(state), shapes_by_path(old)) or 'it is another'}"
    )


def is_cheap(optimizer: Any, weights: Weights, state: Tree) -> bool:
    """Whether an update may be computed twice: it has no matrix product, search or side effect."""
    program = _trial.trace(optimizer, *abstract((weights, state))).jaxpr
    names = {operation.primitive.name for operation in operations_in(program)}
    return not program.effects and names.isdisjoint({"dot_general", "while", "scan"})


def trial_update(
    optimizer: Any, weights: Weights, state: Tree, given: Weights = None, **statistics: Tree
) -> tuple[Weights, Tree]:
    """An update for a made-up loss, and the `given` gradients or zeros.

    It is only traced. The loss has a product, as a network does.
    """
    dtype = wide(jnp.result_type(*(leaf.dtype for leaf in jax.tree.leaves(weights)), jnp.bfloat16))

    def loss(weights: Weights) -> jax.Array:
        products = (jnp.vdot(leaf, leaf).real for leaf in jax.tree.leaves(weights))
        return jnp.real(sum(products, jnp.zeros((), dtype)))

    def grads(weights: Weights, number: int) -> Weights:
        return jax.tree.map(lambda zero: zero + loss(weights).astype(zero.dtype), zero_gradient(weights))

    objective = Offer(jnp.zeros((), dtype).real, loss, loss, grads)
    given = zero_gradient(weights) if given is None else given
    return updated(optimizer, given, state, weights, objective, **statistics)


_trial = compiled(fixed=1)(trial_update)


def _holds(state: Tree, kind: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)
