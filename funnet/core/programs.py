"""Reading a traced program."""

from collections.abc import Iterator
from typing import Any


def programs_in(values: Any) -> Iterator[Any]:
    """Among an operation's parameters, the bodies of a `jit`, `scan`, `cond` or the like."""
    for value in values:
        if isinstance(value, tuple):
            yield from programs_in(value)
        elif hasattr(value, "eqns"):
            yield getattr(value, "jaxpr", value)
