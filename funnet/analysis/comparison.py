"""What `compare` returns, and how it reads."""

from dataclasses import dataclass

from funnet.display.table import Printed, render


@dataclass(frozen=True)
class Cost:
    """What one compiled pass, forward and back, takes.

    Attributes:
        seconds: The median over the rounds.
        kept_bytes: What forward keeps for backward, apart from the weights.
        scratch_bytes: XLA's peak of temporary memory, or `None` if the device does not say.
    """

    seconds: float
    kept_bytes: int
    scratch_bytes: int | None


@dataclass(frozen=True)
class ComparisonRow:
    """One layer, measured on its own on the input that it gets in the network.

    Attributes:
        path: Where the layer is.
        name: Its kind.
        calls: How often it runs on these shapes. The costs are those of one call.
        difference: The largest gap between the two sides in any entry of `dx` or `grads`.
        relative_difference: That gap as a share of the largest entry in any of them.
        hand: The cost of its own backward.
        automatic: That of autodiff on its plain definition.
        speedup: The median over the rounds of autodiff's time divided by the hand-written.
        autodiff_wins: Which of `"time"`, `"kept"` and `"scratch"` autodiff needs less of.
        native: The cost of its own backward on the native kernels, or `None` if it has none.
        native_speedup: As `speedup`, for the native kernels.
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
    """Rows in the order that the layers are called, the whole network first."""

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
