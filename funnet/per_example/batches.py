"""The batch's axis, and which layers are known to keep the examples apart along it."""

import jax

from funnet.core import Layer, Tree
from funnet.core.builtin import unedited
from funnet.core.gradients import abstract
from funnet.core.layer import tap_around

_RUN_USERS_CODE = "activation", "automatic", "lift", "penalty", "wire"


def is_plain_builtin(layer: Layer) -> bool:
    """Whether the layer is a built-in whose own functions run no code of the user's."""
    if (inside := tap_around(layer)) is not None:
        return is_plain_builtin(inside.layer)
    return unedited(layer) not in (None, *_RUN_USERS_CODE)


def batch_of(x: Tree) -> int:
    """The length of the first axis."""
    return (*jax.numpy.shape(jax.tree.leaves(x)[0]), 0)[0]


def with_batch(x: Tree, batch: int) -> Tree:
    """The shapes of `x` for another number of examples."""
    size = batch_of(x)
    return jax.tree.map(
        lambda a: a.update(shape=(batch, *a.shape[1:])) if a.shape[:1] == (size,) else a, abstract(x)
    )
