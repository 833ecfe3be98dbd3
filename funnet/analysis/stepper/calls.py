"""One pass as a tree of calls, with the weights and the mode that each was given."""

from dataclasses import dataclass, field

from funnet.analysis.places import Place, outermost_first
from funnet.analysis.probe import Log
from funnet.analysis.readings import Reading
from funnet.core.mode import Mode
from funnet.core.types import Weights
from funnet.display.table import label, printable


@dataclass(eq=False)
class Call:
    """One call of one layer. `parts` are the calls that it made, in order."""

    place: Place
    reading: Reading
    weights: Weights
    mode: Mode
    parent: "Call | None"
    depth: int
    parts: list["Call"] = field(default_factory=list)

    @property
    def is_chain(self) -> bool:
        """Whether it only hands values from part to part, and so has no step of its own."""
        return self.reading.name == "connect" and bool(self.parts)

    @property
    def label(self) -> str:
        """The layer, as a sentence names it. A wrapper at the root shares its empty path with its part."""
        if self.reading.path:
            return label(self.reading.path, self.reading.name)
        return f"{'the inner layer' if self.parent else 'the whole network'} ({printable(self.reading.name)})"

    def inside(self) -> list["Call"]:
        """The calls under this one, at any depth."""
        return [call for part in self.parts for call in (part, *part.inside())]


class FullLog(Log):
    """A log that also keeps the weights and the mode of each call."""

    keeps_arguments = True

    def calls(self) -> dict[int, Call]:
        """Each call by its index in `rows`, in the order that they began. The whole network's is first."""
        calls: dict[int, Call] = {}
        running: list[Call] = []
        for index in outermost_first(self.places):
            place = self.places[index]
            while running and place.number not in running[-1].place.inside:
                running.pop()
            parent = running[-1] if running else None
            calls[index] = Call(place, self.rows[index], *self.arguments[index], parent, len(running))
            if parent:
                parent.parts.append(calls[index])
            running.append(calls[index])
        return calls
