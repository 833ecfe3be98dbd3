"""A case of the test table, and the inputs that it may draw."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import funnet as fn
import oracles


class Case(NamedTuple):
    layer: fn.Layer
    oracle: Callable
    draw: Callable
    """From a NumPy generator to an input."""
    gain: float = 1
    """The size of the random weights. Gates that saturate lose digits in float32, by autodiff as by hand."""


def normal(*shape):
    return lambda rng: rng.normal(size=shape)


def tied(*shape):
    """Only -1, 0 and 1, so that most windows have a tie and ReLU meets zero."""
    return lambda rng: rng.integers(-1, 2, shape).astype(float)


def negative(*shape):
    return lambda rng: -1 - rng.random(shape)


def unit(*shape):
    """Between 0 and 1, with rows that do not sum to 1."""
    return lambda rng: rng.uniform(0.05, 0.95, shape)


def labels(classes, *shape):
    return lambda rng: rng.integers(0, classes, shape).astype(np.int32)


def one_hot(classes, n, dtype):
    return lambda rng: np.eye(classes, dtype=dtype)[rng.integers(0, classes, n)]


def both(first, second):
    return lambda rng: (first(rng), second(rng))


def heads(q, k, *bias):
    """Queries, keys and values of these shapes, and a bias if its shape is given."""
    return lambda rng: tuple(0.7 * rng.normal(size=shape) for shape in (q, k, k, *bias))


def same(name, draw, *args, **options):
    """The case of the layer and the oracle of this name."""
    return Case(getattr(fn, name)(*args, **options), getattr(oracles, name)(*args, **options), draw)


def bare(name, draw):
    """As `same`, for a layer without arguments."""
    return Case(getattr(fn, name)(), getattr(oracles, name), draw)


def small(*shape):
    return lambda rng: 0.3 * rng.normal(size=shape)


def ignoring(label, draw):
    """Labels, of which every third is `label`."""

    def drawn(rng):
        values = draw(rng)
        values.flat[::3] = label
        return values

    return drawn


def cross_entropy(**options):
    """The layer and the oracle of a softmax cross-entropy with these options."""
    return fn.softmax_cross_entropy(**options), oracles.cross_entropy(**options)


EVERY_OPTION = cross_entropy(smoothing=0.2, class_weights=[0.5, 0, 3], ignore=-100)
# Its terms are not zero where both sides are, so padding that was counted would show.
QUARTIC = (
    fn.loss(fn.wire(lambda pair: (pair[0] - pair[1]) ** 4 + fn.graph.cos(pair[0]))),
    oracles.quartic,
)
