"""What flows through every layer in one pass, forward and back."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.places import Place, outermost_first, rewrite_places
from funnet.analysis.recording import run_sending, send
from funnet.core.calls import call, forward_with_ends, require_arrays, round_trip
from funnet.core.errors import LayerError
from funnet.core.gradients import is_float
from funnet.core.layer import Layer, require_layer
from funnet.core.locate import MISMATCHES, locating
from funnet.core.mode import INFERENCE, Mode, require_mode
from funnet.core.padded import brief_shapes, is_padded
from funnet.core.state import Kept
from funnet.core.tracers import bare, is_traced, known
from funnet.core.types import Tree, Weights
from funnet.display.table import Printed, label, render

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
class FirstNaN:
    """The layer that first made a NaN out of numbers, and in which `direction`: "forward" or "backward"."""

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
    def first_nan(self) -> FirstNaN | None:
        """Where a NaN first came out of a layer that was given none."""
        return self._first(_has_nan)

    @property
    def first_infinity(self) -> FirstNaN | None:
        """As `first_nan`, for an infinity."""
        return self._first(_has_infinity)

    def _first(self, test: Callable[[Tree], bool]) -> FirstNaN | None:
        for direction, index in self._ended:
            row = self.rows[index]
            given, made = (row.x, row.y) if direction == "forward" else ((row.x, row.dy), (row.dx, row.grads))
            if test(made) and not test(given):
                return FirstNaN(row.path, row.name, direction)
        return None

    def __repr__(self) -> str:
        if any(known(bare(leaf)) is None for leaf in jax.tree.leaves(self)):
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


def probe(net: Layer, weights: Weights, x: Tree, dy: Tree, mode: Mode = INFERENCE) -> Probe:
    """Run `net` forward on `x` and back from `dy`, and return what every layer got and gave.

    The result is a pytree, so a jitted function may return it, or any part of it. There, scans are
    unrolled, and a part that runs under `vmap` or `cond` is out of reach.
    """
    require_layer(net, "the network")
    require_arrays(weights)
    require_mode(mode)
    log = _Log()
    try:
        if is_traced((weights, x, dy, mode)):
            with (
                jax.disable_jit()
            ):  # A scan becomes a Python loop, whose values belong to the caller's trace.
                round_trip(_tapped(net, log, lambda receive, values: receive(values)), weights, x, mode, dy)
            return jax.tree.map(jnp.copy, log.result())  # Using a value shows whether it leaked.
        run_sending(partial(round_trip, _tapped(net, log, send)), weights, x, mode, dy)
    except jax.errors.UnexpectedTracerError as error:
        raise LayerError(
            "under jit, probe cannot reach a part inside vmap, cond or while_loop; call it outside jit"
        ) from error
    except MISMATCHES:
        jax.eval_shape(partial(round_trip, locating(net)), weights, x, mode, dy)  # This names the path.
        raise
    return log.result()


class _Log:
    """Pairs each backward call with its forward call."""

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._rows: list[Reading] = []
        self._waiting: dict[int, list[int]] = {}
        self._ended: list[tuple[str, int]] = []

    def forward(self, place: Place, values: Tree) -> None:
        self._waiting.setdefault(place.number, []).append(len(self._rows))
        self._ended.append(("forward", len(self._rows)))
        self._places.append(place)
        self._rows.append(Reading(place.path, place.name, *values))

    def backward(self, place: Place, values: Tree) -> None:
        """Calls come back last first, except under `vmap`; there, their values tell them apart."""
        x, y, dy, dx, grads = values
        waiting = self._waiting.get(place.number) or []
        same = (i for i in reversed(waiting) if _identical((x, y), (self._rows[i].x, self._rows[i].y)))
        if waiting:
            index = next(same, waiting[-1])
            waiting.remove(index)
            self._rows[index] = dataclasses.replace(self._rows[index], dy=dy, dx=dx, grads=grads)
            self._ended.append(("backward", index))

    def result(self) -> Probe:
        order = outermost_first(self._places)
        row = {index: at for at, index in enumerate(order)}
        ended = tuple((direction, row[index]) for direction, index in self._ended)
        return Probe(tuple(self._rows[index] for index in order), ended)


def _tapped(net: Layer, log: _Log, emit: Callable[[Callable[[Tree], None], Tree], None]) -> Layer:
    going_back = False

    def tap(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
            y, kept = forward_with_ends(layer, weights, x, mode)
            if not going_back:  # A combinator that recomputes its part makes no new call of it.
                emit(partial(log.forward, place), (x, y))
            return y, kept

        def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
            nonlocal going_back
            going_back = True
            x, y, cache = kept.rest
            dx, grads = call(layer, "backward", weights, cache, dy)
            emit(partial(log.backward, place), (x, y, dy, dx, grads))
            return dx, grads

        return layer.replace(forward=forward, backward=backward)

    return rewrite_places(net, tap)


def _identical(first: Tree, second: Tree) -> bool:
    leaves = [[known(bare(leaf)) for leaf in jax.tree.leaves(tree)] for tree in (first, second)]
    return all(
        a is not None and b is not None and a.tobytes() == b.tobytes() for a, b in zip(*leaves, strict=False)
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


def _scale(tree: Tree) -> str:
    arrays = _floats(tree)
    if not (size := sum(array.size for array in arrays)):
        return ""
    with np.errstate(over="ignore"):
        return f"{np.sqrt(sum(np.square(array).sum() for array in arrays) / size):.3g}".replace("nan", "NaN")
