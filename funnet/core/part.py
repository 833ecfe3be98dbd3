"""Checked ways to run a layer, and errors that name the path of the layer at fault.

A layer does not know where it is, and a user's combinator does not pass keys along. So when a call
fails, it is run once more on a copy of the network in which `rewrite` has told every layer its
path. A call that succeeds pays nothing.
"""

import dataclasses
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import jax

from funnet.core.channels import notes_in
from funnet.core.decoding import Cursor, decode_layer
from funnet.core.functions import ARGUMENTS, checked_result
from funnet.core.layer import Layer, require_layer, rewrite
from funnet.core.mode import INFERENCE, Mode
from funnet.core.state import Kept, Static, Wrapped, find_next_values, next_state, record
from funnet.utils.errors import MISMATCHES, Found, LayerError, describe
from funnet.utils.foreign import as_arrays, with_known_dtypes
from funnet.utils.gradients import ShapeTree, abstract, as_gradient, has_floats, require_dx, zero_gradient
from funnet.utils.padded import has_padded
from funnet.utils.trees import PartKey, Tree, Weights, join


@record
class PartCache(Wrapped):
    """A part's cache, the shapes of its input, and whether it had a float output to go back from."""

    x: ShapeTree
    has_gradient: Static[bool]


@dataclass(frozen=True)
class Part:
    """A layer, as its combinator calls it: with the same functions, and checks of what they return.

    A `dx` of the wrong shape is refused, and the backward is skipped if all the outputs were integers.

    Attributes:
        key: The layer's key among the combinator's `parts`, for errors.
        conform: Whether each `dx` gets the very structure and dtypes of `x`, so that it can be added to
            another, or carried by a scan.
    """

    layer: Layer
    key: PartKey = ""
    conform: bool = True

    def init(self, key: jax.Array, x: Tree) -> Weights:
        return self.layer.init(key, x)

    def forward(self, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, PartCache]:
        y, cache = call(self.layer, "forward", weights, x, mode)
        if not (has_gradient := has_floats(y)):
            cache = Kept(next_state(weights, cache), ())
        return y, PartCache(cache, ShapeTree.of(x), Static(has_gradient))

    def backward(self, weights: Weights, cache: PartCache, dy: Tree) -> tuple[Tree, Weights]:
        (dx, grads), x = self.unchecked_backward(weights, cache, dy), cache.x.tree
        require_dx(dx, x, str(self.key), self.layer.name)
        return as_gradient(dx, x) if self.conform else dx, grads

    def decode(
        self, weights: Weights, x: Tree, state: Tree, at: Cursor, is_last: bool = False
    ) -> tuple[Tree, Tree]:
        """Take these steps, whether or not the layer has a `decode` of its own.

        `is_last` says that only layers with independent steps follow it in this combinator. It may then give
        the last step alone.
        """
        return decode_layer(self.layer, weights, x, state, at, self.key, is_last)

    def unchecked_backward(self, weights: Weights, cache: PartCache, dy: Tree) -> tuple[Tree, Weights]:
        """The layer's backward, or zeros if all its outputs were integers."""
        if not cache.has_gradient.value:
            return zero_gradient((cache.x.tree, weights))
        return call(self.layer, "backward", weights, cache.inner, dy)


def call(layer: Layer, role: str, *args: Any) -> Any:
    """Call a layer's `init`, `forward` or `backward`, and refuse a result of the wrong form."""
    return checked_result(role, getattr(layer, role)(*args))


def forward_without_cache(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
    """`layer.forward`, keeping only the next values of its weights, and the notes."""
    y, cache = call(layer, "forward", weights, x, mode)
    return y, Kept(find_next_values(weights, cache), notes_in(cache))


@record
class Ends(Wrapped):
    """A layer's cache, with its input and output."""

    x: Tree
    y: Tree


def round_trip(layer: Layer, weights: Weights, x: Tree, mode: Mode, dy: Tree) -> dict[str, Tree]:
    """Go forward and back, and return `y`, `dx` and `grads` by name. `dy` takes the dtypes of `y`."""
    y, cache = Part(layer).forward(weights, x, mode)
    dx, grads = Part(layer).unchecked_backward(weights, cache, as_gradient(dy, y))
    return {"y": y, "dx": dx, "grads": grads}


def output_like(layer: Layer, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Tree:
    """The shapes and dtypes of a layer's output, found without computing it."""
    return jax.eval_shape(lambda weights, x: call(layer, "forward", weights, x, mode)[0], weights, x)


def input_like(x: Tree) -> Tree:
    """The shapes and dtypes of an example input. The usual mistake is to give a bare shape."""
    if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(x)):
        raise LayerError(f"x must be arrays, or jax.ShapeDtypeStruct(shape, dtype), not {describe(x)}")
    return abstract(with_known_dtypes(x))


Errors = tuple[type[Exception], ...]

# The position of `x` or `dy`, which may be the array of another library, and how it is read.
_DOORS = {"init": (1, with_known_dtypes), "forward": (1, as_arrays), "backward": (2, as_arrays)}


@dataclass(frozen=True)
class _Located:
    """One function of a layer that knows its path."""

    path: str
    layer: Layer
    role: str
    errors: Errors

    def __call__(self, *args: Any) -> Any:
        try:
            return call(self.layer, self.role, *args)
        except LayerError as error:
            located = LayerError(
                error.reason, join(self.path, error.path or ""), error.name or self.layer.name
            )
            raise Found(located) from error.__cause__
        except self.errors as error:
            given = zip(ARGUMENTS[self.role], args, strict=False)
            facts = ", ".join(
                f"{name} = {describe(arg)}" for name, arg in given if name not in ("key", "mode")
            )
            reason = f"{self.role} failed on {facts}: {type(error).__name__}: {error}"
            if has_padded(args) and not self.layer.takes_padded:
                reason += '; if it treats each step on its own, say independent="steps" to get plain arrays'
            raise Found(LayerError(reason, self.path, self.layer.name)) from error


def locating(net: Layer, what: str = "the network", errors: Errors = MISMATCHES) -> Layer:
    """`net`, raising a `LayerError` with the path of the innermost layer that has one of the `errors`."""
    require_layer(net, what)
    if any(isinstance(part.forward, _Located) for part in net.parts.values()):
        return net  # This is the located copy being built.

    def locate(errors: Errors, path: str, layer: Layer) -> Layer:
        return layer.replace(**{role: _Located(path, layer, role, errors) for role in ARGUMENTS})

    def wrap(role: str) -> Any:
        function, (at, read) = getattr(net, role), _DOORS[role]

        @functools.wraps(function)
        def located(*args: Any, **named: Any) -> Any:
            if named:  # Located functions take their arguments by position.
                args = inspect.signature(function).bind(*args, **named).args
            if len(args) > at:
                args = (*args[:at], read(args[at]), *args[at + 1 :])
            try:
                return call(net, role, *args)
            except Exception as error:
                # Code that was written for arrays finds no `.shape` on a `Padded`.
                caught = (*errors, AttributeError) if has_padded(args) else errors
                try:
                    if isinstance(error, caught):
                        getattr(rewrite(net, functools.partial(locate, caught)), role)(*args)
                except Found as found:
                    raise found.args[0] from found.__cause__
                raise

        return located

    return dataclasses.replace(net, **{role: wrap(role) for role in ARGUMENTS})


def weights_like(net: Layer, x: Tree) -> Weights:
    """The shapes of the weights for inputs like `x`. A layer that cannot take its input is named."""
    net, x = locating(net), input_like(x)
    weights = jax.eval_shape(lambda: net.init(jax.random.key(0), x))
    output_like(net, weights, x)
    return weights


def weights_of(loss: Layer, output: Tree, target: Tree) -> Weights:
    """The loss's empty weights, which nest when the loss is a chain."""
    weights = jax.eval_shape(lambda x: loss.init(jax.random.key(0), x), abstract((output, target)))
    if jax.tree.leaves(weights):
        raise LayerError(
            "a loss cannot have weights; move the layers that do into the network", "", loss.name
        )
    return weights
