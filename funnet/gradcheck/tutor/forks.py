"""Mistakes at a fork: a value that the forward uses several times gets the sum of its uses' gradients.

The plain definition is traced, and run again with a gain on the gradient of each such use. A gain of 0 cuts
that path, and one of -1 gives it the wrong sign. The gains that reproduce the layer's gradient name its
mistake.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.layer import plain_of
from funnet.core.part import round_trip
from funnet.gradcheck.differences import flat
from funnet.gradcheck.tutor.evidence import Cause, Evidence, same, spoken
from funnet.transforms.automatic import automatic
from funnet.utils.gradients import is_float
from funnet.utils.jit import jit_quickly
from funnet.utils.trees import by_path

_MOST_USES = 128
_COMPOSITES = "var", "std", "norm", "log_softmax", "logaddexp", "softplus", "silu"
_WORDS = {
    "add": "an addition",
    "sub": "a subtraction",
    "neg": "a negation",
    "mul": "a product",
    "div": "a division",
    "dot_general": "a matrix product",
    "conv_general_dilated": "a convolution",
    "reduce_sum": "a sum or mean",
    "reduce_max": "a maximum",
    "max": "a maximum",
    "min": "a minimum",
    "integer_pow": "a power",
    "pow": "a power",
    "square": "a square",
    "logistic": "a sigmoid",
    "select_n": "a where",
    **{name: name for name in ("exp", "log", "log1p", "tanh", "sin", "cos", "sqrt", "rsqrt", "abs", "erf")},
}


@dataclass(eq=False)
class _Value:
    """An array in the forward. It has a `name` if it depends on the input or weight in question."""

    array: Any
    name: str | None = None


class _Use(NamedTuple):
    value: _Value
    operation: Any
    words: str


@dataclass
class _Run:
    """Evaluates a traced program, and lists each use of a named value."""

    gains: Any
    uses: list[_Use] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)  # The jitted ones that are running, outermost first.

    def program(self, closed: Any, operands: Sequence[_Value]) -> list[_Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= zip(jaxpr.constvars, map(_Value, closed.consts), strict=True)

        def read(variable: Any) -> _Value:
            return _Value(variable.val) if hasattr(variable, "val") else values[variable]

        for operation in jaxpr.eqns:
            given = [read(variable) for variable in operation.invars]
            values |= zip(operation.outvars, self._results(jaxpr, operation, given), strict=True)
        return [read(variable) for variable in jaxpr.outvars]

    def _results(self, jaxpr: Any, operation: Any, given: list[_Value]) -> list[_Value]:
        primitive = operation.primitive
        if primitive.name == "jit":
            self.functions.append(operation.params["name"].strip("_"))
            results = self.program(operation.params["jaxpr"], given)
            self.functions.pop()
            return results
        has_gradient = primitive.name != "stop_gradient" and any(
            is_float(v.aval.dtype) for v in operation.outvars
        )
        arrays = [self._used(value, operation) if has_gradient else value.array for value in given]
        if primitive.name.startswith("custom_"):  # Only JAX can call these again with their own rules.
            named = {
                v: array for v, array in zip(operation.invars, arrays, strict=True) if not hasattr(v, "val")
            }
            alone = jaxpr.replace(constvars=[], invars=[*named], outvars=operation.outvars, eqns=[operation])
            results = jax.core.eval_jaxpr(alone, [], *named.values())
        else:
            results = primitive.bind(*arrays, **operation.params)
        is_named = has_gradient and any(value.name for value in given)
        name = f"the result of {self._words(operation)}" if is_named else None
        return [_Value(result, name) for result in (results if primitive.multiple_results else [results])]

    def _used(self, value: _Value, operation: Any) -> Any:
        if not (value.name and is_float(value.array) and len(self.uses) < _MOST_USES):
            return value.array
        gain, constant = self.gains[len(self.uses)], jax.lax.stop_gradient(value.array)
        self.uses.append(_Use(value, operation, self._words(operation)))
        return constant + gain.astype(constant.dtype) * (value.array - constant)

    def _words(self, operation: Any) -> str:
        """An operation as the user knows it. One inside `jnp.var` is not in their code, but `var` is."""
        if self.functions and self.functions[0] in _COMPOSITES:
            return self.functions[0]
        return _WORDS.get(operation.primitive.name, f"the operation {operation.primitive.name}")


def wrong_at_a_fork(case: Evidence) -> Iterator[Cause]:
    """For a layer whose plain definition JAX can trace."""
    subject, uses = case.subject, list[_Use]()

    def with_gains(weights: Weights, x: Tree, mode: Mode, dy: Tree, gains: jax.Array) -> Tree:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Tree]:
            given, plain = {"dx": x, "grads": weights}, plain_of(subject.passes.layer)
            trace = jax.make_jaxpr(lambda given: plain(given["grads"], given["dx"], mode), return_shape=True)
            (program, y), run = trace(given), _Run(gains)
            leaves = [_Value(a, spoken(at) if at == case.name else None) for at, a in by_path(given).items()]
            results = [value.array for value in run.program(program, leaves)]
            uses[:] = run.uses
            return jax.tree.unflatten(jax.tree.structure(y), results), ()

        layer = subject.passes.layer
        return round_trip(automatic(Layer(layer.init, forward, layer.backward)), weights, x, mode, dy)

    compiled = jit_quickly(with_gains)

    def gradient(changed: Sequence[int], gain: float) -> np.ndarray:
        gains = np.where(np.isin(np.arange(_MOST_USES), changed), gain, 1.0)
        return flat(subject.run(compiled, case.point, case.all_dy(case.dy), gains))[case.name]

    if not (subject.has_autodiff and same(gradient([], 1), case.expected)):
        return
    counts = Counter(use.value for use in uses)
    for at, (value, operation, words) in enumerate(uses):
        if counts[value] < 2:
            continue
        siblings = [other for other, use in enumerate(uses) if use.value is value and other != at]
        twins = [other for other in siblings if uses[other].operation is operation]  # As in `x * x`.
        used, path = f"the forward uses {value.name} more than once", f"its use in {words}"
        alike = [other for other in siblings if uses[other].words == words and other not in twins]
        if alike and words not in _COMPOSITES:
            path += f" (number {1 + sum(other < at for other in alike)} of {len(alike) + 1} such uses)"
        advice = "add the gradients of all the uses, with +="
        for group in [[at], [at, *twins]] if twins else [[at]]:
            if same(case.found, gradient(group, 0)):
                yield "path", f"a path is missing: {used}, and the gradient from {path} is left out; {advice}"
            if same(case.found, gradient(group, -1)):
                yield "cross", f"one term has the wrong sign: {used}, and the gradient from {path} is negated"
        if len(siblings) > 1 and same(case.found, gradient(siblings, 0)):
            yield "path", f"paths are missing: {used}, and only the gradient from {path} is kept; {advice}"
