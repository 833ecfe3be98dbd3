"""Flat float64 arrays by name, which are all that the numerical tests see of a layer."""

from typing import Any

import numpy as np

from funnet.core import Tree
from funnet.core.paths import by_path

Arrays = dict[str, np.ndarray]
"""Arrays by name: `y`, `dx/0`, `grads/kernel`. An input or weight goes by the name of its gradient."""


def size_of(array: np.ndarray) -> float:
    """The mean magnitude of the finite entries."""
    finite = np.abs(array[np.isfinite(array)])
    return float(finite.mean()) if finite.size else 0.0


def direction(point: Arrays, rng: np.random.Generator) -> Arrays:
    """A random step in proportion to each entry or, for a zero, to its array."""
    return {
        name: rng.normal(size=a.shape) * np.where((a != 0) & np.isfinite(a), np.abs(a), size_of(a) or 1)
        for name, a in point.items()
    }


def moved(point: Arrays, step: Arrays, distance: float) -> Arrays:
    """`point + distance × step`. An array that `step` lacks stays."""
    return {name: np.asarray(a + distance * step[name]) if name in step else a for name, a in point.items()}


def with_noise(point: Arrays, rng: np.random.Generator) -> Arrays:
    """`point`, with noise on each constant array: gains of one and biases of zero hide mistakes."""
    flat = {name: a for name, a in point.items() if a.size and (a == a.flat[0]).all()}
    noise = {name: rng.uniform(0.1, 0.5, a.shape) * (size_of(a) or 1) for name, a in flat.items()}
    return moved(point, noise, 1) if flat else point


def made_finite(point: Arrays, rng: np.random.Generator) -> Arrays:
    """`point`, with made-up values for NaN and infinity, which are the fault of an earlier layer."""
    return {name: np.where(np.isfinite(a), a, rng.uniform(0.1, 0.9, a.shape)) for name, a in point.items()}


def is_finite(arrays: Arrays) -> bool:
    """Whether no output is NaN and every gradient is finite. An output may be a mask's infinity."""
    return all((~np.isnan(a) if is_output(name) else np.isfinite(a)).all() for name, a in arrays.items())


def is_output(name: str) -> bool:
    """Whether `name` is that of `y` or a part of it, and not of a gradient."""
    return name.partition("/")[0] == "y"


def is_input(name: str) -> bool:
    """Whether `name` is that of an input's gradient, and not a weight's."""
    return name.partition("/")[0] == "dx"


def flat(results: Tree) -> Arrays:
    """The leaves of `results` by name, in float64."""
    return {name: widened(leaf) for name, leaf in by_path(results).items()}


def joined(outputs: Arrays) -> np.ndarray:
    """The outputs, or their `dy`, in one vector. A mask's infinity counts as zero."""
    vector = np.concatenate([np.zeros(0), *map(np.ravel, outputs.values())])
    return np.where(np.isinf(vector), 0, vector)


def widened(leaf: Any) -> np.ndarray:
    """A copy in float64, which stays as it is if a NumPy layer fills its own array again."""
    return np.array(leaf, np.complex128 if np.iscomplexobj(leaf) else np.float64)
