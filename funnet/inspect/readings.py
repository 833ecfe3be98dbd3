"""What `probe` returns: each layer's values, their scales, and where they first stopped being numbers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from funnet.core import Tree, Weights
from funnet.utils.display import Printed, label, printable, render
from funnet.utils.gradients import is_float
from funnet.utils.jit import known, unwrap_key
from funnet.utils.padded import brief_shapes, is_padded, values_of

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reading:
    """One call of one layer. The gradients are `None` if its backward never ran.

    Attributes:
        path: Where the layer is.
        name: Its kind.
        x: Its input.
        y: Its output.
        dy: The gradient of its output.
        dx: The gradient of its input.
        grads: This call's gradient for its weights.
    """

    path: str = field(metadata=_STATIC)
    name: str = field(metadata=_STATIC)
    x: Tree
    y: Tree
    dy: Tree = None
    dx: Tree = None
    grads: Weights = None

    @property
    def dead(self) -> float | None:
        """The share of output features that are zero for every example and position."""
        arrays = [a.reshape(-1, a.shape[-1]) for a in _floats(self.y) if a.ndim > 1 and a.size]
        return float(np.mean(np.concatenate([(a == 0).all(axis=0) for a in arrays]))) if arrays else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossReading:
    """The loss that a pass went back from. `ignore` is the label that it does not count, if it has one."""

    name: str = field(metadata=_STATIC)
    ignore: int | None = field(metadata=_STATIC)
    target: Tree
    losses: Tree
    penalties: dict[str, Tree]
    mean: Tree
    dy: Tree


@dataclass(frozen=True)
class Culprit:
    """The layer, or the loss, that first made a NaN or an infinity.

    Attributes:
        path: Where the layer is, or `"loss"` for the loss.
        name: Its kind.
        direction: `"forward"` or `"backward"`.
    """

    path: str
    name: str
    direction: str


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Probe(Printed):
    """`rows` has a `Reading` for each call, in the order that they began. `probe[path]` is a path's first."""

    rows: tuple[Reading, ...]
    _ended: tuple[tuple[str, int], ...] = field(metadata=_STATIC)  # (direction, row), as each finished.
    _loss: LossReading | None = None

    def __getitem__(self, path: str | int) -> Reading:
        for row in self.rows:
            if row.path == str(path):
                return row
        raise KeyError(
            f"no layer ran at {path!r}; the paths are {list(dict.fromkeys(r.path for r in self.rows))}"
        )

    @property
    def first_nan(self) -> Culprit | None:
        """Where a NaN first came out of a layer that was given none, or of a loss given finite values."""
        return self._first(_has_nan)[0]

    @property
    def first_infinity(self) -> Culprit | None:
        """As `first_nan`, for an infinity."""
        return self._first(_has_infinity)[0]

    def _first(self, test: Callable[[Tree], bool]) -> tuple[Culprit | None, str]:
        """The culprit, and how a sentence names it. The loss runs between the two passes of the layers."""
        if first := self._first_layer(test, "forward"):
            return first, label(first.path, first.name)
        if (loss := self._loss) and _is_finite((self.rows[0].y, loss.target)):
            for direction, made in ("forward", loss.losses), ("backward", loss.dy):
                if test(made):
                    return Culprit("loss", loss.name, direction), f"the loss ({printable(loss.name)})"
        first = self._first_layer(test, "backward")
        return first, label(first.path, first.name) if first else ""

    def _first_layer(self, test: Callable[[Tree], bool], direction: str) -> Culprit | None:
        for row in (self.rows[index] for going, index in self._ended if going == direction):
            given, made = (row.x, row.y) if direction == "forward" else ((row.x, row.dy), (row.dx, row.grads))
            if test(made) and not test(given):
                return Culprit(row.path, row.name, direction)
        return None

    def _faults(self) -> Iterator[str]:
        """A sentence for each place where a NaN or an infinity entered the pass."""
        whole, loss = self.rows[0], self._loss
        given = {"x": whole.x} | ({"target": loss.target} if loss else {"dy": whole.dy})
        for what, test in ("an infinity", _has_infinity), ("NaN", _has_nan):
            yield from (f"The given {name} holds {what}." for name, values in given.items() if test(values))
        for what, test in ("infinity", _has_infinity), ("NaN", _has_nan):
            first, named = self._first(test)
            if first:
                yield f"The first {what} is made by {named}, going {first.direction}."
        if not loss or _has_nan((whole.y, loss.target)):
            return
        if _has_nan((loss.losses, loss.dy)):
            if _has_infinity((whole.y, loss.target)):
                yield f"The loss ({printable(loss.name)}) gets an infinity, and gives NaN."
            yield from _label_out_of_range(whole.y, loss)
        yield from (
            f"The penalty {name!r} is NaN." for name, mean in loss.penalties.items() if _has_nan(mean)
        )

    def __repr__(self) -> str:
        if any(known(unwrap_key(leaf)) is None for leaf in jax.tree.leaves(self)):
            return f"a traced probe of {len(self.rows)} calls; return it from jit to print it"
        cells = [
            [row.path, row.name, brief_shapes(row.y)]
            + [_scale(values) for values in (row.x, row.y, row.dy, row.dx, row.grads)]
            + [f"{dead:.0%}" if (dead := row.dead) else ""]
            for row in self.rows
        ]
        numbers = dict.fromkeys(["x", "y", "dy", "dx", "grads", "dead"], "right")
        lines = [render({"path": "left", "layer": "left", "output": "left", **numbers}, cells)]
        lines.append("Scales are root mean squares. Dead features are zero for every example.")
        return "\n".join([*lines, *self._faults()])


def _label_out_of_range(y: Tree, loss: LossReading) -> Iterator[str]:
    """A hint, if an example whose loss is NaN has an integer in its target that is not one of the classes."""
    scores, labels = values_of(y), values_of(loss.target)
    if not (hasattr(scores, "shape") and hasattr(labels, "shape") and labels.dtype.kind in "iu"):
        return
    is_one_a_row = labels.shape == scores.shape[:-1] and scores.size > labels.size
    classes, labels = scores.shape[-1] if is_one_a_row else 2, np.asarray(labels)
    is_outside = ((labels < 0) | (labels >= classes)) & (labels != loss.ignore)
    masks = [side.mask for side in (y, loss.target) if is_padded(side) and side.mask is not None]
    for mask in map(np.asarray, [np.isnan(loss.losses), *masks]):
        if mask.shape == labels.shape[: mask.ndim]:
            is_outside &= np.expand_dims(mask, tuple(range(mask.ndim, labels.ndim)))
    if is_outside.any():
        yield (
            f"The target holds {labels[is_outside][0]}. If that is a label, it is out of range: "
            f"with {classes} classes, a label is from 0 to {classes - 1}."
        )


def _floats(tree: Tree) -> list[np.ndarray]:
    """The magnitudes of each float array, on real steps only."""
    try:
        leaves = jax.tree.leaves(jax.tree.map(_real_steps, tree, is_leaf=is_padded))
        return [np.abs(np.asarray(leaf)).astype(np.float64) for leaf in leaves if is_float(leaf)]
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "first_nan and dead need values: return the probe from jit, and then read them"
        ) from None


def _real_steps(x: Tree) -> Tree:
    return np.asarray(x.values)[np.asarray(x.mask)] if is_padded(x) and x.mask is not None else x


def _has_infinity(tree: Tree) -> bool:
    return any(np.isinf(array).any() for array in _floats(tree))


def _has_nan(tree: Tree) -> bool:
    return any(np.isnan(array).any() for array in _floats(tree))


def _is_finite(tree: Tree) -> bool:
    return not (_has_nan(tree) or _has_infinity(tree))


def _scale(tree: Tree) -> str:
    arrays = _floats(tree)
    if not (size := sum(array.size for array in arrays)):
        return ""
    with np.errstate(over="ignore"):
        return f"{np.sqrt(sum(np.square(array).sum() for array in arrays) / size):.3g}".replace("nan", "NaN")
