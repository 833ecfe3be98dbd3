"""What `probe` returns: each layer's values, their scales, and where they first stopped being numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from funnet.core.gradients import is_float
from funnet.core.tracers import known, unwrap_key
from funnet.core.types import Tree, Weights
from funnet.display.table import Printed, label, render
from funnet.padding.padded import brief_shapes, is_padded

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


@dataclass(frozen=True)
class Culprit:
    """The layer that first made a NaN or an infinity.

    Attributes:
        path: Where the layer is.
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

    def __getitem__(self, path: str | int) -> Reading:
        for row in self.rows:
            if row.path == str(path):
                return row
        raise KeyError(
            f"no layer ran at {path!r}; the paths are {list(dict.fromkeys(r.path for r in self.rows))}"
        )

    @property
    def first_nan(self) -> Culprit | None:
        """Where a NaN first came out of a layer that was given none."""
        return self._first(_has_nan)

    @property
    def first_infinity(self) -> Culprit | None:
        """As `first_nan`, for an infinity."""
        return self._first(_has_infinity)

    def _first(self, test: Callable[[Tree], bool]) -> Culprit | None:
        for direction, index in self._ended:
            row = self.rows[index]
            given, made = (row.x, row.y) if direction == "forward" else ((row.x, row.dy), (row.dx, row.grads))
            if test(made) and not test(given):
                return Culprit(row.path, row.name, direction)
        return None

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
        lines += [
            f"The given {name} holds NaN." for name in ("x", "dy") if _has_nan(getattr(self.rows[0], name))
        ]
        for what, first in ("infinity", self.first_infinity), ("NaN", self.first_nan):
            if first:
                lines.append(
                    f"The first {what} is made by {label(first.path, first.name)}, going {first.direction}."
                )
        return "\n".join(lines)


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


def _scale(tree: Tree) -> str:
    arrays = _floats(tree)
    if not (size := sum(array.size for array in arrays)):
        return ""
    with np.errstate(over="ignore"):
        return f"{np.sqrt(sum(np.square(array).sum() for array in arrays) / size):.3g}".replace("nan", "NaN")
