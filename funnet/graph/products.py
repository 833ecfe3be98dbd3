"""Products of arrays: `@` and `einsum`. Each is linear in any one operand while the others stay fixed."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from funnet.graph.operator import Arrays, Changes, operator
from funnet.utils.display import counted
from funnet.utils.gradients import unbroadcast

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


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
    written = _Subscripts.parse(subscripts, len(operands))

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
    summed = jnp.einsum(str(_Subscripts(inputs, "".join(indices[axis] for axis in kept))), *factors)
    dx = lax.broadcast_in_dim(summed, x.shape, kept)

    # An index that `x` has twice reads a diagonal, and the entries off it get no gradient.
    for axis, index in enumerate(indices):
        if (first := indices.index(index)) != axis:
            rows, columns = (lax.broadcasted_iota(int, x.shape, at) for at in (first, axis))
            dx = jnp.where(rows == columns, dx, 0)
    return dx


@dataclass(frozen=True)
class _Subscripts:
    """The indices of an einsum's operands and output, by NumPy's rules, as in `"...ij,...jk->...ik"`."""

    inputs: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    @staticmethod
    def parse(text: Any, operands: int) -> "_Subscripts":
        """Without `->`, the output is any `...`, and then the indices that occur once, in sorted order."""
        if not isinstance(text, str):
            raise TypeError(
                "np.einsum of graph nodes takes its subscripts first, as a string like 'ij,jk->ik'"
            )
        left, arrow, output = text.replace(" ", "").partition("->")
        inputs = tuple(left.split(","))
        if not all(_TERM.fullmatch(term) for term in (*inputs, output)):
            raise ValueError(
                f"each term of einsum's subscripts must be letters with at most one '...': {text!r}"
            )
        if len(inputs) != operands:
            raise ValueError(
                f"the subscripts {text!r} are for {counted(len(inputs), 'operand')}, not {operands}"
            )
        if not arrow:
            once = "".join(sorted(index for index in left if index.isalpha() and left.count(index) == 1))
            output = f"...{once}" if "..." in left else once
        for index in output.replace("...", ""):
            if index not in left:
                raise ValueError(f"the output of {text!r} has the index {index}, which no operand has")
            if output.count(index) > 1:
                raise ValueError(f"the output of {text!r} has the index {index} more than once")
        return _Subscripts(inputs, output)

    def for_ranks(self, ranks: Sequence[int]) -> "_Subscripts":
        """With unused letters for each `...`. Those axes line up from the right, as in broadcasting."""
        unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(self.inputs, ranks, strict=True)]
        for term, rank, count in zip(self.inputs, ranks, unnamed, strict=True):
            if count < 0 or (count > 0 and "..." not in term):
                raise ValueError(f"the subscripts {term!r} do not fit an operand of rank {rank}")
        if (most := max(unnamed)) and "..." not in self.output:
            raise ValueError(f"the output of '{self}' needs '...' too; to sum over those axes, name them")
        letters = "".join(letter for letter in string.ascii_letters if letter not in str(self))[:most]
        pairs = zip(self.inputs, unnamed, strict=True)
        inputs = tuple(term.replace("...", letters[most - count :]) for term, count in pairs)
        return _Subscripts(inputs, self.output.replace("...", letters))

    def require_sizes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Refuse an index with two sizes. Between operands, but not within one, a size of 1 is broadcast."""
        sizes: dict[str, int] = {}
        for term, shape in zip(self.inputs, shapes, strict=True):
            for index, size in zip(term, shape, strict=True):
                between = 1 if size == 1 else sizes.setdefault(index, size)
                for other in between, shape[term.index(index)]:
                    if other != size:
                        raise ValueError(f"the index {index} of '{self}' has the sizes {other} and {size}")
