"""What `compare` returns, and how it reads."""

from dataclasses import dataclass

from funnet.display.table import Printed, render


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
            `dx` or `grads`.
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
        return f"{table}\n{legend}"


def _bytes(count: int | None) -> str:
    if count is None:
        return "?"
    power = min(max(len(str(count + count // 2000)) - 1, 0) // 3, 3)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"
