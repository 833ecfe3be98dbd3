"""Hand-written beside automatic backpropagation: gradients, time and memory, layer by layer."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from timeit import timeit
from typing import Any

import jax
import numpy as np

from funnet.core import Layer, LayerError, Mode, Part, Tree, Weights
from funnet.core.mode import require_mode
from funnet.core.part import locating, output_like, round_trip
from funnet.inspect.recording import Call, arguments, random_gradient, record
from funnet.transforms.automatic import automatic, reference
from funnet.transforms.native import native
from funnet.utils.arguments import whole_number
from funnet.utils.display import Printed, render
from funnet.utils.gradients import wide
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import unwrap_key
from funnet.utils.trees import by_path, differences, shapes_by_path

_SECONDS_A_ROUND = 0.005  # A quicker pass is repeated, so that the clock's own noise does not count.
_MARGIN = 1.05


@dataclass(frozen=True)
class Cost:
    """The time and memory of one compiled forward and backward pass.

    Attributes:
        seconds: The time of the pass, as the median over the rounds.
        kept_bytes: The size of the cache that forward keeps for backward, not counting the weights.
        scratch_bytes: The peak temporary memory that XLA reports, or `None` if the device does not report it.
    """

    seconds: float
    kept_bytes: int
    scratch_bytes: int | None


@dataclass(frozen=True)
class ComparisonRow:
    """The measurements of one layer, which is run alone on the input that it gets in the network.

    Attributes:
        path: The layer's path in the network.
        name: The kind of layer.
        calls: How many times the network calls it on these shapes. The costs are those of one call.
        difference: The largest difference between the hand-written gradients and autodiff's, in any entry of
            `dx` or `grads`. It is NaN if autodiff fails on the function inside a `custom_vjp`.
        relative_difference: That difference, divided by the size of the largest entry in those gradients.
        hand: The cost with the hand-written backward.
        automatic: The cost with autodiff of the layer's plain definition.
        speedup: Autodiff's time divided by the hand-written time, as the median over the rounds. Above 1, the
            hand-written version is faster.
        autodiff_wins: Which of `"time"`, `"kept"` and `"scratch"` autodiff needs less of.
        native: The cost on the native kernels, or `None` if the layer does not run on them.
        native_speedup: Autodiff's time divided by the time on the native kernels, or `None` likewise.
    """

    path: str
    name: str
    calls: int
    difference: float
    relative_difference: float
    hand: Cost
    automatic: Cost
    speedup: float
    autodiff_wins: tuple[str, ...]
    native: Cost | None = None
    native_speedup: float | None = None

    @property
    def _costs(self) -> list[Cost]:
        return [self.hand, self.automatic, *([self.native] if self.native else [])]


@dataclass(frozen=True, repr=False)
class Comparison(Printed):
    """The result of `compare`. It prints as a table.

    Attributes:
        rows: A row for the whole network, and then one for each layer, in the order that they are called.
    """

    rows: tuple[ComparisonRow, ...]

    def __repr__(self) -> str:
        numbers = dict.fromkeys(["difference", "ms", "speed-up", "kept", "scratch"], "right")
        cells = [
            [
                row.path,
                f"{row.name} ×{row.calls}" if row.calls > 1 else row.name,
                f"{row.relative_difference:.0e}" if row.relative_difference else "0",
                " / ".join(f"{cost.seconds * 1e3:.3g}" for cost in row._costs),
                " / ".join(f"{ratio:.2f}×" for ratio in (row.speedup, row.native_speedup) if ratio),
                " / ".join(_bytes(cost.kept_bytes) for cost in row._costs),
                " / ".join(_bytes(cost.scratch_bytes) for cost in row._costs),
                ", ".join(row.autodiff_wins),
            ]
            for row in self.rows
        ]
        table = render({"path": "left", "layer": "left", **numbers, "autodiff wins": "left"}, cells)
        legend = (
            "Pairs are hand-written / automatic, for one pass forward and back. Differences are relative."
        )
        if any(row.native for row in self.rows):
            legend += "\nA third cost, and a second speed-up, is that of the native kernels."
        if any(math.isnan(row.difference) for row in self.rows):
            legend += "\nA difference of nan is unknown, as when autodiff cannot look inside a custom_vjp."
        return f"{table}\n{legend}"


def compare(
    net: Layer,
    x: Tree,
    *,
    weights: Weights = None,
    key: jax.Array | None = None,
    mode: Mode | None = None,
    rounds: int = 9,
) -> Comparison:
    """Compare each layer's hand-written backward with autodiff, in its gradients, time and memory.

    Autodiff is applied to the layer's plain definition, and to the function inside any `custom_vjp` or
    `custom_jvp` of yours. If the layer has native kernels, they are measured too. The result has a row for
    the whole network and for each layer, and prints as a table.

    Both sides compute `dx`, which training skips for the first layer. The rows do not add up to the whole,
    because XLA fuses neighbours. Autodiff wins on time only if it is 5% faster, and faster in three rounds
    out of four. The difference includes rounding and kinks, so use `check` for a verdict.

    Args:
        x: A batch of the size that you train on, or `ShapeDtypeStruct`s to fill with random values.
        weights: The weights to use. By default, they come from `net.init`.
        key: The random key for every random choice.
        mode: The mode to run in. By default, it is training.
        rounds: The number of times that each version is timed. The versions take turns.
    """
    located = locating(net)
    rounds = whole_number(rounds, "rounds")
    weights, x, in_training, rng = arguments(net, x, weights, key)
    mode = in_training if mode is None else mode
    require_mode(mode)
    dy = random_gradient(output_like(located, weights, x, mode), rng)
    jax.eval_shape(partial(round_trip, located), weights, x, mode, dy)  # A failure names its path here.
    alike: dict[Any, list[Call]] = {}
    for call in record(net, weights, x, mode):
        alike.setdefault((call.place.number, call.signature), []).append(call)
    return Comparison(tuple(_row(group, rng, rounds) for group in alike.values()))


def _row(calls: list[Call], rng: np.random.Generator, rounds: int) -> ComparisonRow:
    place, first = calls[0].place, (calls[0].weights, calls[0].x, calls[0].mode)
    dy = random_gradient(output_like(place.layer, *first), rng)
    has_reference = _can_go_back(twin := reference(place.layer), *first, dy)
    sides = [place.layer, twin if has_reference else automatic(place.layer)]
    if _runs_on_kernels(rewritten := native(place.layer), *first):
        sides.append(rewritten)
    args = jax.device_put((*first, dy))
    passes = [jax.jit(partial(round_trip, side)).lower(*args).compile() for side in sides]
    exact = passes[:2]
    if (
        jax.default_backend() != "cpu"
    ):  # A GPU's usual products round their factors, which is no disagreement.
        with jax.default_matmul_precision("highest"):
            exact = [jax.jit(partial(round_trip, side)).lower(*args).compile() for side in sides[:2]]
    gaps = np.array(
        [gap for c in calls for gap in _gaps(*(run(c.weights, c.x, c.mode, dy) for run in exact))] or [(0, 0)]
    )
    seconds = _times([partial(run, *args) for run in passes], rounds)
    hand, auto, *on_kernels = (
        Cost(
            float(np.median(times)),
            _kept(side, *first),
            getattr(run.memory_analysis(), "temp_size_in_bytes", None),
        )
        for side, run, times in zip(sides, passes, seconds, strict=True)
    )
    speedups = seconds[1] / seconds[0]
    wins = {
        "time": np.median(speedups) * _MARGIN < 1 and np.quantile(speedups, 0.75) < 1,
        "kept": auto.kept_bytes < hand.kept_bytes,
        "scratch": (auto.scratch_bytes or 0) < (hand.scratch_bytes or 0),
    }
    largest, size = gaps.max(axis=0).tolist() if has_reference else (math.nan, math.nan)
    relative = largest / size if size else 0.0
    won = tuple(what for what, wins_it in wins.items() if wins_it)
    measured = largest, relative, hand, auto, float(np.median(speedups)), won
    natively = (on_kernels[0], float(np.median(seconds[1] / seconds[2]))) if on_kernels else (None, None)
    return ComparisonRow(place.path, place.name, len(calls), *measured, *natively)


def _can_go_back(layer: Layer, *args: Tree) -> bool:
    try:
        jax.eval_shape(partial(round_trip, layer), *args)
    except Exception:  # A custom rule is often there because autodiff fails on the function inside.
        return False
    return True


def _runs_on_kernels(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> bool:
    return any(
        each.primitive.name == "ffi_call" for each in operations_in(jax.make_jaxpr(layer)(weights, x, mode))
    )


def _gaps(hand: Tree, auto: Tree) -> list[tuple[float, float]]:
    """For each gradient, the largest difference, and the largest entry on either side."""
    found, expected = (by_path({name: results[name] for name in ("dx", "grads")}) for results in (hand, auto))
    if faults := differences(shapes_by_path(found), shapes_by_path(expected)):
        raise LayerError(
            f"the gradients cannot be compared, since {faults}; fn.check finds the layer at fault"
        )
    gaps = []
    for name in expected:
        a, b = (np.asarray(side[name], wide(side[name].dtype)) for side in (found, expected))
        with np.errstate(all="ignore"):
            gap, size = float(abs(a - b).max(initial=0)), float(np.maximum(abs(a), abs(b)).max(initial=0))
        gaps.append((gap, size))
    return gaps


def _times(passes: list[Callable[[], Tree]], rounds: int) -> np.ndarray:
    """Seconds a pass, by side and round. The sides take turns, and so does the place of first."""

    def timed(run: Callable[[], Tree], repeats: int) -> float:
        return timeit(lambda: jax.block_until_ready(run()), timer=time.perf_counter, number=repeats) / repeats

    repeats = math.ceil(_SECONDS_A_ROUND / max(timed(run, 2) for run in passes))
    seconds = np.zeros((len(passes), rounds))
    for turn in range(rounds):
        for side in np.roll(range(len(passes)), turn + 1):
            seconds[side, turn] = timed(passes[side], repeats)
    return seconds


def _kept(layer: Layer, weights: Weights, x: Tree, mode: Mode) -> int:
    """The bytes of the arrays in the cache. One that is there twice counts once, and a weight not at all."""

    def distinct(weights: Weights, x: Tree, mode: Mode) -> list[Any]:
        cache = Part(layer).forward(weights, x, mode)[1]
        own = {id(leaf) for leaf in jax.tree.leaves(weights)}
        arrays = {id(leaf): leaf for leaf in jax.tree.leaves(cache) if hasattr(leaf, "dtype")}
        return [unwrap_key(leaf) for identity, leaf in arrays.items() if identity not in own]

    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.eval_shape(distinct, weights, x, mode))


def _bytes(count: int | None) -> str:
    if count is None:
        return "?"
    power = min(max(len(str(count + count // 2000)) - 1, 0) // 3, 3)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"
