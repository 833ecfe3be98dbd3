"""Mistakes in a formula: the wrong derivative, a factor or a term left out, a loss without its target."""

from collections.abc import Callable, Iterator

import numpy as np

from funnet.gradcheck.differences import Arrays
from funnet.gradcheck.tutor.evidence import Cause, Evidence, fits, multiple, same, spoken, times

Formulas = dict[str, Callable[[np.ndarray], np.ndarray]]
"""Functions of one array, by their text. `{0}` stands for the array's name."""

# The derivatives of sigmoid, tanh, exp, sqrt, 1/x, tan, softplus, log and ELU, written with their outputs.
_OF_THE_OUTPUT: Formulas = {
    "{0} * (1 - {0})": lambda v: v * (1 - v),
    "1 - {0}**2": lambda v: 1 - v**2,
    "{0}": lambda v: v,
    "1 / (2 * {0})": lambda v: 1 / (2 * v),
    "-{0}**2": lambda v: -(v**2),
    "1 + {0}**2": lambda v: 1 + v**2,
    "1 - exp(-{0})": lambda v: 1 - np.exp(-v),
    "exp(-{0})": lambda v: np.exp(-v),
    "where({0} > 0, 1, {0} + 1)": lambda v: np.where(v > 0, 1, v + 1),
}
_MISREMEMBERED: Formulas = {
    "1 - {0}": lambda v: 1 - v,
    "(1 - {0})**2": lambda v: (1 - v) ** 2,
    "{0} * (1 + {0})": lambda v: v * (1 + v),
}
_INNER_SLOPES: Formulas = {
    "{0}": lambda v: v,
    "{0}**2": np.square,
    "exp({0})": np.exp,
    "exp(-{0})": lambda v: np.exp(-v),
    "cos({0})": np.cos,
    "sin({0})": np.sin,
    "sign({0})": np.sign,
}


def exchanged_operands(case: Evidence) -> Iterator[Cause]:
    """In a product, each factor's gradient has the other factor in it."""
    shape, own = case.y.shape, spoken(case.name)
    if not (fits(case.x, shape) and same(case.found, _summed_to(case.dy * case.x, case.x.shape))):
        return
    for name, other in case.point.items():
        is_a_partner = name != case.name and fits(other, shape)
        if is_a_partner and same(case.expected, _summed_to(case.dy * other, case.x.shape)):
            yield (
                "product",
                f"it multiplies dy by {own} itself; in a product, the derivative by one factor is the other "
                f"factor, so multiply by {spoken(name)}",
            )


def wrong_formula(case: Evidence) -> Iterator[Cause]:
    """The more specific explanations come first, since several may fit."""
    yield from _wrong_target(case)
    yield from _wrong_softmax(case)
    if case.derivative is not None:
        yield from _wrong_mask(case, case.derivative)
        yield from _wrong_argument(case, case.derivative)
    yield from _output_for_input(case)
    if case.derivative is not None:
        yield from _wrong_derivative(case, case.derivative)
        yield from _missing_term(case, case.derivative)
    else:
        yield from _missing_outer_derivative(case)
        yield from _missing_inner_derivative(case)


def _wrong_mask(case: Evidence, derivative: np.ndarray) -> Iterator[Cause]:
    """A derivative with two values, such as ReLU's, is a mask."""
    low, high = derivative.min(), derivative.max()
    is_high = derivative > (low + high) / 2
    if not same(np.where(is_high, high, low), derivative):
        return
    if same(case.found, case.dy * np.where(is_high, low, high)):
        yield (
            "mask",
            "its mask is inverted: it lets dy through where it should hold it back, and the reverse; "
            "turn the comparison around",
        )
    if same(case.found, case.dy * case.true(np.ones_like(case.dy), {case.name: case.dy})):
        yield (
            "mask",
            "its mask is made from dy; the input decides which entries pass, so keep x in the cache and "
            "test that",
        )


def _wrong_argument(case: Evidence, derivative: np.ndarray) -> Iterator[Cause]:
    x = spoken(case.name)
    for text, formula in _OF_THE_OUTPUT.items():
        factor = multiple(derivative, formula(case.y)) if text == "{0}" else 1
        is_the_derivative = factor and same(derivative, factor * formula(case.y))
        if factor and is_the_derivative and same(case.found, case.dy * factor * formula(case.x)):
            used, right = (times(factor, text.format(name)) for name in (x, "y"))
            yield (
                "input",
                f"the derivative is taken from the input in place of the output: it uses {used}, where "
                f"{right} belongs; keep y in the cache, or compute it again",
            )


def _wrong_softmax(case: Evidence) -> Iterator[Cause]:
    """A softmax has `dx = y * (dy - sum(dy * y))`, and its logarithm has `dx = dy - exp(y) * sum(dy)`."""
    x, y, dy = case.x, case.y, case.dy
    if not x.ndim or x.shape != y.shape:
        return

    def total(array: np.ndarray) -> np.ndarray:
        return np.asarray(array.sum(-1, keepdims=True))

    if same(case.expected, y * (dy - total(dy * y))):
        if same(case.found, x * (dy - total(dy * x))):
            yield "input", "it uses the input x where the softmax's output y belongs; keep y in the cache"
        if same(case.found, y * (dy - total(dy))):
            yield "cross", "it sums dy alone; weight each dy by its own probability, and sum dy * y"
        if same(case.found, y * dy - total(dy * y)):
            yield "cross", "the sum is not multiplied by y; put brackets around dy minus the sum"
    elif same(case.found, dy - y * total(dy)) and same(case.expected, dy - np.exp(y) * total(dy)):
        yield "cross", "it multiplies the sum by y, which is a log-probability; multiply it by exp(y)"


def _output_for_input(case: Evidence) -> Iterator[Cause]:
    for name, x in case.inputs.items():
        if x.shape == case.y.shape and same(case.found, case.true(case.dy, {name: case.y})):
            yield (
                "output",
                f"the derivative is taken at the output in place of the input: the formula is right for "
                f"{spoken(name)}, but it is given y; look at what forward puts in the cache",
            )


def _wrong_derivative(case: Evidence, derivative: np.ndarray) -> Iterator[Cause]:
    x, rule = spoken(case.name), "the chain rule multiplies dy by the derivative"
    if same(case.found, case.dy * case.x):
        yield "slope", f"it multiplies dy by the input {x} in place of the derivative; {rule} at {x}"
    yield from _missing_inner_derivative(case)
    if same(case.found, case.dy * case.y):
        yield "slope", f"it multiplies dy by the function's value y in place of its derivative; {rule} at {x}"
    if same(case.found, case.expected * case.x):
        yield (
            "slope",
            f"it has one factor of {x} too many; the derivative of a power lowers its exponent by one",
        )
    known = _evaluated(_OF_THE_OUTPUT, "y", case.y)
    right = next((text for text, values in known.items() if same(values, derivative)), None)
    for used, values in (known | _evaluated(_MISREMEMBERED, "y", case.y)).items():
        if right and same(case.found, case.dy * values):
            yield "slope", f"it multiplies dy by {used}, but the derivative of this function is {right}"
    at_dy = case.true(np.ones_like(case.dy), {case.name: case.dy})
    if any(same(case.found, at_dy * other) for other in (1, case.dy, case.x)):
        yield "slope", f"the derivative is taken at dy; take it at {x}, and then multiply it by dy"


def _missing_inner_derivative(case: Evidence) -> Iterator[Cause]:
    own = spoken(case.name)
    factors = [(spoken(name), spoken(name), array) for name, array in case.point.items()]
    for name, array in case.inputs.items():
        factors += [(spoken(name), *each) for each in _evaluated(_INNER_SLOPES, spoken(name), array).items()]
    for source, text, values in factors:
        if fits(values, case.x.shape):
            mended = case.found * values
        elif fits(values, case.y.shape):  # The gradient is a sum, and the factor belongs inside it.
            mended = case.by_hand(case.dy * values)
        else:
            continue
        # A factor that is the same everywhere is just a constant, unless it is exactly what is missing.
        if (factor := multiple(case.expected, mended)) and (np.ptp(values) or times(factor, text) == text):
            why = (
                "the chain rule also multiplies by the derivative of the inner function"
                if source == own
                else f"the derivative by {own} depends on {source} too"
            )
            yield "chain", f"a factor of {times(factor, text)} is missing; {why}"


def _missing_outer_derivative(case: Evidence) -> Iterator[Cause]:
    """A layer that ends in an activation, and goes back as if it did not."""
    derivatives = _evaluated(_OF_THE_OUTPUT, "y", case.y) | {"(y > 0)": case.y > 0}
    for text, values in derivatives.items():
        if same(case.by_hand(case.dy * values), case.expected):
            yield (
                "chain",
                f"the derivative of the forward's last step is missing; multiply dy by {text} first, and "
                "go back from there",
            )


def _missing_term(case: Evidence, derivative: np.ndarray) -> Iterator[Cause]:
    x, other_factor = spoken(case.name), case.y / case.x
    if any(same(case.found, case.dy * term) for term in (other_factor, derivative - other_factor)):
        yield (
            "path",
            f"one of two paths is missing: y is {x} times a function of {x}, so the product rule gives two "
            "terms, and it has only one; add the two",
        )
    if same(case.found, case.dy * (derivative - other_factor) / case.x):
        yield (
            "path",
            f"it multiplies the derivatives of two factors: y is {x} times a function of {x}, so the "
            "product rule gives two terms, each one factor's derivative times the other factor; add the two",
        )
    terms = {"1": np.ones(())} | {spoken(name): array for name, array in case.point.items()}
    for text, values in terms.items():
        if not fits(values, case.y.shape):
            continue
        factor = multiple(case.expected - case.found, case.dy * values)
        if factor and (text == "1" or np.ptp(values) or times(factor, text) == text):
            yield (
                "path",
                f"a term is missing: adding dy * {times(factor, text)} makes it right; if {x} reaches y "
                "along several paths, add their gradients with +=",
            )


def _wrong_target(case: Evidence) -> Iterator[Cause]:
    """The gradient of a softmax's cross-entropy is `softmax(x) - target`, for each example."""
    if not case.x.ndim or case.y.shape not in ((), case.x.shape[:-1], (*case.x.shape[:-1], 1)):
        return
    p = np.exp(case.x - case.x.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    dy = case.dy.reshape(*case.x.shape[:-1], 1) if case.y.ndim else case.dy
    for scale in dy, dy / p[..., 0].size:  # The second is for a mean over the examples.
        target = p - case.expected / scale
        one_hot = np.arange(p.shape[-1]) == target.argmax(-1)[..., None]
        if not any(same(target, known) for known in (one_hot.astype(float), *case.inputs.values())):
            continue
        mistakes = {
            "it is the softmax alone; subtract the one-hot target, which is 1 at the label's class": p,
            "it is the one-hot target alone; every class also gets its probability from the softmax": -target,
            "it adds the one-hot target to the softmax; subtract it": p + target,
            "it subtracts 1 from every class; subtract it only at the label's class": p - 1,
            "it subtracts the target from the logits; subtract it from their softmax": case.x - target,
            "it subtracts the label's number from every class; subtract 1, and only at the label's class": (
                p - target.argmax(-1)[..., None]
            ),
            "it subtracts every example's target from each example; index the rows as well as the labels": (
                p - target.reshape(-1, p.shape[-1]).sum(0)
            ),
        }
        yield from (
            ("target", text) for text, derivative in mistakes.items() if same(case.found, scale * derivative)
        )


def _evaluated(formulas: Formulas, name: str, array: np.ndarray) -> Arrays:
    return {text.format(name): np.asarray(formula(array)) for text, formula in formulas.items()}


def _summed_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undo the broadcasting of an array of this shape."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    return np.reshape(array.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)), shape)
