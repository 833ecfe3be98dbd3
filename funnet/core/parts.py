"""A combinator's parts, by position or by name, and the weights and caches that nest as they do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from funnet.core.errors import LayerError, describe
from funnet.core.layer import Layer
from funnet.core.state import Static
from funnet.core.types import Cache, PartKey, Tree, Weights


@dataclass(frozen=True)
class Parts:
    """`layers` by key, in the order written. Values nest in a dict if they are `named`, or else a tuple."""

    layers: dict[PartKey, Layer]
    named: bool

    @staticmethod
    def of(combinator: str, layers: Sequence[Layer], named: Mapping[str, Layer]) -> "Parts":
        if layers and named:
            raise ValueError(
                f"{combinator} takes layers by position or by name, not both: name all of them or none"
            )
        if "" in named:
            raise ValueError(f"a part of {combinator} cannot have an empty name")
        return Parts(dict(named.items()) if named else dict(enumerate(layers)), bool(named))

    def nest(self, values: Mapping[PartKey, Tree]) -> Tree:
        return dict(values) if self.named else tuple(values[at] for at in range(len(values)))

    def require_weights(self, weights: Weights) -> None:
        """Refuse weights that do not have one entry for each part."""
        keys = list(self.layers)
        if not self._nests(weights, keys):
            needed = f"a dict with the keys {keys}" if self.named else f"a tuple of {len(keys)}"
            raise LayerError(
                f"the weights must be {needed}, one entry for each part, not {outline(weights)}; "
                "pass the weights that this network made"
            )

    def cache(self, caches: Mapping[PartKey, Cache], fact: Any) -> Cache:
        """The parts' caches, nested as their weights are, and one static fact after them."""
        return self.nest({**caches, self._extra: Static(fact)})

    def fact(self, cache: Cache) -> Any:
        """The static fact in `cache`, which is refused if `cache` did not make it."""
        if not (self._nests(cache, [*self.layers, self._extra]) and isinstance(cache[self._extra], Static)):
            raise LayerError(f"the cache must be one that this network's forward made, not {outline(cache)}")
        return cache[self._extra].value

    def rebuilder(self, combinator: Callable[..., Layer]) -> Callable[[dict[PartKey, Layer]], Layer]:
        """The `rebuild` that hands new parts to `combinator` in the way that these were."""
        if self.named:
            return lambda parts: combinator(**{str(key): part for key, part in parts.items()})
        return lambda parts: combinator(*parts.values())

    @property
    def _extra(self) -> PartKey:
        return "" if self.named else len(self.layers)

    def _nests(self, tree: Tree, keys: Sequence[PartKey]) -> bool:
        if self.named:
            return isinstance(tree, Mapping) and tree.keys() == set(keys)
        return isinstance(tree, Sequence) and len(tree) == len(keys)


def outline(tree: Tree) -> str:
    """The top level of a pytree, in words."""
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else describe(tree)
