"""An optimiser's update as a formula for each large weight, which `csrc/formula.cc` runs in place.

XLA goes over memory once for each array that an update writes, and the kernel once for them all. It also
keeps the least and the greatest value of each. From those bounds it can nearly always prove that the next
update is finite, without computing it.

Nothing here knows an optimiser. Its traced program is read, and a weight gets a formula if its new value
comes from arrays of its own shape, element by element, and from any scalars.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import Tree
from funnet.ops.backend import copy_of
from funnet.ops.native import kernel, runs_on_kernels
from funnet.utils.jaxprs import follow
from funnet.utils.origins import Scattered, origin_of, original

LEAST_ELEMENTS = 2**14  # XLA is as fast on a smaller weight.

# In the order of the kernel's numbers for them.
_OPERATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "sqrt": lambda a, _: jnp.sqrt(a),
    "sign": lambda a, _: jnp.sign(a),
    "only if": lambda a, b: jnp.where(b != 0, a, 0),
}


class Formula(NamedTuple):
    """Values are numbered: the arrays, the scalars, and then the result of each step.

    Attributes:
        steps: For each, the numbers of its operation and of its two operands.
        results: The values that replace the first arrays. The very first of those is the weight.
    """

    arrays: int
    steps: tuple[tuple[int, int, int], ...]
    results: tuple[int, ...]

    @property
    def kernel_settings(self) -> dict[str, Any]:
        counts = self.arrays, len(self.steps), len(self.results)
        return {"counts": counts, "steps": self.steps, "results": self.results}

    def of(self, arrays: Sequence[jax.Array], scalars: jax.Array) -> list[jax.Array]:
        values = [*arrays, *scalars]
        for operation, a, b in self.steps:
            values.append(list(_OPERATIONS.values())[operation](values[a], values[b]))
        return [jnp.broadcast_to(values[at], arrays[0].shape) for at in self.results]


@kernel("formula_spoils")
def spoils(arrays: list[jax.Array], scalars: jax.Array, bounds: jax.Array, *, formula: Formula) -> jax.Array:
    """Whether a value of the weight would become NaN or infinite. `bounds` are NaN where they are unknown."""
    new = formula.of(arrays, scalars)[0]
    return jnp.any(~jnp.isfinite(new) & (new != arrays[0]))


@kernel("formula", in_place=lambda formula: len(formula.results))
def written(arrays: list[jax.Array], scalars: jax.Array, is_wanted: jax.Array, *, formula: Formula) -> Tree:
    """The results, or the arrays as they are, and the bounds of each result that is wanted and finite."""
    results = formula.of(arrays, scalars)
    bounds = [
        jnp.where(is_wanted & jnp.isfinite(a).all(), jnp.stack([a.min(), a.max()]), jnp.nan) for a in results
    ]
    return [jnp.where(is_wanted, *pair) for pair in zip(results, arrays, strict=False)], jnp.stack(bounds)


@dataclass(frozen=True, eq=False)
class _Term:
    """How a value comes about: by an `operation` on two terms, or as it is `given`."""

    operation: str = ""
    operands: tuple["_Term", ...] = ()
    given: Any = None

    def parts(self) -> list["_Term"]:
        """This term and those in it, each once, and after its own parts."""
        found: dict[_Term, None] = {}

        def visit(term: _Term) -> None:
            for operand in term.operands:
                if operand not in found:
                    visit(operand)
            found[term] = None

        visit(self)
        return list(found)


class _Value(NamedTuple):
    """An array as XLA would compute it, and its term if it has one."""

    array: Any
    term: _Term | None


def _given(array: Any) -> _Value:
    is_fit = jnp.ndim(array) == 0 or (runs_on_kernels(array) and array.dtype == jnp.float32)
    return _Value(array, _Term(given=array) if is_fit else None)


def _run(program: Any, constants: Sequence[Any], given: Sequence[_Value]) -> list[_Value]:
    """Run a traced program, and find the terms of its results too."""
    known = {id(name): _given(value) for name, value in zip(program.constvars, constants, strict=True)}
    return follow(program, given, _results, lambda name: known.get(id(name)) or _given(name.val))


def _results(step: Any, operands: list[_Value]) -> list[_Value]:
    if step.primitive.name == "jit":
        return _run(step.params["jaxpr"].jaxpr, step.params["jaxpr"].consts, operands)
    result = step.primitive.bind(
        *(each.array for each in operands), **step.primitive.get_bind_params(step.params)
    )
    if step.primitive.multiple_results:
        return [_Value(each, None) if jnp.ndim(each) else _given(each) for each in result]
    if jnp.ndim(result) == 0:
        return [_given(result)]
    terms = [each.term for each in operands if each.term is not None]
    if len(terms) < len(operands) or not terms:
        return [_Value(result, None)]
    if step.primitive.name == "broadcast_in_dim":
        return [_Value(result, terms[0] if _is_scalar(terms[0]) else None)]
    is_fit = result.dtype == jnp.float32 and all(
        jnp.shape(each.array) in ((), result.shape) for each in operands
    )
    return [_Value(result, _term_of(step, *terms) if is_fit else None)]


def _term_of(step: Any, first: _Term, *others: _Term) -> _Term | None:
    """A step of a traced program, in the kernel's operations."""
    name, minus_one = step.primitive.name, _Term(given=-1)
    if name == "div" and _is_scalar(others[0]):  # A division takes twenty times as long as a product.
        return _Term("mul", (first, _Term(given=1 / jnp.float32(others[0].given))))
    if name in _OPERATIONS:
        return _Term(name, (first, *(others or [first])))
    if name in ("square", "integer_pow"):
        return {1: first, 2: _Term("mul", (first, first))}.get(step.params.get("y", 2))
    if name == "select_n" and len(others) == 2 and _is_scalar(first):
        conditions = _Term(given=jnp.logical_not(first.given)), first
        return _Term("add", tuple(_Term("only if", pair) for pair in zip(others, conditions, strict=True)))
    return {
        "neg": _Term("mul", (first, minus_one)),
        "abs": _Term("max", (first, _Term("mul", (first, minus_one)))),
        "rsqrt": _Term("div", (_Term(given=1), _Term("sqrt", (first, first)))),
        "convert_element_type": first,
    }.get(name)


def _is_scalar(term: _Term) -> bool:
    return not term.operands and jnp.ndim(term.given) == 0


def _values_of(function: Callable[[], Tree]) -> tuple[list[_Value], Any]:
    program, like = jax.make_jaxpr(function, return_shape=True)()
    values = _run(program.jaxpr, program.consts, [])  # A result can be a plain Python number.
    return [_Value(jnp.asarray(array), term) for array, term in values], jax.tree.structure(like)


def made_by_kernels(function: Callable[[], Tree]) -> Tree:
    """`function()`, in arrays of its own. The kernels write those that are large and full of one number."""
    values, structure = _values_of(function)

    def made(array: jax.Array, term: _Term | None, number: int) -> jax.Array:
        if term and _is_scalar(term) and array.size >= LEAST_ELEMENTS and array.dtype == jnp.float32:
            return copy_of(jnp.asarray(term.given, array.dtype), shape=array.shape, number=number)
        return jnp.copy(array)

    return jax.tree.unflatten(structure, [made(*value, at) for at, value in enumerate(values)])


class _Call(NamedTuple):
    """A formula with its operands. `places` has the numbers of the leaves that its first arrays are."""

    formula: Formula
    arrays: list[jax.Array]
    scalars: jax.Array
    places: list[int]


class FusedUpdate:
    """An update, whose large weights go by formulas if this is inside `using_kernels`.

    Attributes:
        trial: The new weights and state, as XLA would compute them.
        places: The numbers of the leaves of those that the formulas write.
    """

    def __init__(self, update: Callable[[], tuple[Tree, Tree]], old: tuple[Tree, Tree]) -> None:
        values, structure = _values_of(update)
        self.trial = jax.tree.unflatten(structure, [value.array for value in values])
        self.places, self._calls = set[int](), dict[int, _Call]()
        leaves, weights = jax.tree.leaves(old), len(jax.tree.leaves(old[0]))
        of_state = {id(leaf): at for at, leaf in enumerate(leaves) if at >= weights}
        for at, (array, term) in enumerate(values[:weights]):
            parts = term.parts() if term and term.operands and array.size >= LEAST_ELEMENTS else []
            steps = [part for part in parts if part.operands]
            if any(part.given is leaves[at] for part in parts):
                read = (of_state[id(part.given)] for part in parts if id(part.given) in of_state)
                own = [n for n in read if values[n].term in steps and leaves[n].shape == array.shape]
                places = [at, *(n for n in own if n not in self.places)]
                self._calls[at] = _call(
                    parts, places, [leaves[n] for n in places], [values[n].term for n in places]
                )
                self.places |= set(places)

    def faults(self, bounds: Sequence[jax.Array]) -> dict[int, jax.Array]:
        """For each weight with a formula, whether it would be spoiled. `bounds` has those of each leaf."""
        found = {}
        for at, (formula, arrays, scalars, places) in self._calls.items():
            known = [bounds[n] for n in places] + list(map(_bounds_by_origin, arrays[len(places) :]))
            found[at] = spoils(arrays, scalars, jnp.stack(known), formula=formula)
        return found

    def results(self, is_wanted: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        """The leaves that the formulas write, and their bounds."""
        new, bounds = dict[int, jax.Array](), dict[int, jax.Array]()
        for formula, arrays, scalars, places in self._calls.values():
            results, pairs = written(arrays, scalars, is_wanted, formula=formula)
            new |= zip(places, results, strict=True)
            bounds |= zip(places, pairs, strict=True)
        return new, bounds


def no_bounds() -> jax.Array:
    """The bounds of an array of which nothing is known."""
    return jnp.full(2, jnp.nan, jnp.float32)


def _bounds_by_origin(gradient: jax.Array) -> jax.Array:
    """A large table's gradient is bounded by the few rows that it was summed from, so it need not be read.

    Rounding changes a sum of under 2²³ terms by less than a factor of 2.
    """
    origin = origin_of(original(gradient))
    if not isinstance(origin, Scattered) or origin.source.size >= min(gradient.size / 8, 2**23):
        return no_bounds()
    return jnp.float32([-4, 4]) * jnp.abs(origin.source).sum(dtype="float32")


def _call(parts: list[_Term], places: list[int], replaced: list[jax.Array], results: list[Any]) -> _Call:
    scalars, steps = list(filter(_is_scalar, parts)), [part for part in parts if part.operands]
    read = [part for part in parts if not part.operands and not _is_scalar(part)]
    arrays = {id(array): array for array in [*replaced, *(part.given for part in read)]}
    number = {part: list(arrays).index(id(part.given)) for part in read}
    number |= {part: at for at, part in enumerate(scalars + steps, len(arrays))}
    coded = tuple(
        (list(_OPERATIONS).index(step.operation), number[step.operands[0]], number[step.operands[1]])
        for step in steps
    )
    formula = Formula(len(arrays), coded, tuple(number[term] for term in results))
    return _Call(
        formula, list(arrays.values()), jnp.array([each.given for each in scalars], "float32"), places
    )
