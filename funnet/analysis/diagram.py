"""A picture of where a network's data flows.

Each layer's input and output are named in one trace, and the names are followed through the
traced program. So the arrows are the real ones, whatever a combinator does between its parts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from funnet.analysis.places import Place, places, rewrite_places
from funnet.core.calls import call, input_like
from funnet.core.layer import Layer
from funnet.core.locate import weights_like
from funnet.core.mode import INFERENCE, Mode
from funnet.core.programs import programs_in
from funnet.core.types import Cache, Tree, Weights
from funnet.display.picture import Arrow, Box, Group, Picture, draw

_MARK = "funnet"
_INPUT, _OUTPUT = 0, 1


class _Origin(NamedTuple):
    """The arrays that a value was made from, as (box, shape), and whether it is one of them untouched."""

    sources: tuple[tuple[int, tuple[int, ...]], ...] = ()
    untouched: bool = False


def diagram(net: Layer, x: Tree) -> Picture:
    """Draw `net` on inputs like `x`, with shapes on the arrows. Nothing is computed.

    A combinator is a frame around its parts. If it computes its output itself, it has a box too.
    """
    calls: list[tuple[Place, int]] = []  # Call i has the box i + 2.

    def marked(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            calls.append((place, sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(weights))))
            box, is_leaf = len(calls) + 1, not place.inside
            y, cache = call(
                layer, "forward", weights, checkpoint_name(x, f"{_MARK} in {box}") if is_leaf else x, mode
            )
            return checkpoint_name(y, f"{_MARK} {'out' if is_leaf else 'joined'} {box}"), cache

        return layer.replace(forward=forward)

    weights, x = weights_like(net, x), input_like(x)
    program = jax.make_jaxpr(lambda w, x: rewrite_places(net, marked)(w, x, INFERENCE))(weights, x).jaxpr
    flow = _Flow()
    given = [_Origin(((_INPUT, leaf.shape),), True) for leaf in jax.tree.leaves(x)]
    for origin in flow.follow(program, given):
        flow.connect(origin, _OUTPUT)

    boxes: dict[int, list[Box]] = {}
    for number in flow.boxes:
        place, count = calls[number - 2]
        lines, kind = [f"{place.path}  {place.name}".strip()], "faint" if place.inside else "plain"
        if count and not place.inside:
            lines, kind = [*lines, f"{count:,} weights"], "weighted"
        boxes.setdefault(place.number, []).append(Box(number, lines, kind))
    shown = {place.number for place, count in calls if count}
    for number, (place, count) in enumerate(calls, start=len(calls) + 2):
        if count and place.inside and shown.isdisjoint(place.inside):  # These are the combinator's own.
            boxes.setdefault(place.number, []).append(
                Box(number, [place.name, f"{count:,} weights"], "weighted")
            )
    every = places(net)
    ends = Box(_INPUT, ["input"], "source"), Box(_OUTPUT, ["output"], "source")
    return draw([ends[0], *_members(every, every[-1], boxes), ends[1]], flow.arrows)


def _members(every: Sequence[Place], place: Place, boxes: dict[int, list[Box]]) -> list[Box | Group]:
    """The boxes of `place` and of all inside it, with a frame for each combinator there."""
    parts: list[list[Box | Group]] = []
    last = place.number - 1
    while last in place.inside:
        part, inner = every[last], _members(every, every[last], boxes)
        parts.append([Group(last, f"{part.path}  {part.name}".strip(), inner)] if part.inside else inner)
        last = part.inside.start - 1
    return [*(member for part in reversed(parts) for member in part), *boxes.get(place.number, [])]


@dataclass
class _Flow:
    """Follows the marks through a jaxpr. Both fields are ordered sets."""

    boxes: dict[int, None] = field(default_factory=dict)
    arrows: dict[Arrow, None] = field(default_factory=dict)

    def connect(self, origin: _Origin, box: int) -> None:
        self.arrows |= {Arrow(start, box, str(shape)): None for start, shape in origin.sources}

    def follow(self, program: Any, given: Sequence[_Origin]) -> list[_Origin]:
        """The origins of a program's results, from those of its last arguments."""
        origins = {
            id(v): origin for v, origin in zip(reversed(program.invars), reversed(given), strict=False)
        }
        for step in program.eqns:
            results = self._step(step, [origins.get(id(variable), _Origin()) for variable in step.invars])
            origins |= zip(map(id, step.outvars), results, strict=True)
        return [origins.get(id(variable), _Origin()) for variable in program.outvars]

    def _step(self, step: Any, operands: list[_Origin]) -> list[_Origin]:
        if step.primitive.name == "name" and step.params["name"].startswith(f"{_MARK} "):
            (_, role, box), [origin] = step.params["name"].split(), operands
            if role == "joined" and origin.untouched:
                return operands
            self.boxes[int(box)] = None
            if role != "out":
                self.connect(origin, int(box))
            return [_Origin() if role == "in" else _Origin(((int(box), step.outvars[0].aval.shape),), True)]
        inner = [self.follow(program, operands) for program in programs_in(step.params.values())]
        if fitting := [results for results in inner if len(results) == len(step.outvars)]:
            return [
                branches[0] if len(branches) == 1 else _mixed(branches)
                for branches in zip(*fitting, strict=True)
            ]
        return [_mixed(operands)] * len(step.outvars)


def _mixed(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(tuple(dict.fromkeys(source for origin in origins for source in origin.sources)))
