"""Where the wrong entries of an array lie, if they have a pattern."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from funnet.gradcheck.engine.arrays import is_input, is_output, spoken
from funnet.gradcheck.engine.trial import Trial

_AXES = {2: "example feature", 3: "example step feature", 4: "example row column channel"}


def region(trial: Trial, name: str) -> str | None:
    """The smallest region that holds all the error and little else, unless it does so by chance."""
    wrong, errors = trial.wrong(name), abs(trial.error(name))
    if (count := int(wrong.sum())) < 2:
        return None
    shows = wrong | (errors > np.median(errors[wrong]) / 50)  # An error may be too small to count, but there.
    regions = [*_by_value(trial, name, wrong), *_by_position(name, wrong, trial.subject.is_layer)]
    regions += [("only where the true gradient is zero", trial.expected[name] == 0)] * (not is_output(name))
    # An entry that is zero on both sides, as behind a ReLU, cannot show whether it would be wrong.
    for among in np.ones_like(wrong), (trial.found[name] != 0) | (trial.expected[name] != 0):
        sizes = {text: int((mask & among).sum()) for text, mask in regions if not (shows & ~mask).any()}
        text = min(sizes, key=sizes.__getitem__, default=None)
        size, total = sizes[text] if text else wrong.size, int(among.sum())
        if count >= 0.8 * size and sum(math.log((size - at) / (total - at)) for at in range(count)) < -2.3:
            return text
    return None


def _by_value(trial: Trial, name: str, wrong: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for at, x in trial.point.items():
        if (at == name or is_input(at)) and x.shape == wrong.shape:
            yield from ((f"only where {(own := spoken(at))} < 0", x < 0), (f"only where {own} > 0", x > 0))
            for text, values in [(own, x), (f"|{own}|", abs(x))] if 2 < wrong.sum() < wrong.size - 2 else []:
                for sign, way in (">", 1), ("<", -1):
                    inside, outside = (way * values[wrong]).min(), (way * values[~wrong]).max()
                    if inside > outside:
                        yield f"only where {text} {sign} {way * (inside + outside) / 2:.3g}", wrong


def _by_position(name: str, wrong: np.ndarray, is_layer: bool) -> Iterator[tuple[str, Any]]:
    shape, indices = wrong.shape, np.indices(wrong.shape)
    axes = _AXES if is_layer and not name.startswith("grads") else {1: "entry", 2: "row column"}
    for axis, noun in enumerate(axes.get(wrong.ndim, "slice " * wrong.ndim).split()):
        index, last, start = indices[axis], shape[axis] - 1, f"{name}[{':, ' * axis}"
        yield f"only in the first {noun}, {start}0]", index == 0
        yield f"only in the last {noun}, {start}-1]", index == last
        yield f"only in {noun} {(one := np.argwhere(wrong)[0, axis])}, {start}{one}]", index == one
        yield f"in all but the last {noun}, {start}:-1]", index < last
        yield f"in all but the first {noun}, {start}1:]", index > 0
        yield f"in all but the first and the last {noun}, {start}1:-1]", index % max(last, 1) != 0
        yield f"only in the first and the last {noun}, {start}[0, -1]]", index % max(last, 1) == 0
        # A narrow matrix is more likely a batch of rows than an image, and little of it is inside.
        if axis and min(shape[axis - 1 : axis + 1]) >= (4 if wrong.ndim == 2 else 3):
            inside = (index % last != 0) & (indices[axis - 1] % (shape[axis - 1] - 1) != 0)
            yield f"only on the border of axes {axis - 1} and {axis}", ~inside
            yield f"only inside the border of axes {axis - 1} and {axis}", inside
