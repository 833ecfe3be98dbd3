"""Which kernels get an adapter."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from funnet.core import Layer, Weights, describe
from funnet.core.builtin import every_layer, unedited
from funnet.core.paths import by_path, is_under
from funnet.core.state import without_state

Patterns = str | int | Iterable[str | int] | None
STACKS = "repeat", "reversible"


def chosen_kernels(net: Layer, weights: Weights, patterns: Patterns) -> dict[str, int]:
    """The path of each chosen weight, and how many of its first axes stack the blocks of a `repeat`."""
    layers = [(path, unedited(layer)) for path, layer in every_layer(net)]

    def around(weight: str, *kinds: str) -> int:
        return sum(kind in kinds and is_under(weight, path) for path, kind in layers)

    matrices = {
        path: around(path, *STACKS)
        for path, weight in by_path(without_state(weights)).items()
        if weight.ndim - around(path, *STACKS) >= 2
    }
    if patterns is None:
        found = [path for path in matrices if path.endswith("kernel") and not around(path, "frozen")]
        if not found:
            raise ValueError(f"the network has no kernel to adapt that is not frozen; {_choices(matrices)}")
        return {path: matrices[path] for path in found}
    chosen: set[str] = set()
    for pattern in map(str, [patterns] if isinstance(patterns, str | int) else patterns):
        matches = [path for path in matrices if _matches(path, pattern.strip("/"))]
        if not matches:
            raise ValueError(f"the path {pattern!r} matches no kernel; {_choices(matrices)}")
        if all(around(path, "frozen") for path in matches):
            raise ValueError(
                f"the path {pattern!r} matches only frozen kernels, such as {matches[0]}; lora holds the "
                "base still by itself, so leave out fn.frozen"
            )
        chosen.update(path for path in matches if not around(path, "frozen"))
    if not chosen:
        raise ValueError("path is empty, so it matches no kernel; leave it out to adapt them all")
    return {path: axes for path, axes in matrices.items() if path in chosen}


def _matches(path: str, pattern: str) -> bool:
    """A layer's path chooses its kernels. Any other matrix, such as a table, must be named."""
    if path.endswith("kernel"):
        return not pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
    return fnmatchcase(path, pattern) and path.rpartition("/")[2] == pattern.rpartition("/")[2]


def _choices(matrices: Iterable[str]) -> str:
    return f"a * stands for any text, and the matrices are {describe(list(matrices))}"
