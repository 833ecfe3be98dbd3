"""The guards of every combinator, written once, so that its own functions hold only its rule."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax

from funnet.core.channels import numbered
from funnet.core.functions import Backward, Forward, Init
from funnet.core.layer import Layer
from funnet.core.mode import Mode, require_key, require_mode
from funnet.core.part import Ends, Part, PartCache, input_like, locating
from funnet.core.state import Static
from funnet.utils.errors import LayerError, outline
from funnet.utils.gradients import ShapeTree, as_gradient
from funnet.utils.trees import Cache, PartKey, Tree, Weights

ONLY_ROUTES: dict[str, Any] = dict(independent="steps", takes_padded=True, routing="once")
"""What a combinator states if it only carries values to and from its parts, and calls each of them once."""
_MEMO = ContextVar[dict[int, Any] | None]("memo", default=None)


def memo_of_the_pass() -> dict[int, Any]:
    """A dict that the layers of one forward pass share, for work on an array that several of them have."""
    return {} if (memo := _MEMO.get()) is None else memo


def combinator(bare: Layer) -> Layer:
    """`bare`, refusing a bad key, example or mode, numbering calls, and naming any part that fails."""

    def init(key: jax.Array, x: Tree) -> Weights:
        require_key(key)
        return bare.init(key, input_like(x))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        require_mode(mode)
        token = _MEMO.set(memo_of_the_pass())
        try:
            y, cache = bare.forward(weights, x, mode)
        finally:
            _MEMO.reset(token)
        return y, numbered(cache)

    return locating(dataclasses.replace(bare, init=init, forward=forward))


def conforming(bare: Layer) -> Layer:
    """`bare`, whose `dy` is made like `y`, and whose `dx` needs only the float leaves of `x`, in turn."""

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        y, cache = bare.forward(weights, x, mode)
        return y, Ends(cache, ShapeTree.of(x), ShapeTree.of(y))

    @functools.wraps(bare.backward)
    def backward(weights: Weights, cache: Ends, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = bare.backward(weights, cache.inner, as_gradient(dy, cache.y.tree))
        return cache.x.gradient(jax.tree.leaves(dx)), grads

    return dataclasses.replace(bare, forward=forward, backward=backward)


class Parts(dict[PartKey, Part]):
    """The parts that `constructor` was given, by position or by name, in the order written."""

    def __init__(
        self,
        constructor: Callable[..., Layer],
        layers: Sequence[Layer],
        named: Mapping[str, Layer],
        conform: bool = True,
    ) -> None:
        self._constructor, self._name, self._are_named = constructor, constructor.__name__, bool(named)
        self._conform = conform
        if layers and named:
            raise ValueError(
                f"{self._name} takes layers by position or by name, not both: name all of them or none"
            )
        if "" in named:
            raise ValueError(f"a part of {self._name} cannot have an empty name")
        self.layers: dict[PartKey, Layer] = dict(named.items()) if named else dict(enumerate(layers))
        super().__init__({at: Part(layer, at, conform) for at, layer in self.layers.items()})

    def combine(self, init: Init, forward: Forward, backward: Backward, **fields: Any) -> Layer:
        """The combinator that calls each part once, with weights, caches and gradients in dicts by part.

        Outside them, named parts nest in a dict and numbered ones in a tuple. The cache holds each
        part's own at its key, and after them one static entry with the shapes.
        """
        shapes_key = "" if self._are_named else len(self)

        def nested_forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            self.require_weights(weights)
            y, caches = forward(weights, x, mode)
            shapes = ShapeTree.of(x), tuple((caches[at].x, caches[at].has_gradient) for at in self)
            return y, self._nest({**{at: caches[at].inner for at in self}, shapes_key: Static(shapes)})

        @functools.wraps(backward)
        def nested_backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
            self.require_weights(weights)
            if not (self._nests(cache, [*self, shapes_key]) and isinstance(cache[shapes_key], Static)):
                raise LayerError(
                    f"the cache must be one that this network's forward made, not {outline(cache)}"
                )
            x, shapes = cache[shapes_key].value
            caches = {at: PartCache(cache[at], *own) for at, own in zip(self, shapes, strict=True)}
            dx, grads = backward(weights, caches, dy)
            dx = x.gradient(jax.tree.leaves(dx)) if self._conform else dx
            return dx, self._nest({at: grads[at] for at in self})

        functions = lambda key, x: self._nest(init(key, x)), nested_forward, nested_backward
        rebuild = Rebuild(self._constructor, self._are_named)
        fields = dict(ONLY_ROUTES, name=self._name, parts=self.layers, rebuild=rebuild, **fields)
        return combinator(Layer(*functions, **fields))

    def require_weights(self, weights: Weights) -> None:
        """Refuse weights that do not have one entry for each part."""
        if not self._nests(weights, list(self)):
            needed = f"a dict with the keys {list(self)}" if self._are_named else f"a tuple of {len(self)}"
            raise LayerError(
                f"the weights must be {needed}, one entry for each part, not {outline(weights)}; "
                "pass the weights that this network made"
            )

    def _nest(self, values: Mapping[PartKey, Tree]) -> Tree:
        return dict(values) if self._are_named else tuple(values.values())

    def _nests(self, tree: Tree, keys: Sequence[PartKey]) -> bool:
        if self._are_named:
            return isinstance(tree, Mapping) and tree.keys() == set(keys)
        return isinstance(tree, Sequence) and len(tree) == len(keys)


@dataclasses.dataclass(frozen=True)
class Rebuild:
    """Hands new parts to `constructor`, by name or else by position."""

    constructor: Callable[..., Layer]
    by_name: bool

    def __call__(self, parts: Mapping[PartKey, Layer]) -> Layer:
        if self.by_name:
            return self.constructor(**{str(key): part for key, part in parts.items()})
        return self.constructor(*parts.values())
