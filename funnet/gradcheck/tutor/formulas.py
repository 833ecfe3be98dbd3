"""Mistakes in a formula, found by trying the expressions of which derivatives are usually made."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, best_factor, spoken
from funnet.gradcheck.tutor.evidence import Cause, Evidence

_EXPRESSIONS = "v, v**2, v**3, (1 / v), (1 - v), (1 - v**2), (1 + v**2), v * (1 - v), exp(v), exp(-v), cos(v)"
_EXPRESSIONS += ", (1 - exp(-v)), sin(v), (1 - tanh(v)**2), sigmoid(v), (v > 0), (v < 0), sign(v)"
_FUNCTIONS = vars(np) | {"sigmoid": lambda v: 1 / (1 + np.exp(-v))}


def wrong_formula(case: Evidence) -> Iterator[Cause]:
    """An expression in place of the derivative, or a factor or a term that is missing."""
    dy = case.dy[..., None] if case.y.shape == case.x.shape[:-1] != () else case.dy  # As for a loss.
    known, terms, before, after = _vocabulary(case, dy), {}, {}, {}
    for text, array in known.items():
        with suppress(ValueError):  # It may not broadcast.
            product = dy * array * np.ones(case.x.shape)
            shape = (1,) * (product.ndim - case.x.ndim) + case.x.shape
            terms[text] = product.sum(tuple(np.flatnonzero(np.equal(shape, 1)))).reshape(case.x.shape)
        with suppress(ValueError):
            after[text] = np.broadcast_to(array, case.x.shape)
        with suppress(ValueError):
            before[text] = case.by_hand(case.dy * np.broadcast_to(array, case.dy.shape))
    used, right = _named(case, case.found, terms), _named(case, case.expected, terms)
    if used and right:
        text = f"it multiplies dy by {used}, but the derivative is {right}"
        if used == right.replace("y", case.own):
            yield "input", f"{text}, which needs the output and was given the input"
        is_product = used == case.own and right in map(spoken, case.point)
        kind = "target" if "target" in right else "mask" if used[-2:] == right[-2:] == "0)" else "slope"
        yield "product" if is_product else kind, text
    mended = {text: case.found * array for text, array in after.items()}
    if factor := _named(case, case.expected, mended) or _named(case, case.expected, before):
        yield "chain", f"a factor of {factor} is missing; the chain rule has one for each step"
    if factor := _named(case, case.found, {at: case.expected * a for at, a in after.items()}):
        yield "slope", f"it has a factor of {factor} too many"
    if term := _named(case, case.expected - case.found, terms):
        yield "path", f"a term is missing: adding dy * {term} makes it right; each path to y gives one term"
    if case.same(terms.get(f"y / {case.own}", np.zeros(0)), case.found):
        yield "path", f"a term is missing: y is {case.own} times a factor, which has a derivative too"
    if used:
        yield "slope", f"it multiplies dy by {used}, which is not the derivative"


def _named(case: Evidence, target: np.ndarray, arrays: Arrays) -> str | None:
    """The first of which `target` is a small whole multiple or, with enough exact entries, any multiple."""
    is_telling = np.count_nonzero(target) > 5 and case.tolerance < 0.01
    for is_whole, (text, array) in itertools.product([True, False][: 1 + is_telling], arrays.items()):
        factor = float(np.round(best_factor(target, array), 0 if is_whole else 15))
        if (abs(factor) < 5 or not is_whole) and case.tolerance < 0.06 and case.same(factor * array, target):
            return ({1.0: "", -1.0: "-"}.get(factor, f"{factor:.4g} * ") + text).removesuffix(" * 1")
    return None


def _vocabulary(case: Evidence, dy: np.ndarray) -> Arrays:
    """Expressions of the output and of each argument, and for a cross-entropy those of its gradient."""
    x, arrays = case.x, {"y": case.y} | {spoken(name): array for name, array in case.point.items()}
    known = {"1": np.ones(())}
    for text, (name, v) in itertools.product(_EXPRESSIONS.split(", "), arrays.items()):
        known[text.replace("v", name)] = np.asarray(eval(text, _FUNCTIONS | {"v": v}), float)
    known |= {f"y / {case.own}": case.y / x} if x.shape == case.y.shape else {}
    for (first, a), (second, b) in itertools.combinations([*arrays.items()][1:4], 2):
        known |= {f"{first} * {second}": a * b, f"({first} - {second})": a - b} if a.shape == b.shape else {}
    if x.ndim and dy.shape in ((), (*x.shape[:-1], 1)):
        p, softmax = np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True)), f"softmax({case.own})"
        target = np.eye(x.shape[-1])[(case.expected / dy).argmin(-1)]
        if _named(case, case.expected, {"any": dy * (p - target)}):
            known |= {softmax: p, f"({softmax} - target)": p - target, f"({softmax} + target)": p + target}
            known |= {"target": target, f"({softmax} - 1)": p - 1, f"({case.own} - target)": x - target}
    return known
