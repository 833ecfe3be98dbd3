"""The signatures of a layer's functions."""

from typing import Any, Protocol

import jax

from funnet.core.errors import LayerError, describe
from funnet.core.mode import Mode
from funnet.core.types import Cache, Tree, Weights

ARGUMENTS = {
    "init": ("key", "x"),
    "forward": ("weights", "x", "mode"),
    "backward": ("weights", "cache", "dy"),
}
_RESULTS = {"forward": "(y, cache)", "backward": "(dx, grads)"}


class Init(Protocol):
    def __call__(self, key: jax.Array, x: Tree, /) -> Weights:
        """Make weights for inputs like `x`, of which only shapes and dtypes may be read."""


class Forward(Protocol):
    def __call__(self, weights: Weights, x: Tree, mode: Mode, /) -> tuple[Tree, Cache]:
        """Return the output, and whatever `backward` needs."""


class Backward(Protocol):
    def __call__(self, weights: Weights, cache: Cache, dy: Tree, /) -> tuple[Tree, Weights]:
        """Turn the gradient of the output into those of the input and the weights."""


class Plain(Protocol):
    def __call__(self, weights: Weights, x: Tree, mode: Mode, /) -> Tree:
        """Return the output, computed in the most obvious way."""


def checked_result(role: str, result: Any) -> Any:
    """What a layer's `init`, `forward` or `backward` returned, unless it is not the pair that is owed."""
    if role in _RESULTS and not (isinstance(result, tuple | list) and len(result) == 2):
        hint = "; a layer without weights returns dx, ()" if role == "backward" else ""
        raise LayerError(
            f"{role} must return the pair {_RESULTS[role]}, but returned {describe(result)}{hint}"
        )
    return result
