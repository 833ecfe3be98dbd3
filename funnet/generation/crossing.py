"""Whether a traced network keeps its steps, or its prompts, apart.

It is traced with a prime number of them, which divides none of its other sizes. An axis then runs along them
exactly if the prime divides its size, however the code has moved or merged the axes. What is not known to
keep them apart counts as a crossing.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from funnet.core.programs import follow, programs_in
from funnet.core.tracers import known, unwrap_key

IN_ORDER, LAST_STEP = "funnet.in_order", "funnet.last_step"
"""Names for `checkpoint_name`: an array of the shape `(batch, time, ...)`, and one made of the last step."""

_RESHAPING = "reshape", "broadcast_in_dim", "squeeze", "transpose", "iota"


class Crossing(NamedTuple):
    """What mixes the steps or the prompts, in words, and the `named_scope`s that it stands in."""

    reason: str
    scopes: str


Fact: TypeAlias = Crossing | int | None
"""What is known of an array, unless it comes from a crossing.

A number says how many neighbours along its axis belong to one step, which is 1 unless axes have been merged.
It is 0 for what comes from the last step alone. `None` says that the array is the same for all steps.
"""


@dataclass
class Reader:
    """Follows `size` steps or prompts, which begin on this `axis`, through a program.

    Attributes:
        crossings: Those that reach an array that is named `IN_ORDER`. Any other is unused, and does no harm.
        uses: Each operation that computes something, as its scopes, its name and its constants.
    """

    what: str
    axis: int
    size: int
    crossings: list[Crossing] = field(default_factory=list)
    uses: set[tuple[str, ...]] = field(default_factory=set)

    def read(self, program: Any) -> "Reader":
        """Read a closed jaxpr."""
        self._constants = dict(zip(map(id, program.jaxpr.constvars), program.consts, strict=True))
        self._follow(program.jaxpr, [], "")
        return self

    def _follow(self, program: Any, given: list[Fact], scopes: str) -> list[Fact]:
        def other(variable: Any) -> Fact:
            return Crossing("", scopes) if self._axes(variable) and variable not in program.invars else None

        return follow(program, given, partial(self._results, scopes), other)

    def _results(self, outer: str, operation: Any, operands: list[Fact]) -> list[Fact]:
        name, scopes = operation.primitive.name, f"{outer}/{operation.source_info.name_stack}"
        values = (getattr(each, "val", self._constants.get(id(each))) for each in operation.invars)
        if name not in _RESHAPING:
            self.uses.add((scopes, name, *(str(known(unwrap_key(value))) for value in values)))
        constant = Crossing(f"it has a constant for each of the {self.what}", scopes)
        operands = [constant if isinstance(each, Crossing) and not each.reason else each for each in operands]
        across = Crossing(f"its operation {name} works across the {self.what}", scopes)
        if name == "name" and operation.params["name"] in (IN_ORDER, LAST_STEP):
            return [self._named(operation, operands[0], scopes)]
        if name.endswith(("callback", "_call")) and not name.startswith(("custom", "closed")):
            is_given = any(map(self._axes, operation.invars))  # It runs code that no trace can show.
            return [across if is_given else _merged(operands, across)] * len(operation.outvars)
        if any(programs_in(operation.params.values())) and not name.startswith(("reduce", "scatter")):
            return self._called(operation, operands, across)
        return [
            self._result(operation, result, _merged(operands, across), across) for result in operation.outvars
        ]

    def _named(self, operation: Any, fact: Fact, scopes: str) -> Fact:
        [array] = operation.invars
        if not (axes := self._axes(array)) and operation.params["name"] == LAST_STEP:
            return 0
        if isinstance(fact, Crossing):
            self.crossings.append(fact)
        elif axes and (axes != [self.axis] or array.aval.shape[self.axis] != self.size):
            self.crossings.append(Crossing(f"it moves the {self.what} to another axis", scopes))
        return 1 if axes else None

    def _called(self, operation: Any, operands: list[Fact], across: Crossing) -> list[Fact]:
        """The results of a `jit`, `scan`, `cond` or the like."""
        name, count = operation.primitive.name, len(operation.outvars)
        if name == "scan" and operation.params["length"] % self.size == 0:
            return [across] * count
        branches, on_all = [], []
        for body in programs_in(operation.params.values()):
            results = self._follow(body, operands, across.scopes)
            carried = [each.aval for each in body.invars] if name in ("scan", "while") else []
            on_all += operands[: len(operands) - len(body.invars)]  # Such as the choice of a branch.
            on_all += [fact for fact, each in zip(results, body.outvars, strict=True) if each.aval in carried]
            if len(results) == count:
                branches.append(results)
            else:
                on_all += results
        crossings = [fact for fact in on_all if isinstance(fact, Crossing)]
        return [_merged([*crossings, *(results[at] for results in branches)], across) for at in range(count)]

    def _result(self, operation: Any, result: Any, fact: Fact, across: Crossing) -> Fact:
        name, axes = operation.primitive.name, self._axes(result)
        given = {each.aval.shape[axis] for each in operation.invars for axis in self._axes(each)}
        if isinstance(fact, Crossing) or not (given or axes):
            return fact
        # A sum loses the axis, a table of pairs has it twice, and the last step must not reach the others.
        if (
            len(axes) != 1
            or fact == 0
            or set(_worked_along(operation)) & set(self._axes([*operation.invars, result][0]))
        ):
            return across
        size, later = result.aval.shape[axes[0]], math.prod(result.aval.shape[axes[0] + 1 :])
        if name == "reshape" and fact:
            [array] = operation.invars
            stride = fact * math.prod(array.aval.shape[self._axes(array)[0] + 1 :])
            is_whole = stride % later == 0 and size * later % (stride * self.size) == 0
            return stride // later if is_whole and operation.params["dimensions"] is None else across
        if name == "tile" and operation.invars[0].aval.shape[axes[0]] == 1:
            return fact
        # A slice changes the axis's size, and random numbers are new for each place along it.
        return fact if given == {size} or name in _RESHAPING else across

    def _axes(self, variable: Any) -> list[int]:
        return [
            axis for axis, n in enumerate(getattr(variable.aval, "shape", ())) if n and n % self.size == 0
        ]


def _merged(facts: list[Fact], across: Crossing) -> Fact:
    """What is known of a value that is made of all of these. They must agree on where each step lies."""
    numbers = {fact for fact in facts if isinstance(fact, int)}
    crossings = [fact for fact in facts if isinstance(fact, Crossing)] + [across] * (len(numbers) > 1)
    return crossings[0] if crossings else min(numbers, default=None)


def _worked_along(operation: Any) -> Any:
    """The axes of its first array along which an operation may move values, although it keeps their size."""
    name, settings = operation.primitive.name, operation.params
    shapes = [getattr(each.aval, "shape", ()) for each in operation.invars]
    if name in ("iota", "sort"):
        return [settings["dimension"]]
    if name == "rev":
        return settings["dimensions"]
    if name.startswith("cum"):
        return [settings["axis"]]
    if name == "pad":
        return [axis for axis, widths in enumerate(settings["padding_config"]) if any(widths)]
    if name == "gather":
        return settings["dimension_numbers"].start_index_map
    if name.startswith("scatter"):
        return settings["dimension_numbers"].scatter_dims_to_operand_dims
    if name == "dynamic_update_slice":
        return [axis for axis, size in enumerate(shapes[0]) if size != shapes[1][axis]]
    if name == "conv_general_dilated":
        return settings["dimension_numbers"].lhs_spec[1:]
    if name.startswith("reduce_window"):
        return [axis for axis, size in enumerate(settings["window_dimensions"]) if size > 1]
    if name == "fft":
        return range(len(shapes[0]) - len(settings["fft_lengths"]), len(shapes[0]))
    return ()
