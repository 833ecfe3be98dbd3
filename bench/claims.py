"""Whether what a report says of a mutant is true, tested on the mutant's code and the reference in float64.

Nothing here comes from funnet but the sentence. One that no test below recognises counts as unconfirmed.
"""

import re

import jax
import numpy as np

from mutation import own_gradients, random_dy, true_gradients

# These two quote both derivatives. The first rules out the use and routing of dy, the second its use.
GENERAL = {
    "formula": "the derivative's formula is wrong",
    "linear": "it is linear in dy, as it should be",
}
TOLERANCES = {"float64": 1e-4, "float32": 3e-3, "bfloat16": 0.1}


class Facts:
    """The gradient that a finding is about, by the mutant as `f` and in truth as `t`."""

    def __init__(self, code, finding, precision):
        self.code, self.args, self.tolerance = code, code.arguments(), TOLERANCES[precision]
        self.at, self.rng = code.names.index(finding.where[1:]), np.random.default_rng(5)
        self.ways = own_gradients(code), true_gradients(code.function)
        self.dys, self.structure = jax.tree.flatten(random_dy(code, self.args, self.rng))
        through = re.search(r"for the dy of y/(\d)", finding.cause)
        self.output = int(through[1]) if through else 0
        self.x, self.dy = self.args[self.at], self.dys[self.output]
        self.y = jax.tree.leaves(code.pair(np)[0](*self.args)[0])[self.output]
        self.f, self.t = self.both(self.dy)

    def both(self, dy, **changes):
        dys = [np.asarray(dy, float) if at == self.output else 0 * d for at, d in enumerate(self.dys)]
        args = [
            *(changes.get(n, a) for n, a in zip(self.code.names, self.args, strict=False)),
            *self.args[len(self.code.names) :],
        ]
        return [np.asarray(way(args, jax.tree.unflatten(self.structure, dys))[self.at]) for way in self.ways]

    def same(self, a, b):
        return np.shape(a) == np.shape(b) and np.linalg.norm(a - b) <= self.tolerance * np.linalg.norm(b)

    def value(self, text):
        """An expression in a report, such as `2 * x * (1 - y)`."""
        names = {**vars(np), **dict(zip(self.code.names, self.args, strict=False)), "y": self.y}
        names["sigmoid"] = lambda x: 1 / (1 + np.exp(-x))
        names["softmax"] = lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        if self.code.function == "cross_entropy":
            names["target"] = np.eye(5)[self.args[1]]
        return eval(re.sub(r"-\((\w+ [<>] 0)\)", r"-1 * (\1)", text), names) * 1.0

    def term(self, text):
        """`dy` times an expression, summed to the shape of `x`."""
        product = self.dy * self.value(text) * np.ones(self.x.shape)
        return product.sum(tuple(range(product.ndim - self.x.ndim)))

    def jacobians(self):
        """Each has the axes of `y` and then those of `x`."""
        rows = [self.both(row.reshape(self.dy.shape)) for row in np.eye(self.dy.size)]
        return [np.array(each).reshape(self.dy.shape + self.x.shape) for each in zip(*rows, strict=True)]

    def matrices(self):
        return [each.reshape(self.dy.size, -1) for each in self.jacobians()]

    def is_linear(self):
        other = self.rng.normal(size=self.dy.shape)
        return self.same(self.both(3 * other - self.dy)[0], 3 * self.both(other)[0] - self.f)

    def depends_on(self, name):
        other = self.args[self.code.names.index(name)]
        f, t = self.both(self.dy, **{name: other * self.rng.uniform(0.3, 1, other.shape)})
        return not np.allclose(f, self.f, rtol=1e-6), not np.allclose(t, self.t, rtol=1e-6)

    def is_scaled(self, f, t, axis):
        return self.same(
            np.nan_to_num((f * t).sum(axis, keepdims=True) / (t * t).sum(axis, keepdims=True)) * t, f
        )

    def crosses(self, axis):
        """For each Jacobian, whether it joins different positions along this axis."""
        indices = np.indices(self.dy.shape + self.x.shape)
        return [
            bool(abs(each[indices[axis] != indices[self.dy.ndim + axis]]).max() > 1e-12)
            for each in self.jacobians()
        ]

    def lagging(self, axis, test):
        """Both Jacobians, where `test` holds of how far the output lies after the input along this axis."""
        indices = np.indices(self.dy.shape + self.x.shape)
        lags = indices[int(axis)] - indices[self.dy.ndim + int(axis)]
        return [each * test(lags) for each in self.jacobians()]

    def parts(self, of_the_diagonal):
        return [each * (np.eye(len(each)) == of_the_diagonal) for each in self.matrices()]

    def entry(self, dy, x):
        return [each[(*eval(dy or "[]"), *eval(x))] for each in self.jacobians()]

    def only(self, index):
        kept = np.zeros(self.dy.shape)
        kept[eval(f"np.s_{index}")] = 1
        return kept


def _moved(array, how):
    if match := re.match(r"(mirrored|shifted by one) along axis (\d)(?: and axis (\d))?", how):
        axes = [int(axis) for axis in match.groups()[1:] if axis]
        padded = np.pad(array, 1)
        cut = [np.roll(padded, by, axes)[(slice(1, -1),) * array.ndim] for by in (1, -1)]
        return (
            [np.flip(array, axes)]
            if match[1] == "mirrored"
            else [*cut, *(np.roll(array, by, axes) for by in (1, -1))]
        )
    if "reshaped" in how:
        return [array.T.reshape(array.shape), array.reshape(array.shape[::-1]).T]
    return [array.swapaxes(*map(int, re.findall(r"\d", how) or "01"))]


def _uses(c, name, how):
    if name == "dy":
        return any(c.same(c.f, c.both(each)[1]) for each in _moved(c.dy, how))
    return any(c.same(c.f, c.both(c.dy, **{name: each})[1]) for each in _moved(c.value(name), how))


def _is_formula(c):
    f, t = c.matrices()
    return c.is_linear() and (((f != 0) | (t != 0)).sum(0) <= 1).all()


def _halving(c, name, factor):
    f, t = c.both(c.dy, **{name: c.value(name) / 2})
    return np.allclose(t, float(factor) * c.t, rtol=0.01, atol=1e-3) and not np.allclose(
        f, float(factor) * c.f, rtol=0.01
    )


def _without(c, name, index):
    x = c.value(name)
    x[eval(f"np.s_{index}")] = 0
    return not c.both(c.dy, **{name: x})[0].any() and c.both(c.dy, **{name: x})[1].any()


TESTS = {
    r"it holds (?:NaN|infinity)": lambda c: any(not np.isfinite(c.both(k * c.dy)[0]).all() for k in (1, -1)),
    r"it is all zeros": lambda c: c.same(c.t - c.f, c.t),
    r"it is dy, passed on": lambda c: c.same(c.f, c.dy),
    r"a sum is missing: adding dy": lambda c: c.same(c.f + c.dy, c.t),
    r"the sign is flipped": lambda c: c.same(-c.f, c.t),
    r"off by a constant factor: it is (\S+) times": lambda c, k: c.same(float(k) * c.t, c.f),
    r"(\d+) times too .* a (mean|sum) where": lambda c, n, how: c.same(
        c.f * int(n) ** (1 if how == "mean" else -1), c.t
    ),
    r"off by a constant: .* plus (\S+)": lambda c, k: c.same(c.f - float(k), c.t),
    r"it does not depend on dy": lambda c: c.same(c.both(0 * c.dy)[0], c.f),
    r"it has an extra term that": lambda c: c.same(c.f - c.both(0 * c.dy)[0], c.t),
    r"a part of it is not multiplied": lambda c: (
        (rest := c.both(0 * c.dy)[0]).any() and c.same(c.both(2 * c.dy)[0], 2 * c.f - rest)
    ),
    r"it is not linear in dy": lambda c: not c.is_linear(),
    r"it is ((?:transposed|mirrored|shifted).*)": lambda c, how: any(
        c.same(c.f, t) for t in _moved(c.t, how)
    ),
    r"it uses (\w+) (.*)": _uses,
    r"it has the right values": lambda c: c.same(np.sort(c.f, None), np.sort(c.t, None)),
    r"it is the right value of d(\w+)": lambda c, name: c.same(
        c.f,
        c.ways[1](
            c.args, jax.tree.unflatten(c.structure, [d * (at == c.output) for at, d in enumerate(c.dys)])
        )[c.code.names.index(name)],
    ),
    r"the formula is right for (\w+)": lambda c, name: c.same(c.f, c.both(c.dy, **{name: c.y})[1]),
    r"a sum is missing: only dy(\S+(?: \S+)*?) counts": lambda c, index: c.same(
        c.f, c.both(c.dy * c.only(index))[1]
    ),
    r"only one contribution is kept, that of (\w+)(\[.*?\])": _without,
    r"it multiplies dy by (.*), but the derivative is ([^:]*)": lambda c, a, b: (
        c.same(c.term(a), c.f) and c.same(c.term(b), c.t)
    ),
    r"it multiplies dy by (.*), which is not": lambda c, a: c.same(c.term(a), c.f),
    r"a factor of (.*) is missing": lambda c, a: (
        (c.value(a).shape in (c.x.shape, c.x.shape[1:]) and c.same(c.f * c.value(a), c.t))
        or c.same(c.both(c.dy * c.value(a))[0], c.t)
    ),
    r"it has a factor of (.*) too many": lambda c, a: c.same(c.t * c.value(a), c.f),
    r"a term is missing: adding dy \* (.*) makes": lambda c, a: c.same(c.term(a), c.t - c.f),
    r"a term is missing: y is (\w+) times": lambda c, x: c.same(c.dy * c.y / c.value(x), c.f),
    r"entries leak .* axis (\d)": lambda c, axis: c.crosses(int(axis)) == [True, False],
    r"nothing goes back along axis (\d)": lambda c, axis: c.crosses(int(axis)) == [False, True],
    r"it leaves out the cross terms": lambda c: [each.any() for each in c.parts(0)] == [False, True],
    r"the cross terms, .* the wrong sign": lambda c: c.same(-c.parts(0)[0], c.parts(0)[1]),
    r"the cross terms, .* are (\S+) times": lambda c, k: c.same(c.parts(0)[0], float(k) * c.parts(0)[1]),
    r"it sends dy to later steps along axis (\d)": lambda c, axis: (
        [abs(each).max() > 1e-12 for each in c.lagging(axis, lambda lag: lag < 0)] == [True, False]
    ),
    r"dy goes back only one step along axis (\d)": lambda c, axis: c.same(
        c.jacobians()[0], c.lagging(axis, lambda lag: lag < 2)[1]
    ),
    r"each step's own dy is right, .* axis (\d)": lambda c, axis: c.same(
        *c.lagging(axis, lambda lag: lag == 0)
    ),
    r"within each step along axis (\d)": lambda c, axis: c.is_scaled(
        *(each.reshape(c.dy.size, -1) for each in c.lagging(axis, lambda lag: lag == 0)), 1
    ),
    r"it masks other entries": lambda c: c.f[c.t == 0].any() and c.t[c.f == 0].any(),
    r"it is off by a multiple .* axis (\d)": lambda c, axis: c.is_scaled(
        c.f - c.t, c.x - c.x.mean(int(axis), keepdims=True), int(axis)
    ),
    r"the cross terms are right": lambda c: c.same(*c.parts(0)),
    r"the term with an entry's own dy is right": lambda c: c.same(*c.parts(1)),
    r"a part of dy is never sent back \(.* dy(\[.*\])\)": lambda c, index: not c.both(c.only(index))[0].any(),
    r"where several outputs use one entry": lambda c: c.same(
        c.matrices()[0], c.matrices()[1] * (c.matrices()[0] != 0)
    ),
    r"it sends dy to inputs that were not chosen": lambda c: c.matrices()[0][c.matrices()[1] == 0].any(),
    r"it sends dy(\[.*?\])? to \w+(\[.*?\])": lambda c, dy, x: (
        abs((e := c.entry(dy, x))[1]) < c.tolerance * abs(e[0])
    ),
    r"it never sends dy(\[.*?\])? to \w+(\[.*?\])": lambda c, dy, x: (
        abs((e := c.entry(dy, x))[0]) < c.tolerance * abs(e[1])
    ),
    r"it does not change with (\w+)": lambda c, name: c.depends_on(name) == (False, True),
    r"halving (\w+) multiplies the true gradient by (\S+),": _halving,
    r"the true gradient adds up to zero along axis (\d)": lambda c, axis: (
        [np.allclose(a.sum(int(axis)), 0) for a in (c.f, c.t)] == [False, True]
    ),
    r"it is off by a factor .* axis (\d)": lambda c, axis: c.is_scaled(c.f, c.t, int(axis)),
    r"it is off by a term .* axis (\d)": lambda c, axis: c.same(
        c.f - (c.f - c.t).mean(int(axis), keepdims=True), c.t
    ),
    r"each entry( of dy)? has one wrong factor": lambda c, of_dy: c.is_scaled(
        *c.matrices(), 1 if of_dy else 0
    ),
    GENERAL["formula"]: _is_formula,
    GENERAL["linear"]: Facts.is_linear,
}


def cause_is_true(code, finding, precision):
    """`None` if no test here knows the sentence."""
    cause = re.sub(r" \((for the dy|found with).*", "", finding.cause)
    for pattern, test in TESTS.items():
        if match := re.match(pattern, cause):
            with np.errstate(all="ignore"):
                return bool(test(Facts(code, finding, precision), *match.groups()))
    return None


def region_is_true(code, finding, precision):
    """Whether the region holds all of the error, or `None` if there is none that can be read."""
    facts, text = Facts(code, finding, precision), finding.region or ""
    inside, errors = np.zeros(facts.x.shape, bool), abs(facts.f - facts.t)
    if match := re.fullmatch(r"only where (\S+ [<>] \S+)", text):
        inside = facts.value(re.sub(r"\|(\w+)\|", r"abs(\1)", match[1])) > 0
    elif match := re.search(r", \w+(\[.*\])$", text):
        inside[eval(f"np.s_{match[1]}")] = True
    elif text == "only where the true gradient is zero":
        inside = facts.t == 0
    else:
        return None
    return bool(np.linalg.norm(errors[~inside]) <= facts.tolerance * np.linalg.norm(facts.t))
