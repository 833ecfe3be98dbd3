"""Where the wrong entries of an array lie, in words, if they have a pattern."""

import math
from collections.abc import Iterator

import numpy as np

from funnet.analysis.checking.arrays import is_input, is_output
from funnet.analysis.checking.evidence import spoken
from funnet.analysis.checking.trial import Trial

Regions = Iterator[tuple[str, np.ndarray]]
"""Phrases, each with the mask of the entries that it means."""

_AXES = {
    2: ("example", "feature"),
    3: ("example", "step", "feature"),
    4: ("example", "row", "column", "channel"),
}


def region(trial: Trial, name: str) -> str | None:
    """A phrase such as "only in the first step, dx[:, 0]"."""
    wrong, found, expected = trial.wrong(name), trial.found[name], trial.expected[name]
    regions = [*_by_value(trial, name), *_by_position(name, wrong)]
    # An entry that is zero on both sides, as behind a ReLU, cannot show whether it would be wrong.
    return _best(regions, wrong, np.ones_like(wrong)) or _best(regions, wrong, (found != 0) | (expected != 0))


def position(name: str, chosen: np.ndarray, among: np.ndarray) -> str | None:
    """Where the `chosen` entries of an array lie, going by their indices alone."""
    return _best(list(_by_position(name, chosen)), chosen, among)


def _best(regions: list[tuple[str, np.ndarray]], chosen: np.ndarray, among: np.ndarray) -> str | None:
    """The smallest region that holds all the chosen entries and little else, unless it does so by chance."""
    count, total = int(chosen.sum()), int(among.sum())
    sizes = {text: int((mask & among).sum()) for text, mask in regions if not (chosen & ~mask).any()}
    if count < 2 or not sizes:
        return None
    text = min(sizes, key=sizes.__getitem__)
    log_chance = _log_choices(sizes[text], count) - _log_choices(total, count)
    return text if count >= 0.8 * sizes[text] and log_chance < math.log(0.1) else None


def _log_choices(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _by_value(trial: Trial, name: str) -> Regions:
    found, expected = trial.found[name], trial.expected[name]
    for at in dict.fromkeys([name, *trial.point]):
        if at in trial.point and (at == name or is_input(at)) and trial.point[at].shape == found.shape:
            x, text = trial.point[at].real, spoken(at)
            masks = {"< 0": x < 0, "> 0": x > 0, "== 0": x == 0, "<= 0": x <= 0, ">= 0": x >= 0}
            yield from ((f"only where {text} {test}", mask) for test, mask in masks.items())
    truth = "the right output" if is_output(name) else "the true gradient"
    if not _is_in_blocks(expected == 0):
        yield f"only where {truth} is zero", expected == 0


def _is_in_blocks(mask: np.ndarray) -> bool:
    """Whether `mask` can be told by position, which says more than the values do."""
    return any((mask == other).all() for _, other in _by_position("", mask))


def _by_position(name: str, chosen: np.ndarray) -> Regions:
    shape, is_weight = chosen.shape, name.startswith("grads")
    indices: list[np.ndarray] = list(np.indices(shape, sparse=True))
    nouns = {2: ("row", "column")}.get(len(shape)) if is_weight else _AXES.get(len(shape))
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        noun, start = (
            nouns[axis] if nouns else "entry" if len(shape) == 1 else "slice",
            f"{name}[{':, ' * axis}",
        )
        used = np.flatnonzero(chosen.any(tuple(other for other in range(len(shape)) if other != axis)))
        yield f"only in the first {noun}, {start}0]", index == 0
        yield f"only in the last {noun}, {start}-1]", index == size - 1
        if len(used) == 1:
            yield f"only in {noun} {used[0]}, {start}{used[0]}]", index == used[0]
        yield f"in all but the last {noun}, {start}:-1]", index < size - 1
        yield f"in all but the first {noun}, {start}1:]", index > 0
        yield f"only in the first and the last {noun}, {start}[0, -1]]", (index == 0) | (index == size - 1)
        yield f"in all but the first and the last {noun}, {start}1:-1]", (index > 0) & (index < size - 1)
    for axis in range(len(shape) - 1):
        (row, column), (height, width) = indices[axis : axis + 2], shape[axis : axis + 2]
        # A narrow matrix is more likely a batch of rows than an image, and little of it is inside.
        if min(height, width) < (4 if len(shape) == 2 else 3):
            continue
        axes = "" if (len(shape), axis) in ((4, 1), (2, 0)) else f" of axes {axis} and {axis + 1}"
        near_start, near_end = np.minimum(row, column), np.minimum(height - 1 - row, width - 1 - column)
        depth = np.minimum(near_start, near_end)
        yield f"only on the border{axes}", depth == 0
        yield f"only inside the border{axes}", depth > 0
        yield f"only on the border{axes}, two entries deep", depth < 2
        yield f"only in the first row and the first column{axes}", near_start == 0
        yield f"only in the last row and the last column{axes}", near_end == 0
