"""Errors that name the path of the layer at fault.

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

from funnet.core.calls import call, input_like, output_like
from funnet.core.errors import LayerError, describe
from funnet.core.foreign import as_arrays, with_known_dtypes
from funnet.core.functions import ARGUMENTS
from funnet.core.layer import Layer, require_layer, rewrite
from funnet.core.paths import join
from funnet.core.types import Tree, Weights

Errors = tuple[type[Exception], ...]

# What JAX and Python raise for a wrong shape, dtype or structure. Other errors pass untouched.
MISMATCHES = (ValueError, TypeError, LookupError)

# The position of `x` or `dy`, which may be the array of another library, and how it is read.
_DOORS = {"init": (1, with_known_dtypes), "forward": (1, as_arrays), "backward": (2, as_arrays)}


class _Found(Exception):
    """Carries a located error past the layers around the one at fault."""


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
            raise _Found(located) from error.__cause__
        except self.errors as error:
            given = zip(ARGUMENTS[self.role], args, strict=False)
            facts = ", ".join(
                f"{name} = {describe(arg)}" for name, arg in given if name not in ("key", "mode")
            )
            reason = f"{self.role} failed on {facts}: {type(error).__name__}: {error}"
            raise _Found(LayerError(reason, self.path, self.layer.name)) from error


def locating(net: Layer, what: str = "the network", errors: Errors = MISMATCHES) -> Layer:
    """`net`, raising a `LayerError` with the path of the innermost layer that has one of the `errors`."""
    require_layer(net, what)
    if any(isinstance(part.forward, _Located) for part in net.parts.values()):
        return net  # This is the located copy being built.

    def locate(path: str, layer: Layer) -> Layer:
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
            except errors:
                try:
                    getattr(rewrite(net, locate), role)(*args)
                except _Found as found:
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
