"""Products of arrays: `@` and `einsum`. Each is linear in any one operand while the others stay fixed."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from funnet.graph.operator import Arrays, Changes, operator, unbroadcast
from funnet.graph.subscripts import Subscripts


def _matmul_pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
    """`da = dy @ bᵀ` and `db = aᵀ @ dy`, with a vector as one row on the left or one column on the right."""
    a, b = operands
    if b.ndim == 1:
        b, dy = b[:, None], dy[..., None]
    if a.ndim == 1:
        a, dy = a[None], dy[..., None, :]
    gradients = unbroadcast(dy @ b.mT, a.shape), unbroadcast(a.mT @ dy, b.shape)
    return [gradient.reshape(x.shape) for gradient, x in zip(gradients, operands, strict=True)]


def _matmul_push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array:
    (a, b), (da, db) = operands, changes
    return jnp.zeros_like(y) + (0 if da is None else da @ b) + (0 if db is None else a @ db)


def _matmul_mixes(ranks: Sequence[int], at: int) -> int:
    """Times one matrix on the right, each row on the left stays apart."""
    return ranks[0] - 1 if at == 0 and ranks[1] <= 2 else 0


matmul = operator("matmul", jnp.matmul, _matmul_pull, _matmul_push, _matmul_mixes, "@", "computes")


def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    """Einstein summation, as in NumPy. JAX chooses the order of the products, whatever `optimize` says."""
    written = Subscripts.parse(subscripts, len(operands))

    def value(*operands: jax.Array) -> jax.Array:
        full = written.for_ranks([x.ndim for x in operands])
        full.require_sizes([x.shape for x in operands])
        return jnp.einsum(str(full), *operands)

    def pull(operands: Arrays, y: jax.Array, dy: jax.Array) -> Changes:
        full = written.for_ranks([x.ndim for x in operands])
        factors = [*zip(full.inputs, operands, strict=True), (full.output, dy)]
        return [
            _einsum_gradient(*factors[at], factors[:at] + factors[at + 1 :]) for at in range(len(operands))
        ]

    def push(operands: Arrays, y: jax.Array, changes: Changes) -> jax.Array:
        """The product rule: one term for each operand that changes."""
        changed = [(at, dx) for at, dx in enumerate(changes) if dx is not None]
        return reduce(jnp.add, (value(*operands[:at], dx, *operands[at + 1 :]) for at, dx in changed))

    def first_mixed(ranks: Sequence[int], at: int) -> int:
        """An axis stays apart if the output has its index at the same place, and it is on no diagonal."""
        full = written.for_ranks(ranks)
        own = full.inputs[at]
        stays = [full.output.find(index) == axis and own.count(index) == 1 for axis, index in enumerate(own)]
        return [*stays, False].index(False)

    return operator("einsum", value, pull, push, first_mixed, f"einsum[{written}]", "computes")(*operands)


def _einsum_gradient(indices: str, x: jax.Array, others: Sequence[tuple[str, jax.Array]]) -> jax.Array:
    """The einsum of `dy` and the other operands, whose output has the indices of `x`."""
    # An axis of size 1 was broadcast, so its gradient is a sum. An index that no other factor varies
    # along was only summed over, so the gradient is the same all along it.
    varying = {index for own, factor in others for index, n in zip(own, factor.shape, strict=True) if n != 1}
    kept = [
        axis
        for axis, index in enumerate(indices)
        if index in varying and x.shape[axis] != 1 and indices.index(index) == axis
    ]
    inputs, factors = zip(*others, strict=True)
    summed = jnp.einsum(str(Subscripts(inputs, "".join(indices[axis] for axis in kept))), *factors)
    dx = lax.broadcast_in_dim(summed, x.shape, kept)

    # An index that `x` has twice reads a diagonal, and the entries off it get no gradient.
    for axis, index in enumerate(indices):
        if (first := indices.index(index)) != axis:
            rows, columns = (lax.broadcasted_iota(int, x.shape, at) for at in (first, axis))
            dx = jnp.where(rows == columns, dx, 0)
    return dx
