"""What the layers remember of earlier steps.

The prompts are padded in front, so that they all end in one column. The first pass takes them whole, and each
later pass takes one token. In every pass, the layers that remember are called in the same order. So what they
remember is one list, which needs no paths, and a layer that is called twice has two entries.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from funnet.core import LayerError, Tree
from funnet.core.state import record

CANNOT = "generate cannot take it one step at a time"


@record
class Appended:
    """An entry that grows along its last axis but one, as keys do. Any other replaces the one before it."""

    values: Any


class Past:
    """The memory during one traced pass, which begins at the column `start`.

    Attributes:
        first: The column of each example's first real token.
        is_prompt: Whether this is the first pass, with nothing to recall.
    """

    def __init__(
        self, first: jax.Array, start: jax.Array | int = 0, memory: list[Tree] | None = None
    ) -> None:
        self.first, self.start, self.is_prompt = first, start, memory is None
        self._old: Iterator[Tree] = iter(memory or ())
        self.new: list[Tree] = []
        self._trace = get_opaque_trace_state()

    def positions(self, steps: int) -> jax.Array:
        """The number of each of this pass's steps in its own sequence. On padding it is negative."""
        return self.start + jnp.arange(steps, dtype=jnp.int32)[None] - self.first[:, None]

    def recall(self) -> Tree:
        """The calling layer's entry, or `None` in the first pass."""
        return None if self.is_prompt else next(self._old)

    def remember(self, entry: Tree) -> None:
        """Leave the calling layer's entry for the next pass."""
        if self._trace != get_opaque_trace_state():
            raise LayerError(f"{CANNOT}: your combinator must call it outside any scan, jit or vmap")
        self.new.append(entry)

    def inside(self, memory: list[Tree] | None, run: Callable[[], Tree]) -> tuple[Tree, list[Tree]]:
        """`run()` with a list of its own, as the body of a scan needs, and what it left there."""
        outer = self._old, self.new, self._trace
        self._old, self.new, self._trace = iter(memory or ()), [], get_opaque_trace_state()
        try:
            return run(), self.new
        finally:
            self._old, self.new, self._trace = outer


def with_room(entries: list[Tree], columns: int) -> list[Tree]:
    """The memory after the first pass, with room for this many columns in all."""

    def widened(entry: Any) -> Any:
        if not is_appended(entry):
            return entry
        values = entry.values
        return Appended(
            jnp.pad(values, [(0, 0)] * (values.ndim - 2) + [(0, columns - values.shape[-2]), (0, 0)])
        )

    return jax.tree.map(widened, entries, is_leaf=is_appended)


def updated(memory: list[Tree], entries: list[Tree], column: jax.Array | int) -> list[Tree]:
    """The memory after a later pass. XLA writes the one new column in place."""

    def update(old: Any, new: Any) -> Any:
        if not is_appended(old):
            return new
        return Appended(jax.lax.dynamic_update_slice_in_dim(old.values, new.values, column, axis=-2))

    return jax.tree.map(update, memory, entries, is_leaf=is_appended)


def is_appended(node: object) -> bool:
    """For use as `is_leaf`."""
    return isinstance(node, Appended)
