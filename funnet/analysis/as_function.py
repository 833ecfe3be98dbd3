"""A network as a function that `jax.grad` differentiates by the hand-written backward."""

from typing import Any, Protocol

import jax

from funnet.analysis.automatic import without_float0
from funnet.core import INFERENCE, Layer, Mode, Tree, Weights
from funnet.core.calls import Part, locating
from funnet.core.foreign import as_arrays
from funnet.core.mode import require_mode
from funnet.core.paths import nested_as


class Function(Protocol):
    def __call__(self, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Any:
        """The output or, `with_cache`, the pair `(y, cache)`."""


def as_function(net: Layer, with_cache: bool = False) -> Function:
    """Turn a network into a function that `jax.grad` differentiates with the hand-written backward.

    The result is `f(weights, x, mode) -> y`, and the mode is inference by default. Like any `jax.custom_vjp`,
    it has no forward-mode derivative, so `jax.jvp` does not work on it.

    Args:
        with_cache: If true, `f` returns `(y, cache)`, so that you can give the cache to `update_state`. No
            gradient flows through the cache.

    Examples:
        >>> import funnet as fn
        >>> doubled = fn.identity().replace(backward=lambda weights, cache, dy: (2 * dy, ()))
        >>> float(jax.grad(as_function(doubled), argnums=1)((), 3.0))
        2.0
    """
    part = Part(locating(net))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Any, Any]:
        y, cache = part.forward(weights, x, mode)
        return (y, cache.inner if with_cache else ()), (weights, cache)

    def backward(saved: Any, cotangents: Any) -> tuple[Weights, Tree, None]:
        weights, cache = saved
        dx, grads = part.unchecked_backward(weights, cache, without_float0(cotangents[0]))
        return nested_as(weights, grads), dx, None

    @jax.custom_vjp
    def run(weights: Weights, x: Tree, mode: Mode) -> Any:
        return forward(weights, x, mode)[0]

    run.defvjp(forward, backward)

    def function(weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Any:
        require_mode(mode)
        y, cache = run(as_arrays(weights), as_arrays(x), mode)
        return (y, cache) if with_cache else y

    return function
