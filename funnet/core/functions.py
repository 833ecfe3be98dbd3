"""The signatures of a layer's functions."""

from typing import Any, Protocol

import jax

from funnet.core.mode import Mode
from funnet.utils.errors import LayerError, describe
from funnet.utils.trees import Cache, Tree, Weights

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


class Decode(Protocol):
    def __call__(self, weights: Weights, x: Tree, state: Tree, at: Any, /) -> tuple[Tree, Tree]:
        """Return the output for these steps, and what later steps need of them. `at` is a `Cursor`."""


def no_weights(key: jax.Array, x: Tree) -> Weights:
    """The `init` of a layer without weights."""
    return ()


def checked_result(role: str, result: Any) -> Any:
    """What a layer's function returned, unless it is not the pair that is owed."""
    if role in _RESULTS and not (isinstance(result, tuple | list) and len(result) == 2):
        hint = "; a layer without weights returns dx, ()" if role == "backward" else ""
        raise LayerError(
            f"{role} must return the pair {_RESULTS[role]}, but returned {describe(result)}{hint}"
        )
    return result
