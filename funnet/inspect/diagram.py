"""A picture of where a network's data flows.

Each layer's input and output are named in one trace, and the names are followed through the
traced program. So the arrows are the real ones, whatever a combinator does between its parts.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from funnet.combinators.wire import OPERATION, wire
from funnet.core import INFERENCE, Cache, Layer, Mode, Tree, Weights
from funnet.core.layer import made_under
from funnet.core.part import call, input_like, weights_like
from funnet.core.places import Place, intercepted, places
from funnet.utils.display import Arrow, Box, Group, Picture, counted, draw
from funnet.utils.jaxprs import follow, programs_in
from funnet.utils.padded import Padded, is_padded, values_of

_MARK = "funnet"
_INPUT, _OUTPUT = 0, 1


class _Origin(NamedTuple):
    """The arrays that a value was made from, as (box, shape), and whether it is one of them untouched."""

    sources: tuple[tuple[int, tuple[int, ...]], ...] = ()
    untouched: bool = False


class _Thing(NamedTuple):
    """What a box stands for, at the layer in `place`.

    Its `role` is "layer", "output" for what a combinator makes of its parts' outputs, or "operation" or
    "parameter" for a node of a wire or a graph.
    """

    role: str
    place: Place
    name: str
    weights: int


def diagram(net: Layer, x: Tree) -> Picture:
    """Draw `net` on inputs like `x`, with shapes on the arrows. Nothing is computed.

    A combinator is a frame around its parts. If it computes its output itself, it has a box too. So has
    each operation and parameter of a `wire` or of a graph's layer.

    The diagram is that of inference. A layer inside a `scan`, as in `repeat`, is drawn once, and constants
    are not drawn.
    """
    marks = _Marks()
    flow = _Flow(marks)
    weights, x = weights_like(net, x), input_like(x)
    program = jax.make_jaxpr(lambda w, x: intercepted(net, marks.forward)(w, x, INFERENCE))(weights, x).jaxpr
    given = []
    for leaf in jax.tree.leaves(x, is_leaf=is_padded):
        given += [_Origin(((_INPUT, values_of(leaf).shape),), True)] + [_Origin()] * is_padded(leaf)
    for origin in flow.follow(program, given, ""):
        flow.connect(origin, _OUTPUT)

    every = places(net)
    boxes = _boxes(every, marks.things, list(flow.boxes))
    ends = Box(_INPUT, ["input"], "source"), Box(_OUTPUT, ["output"], "source")
    return draw([ends[0], *_members(every, every[-1], boxes), ends[1]], flow.arrows)


class _Marks:
    """Names the values that go into and out of each box. `things` has the boxes by number."""

    def __init__(self) -> None:
        self.things: dict[int, _Thing] = {}

    def forward(
        self, place: Place, layer: Layer, weights: Weights, x: Tree, mode: Mode
    ) -> tuple[Tree, Cache]:
        """Run `layer`, marking its input and output, or for a combinator what it does between its parts."""
        box = self.add("output" if _is_frame(place) else "layer", place, place.name, weights)
        with jax.named_scope(f"{_MARK}_{box}_"):
            if _is_frame(place):
                y, cache = call(layer, "forward", self._with_parameters(place, weights), x, mode)
                return _named(y, "joined", box), cache
            y, cache = call(layer, "forward", weights, checkpoint_name(x, f"{_MARK} in {box}"), mode)
            return _named(y, "out", box), cache

    def _with_parameters(self, place: Place, weights: Weights) -> Weights:
        """In a wire or a graph's layer, a weight that belongs to no part is a parameter."""
        parts = place.layer.parts
        is_graph = all(hasattr(part, "symbol") for part in parts.values())  # Its parts are operators.
        if not (isinstance(weights, dict) and (_is_wire(place) or is_graph)):
            return weights
        marked = dict(weights)
        for name, weight in weights.items():
            if name not in parts and hasattr(weight, "shape"):
                box = self.add("parameter", place, name, weight)
                marked[name] = checkpoint_name(weight, f"{_MARK} out {box}")
        return marked

    def add(self, role: str, place: Place, name: str, weights: Weights) -> int:
        """The number of a new box."""
        box, count = len(self.things) + 2, sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(weights))
        self.things[box] = _Thing(role, place, name, count)
        return box


def _named(y: Tree, role: str, box: int) -> Tree:
    """A mask only travels with its values, so no arrow follows it."""

    def name(leaf: Any) -> Any:
        if is_padded(leaf):
            return Padded(name(leaf.values), checkpoint_name(leaf.mask, f"{_MARK} mask {box}"))
        return checkpoint_name(leaf, f"{_MARK} {role} {box}")

    return jax.tree.map(name, y, is_leaf=is_padded)


def _is_wire(place: Place) -> bool:
    """A wire with a rule of its own is closed like any other leaf, and has no `rebuild`."""
    return place.layer.rebuild is not None and made_under(place.layer) is wire


def _is_frame(place: Place) -> bool:
    return bool(place.inside) or _is_wire(place)


def _boxes(every: Sequence[Place], things: dict[int, _Thing], drawn: Sequence[int]) -> dict[int, list[Box]]:
    """The boxes at each place, by its number. `drawn` has the things that the data flows through."""
    calls = Counter(things[box].place.number for box in drawn if things[box].role == "layer")
    turns: Counter[int] = Counter()
    boxes: dict[int, list[Box]] = {place.number: [] for place in every}
    for box in drawn:
        role, place, name, count = things[box]
        lines, kind = [f"output of {name}" if role == "output" else name], "faint"
        if role == "layer":
            lines, kind = [_title(every, place)], "plain"
            turns[place.number] += 1
            if calls[place.number] > 1:
                lines.append(f"call {turns[place.number]} of {calls[place.number]}")
        if count and role != "output":
            is_shared = role == "layer" and calls[place.number] > 1
            lines, kind = [*lines, counted(count, "shared weight" if is_shared else "weight")], "weighted"
        boxes[place.number].append(Box(box, lines, kind))

    shown = {thing.place.number for thing in things.values() if thing.weights and thing.role != "output"}
    for box, (_, place, name, count) in sorted(things.items(), key=lambda item: item[1].place.number):
        if count and shown.isdisjoint([place.number, *place.inside]):  # These are the combinator's own.
            boxes[place.number].append(Box(box + len(things), [name, counted(count, "weight")], "weighted"))
            shown.add(place.number)
    return boxes


def _title(every: Sequence[Place], place: Place) -> str:
    """A wrapper shares its path with its part, so only the outermost of them shows that path."""
    return place.name if _is_wrapped(every, place) else f"{place.path}  {place.name}".strip()


def _is_wrapped(every: Sequence[Place], place: Place) -> bool:
    after = every[place.number + 1 : place.number + 2]  # Parts come first, so its wrapper would be next.
    return any(place.number in other.inside and other.path == place.path for other in after)


def _members(every: Sequence[Place], place: Place, boxes: dict[int, list[Box]]) -> list[Box | Group]:
    """The boxes of `place` and of all inside it, with a frame for each combinator there."""
    parts: list[list[Box | Group]] = []
    last = place.number - 1
    while last in place.inside:
        part, inner = every[last], _members(every, every[last], boxes)
        is_bare = part.name == "connect" and _is_wrapped(every, part)  # Its wrapper's frame is enough.
        parts.append([Group(last, _title(every, part), inner)] if _is_frame(part) and not is_bare else inner)
        last = part.inside.start - 1
    return [*(member for part in reversed(parts) for member in part), *boxes[place.number]]


@dataclass
class _Flow:
    """Follows the marks through a jaxpr. `boxes` and `arrows` are ordered sets."""

    marks: _Marks
    boxes: dict[int, None] = field(default_factory=dict)
    arrows: dict[Arrow, None] = field(default_factory=dict)

    def connect(self, origin: _Origin, box: int) -> None:
        self.arrows |= {Arrow(start, box, str(shape)): None for start, shape in origin.sources}

    def follow(self, program: Any, given: Sequence[_Origin], scopes: str) -> list[_Origin]:
        """The origins of a program's results, from those of its last arguments."""
        return follow(program, given, partial(self._step, scopes), lambda variable: _Origin())

    def _step(self, outer: str, step: Any, operands: list[_Origin]) -> list[_Origin]:
        scopes = f"{outer}/{step.source_info.name_stack}"
        if step.primitive.name == "name" and step.params["name"].startswith(OPERATION):
            place = self.marks.things[int(scopes.rpartition(f"{_MARK}_")[2].partition("_")[0])].place
            if _is_wire(place):
                new = self.marks.add("operation", place, step.params["name"].removeprefix(OPERATION), ())
                self.boxes[new] = None
                self.connect(operands[0], new)
                return [_Origin(((new, step.outvars[0].aval.shape),), True)]
        if step.primitive.name == "name" and step.params["name"].startswith(f"{_MARK} "):
            (_, role, box), [origin] = step.params["name"].split(), operands
            if role == "mask":
                return [_Origin()]
            if role == "joined" and origin.untouched:
                return operands
            self.boxes[int(box)] = None
            if role != "out":
                self.connect(origin, int(box))
            return [_Origin() if role == "in" else _Origin(((int(box), step.outvars[0].aval.shape),), True)]
        inner = [self.follow(program, operands, scopes) for program in programs_in(step.params.values())]
        if fitting := [results for results in inner if len(results) == len(step.outvars)]:
            return [
                branches[0] if len(branches) == 1 else _mixed(branches)
                for branches in zip(*fitting, strict=True)
            ]
        return [_mixed(operands)] * len(step.outvars)


def _mixed(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(tuple(dict.fromkeys(source for origin in origins for source in origin.sources)))
