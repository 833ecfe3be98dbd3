"""Where a rule's state sits: among its layer's weights, so that whatever carries those carries it too."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from funnet.core import LayerError, Tree, Weights, describe
from funnet.core.channels import Message, message
from funnet.core.errors import outline
from funnet.core.gradients import is_float
from funnet.core.paths import by_path, differences, shapes_by_path
from funnet.core.state import RuleState, is_state

_KEY = "rule"


def with_new_state(weights: Weights, state: Tree) -> Weights:
    """A layer's weights, with what the rule's `init` returned."""
    if not isinstance(weights, Mapping | tuple | list):
        raise LayerError(f"a rule's state needs weights in a dict or a tuple, not {describe(weights)}")
    if isinstance(weights, Mapping) and _KEY in weights:
        raise LayerError(
            f"a rule's state goes under the key {_KEY!r}, which this layer's weights already have"
        )
    if not jax.tree.leaves(state):
        raise LayerError(f"the rule's init must return its state, but returned {state!r}")
    for path, leaf in by_path(state).items():
        if not is_float(leaf):
            raise LayerError(
                f"a rule's state must be floats, even for a count, but {path or 'it'} is {describe(leaf)}"
            )
    return joined(weights, jax.tree.map(lambda leaf: RuleState(jnp.asarray(leaf)), state))


def joined(weights: Weights, state: Tree) -> Weights:
    """`weights`, with `state` under the key `rule`, or as a last entry."""
    return {**weights, _KEY: state} if isinstance(weights, Mapping) else (*weights, state)


def parted(weights: Weights) -> tuple[Weights, Tree]:
    """What `joined` was given."""
    own, state = weights, None
    if isinstance(weights, Mapping):
        own, state = {key: value for key, value in weights.items() if key != _KEY}, weights.get(_KEY)
    elif isinstance(weights, tuple | list) and weights:
        own, state = tuple(weights[:-1]), weights[-1]
    leaves = jax.tree.leaves(state, is_leaf=is_state)
    if not (leaves and all(isinstance(leaf, RuleState) for leaf in leaves)):
        raise LayerError(
            f"its rule has state, which is missing from the weights, {outline(weights)}; "
            "pass the weights that the init of the network with the rule made"
        )
    return own, state


def values_in(state: Tree) -> Tree:
    """The state as the rule sees it, in plain arrays."""
    return jax.tree.map(lambda leaf: leaf.value, state, is_leaf=is_state)


def next_state_messages(own: Weights, state: Tree, new: Tree) -> list[Message]:
    """A message for each array of the `new` state, at its path among the weights."""
    if faults := differences(shapes_by_path(new), shapes_by_path(state)):
        raise LayerError(f"the rule must return a state like the one that it was given, but {faults}")
    nothing = jax.tree.map(lambda weight: None, own, is_leaf=is_state)
    old, new = by_path(joined(nothing, state)), by_path(joined(nothing, new))
    return [message("state", path, jnp.asarray(new[path], leaf.dtype)) for path, leaf in old.items()]
