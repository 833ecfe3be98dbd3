"""Between layers and autodiff: a network's twin, a layer of any JAX function, and a function of a layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import (
    INFERENCE,
    Init,
    Layer,
    LayerError,
    Mode,
    Part,
    Tree,
    Weights,
    builtin,
    describe,
    formula,
)
from funnet.core.layer import Independent, Wrapping, run_plain, set_fields
from funnet.core.mode import require_key, require_mode
from funnet.core.part import input_like, locating
from funnet.core.plain import constant
from funnet.core.state import Exact, Kept, Static, is_state, state_of
from funnet.ops.native import using_xla
from funnet.transforms.custom_rules import without_custom_rules
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import ShapeTree, as_gradient, is_float
from funnet.utils.trees import by_path, by_place, nested_as, with_leaves
from funnet.validation.guarded import weightless


@builtin
def automatic(net: Layer) -> Layer:
    """Return a version of `net` whose backward comes from autodiff. It has the same weights and outputs.

    The backward is one `jax.vjp` of the whole network's plain definition. No hand-written backward runs, so
    you get the true gradient even where you have swapped in a rule.
    """
    return set_fields(_twin(net, lambda function: function), wrapping=Wrapping(net, automatic, "automatic"))


def reference(net: Layer) -> Layer:
    """As `automatic`, but it also looks inside each `custom_vjp`, so it shares no backward with `net`."""
    return _twin(net, without_custom_rules)


def _twin(net: Layer, through: Callable[[Any], Any]) -> Layer:
    located = locating(net)

    def definition(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        return through(lambda weights, x: run_plain(located, weights, x, mode))(weights, x)

    fields: dict[str, Any] = dict(independent=net.independent, takes_padded=True)
    decode = None if net.independent == "steps" else partial(Part(net).decode, is_last=True)
    return _differentiated(located.init, definition, "automatic", decode=decode, **fields)


@builtin
@formula("y = function(x)", "dx = jax.vjp(function, x)[1](dy)  # By autodiff.")
def lift(
    function: Callable[..., Any],
    init: Init | None = None,
    *,
    name: str = "lift",
    with_state: bool = False,
    independent: Independent = None,
) -> Layer:
    """Turn a JAX function into a layer, whose backward comes from autodiff.

    Args:
        function: A function of `x` that returns `y`. If you give `init`, it takes `(weights, x, mode)`.
        init: For a layer with weights, a function of `(key, x)` that returns them. Its `x` is filled with
            zeros, so a Flax module's `init` works as it is.
        name: The kind of layer, as errors and reports show it.
        with_state: If true, `function` returns `(y, next)`. `next` is nested like the weights, and holds the
            next value of each `State`.
        independent: `"examples"` or `"steps"`, if the function keeps those apart. With `"steps"`, the layer
            takes `Padded`, and the function still gets plain arrays.

    Examples:
        >>> lift(jnp.sin)((), jnp.zeros(1))
        Array([0.], dtype=float32)
    """
    if isinstance(function, Layer):
        raise TypeError("lift takes a function; for a layer's autodiff twin use fn.automatic")
    if not callable(function) or not (init is None or callable(init)):
        raise TypeError("lift takes a function of x, or a function of (weights, x, mode) and its init")
    if init is None:
        if with_state:
            raise ValueError("state sits in the weights, so with_state needs an init")
        layer = _differentiated(lambda key, x: (), lambda weights, x, mode: (function(x), Kept((), [])), name)
        return weightless(layer.forward, layer.backward, name, plain=layer.plain, independent=independent)

    def on_zeros(key: jax.Array, x: Tree) -> Weights:
        weights = init(key, jax.tree.map(jnp.zeros_like, x))
        for path, leaf in by_path(weights).items():
            if not (hasattr(leaf, "dtype") and is_float(leaf)):
                raise LayerError(
                    f"weights must be float arrays, but {path or 'the one given'} is {describe(leaf)}; "
                    "keep the rest of the module in the function's closure"
                )
        return weights

    def lifted_init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        return jax.jit(partial(on_zeros, x=input_like(x)))(key)  # Compiled, so the zeros are never made.

    def definition(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        state = state_of(weights)
        result = function(constant(weights, state), x, mode)
        if not with_state:
            return result, Kept(state, [])
        if not (isinstance(result, tuple) and len(result) == 2):
            raise LayerError(f"with_state, the function must return (y, next), not {describe(result)}")
        return result[0], Kept(_only_state(weights, result[1]), [])

    return _differentiated(lifted_init, definition, name, independent=independent)


def _only_state(weights: Weights, next_values: Tree) -> Tree:
    """The part of `next_values` that is state, since a next value for any other weight would freeze it."""
    found = by_path(next_values)
    paths = iter(by_path(weights))

    def pick(weight: Any) -> Any:
        value = found.get(next(paths))
        return value if is_state(weight) else None

    return jax.tree.map(pick, weights, is_leaf=is_state)


def _differentiated(
    init: Init, definition: Callable[[Weights, Tree, Mode], tuple[Tree, Kept]], name: str, **fields: Any
) -> Layer:
    """The layer of `definition`, which gives the output, next values and notes. It caches the pullback."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        require_mode(mode)
        weights, x = jax.tree.map(jnp.asarray, as_arrays(weights)), as_arrays(x)

        def differentiable(weights: Weights, x: Tree) -> tuple[Tree, Kept]:
            y, found = definition(weights, x, mode)
            return (y, [penalty.values for penalty in found.rest]), found

        with using_xla():
            (y, _), pull, found = jax.vjp(differentiable, weights, x, has_aux=True)
        # The pullback holds weights too. `backward` is given those anyway, so only their numbers are kept.
        # It may also hold divisors, which rounding would ruin.
        numbers = {id(leaf): number for number, leaf in enumerate(jax.tree.leaves(weights))}
        held = {at: numbers[id(leaf)] for at, leaf in by_place(pull).items() if id(leaf) in numbers}
        kept = Exact(with_leaves(pull, dict.fromkeys(held))), Static(tuple(held.items()))
        return y, Kept(found.next, (*kept, ShapeTree.of(y), found.rest))

    def backward(weights: Weights, cache: Kept, dy: Tree) -> tuple[Tree, Weights]:
        kept, held, output, penalties = cache.rest
        own, y = jax.tree.leaves(weights), output.tree
        pull = with_leaves(kept.value, {at: own[number] for at, number in held.value})
        dvalues = [
            jnp.zeros_like(each.values) if each.dvalues is None else each.dvalues for each in penalties
        ]
        grads, dx = pull((jax.tree.map(_cotangent, y, as_gradient(as_arrays(dy), y)), dvalues))
        return without_float0(dx), grads

    return Layer(
        init, forward, backward, name=name, plain=lambda w, x, mode: definition(w, x, mode)[0], **fields
    )


def pullback_of(function: Callable[[Tree], Tree], x: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """As `jax.vjp`, but an integer has the gradient `None`, in `dy` and in the result."""
    y, pull = jax.vjp(function, x)
    return y, lambda dy: without_float0(pull(jax.tree.map(_cotangent, y, as_gradient(dy, y)))[0])


def without_float0(gradient: Tree) -> Tree:
    """JAX gives an integer a gradient of the dtype `float0`, and funnet gives it `None`."""
    return jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, gradient)


def _cotangent(y: jax.ShapeDtypeStruct, dy: Any) -> Any:
    return dy if is_float(y) else np.zeros(y.shape, jax.dtypes.float0)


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
