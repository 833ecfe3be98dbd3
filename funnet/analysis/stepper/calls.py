"""One pass as a tree of calls, with the weights that each was given and the loss that the pass ended in."""

from dataclasses import dataclass, field

from funnet.analysis.places import Place, outermost_first
from funnet.analysis.probe import Log
from funnet.analysis.readings import Reading
from funnet.analysis.recording import send
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.objective import Objective
from funnet.core.types import Cache, Tree, Weights
from funnet.display.table import label


@dataclass(eq=False)
class Call:
    """One call of one layer. `parts` are the calls that it made, in order."""

    place: Place
    reading: Reading
    weights: Weights
    parent: "Call | None"
    depth: int
    parts: list["Call"] = field(default_factory=list)

    @property
    def is_chain(self) -> bool:
        """Whether it only hands values from part to part, and so has no step of its own."""
        return self.reading.name == "connect" and bool(self.parts)

    @property
    def label(self) -> str:
        """The layer, as a sentence names it."""
        return label(self.reading.path, self.reading.name)

    def inside(self) -> list["Call"]:
        """The calls under this one, at any depth."""
        return [call for part in self.parts for call in (part, *part.inside())]


class FullLog(Log):
    """A log that also keeps the weights, and in `loss` the loss's target, values and penalties."""

    keeps_weights = True

    def __init__(self) -> None:
        super().__init__()
        self.loss_name: str | None = None
        self.loss: dict[str, Tree] = {}

    def watching(self, loss: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            losses, cache = loss.forward(weights, x, mode)
            self._send({"target": x[1], "losses": losses})
            return losses, cache

        self.loss_name = loss.name
        return loss.replace(forward=forward)

    def finish_forward(self, found: Objective) -> None:
        self._send({"mean": found.loss, "penalties": found.penalties, "dy": found.doutput})

    def _send(self, values: dict[str, Tree]) -> None:
        send(self.loss.update, values)

    def calls(self) -> dict[int, Call]:
        """Each call by its index in `rows`, in the order that they began. The whole network's is first."""
        calls: dict[int, Call] = {}
        running: list[Call] = []
        for index in outermost_first(self.places):
            place = self.places[index]
            while running and place.number not in running[-1].place.inside:
                running.pop()
            parent = running[-1] if running else None
            calls[index] = Call(place, self.rows[index], self.weights[index], parent, len(running))
            if parent:
                parent.parts.append(calls[index])
            running.append(calls[index])
        return calls
