"""The named float64 arrays that the engine works on, and the ways in which it moves them."""

from collections.abc import Iterable
from functools import partial

import numpy as np

Arrays = dict[str, np.ndarray]
"""Arrays by name: `y`, `dx/0`, `grads/kernel`. An input or weight goes by the name of its gradient."""

NUDGE = 1e-4  # A relative step that leaves any kink or tie behind, and changes nothing else.


def is_output(name: str) -> bool:
    """Whether `name` is that of `y` or a part of it, and not of a gradient."""
    return name.partition("/")[0] == "y"


def is_input(name: str) -> bool:
    """Whether `name` is that of an input's gradient, and not of a weight's."""
    return name.startswith("d")


def spoken(name: str) -> str:
    """The input or weight that has the gradient `name`: `x` for `dx`, and `kernel` for `grads/kernel`."""
    side, _, path = name.partition("/")
    if is_input(name):
        return side[1:] + "".join(f"[{at if at.isdigit() else repr(at)}]" for at in path.split("/") if at)
    return path if path.isidentifier() else f"weights/{path}".rstrip("/")


def size_of(array: np.ndarray) -> float:
    """The mean magnitude of the finite entries."""
    finite = np.abs(array[np.isfinite(array)])
    return float(finite.mean()) if finite.size else 0.0


def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """The arrays in one vector. A mask's infinity counts as zero."""
    vector = np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
    return np.where(np.isinf(vector), 0, vector)


def copied(arrays: Arrays) -> Arrays:
    """Arrays that a user's code may write into, or that must stay as they are if it does."""
    return {name: np.array(array) for name, array in arrays.items()}


def moved(point: Arrays, step: Arrays, distance: float) -> Arrays:
    """`point + distance × step`. An array that `step` lacks stays."""
    return {name: np.asarray(a + distance * step[name]) if name in step else a for name, a in point.items()}


def shrunk(array: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Other values in the same domain: each entry moves toward zero, by up to this share of itself.

    A zero is only nudged, so that masks and one-hot targets keep their form, and probabilities still add up
    to 1. An array of one value moves far, since gains of one and biases of zero hide mistakes.
    """
    is_constant = share > NUDGE and (array == array.flat[0]).all()
    shares = rng.uniform(0.1, 1, array.shape) * (0.5 if is_constant else share)
    from_zero = shares if is_constant else shares / share * NUDGE * (size_of(array) or 1)
    new = np.where(array == 0, from_zero, array * (1 - shares))
    has_rows = array.ndim > 0 and array.shape[-1] > 1 and (array >= 0).all()
    return new / new.sum(-1, keepdims=True) if has_rows and np.allclose(array.sum(-1), 1) else new


def best_factor(found: np.ndarray, expected: np.ndarray) -> float:
    """The multiple of `expected` that is nearest to `found`."""
    return float(np.vdot(expected, found) / np.vdot(expected, expected))


def relative_error(found: np.ndarray, expected: np.ndarray) -> float | None:
    """The norm of the difference over the larger of the two norms, or `None` if it is not finite."""
    counts = np.isfinite(expected) | (found != expected)  # A mask's infinity on both sides is no error.
    found, expected, norm = found[counts], expected[counts], np.linalg.norm
    error = float(norm(found - expected) / (max(norm(found), norm(expected)) or 1))
    return error if np.isfinite(error) else None


def differing(first: Arrays, second: Arrays, tolerance: float) -> list[str]:
    """The names of the arrays that differ by more than this share of their size."""
    is_close = partial(np.allclose, rtol=tolerance, equal_nan=True)
    return [at for at, a in first.items() if not is_close(a, second[at], atol=tolerance * size_of(a))]
