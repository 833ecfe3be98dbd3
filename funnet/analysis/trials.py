"""What a trial of a user's layer on random values needs: its calls, weights for it, and a comparison."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.places import Place, rewrite_places
from funnet.core.calls import call
from funnet.core.gradients import ShapeTree, is_float
from funnet.core.layer import Layer, under_rules
from funnet.core.mode import Mode
from funnet.core.state import is_state
from funnet.core.types import Cache, Tree, Weights


class Call(NamedTuple):
    """A layer, and the shapes of its weights and its input."""

    layer: Layer
    arguments: ShapeTree
    is_training: bool


def calls_in(net: Layer, weights: Weights, x: Tree, mode: Mode) -> dict[int, list[Call]]:
    """The calls of each layer, by the number of its place."""
    calls: dict[int, list[Call]] = {}

    def recording(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            calls[place.number].append(Call(place.layer, ShapeTree.of((weights, x)), mode.training))
            return call(layer, "forward", weights, x, mode)

        calls[place.number] = []
        return layer.replace(forward=forward)

    jax.eval_shape(rewrite_places(net, recording, under_rules), weights, x, mode)
    return calls


def random_weight(rng: np.random.Generator, like: Any) -> Any:
    """A weight that keeps values near 1 in size, or a state that could be a variance."""
    if is_state(like):
        return jax.tree.map(lambda a: rng.uniform(0.5, 1, a.shape).astype(a.dtype), like)
    return np.asarray(rng.normal(size=like.shape) / np.sqrt(max(like.shape[-2:], default=1)), like.dtype)


def differ(a: np.ndarray, b: np.ndarray, tolerance: float, floor: float = 0) -> bool:
    """By more than rounding explains. Entries that are not finite say nothing."""
    if is_float(a):
        tolerance = max(tolerance, 16 * float(jnp.finfo(a.dtype).eps))  # type: ignore[no-untyped-call]
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    is_finite = np.isfinite(a) & np.isfinite(b)
    return length_of(a[is_finite] - b[is_finite]) > tolerance * (length_of(a[is_finite]) + floor)


def length_of(array: Any) -> float:
    """The Euclidean length."""
    return float(np.linalg.norm(np.asarray(array).astype(np.complex128).ravel()))
