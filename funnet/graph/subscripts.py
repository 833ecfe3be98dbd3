"""The subscripts of an einsum, such as `"...ij,...jk->...ik"`, read by NumPy's rules."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from funnet.display.table import counted

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@dataclass(frozen=True)
class Subscripts:
    """The indices of each operand and of the output. Each is a letter, and `...` stands for any number."""

    inputs: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    @staticmethod
    def parse(text: Any, operands: int) -> "Subscripts":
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
        return Subscripts(inputs, output)

    def for_ranks(self, ranks: Sequence[int]) -> "Subscripts":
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
        return Subscripts(inputs, self.output.replace("...", letters))

    def require_sizes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Refuse an index with two sizes. Between operands, but not within one, a size of 1 is broadcast."""
        sizes: dict[str, int] = {}
        for term, shape in zip(self.inputs, shapes, strict=True):
            for index, size in zip(term, shape, strict=True):
                between = 1 if size == 1 else sizes.setdefault(index, size)
                for other in between, shape[term.index(index)]:
                    if other != size:
                        raise ValueError(f"the index {index} of '{self}' has the sizes {other} and {size}")
