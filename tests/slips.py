"""What students get wrong, each with the kind and some words of the explanation that it must get.

Every rule is written with `xp`, so that one table serves for JAX and for NumPy.
"""

import numpy as np

import funnet as fn

RNG = np.random.default_rng(1)
ROWS, OTHER, STEPS, IMAGES = (
    RNG.normal(size=shape).astype(np.float32) for shape in [(4, 5), (4, 5), (2, 4, 3), (2, 4, 4, 2)]
)
LABELS = np.int32([2, 0, 4, 2])
MATRIX, TAPS = RNG.normal(size=(3, 3)).astype(np.float32) / 2, np.float32([0.5, -1, 2])


def layer_of(f, rule):
    """The layer of `f(x)`, whose backward is `rule(x, y, dy)`."""

    def forward(weights, x, mode):
        return (y := f(x)), (x, y)

    return fn.Layer(lambda key, x: (), forward, lambda w, cache, dy: (rule(*cache, dy), ()), name="mine")


def total(a, axis=-1):
    return a.sum(axis, keepdims=True)


def slips(xp):
    """By name: the function, the wrong rule, the input, the kind, and words of the cause."""

    def sigmoid(x):
        return 1 / (1 + xp.exp(-x))

    def relu(x):
        return xp.maximum(x, 0)

    def softmax(x):
        return xp.exp(x) / total(xp.exp(x))

    def log_softmax(x):
        return x - xp.log(total(xp.exp(x)))

    def norm(x):
        return (x - total(x) / 5) / x.std(-1, keepdims=True)

    def loss(x):
        return -(log_softmax(x[0]) * one_hot(x)).sum(-1)

    def one_hot(x):
        return (x[1][:, None] == xp.arange(5)[None]).astype(x[0].dtype)

    def of_loss(slope, kind="target"):
        return loss, lambda x, y, dy: (dy[:, None] * slope(x), None), (ROWS, LABELS), kind

    def pool(x):
        return x.reshape(2, 2, 2, 2, 2, 2).max((2, 4))

    def spread(dy):
        return dy.repeat(2, 1).repeat(2, 2)

    def recur(x):
        states = [xp.tanh(x[:, 0])]
        for step in range(1, 4):
            states.append(xp.tanh(x[:, step] + states[-1] @ MATRIX))
        return xp.stack(states, 1)

    def slide(x):
        return sum(TAPS[k] * x[:, k : k + 2] for k in range(3))

    def placed(dy, k):
        return xp.pad(dy, [(0, 0), (k, 2 - k), (0, 0)])

    def unslide(dy):
        return sum(TAPS[k] * placed(dy, k) for k in range(3))

    def overwriting(x, y, dy):
        dx = xp.zeros_like(x)
        for k in range(3):
            dx = xp.where(placed(xp.ones_like(dy), k) > 0, TAPS[k] * placed(dy, k), dx)
        return dx

    def slope(f, df, kind, words, x=ROWS):
        return f, lambda x, y, dy: dy * df(x, y), x, kind, words

    def rule(f, rule, kind, words, x=ROWS):
        return f, rule, x, kind, words

    with_zeros = ROWS * (abs(ROWS) > 0.3)
    return {
        "sigmoid of x": slope(
            sigmoid, lambda x, y: x * (1 - x), "input", "x * (1 - x), but the derivative is y * (1 - y)"
        ),
        "tanh of x": slope(
            xp.tanh, lambda x, y: 1 - x * x, "input", "(1 - x**2), but the derivative is (1 - y**2)"
        ),
        "tanh of a scalar": slope(xp.tanh, lambda x, y: 1 - x * x, "input", "1 - x**2", np.float32(0.5)),
        "sigmoid twice": slope(sigmoid, lambda x, y: sigmoid(y) * (1 - sigmoid(y)), "output", "given y"),
        "cos of y": slope(xp.sin, lambda x, y: xp.cos(y), "output", "given y"),
        "value for slope": slope(sigmoid, lambda x, y: y, "slope", "by y, but the derivative is y * (1 - y)"),
        "relu's value": slope(relu, lambda x, y: y, "slope", "by y, but the derivative is (y > 0)"),
        "x for slope": slope(lambda x: x**3, lambda x, y: x, "slope", "by x, but the derivative is 3 * x**2"),
        "exponent kept": slope(
            lambda x: x**3, lambda x, y: 3 * x**3, "slope", "but the derivative is 3 * x**2"
        ),
        "not squared": slope(xp.tanh, lambda x, y: 1 - y, "slope", "by (1 - y), but"),
        "slope at dy": rule(xp.sin, lambda x, y, dy: xp.cos(dy), "nonlinear", "used for x"),
        "inner square": slope(lambda x: xp.sin(x * x), lambda x, y: xp.cos(x * x), "chain", "of 2 * x is"),
        "bell": slope(lambda x: xp.exp(-x * x / 2), lambda x, y: y, "chain", "of -x is"),
        "outer tanh": rule(
            lambda x: xp.tanh(x @ MATRIX), lambda x, y, dy: dy @ MATRIX.T, "chain", "1 - y**2", STEPS
        ),
        "inverted mask": slope(relu, lambda x, y: x < 0, "mask", "by (x < 0), but", with_zeros),
        "mask of dy": rule(relu, lambda x, y, dy: dy * (dy > 0), "nonlinear", "used for x", with_zeros),
        "own operand": rule(
            lambda x: x[0] * x[1],
            lambda x, y, dy: (dy * x[0], dy * x[1]),
            "order",
            "the right value of dx/1",
            (ROWS, OTHER),
        ),
        "half a product": slope(
            lambda x: x * sigmoid(x), lambda x, y: sigmoid(x), "path", "y is x times a factor"
        ),
        "slopes multiplied": slope(
            lambda x: x * xp.sin(x), lambda x, y: xp.cos(x), "slope", "by cos(x), which is not"
        ),
        "numerator lost": rule(
            lambda x: x[0] / x[1],
            lambda x, y, dy: (dy / x[1], -dy / x[1] ** 2),
            "chain",
            "a factor of x[0] is missing",
            (ROWS, OTHER + 5),
        ),
        "no brackets": rule(sigmoid, lambda x, y, dy: dy * y * 1 - y, "offset", "not multiplied by dy"),
        "branch without dy": rule(
            lambda x: xp.maximum(x, x / 10), lambda x, y, dy: xp.where(x > 0, dy, 0.1), "offset", "by dy"
        ),
        "truncated": rule(relu, lambda x, y, dy: xp.trunc(dy) * (x > 0), "nonlinear", "integer"),
        "a term": slope(lambda x: xp.sin(x) + 3 * x, lambda x, y: xp.cos(x), "path", "dy * 3 "),
        "softmax diagonal": slope(softmax, lambda x, y: y * (1 - y), "diagonal", "cross terms"),
        "softmax without sum": slope(softmax, lambda x, y: y, "diagonal", "cross terms"),
        "log_softmax diagonal": slope(log_softmax, lambda x, y: 1 - xp.exp(y), "diagonal", "cross terms"),
        "norm as a scale": slope(norm, lambda x, y: 1 / x.std(-1, keepdims=True), "diagonal", "cross terms"),
        "softmax of x": rule(softmax, lambda x, y, dy: x * (dy - total(dy * x)), "term", "adds up to zero"),
        "softmax adds": rule(softmax, lambda x, y, dy: y * (dy + total(dy * y)), "cross", "wrong sign"),
        "softmax unweighted": rule(softmax, lambda x, y, dy: y * (dy - total(dy)), "route", "never sends"),
        "softmax brackets": rule(softmax, lambda x, y, dy: y * dy - total(dy * y), "route", "never sends"),
        "log_softmax without exp": rule(
            log_softmax, lambda x, y, dy: dy - y * total(dy), "term", "adds up to zero"
        ),
        "softmax over examples": rule(softmax, lambda x, y, dy: y * (dy - total(dy * y, 0)), "axis", "leak"),
        "softmax over steps": rule(
            softmax,
            lambda x, y, dy: y * (dy - total(dy * y, 1)),
            "axis",
            "along axis 1",
            STEPS,
        ),
        "no one-hot": (*of_loss(lambda x: softmax(x[0])), "by softmax(x[0]), but"),
        "one-hot added": (*of_loss(lambda x: softmax(x[0]) + one_hot(x)), "+ target), but"),
        "logits": (*of_loss(lambda x: x[0] - one_hot(x)), "by (x[0] - target), but"),
        "label's number": (
            *of_loss(lambda x: softmax(x[0]) - x[1][:, None].astype(x[0].dtype), "term"),
            "axis 1",
        ),
        "all labels": (*of_loss(lambda x: softmax(x[0]) - total(one_hot(x), 0), "term"), "axis 1"),
        "whole window": rule(pool, lambda x, y, dy: spread(dy), "window", "not chosen", IMAGES),
        "as an average": rule(pool, lambda x, y, dy: spread(dy) / 4, "window", "not chosen", IMAGES),
        "no time": slope(recur, lambda x, y: 1 - y * y, "time", "only its own dy", STEPS),
        "last step alone": rule(
            lambda x: recur(x)[:, -1],
            lambda x, y, dy: xp.pad((dy * (1 - y * y))[:, None], [(0, 0), (3, 0), (0, 0)]),
            "route",
            "never sends",
            STEPS,
        ),
        "shifted": rule(slide, lambda x, y, dy: xp.roll(unslide(dy), 1, 1), "shift", "along axis 1", STEPS),
        "overwritten": rule(slide, overwriting, "overwritten", "only one", STEPS),
        "loop stops short": rule(
            xp.sin,
            lambda x, y, dy: dy * xp.cos(x) * (xp.arange(4) < 3)[None, :, None],
            "route",
            "never sends dy[1, 3, ",
            STEPS,
        ),
    }
