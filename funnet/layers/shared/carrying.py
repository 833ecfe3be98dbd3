"""What every recurrence shares: its starting state, and a state that steps over padding."""

import jax
import jax.numpy as jnp

from funnet.core.errors import LayerError, describe
from funnet.core.gradients import is_float
from funnet.core.paths import shapes_by_path
from funnet.core.types import Tree
from funnet.layers.shared.masks import Mask, spread, zeroed


def sequence_and_state(x: Tree, carry: bool) -> tuple[Tree, Tree]:
    """The two parts of the input. The state is `None` if it is to start at zero."""
    is_pair = isinstance(x, tuple | list) and len(x) == 2
    if carry and not is_pair:
        raise LayerError(
            f"with carry=True the input is the pair (x, state), not {describe(x)}; a state of None is zeros"
        )
    if is_pair and not carry:
        raise LayerError("the input must be one sequence, but is a pair; to give (x, state), use carry=True")
    return (x[0], x[1]) if carry else (x, None)


def starting_state(given: Tree, zeros: Tree) -> Tree:
    """`given` in the structure and dtypes of `zeros`, which stand in for `None`."""
    if given is None:
        return zeros
    if shapes_by_path(given) != shapes_by_path(zeros) or not all(map(is_float, jax.tree.leaves(given))):
        raise LayerError(f"the state must be like {describe(zeros)}, or None, but is {describe(given)}")
    leaves, structure = jax.tree.flatten(zeros)
    pairs = zip(jax.tree.leaves(given), leaves, strict=True)
    return jax.tree.unflatten(structure, [jnp.asarray(leaf, like.dtype) for leaf, like in pairs])


def where_real(real: Mask, new: Tree, old: Tree) -> Tree:
    """`new` in the rows whose step is real, and `old` in the others."""
    if real is None:
        return new
    return jax.tree.map(lambda a, b: jnp.where(spread(real, a.ndim), a, b), new, old)


def real_rows(real: Mask, tree: Tree) -> Tree:
    """`tree`, with zeros in the rows whose step is padding."""
    return jax.tree.map(lambda leaf: zeroed(leaf, real), tree)


def swap_time(tree: Tree) -> Tree:
    """Put time first, as `scan` needs, or put the batch first again."""
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)
