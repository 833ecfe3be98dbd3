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


def shapes_in(program: Any) -> Iterator[tuple[int, ...]]:
    """The shape of every array that a program computes."""
    for step in program.eqns:
        yield from (getattr(result.aval, "shape", ()) for result in step.outvars)
        for body in programs_in(step.params.values()):
            yield from shapes_in(body)
