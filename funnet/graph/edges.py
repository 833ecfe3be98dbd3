"""The local derivative on an edge, and a walk's results as whole derivatives. Steps and paths need both."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core.tracers import known
from funnet.graph.node import Node
from funnet.graph.passes import Tape, basis

_LARGEST_JACOBIAN = 2**20  # Entries. Propagation never needs one, so a larger one is not made just for show.


class Local(NamedTuple):
    """The derivative of a node by one operand: a slope for each entry, a Jacobian, or a Jacobian's shape."""

    derivative: Any
    elementwise: bool


def local_derivatives(tape: Tape, node: Node) -> dict[int, Local]:
    """The local derivative on each edge into `node` that carries a gradient, by the operand's position."""
    y, operands = tape.values[node], [tape.values[operand] for operand in node.operands]

    def pulled(dy: jax.Array) -> dict[int, jax.Array]:
        return {position: change for position, _, change in tape.pull(node, dy)}

    def is_elementwise(x: jax.Array) -> bool:
        return x.shape == y.shape and (not y.ndim or getattr(tape.layers[node], "is_elementwise", False))

    slopes = pulled(jnp.ones_like(y))
    found = {at: Local(result(slope), True) for at, slope in slopes.items() if is_elementwise(operands[at])}
    if others := [at for at in slopes if at not in found]:
        if y.size * (y.size + sum(x.size for x in operands)) <= _LARGEST_JACOBIAN or not y.ndim:
            jacobians = from_each_entry(y, pulled)
        else:
            jacobians = {at: jax.ShapeDtypeStruct(y.shape + operands[at].shape, y.dtype) for at in others}
        found |= {at: Local(jacobians[at], False) for at in others}
    return found


def from_each_entry(start: jax.Array, walk: Callable[[jax.Array], Any]) -> Any:
    """Walk back from a change of 1 in each entry of `start`. Each result gains the axes of `start` first."""
    if not start.ndim:
        return jax.tree.map(result, walk(jnp.ones_like(start)))
    found = jax.vmap(walk)(basis(start))
    return jax.tree.map(lambda rows: result(rows).reshape(start.shape + rows.shape[1:]), found)


def result(array: Any) -> Any:
    """A NumPy array or scalar, which unlike JAX's stays float64. A tracer is left as it is."""
    values = known(array)
    return array if values is None else values[()]
