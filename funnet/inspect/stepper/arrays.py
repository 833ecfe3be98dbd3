"""Arrays as the page stores them: each once, and cut down so that the file stays small."""

import base64
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from funnet.core import Tree
from funnet.inspect.recording import fingerprints
from funnet.utils.jit import unwrap_key
from funnet.utils.padded import is_padded
from funnet.utils.trees import join, keys_of

_MOST_ENTRIES = 600_000  # In the whole page, where a float32 takes 5⅓ bytes.
_MOST_EXAMPLES, _MOST_MAPS = 8, 16
_LONGEST_VECTOR, _LONGEST_SIDE = 2048, 96


@dataclass(frozen=True, eq=False)
class Named:
    """The array at `path` in one of a layer's values, such as `x`. A `Padded` array has its `mask`.

    `equals` is the name of another array of that layer, if this one has the same values.
    """

    value: str
    path: str
    array: np.ndarray
    mask: np.ndarray | None
    equals: str = ""

    @property
    def name(self) -> str:
        return join(self.value, self.path) + (self.equals and f" (same values as {self.equals})")


def named_arrays(value: str, tree: Tree) -> list[Named]:
    """Each array in `tree`, which is the layer's value of this name."""

    def is_sequence(node: Tree) -> bool:
        """A `Padded` whose mask does not fit is shown as any other pytree."""
        if not (is_padded(node) and isinstance(node.values, np.ndarray)):
            return False
        return node.mask is None or np.shape(node.mask) == node.values.shape[: np.ndim(node.mask)]

    found = []
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_sequence):
        array, mask = (leaf.values, leaf.mask) if is_padded(leaf) else (leaf, None)
        found.append(Named(value, join(*keys_of(keys)), np.asarray(unwrap_key(array)), mask))
    return found


def cached_arrays(cache: dict[str, Tree], known: Sequence[Named]) -> list[Named]:
    """The arrays of a cache, each marked with the first of `known` that it equals."""
    names = {fingerprints(each.array): each.name for each in reversed(known)}
    arrays = named_arrays("cache", cache)
    return [replace(each, equals=names.get(fingerprints(each.array), "")) for each in arrays]


def packed(shown: Sequence[Named], batch: int) -> tuple[list[dict[str, Any]], dict[Named, int]]:
    """The distinct arrays among `shown` as `arrays.js` reads them, and each one's index in that list."""
    indices: dict[Hashable, int] = {}
    distinct: list[tuple[Named, bool]] = []
    numbers = {}
    for each in shown:
        is_batch = each.value not in ("weights", "grads") and each.array.shape[:1] == (batch,)
        key = fingerprints((each.array, each.mask)), is_batch
        if key not in indices:
            indices[key] = len(distinct)
            distinct.append((each, is_batch))
        numbers[each] = indices[key]
    sizes = [math.prod(map(len, _cut(each.array.shape, is_batch, math.inf))) for each, is_batch in distinct]
    share = _share(sizes)
    return [_record(each, is_batch, share) for each, is_batch in distinct], numbers


def _share(sizes: Sequence[int]) -> float:
    """The most entries that one array may keep. Small arrays stay whole, and the others share the rest."""
    left = _MOST_ENTRIES
    for done, size in enumerate(sorted(sizes)):
        if size > (share := left / (len(sizes) - done)):
            return share
        left -= size
    return math.inf


def _cut(shape: tuple[int, ...], is_batch: bool, most: float) -> list[range]:
    """The indices to keep along each axis.

    After the batch axis, the next two are the rows and columns of a map, and the rest say which map. Of
    examples and maps the first are kept. Rows and columns are thinned evenly, so an image stays whole.
    """
    first = 1 if is_batch else 0
    kept = [range(size) for size in shape]
    if is_batch:
        kept[0] = kept[0][:_MOST_EXAMPLES]
    sides, maps = range(len(shape))[first : first + 2], range(len(shape))[first + 2 :]
    longest = _LONGEST_VECTOR if len(sides) == 1 else _LONGEST_SIDE
    for axis in sides:
        kept[axis] = kept[axis][:: max(1, math.ceil(shape[axis] / longest))]

    def count(axes: range) -> int:
        return math.prod(len(kept[axis]) for axis in axes)

    def is_too_large() -> bool:
        return count(range(len(shape))) > most

    for most_maps in _MOST_MAPS, 12, 8, 4:  # The page draws four maps in a row.
        while count(maps) > most_maps:
            axis = max(maps, key=lambda axis: len(kept[axis]))
            kept[axis] = kept[axis][: min(len(kept[axis]) - 1, most_maps)]
        if not is_too_large():
            break
    while count(sides) > 1 and is_too_large():
        axis = max(sides, key=lambda axis: len(kept[axis]))
        kept[axis] = range(0, shape[axis], kept[axis].step + 1)
    return kept


def _record(each: Named, is_batch: bool, most: float) -> dict[str, Any]:
    """The range and the counts are those of the whole array, without its padding."""
    array, kept = each.array, _cut(each.array.shape, is_batch, most)
    is_complex = np.iscomplexobj(array)
    values = np.asarray(np.abs(array) if is_complex else array, np.float64)
    chosen = tuple(slice(0, indices.stop, indices.step) for indices in kept)
    mask = None if each.mask is None else np.asarray(each.mask, bool)
    real = values if mask is None else values[mask]
    finite = real[np.isfinite(real)]
    with np.errstate(over="ignore"):
        narrow = values[chosen].astype("<f4")
    is_narrow = np.array_equal(narrow, values[chosen], equal_nan=True)
    return {
        "shape": array.shape,
        "dtype": f"{array.dtype}, by magnitude" if is_complex else str(array.dtype),
        "isBatch": is_batch,
        "counts": [len(indices) for indices in kept],
        "strides": [indices.step for indices in kept],
        "range": [finite.min(), finite.max()] if finite.size else None,
        "nans": int(np.isnan(real).sum()),
        "infinities": int(np.isinf(real).sum()),
        "isNarrow": is_narrow,
        "values": _encoded(narrow if is_narrow else values[chosen].astype("<f8")),
        "mask": None if mask is None else _encoded(mask[chosen[: mask.ndim]]),
    }


def _encoded(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()
