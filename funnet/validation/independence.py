"""Whether traced code keeps the examples, or the steps, apart, if its layer does not state `independent`.

The code is traced with a prime number of them, which divides none of its other sizes. An axis then runs along
them exactly if the prime divides its size, however the code has moved or merged the axes. What is not known
to keep them apart counts as a crossing.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from funnet.utils.jaxprs import follow, operations_in, programs_in, shapes_in
from funnet.utils.jit import known, unwrap_key

IN_ORDER, LAST_STEP = "funnet.in_order", "funnet.last_step"
"""Names for `checkpoint_name`: an array of the shape `(batch, time, ...)`, and one made of the last step."""

_SCOPE = "funnet_layer_"
_RESHAPING = "reshape", "broadcast_in_dim", "squeeze", "transpose", "iota"


def layer_scope(number: int, is_trusted: bool) -> AbstractContextManager[Any]:
    """A context for the operations of one layer. Those of a layer that is trusted are not examined."""
    return jax.named_scope(f"{_SCOPE}{number}_{int(is_trusted)}_")


def _innermost(scopes: str) -> tuple[int, bool]:
    """The arguments of the innermost `layer_scope`."""
    if _SCOPE not in scopes:
        return 0, False
    number, is_trusted, _ = scopes.rpartition(_SCOPE)[2].split("_", 2)
    return int(number), is_trusted == "1"


def prime_apart_from(program: Any, least: int) -> int:
    """The first prime from `least` on that divides no size in this jaxpr."""
    sizes = {size for shape in shapes_in(program) for size in shape if size}
    primes = (n for n in itertools.count(max(least, 37)) if all(n % divisor for divisor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def axes_along(array: Any, size: int) -> list[int]:
    """The axes that run along the examples or the steps, of which there are `size`."""
    return [axis for axis, n in enumerate(getattr(array, "shape", ())) if n and n % size == 0]


class Crossing(NamedTuple):
    """What mixes the steps or the examples, in words, and the number of its layer."""

    reason: str
    layer: int


_A_CONSTANT = Crossing("", 0)
"""A constant with a value for each step. It gets its reason from the first operation that reads it."""


class _Counting(NamedTuple):
    """An index that counts along the axis, as `arange` does, in these columns of its last axis."""

    columns: tuple[int, ...] = (0,)
    is_negative: bool = False
    """It is the test `index < 0`, which JAX makes of every index, and so is false."""


Fact: TypeAlias = Crossing | _Counting | int | None
"""What is known of an array.

A number says how many neighbours along its axis belong to one step, which is 1 unless axes have been merged.
It is 0 for what comes from the last step alone, or from all. `None` says that it comes from no step.
"""


@dataclass
class Reader:
    """Follows `size` steps or examples, which begin on this `axis`, through a program.

    Attributes:
        is_strict: Whether a result must not even depend on where its step lies, as it does through random
            numbers or a constant for each position.
        crossings: Those that reach an array that is named `IN_ORDER`. Any other is unused, and does no harm.
        uses: Each operation that computes something, as its layer's number, its name and its constants.
    """

    what: str
    axis: int
    size: int
    is_strict: bool = True
    crossings: list[Crossing] = field(default_factory=list)
    uses: set[tuple[Any, ...]] = field(default_factory=set)

    def read(self, program: Any) -> "Reader":
        """Read a closed jaxpr."""
        self._constants = dict(zip(map(id, program.jaxpr.constvars), program.consts, strict=True))
        self._wrapping = set(map(id, _wrapping_indices(program.jaxpr)))
        self._follow(program.jaxpr, [], "")
        return self

    def _value(self, variable: Any) -> Any:
        """The values of a constant, or else `None`."""
        value = getattr(variable, "val", self._constants.get(id(variable)))
        return None if value is None else known(unwrap_key(value))

    def _follow(self, program: Any, given: list[Fact], scopes: str) -> list[Fact]:
        def constant(variable: Any) -> Fact:
            if not self._axes(variable) or variable in program.invars:
                return None
            values = self._value(variable)
            is_an_index = values is not None and values.dtype.kind in "iu" and values.size in values.shape
            if is_an_index and np.array_equal(values.ravel(), np.arange(values.size)):
                return _Counting()
            return _A_CONSTANT if self.is_strict else None

        return follow(program, given, partial(self._results, scopes), constant)

    def _results(self, outer: str, operation: Any, operands: list[Fact]) -> list[Fact]:
        name, scopes = operation.primitive.name, f"{outer}/{operation.source_info.name_stack}"
        layer, is_trusted = _innermost(scopes)
        across = Crossing(f"its operation {name} works across the {self.what}", layer)
        constant = Crossing(f"it has a constant for each of the {self.what}", layer)
        bodies = list(programs_in(operation.params.values()))
        if name == "name" and operation.params["name"] in (IN_ORDER, LAST_STEP):
            return [self._named(operation, operands[0], constant)]
        if name in ("optimization_barrier", "device_put"):
            return operands
        if bodies and not name.startswith(("reduce", "scatter")):  # Their bodies only combine two numbers.
            return self._called(operation, bodies, operands, scopes, across)
        if is_trusted:
            return [self._trusted(result, operands, across) for result in operation.outvars]
        if name not in _RESHAPING and id(operation) not in self._wrapping:
            self.uses.add((layer, name, *(str(self._value(each)) for each in operation.invars)))
        if counting := self._counting(operation, operands):
            return [counting]
        if name.endswith(("callback", "_call")):  # It runs code that no trace can show.
            is_given = any(map(self._axes, operation.invars))
            return [across if is_given else _merged(operands, across)] * len(operation.outvars)
        if self._picks_its_own(operation, operands):
            fact = _merged([operands[0], *operands[2:]], across)
            return [1 if fact is None else fact]
        counted = constant if self.is_strict else None
        operands = [
            counted if isinstance(each, _Counting) or each == _A_CONSTANT else each for each in operands
        ]
        return [
            self._result(operation, each, _merged(operands, across), across) for each in operation.outvars
        ]

    def _named(self, operation: Any, fact: Fact, constant: Crossing) -> Fact:
        [array] = operation.invars
        if not (axes := self._axes(array)) and operation.params["name"] == LAST_STEP:
            return 0
        if isinstance(fact, Crossing) or (self.is_strict and isinstance(fact, _Counting)):
            self.crossings.append(fact if isinstance(fact, Crossing) and fact.reason else constant)
        elif axes and (axes != [self.axis] or array.aval.shape[self.axis] != self.size):
            self.crossings.append(constant._replace(reason=f"it moves the {self.what} to another axis"))
        return 1 if axes else None

    def _trusted(self, result: Any, operands: list[Fact], across: Crossing) -> Fact:
        """A trusted layer still hands on a crossing, and must not spread the last step over the others."""
        if crossings := [each for each in operands if isinstance(each, Crossing) and each.reason]:
            return crossings[0]
        if self.is_strict and 0 in operands:
            return across if self._axes(result) else 0
        is_from_some = any(isinstance(each, int) for each in operands)
        return 1 if self._axes(result) else 0 if is_from_some and not self.is_strict else None

    def _called(
        self, operation: Any, bodies: list[Any], operands: list[Fact], scopes: str, across: Crossing
    ) -> list[Fact]:
        """The results of a `jit`, `scan`, `cond` or the like."""
        name, count, is_trusted = operation.primitive.name, len(operation.outvars), _innermost(scopes)[1]
        if name == "scan" and operation.params["length"] % self.size == 0 and not is_trusted:
            return [across] * count
        if name in ("scan", "while"):
            results, on_all = self._looped(operation, bodies, operands, scopes, across)
            branches = [results]
        else:
            found = [self._follow(body, operands, scopes) for body in bodies]
            branches = [results for results in found if len(results) == count]
            on_all = operands[: len(operands) - len(bodies[0].invars)]  # Such as the choice of a branch.
            on_all += [fact for results in found if len(results) != count for fact in results]
        if len(branches) == 1 and not on_all and not is_trusted:
            return branches[0]
        on_all = [fact for fact in on_all if isinstance(fact, Crossing) or fact == 0]
        each = ([*on_all, *(results[at] for results in branches)] for at in range(count))
        if is_trusted:
            return [self._trusted(*pair, across) for pair in zip(operation.outvars, each, strict=True)]
        return [_merged(facts, across) for facts in each]

    def _looped(
        self, operation: Any, bodies: list[Any], operands: list[Fact], scopes: str, across: Crossing
    ) -> tuple[list[Fact], list[Fact]]:
        """A loop's results, and its condition. What one turn leaves in the carry, the next finds there."""
        *conditions, body = bodies
        own = operation.params.get("cond_nconsts", 0)
        given, pairs = operands[own:], zip(body.outvars, operation.outvars, strict=True)
        carried = sum(inner.aval.shape == outer.aval.shape for inner, outer in pairs)
        shapes = zip(body.invars, operation.invars[own:], strict=True)
        end = sum(inner.aval.shape == outer.aval.shape for inner, outer in shapes)
        while True:
            results, before = self._follow(body, given, scopes), given[end - carried : end]
            after = [_merged(list(pair), across) for pair in zip(before, results, strict=False)]
            if after == before:
                tests = [self._follow(each, operands[:own] + after, scopes)[0] for each in conditions]
                return after + results[carried:], tests
            given[end - carried : end] = after

    def _result(self, operation: Any, result: Any, fact: Fact, across: Crossing) -> Fact:
        name, axes = operation.primitive.name, self._axes(result)
        given = {each.aval.shape[axis] for each in operation.invars for axis in self._axes(each)}
        if isinstance(fact, Crossing) or not (given or axes) or (fact is None and not self.is_strict):
            return fact
        # A sum loses the axis, a table of pairs has it twice, and the last step must not reach the others.
        if len(axes) != 1 or any(len(self._axes(each)) > 1 for each in operation.invars) or fact == 0:
            return across
        if set(_worked_along(operation)) & set(self._axes([*operation.invars, result][0])):
            return across
        size, later = result.aval.shape[axes[0]], math.prod(result.aval.shape[axes[0] + 1 :])
        if name == "reshape" and isinstance(fact, int):
            [array] = operation.invars
            stride = fact * math.prod(array.aval.shape[self._axes(array)[0] + 1 :])
            is_whole = stride % later == 0 and size * later % (stride * self.size) == 0
            return stride // later if is_whole and operation.params["dimensions"] is None else across
        if name == "tile" and operation.invars[0].aval.shape[axes[0]] == 1:
            return fact
        # A slice changes the axis's size, and random numbers are new for each place along it.
        return fact if given == {size} or name in _RESHAPING else across

    def _counting(self, operation: Any, operands: list[Fact]) -> _Counting | None:
        """Follows `jnp.arange(n)` on its way to becoming an index, as in `x[jnp.arange(n), labels]`."""
        name, settings, first = operation.primitive.name, operation.params, [*operands, None][0]
        if not operation.outvars or len(self._axes(result := operation.outvars[0])) != 1:
            return None
        if name == "iota":
            return _Counting() if self._axes(result) == [settings["dimension"]] else None
        if name == "concatenate" and all(each.aval.shape[-1] == 1 for each in operation.invars):
            columns = tuple(at for at, each in enumerate(operands) if each == _Counting())
            is_sound = not any(isinstance(each, Crossing) or each == 0 for each in operands)
            is_by_columns = operation.params["dimension"] == result.aval.ndim - 1
            return _Counting(columns) if columns and is_sound and is_by_columns else None
        if name == "select_n" and operands[1] == _Counting():
            test = self._value(operation.invars[0])  # NumPy has already tested an index of its own.
            is_false = first == _Counting(is_negative=True) or (test is not None and not test.any())
            return _Counting() if is_false else None
        if first != _Counting() or not jnp.issubdtype(operation.invars[0].aval.dtype, jnp.integer):
            return None
        if name == "lt" and np.array_equal(self._value(operation.invars[1]), 0):
            return _Counting(is_negative=True)
        keeps_values = name in ("broadcast_in_dim", "convert_element_type", "copy")
        return _Counting() if keeps_values and result.aval.dtype.itemsize >= 4 else None

    def _picks_its_own(self, operation: Any, operands: list[Fact]) -> bool:
        """Whether it is a gather or a scatter in which each step reads or writes only its own entries."""
        is_indexing = operation.primitive.name.startswith(("gather", "scatter"))
        if not (is_indexing and isinstance(operands[1], _Counting)):
            return False
        along = [_worked_along(operation)[column] for column in operands[1].columns]
        sizes = [[each.aval.shape[axis] for axis in self._axes(each)] for each in operation.invars[:2]]
        return along == self._axes(operation.invars[0]) and sizes[0] == sizes[1] and len(along) == 1

    def _axes(self, variable: Any) -> list[int]:
        return axes_along(variable.aval, self.size)


def _wrapping_indices(program: Any) -> Iterator[Any]:
    """The sums in `where(index < 0, index + size, index)`. They are JAX's use of the size, not the user's."""
    makers = {id(result): operation for operation in operations_in(program) for result in operation.outvars}
    for operation in operations_in(program):
        if operation.primitive.name == "select_n" and len(operation.invars) == 3:
            test, _, wrapped = (makers.get(id(each)) for each in operation.invars)
            if not (test and wrapped and (test.primitive.name, wrapped.primitive.name) == ("lt", "add")):
                continue
            if wrapped.outvars[0].aval.dtype.kind == "i" and not np.any(getattr(test.invars[1], "val", 1)):
                yield from (test, wrapped, operation)


def _merged(facts: list[Fact], across: Crossing) -> Fact:
    """What is known of a value that is made of all of these. They must agree on where each step lies."""
    numbers = {fact for fact in facts if isinstance(fact, int)}
    crossings = [fact for fact in facts if isinstance(fact, Crossing)]
    if crossings or len(numbers) > 1 or any(isinstance(fact, _Counting) for fact in facts):
        return [*crossings, across][0]
    return min(numbers, default=None)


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
