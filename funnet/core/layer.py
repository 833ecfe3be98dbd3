"""A layer: the triple `(init, forward, backward)`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any, Protocol

import jax

from funnet.core.mode import INFERENCE, Mode
from funnet.core.types import Cache, PartKey, Tree, Weights

FUNCTIONS = ("init", "forward", "backward")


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


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """Three pure functions. A layer is immutable, hashes by identity and holds no weights.

    Attributes:
        init: `(key, x) -> weights`.
        forward: `(weights, x, mode) -> (y, cache)`.
        backward: `(weights, cache, dy) -> (dx, grads)`, the vector-Jacobian product of `forward`.
        name: The layer's kind, as shown in errors and reports.
        plain: For a tuned layer, its plain definition `(weights, x, mode) -> y`.
        exact: False for a backward that is inexact on purpose.
        parts: For a combinator, its layers by key. A wrapper's only part has the key `""`.
        rebuild: For a combinator, the function that makes it again from a dict like `parts`.
    """

    init: Init
    forward: Forward
    backward: Backward
    _: KW_ONLY
    name: str = "layer"
    plain: Plain | None = None
    exact: bool = True
    parts: Mapping[PartKey, "Layer"] = dataclasses.field(default_factory=dict)
    rebuild: Callable[[dict[PartKey, "Layer"]], "Layer"] | None = None

    def __post_init__(self) -> None:
        for role, function in zip(FUNCTIONS, self, strict=True):
            if not callable(function):
                raise TypeError(f"a layer's {role} must be a function, not {function!r}")
        if not isinstance(self.parts, Mapping):
            raise TypeError("parts must be a dict of layers by key, such as dict(enumerate(layers))")
        if self.parts and self.rebuild is None:
            raise ValueError(f"{self.name} has parts, so it needs rebuild: a function from new parts to it")
        for key, part in self.parts.items():
            if not isinstance(key, str | int) or "/" in str(key):
                raise ValueError(f"a part's key must be an int or a string without '/', not {key!r}")
            if not isinstance(part, Layer):
                require_layer(part, f"part {key} of {self.name}")
        object.__setattr__(self, "parts", MappingProxyType(dict(self.parts)))

    def __iter__(self) -> Iterator[Any]:
        """Unpack as `init, forward, backward = layer`."""
        return iter((self.init, self.forward, self.backward))

    def __call__(self, weights: Weights, x: Tree, mode: Mode = INFERENCE) -> Tree:
        """The output alone."""
        return self.forward(weights, x, mode)[0]

    def __getitem__(self, key: PartKey) -> "Layer":
        """A combinator's part. As in a tuple of weights, -1 is the last of numbered parts."""
        if isinstance(key, slice):
            raise TypeError("a layer has no slices; connect the parts you want, as in net[0] >> net[1]")
        found = key + len(self.parts) if isinstance(key, int) and key < 0 else key
        if found not in self.parts:
            raise KeyError(f"{self.name} has no part {key!r}; its parts are {list(self.parts)}")
        return self.parts[found]

    def __rshift__(self, other: "Layer") -> "Layer":
        """`a >> b >> c` is `connect(a, b, c)`."""
        from funnet.core.chain import splice  # A chain is itself a Layer, so it is defined later.

        return splice(self, other)

    def __rrshift__(self, other: "Layer") -> "Layer":
        require_layer(other, "the left side of >>")
        return other >> self

    def __repr__(self) -> str:
        parts = (
            f"{k}={part!r}" if k and isinstance(k, str) else repr(part) for k, part in self.parts.items()
        )
        return f"{self.name}({', '.join(parts)})" if self.parts else self.name

    def __deepcopy__(self, memo: object) -> "Layer":
        return self

    def replace(self, **changes: Any) -> "Layer":
        """A copy with some fields changed.

        A combinator with a replaced function becomes a leaf, because rebuilding it would undo the
        edit. If its forward stays, so does its plain definition. One with another field replaced
        keeps that change whenever it is rebuilt.
        """
        rebuild = self.rebuild
        if rebuild is None or "rebuild" in changes or not changes:
            return dataclasses.replace(self, **changes)
        if "parts" in changes:
            raise ValueError("new parts need new functions: call layer.rebuild(parts), or use rewrite")
        if changes.keys() & FUNCTIONS:
            if "forward" not in changes:
                from funnet.core.plain import plain_of  # It is made of Layers, so it is defined later.

                changes.setdefault("plain", plain_of(self))
            return dataclasses.replace(self, **changes, parts={}, rebuild=None)
        return dataclasses.replace(self, **changes, rebuild=lambda parts: rebuild(parts).replace(**changes))


def require_layer(value: object, what: str) -> None:
    """Refuse anything but a `Layer`. The usual slip is `relu` for `relu()`."""
    if not isinstance(value, Layer):
        name = getattr(value, "__name__", None)
        given = f"the function {name}" if name else f"a {type(value).__name__}"
        if name and str(getattr(value, "__module__", "")).startswith("funnet."):
            given += f"; did you mean {name}()?"
        elif callable(value):
            given += "; call it if it makes a layer, or else make one of it with fn.lift"
        raise TypeError(f"{what} must be a Layer, but is {given}")
