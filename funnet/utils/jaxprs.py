"""Reading a traced program, or jaxpr."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def programs_in(values: Any) -> Iterator[Any]:
    """Among an operation's parameters, the bodies of a `jit`, `scan`, `cond` or the like."""
    for value in values:
        if isinstance(value, tuple):
            yield from programs_in(value)
        elif hasattr(value, "eqns"):
            yield getattr(value, "jaxpr", value)


def operations_in(program: Any, platform: str | None = None) -> Iterator[Any]:
    """Every operation of a program, and of the programs that it calls, or only those for this `platform`."""
    for operation in program.eqns:
        yield operation
        bodies = list(programs_in(operation.params.values()))
        if platform and (choices := operation.params.get("branches_platforms")):
            bodies = [
                next(
                    body for body, own in zip(bodies, choices, strict=True) if platform in (own or [platform])
                )
            ]
        for body in bodies:
            yield from operations_in(body, platform)


def shapes_in(program: Any) -> list[tuple[int, ...]]:
    """The shape of every array that a program computes."""
    return [
        getattr(each.aval, "shape", ()) for operation in operations_in(program) for each in operation.outvars
    ]


def follow(
    program: Any, given: Sequence[T], rule: Callable[[Any, list[T]], Iterable[T]], other: Callable[[Any], T]
) -> list[T]:
    """Carry a fact about each value through a program, and return the facts about its results.

    Args:
        given: The facts about the program's last arguments.
        rule: From an operation and the facts about its operands, those about its results.
        other: The fact about a constant, or about an argument that is not given.
    """
    facts = dict(zip(map(id, reversed(program.invars)), reversed(given), strict=False))

    def about(variables: Sequence[Any]) -> list[T]:
        return [facts[id(each)] if id(each) in facts else other(each) for each in variables]

    for operation in program.eqns:
        facts |= zip(map(id, operation.outvars), rule(operation, about(operation.invars)), strict=False)
    return about(program.outvars)
