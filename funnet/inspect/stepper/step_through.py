"""The steps of one pass, written into a page. The HTML, CSS and JavaScript files here are that page."""

import html
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from funnet.core import INFERENCE, Layer, Mode, Tree, Weights
from funnet.inspect.probe import Log, ProbedCall, logged_pass
from funnet.inspect.recording import fingerprints
from funnet.inspect.stepper import sentences
from funnet.inspect.stepper.arrays import Named, cached_arrays, named_arrays, packed
from funnet.utils.display import counted, render
from funnet.utils.jit import is_traced

_MOST_CALLS = 300  # A recurrence calls its cell at every time step.
_HEADINGS = {
    "gets": "It gets",
    "gives": "It gives",
    "weights": "Its weights",
    "grads": "It gives, for its weights",
    "cache": "Its cache holds",
    "kept": "For comparison, from its forward pass",
}


@dataclass(frozen=True)
class _Step:
    """`call` is `None` for the loss. `groups` has the arrays to show, by their role in `_HEADINGS`."""

    call: ProbedCall | None
    direction: str
    sentence: str
    groups: dict[str, list[Named]]


class Story:
    """A logged pass, as the data that the page shows and as plain text."""

    def __init__(self, log: Log, loss: Layer | None) -> None:
        every = log.calls()
        for call in every:
            for part in call.parts:
                part.parent = call
        self._log, self._whole, self._shown = log, every[0], _first_and_last(every)
        self._loss, self._loss_name = loss, loss.name if loss else ""
        self._caches = {call: _cache(call) for call in self._shown if not sentences.is_chain(call)}
        taken = [
            (way, call) for way, call in log.ended if call in self._shown and not sentences.is_chain(call)
        ]
        self._steps = [
            *(self._forward(call) for direction, call in taken if direction == "forward"),
            *self._loss_steps(),
            *(self._backward(call) for direction, call in taken if direction == "backward"),
        ]
        self._notes = list(log.result()._faults())
        if hidden := len(every) - len(self._shown):
            self._notes.append(f"{hidden:,} of the {len(every):,} calls are left out, from the middle.")

    def data(self) -> dict[str, Any]:
        """What `page.js` reads. An array that several steps show is stored once."""
        listed = [call for call in self._shown if call.parent or not sentences.is_chain(call)]
        rows: dict[ProbedCall | None, int] = {call: at for at, call in enumerate([*listed, None])}
        layers = [
            {"path": call.reading.path, "name": call.reading.name, "depth": _depth(call) - _depth(listed[0])}
            for call in listed
        ]
        if self._log.loss:
            layers.append({"path": "", "name": "loss", "depth": 0, "detail": self._loss_name})
        outputs = [named_arrays("y", call.reading.y) for call in listed]
        for layer, output in zip(layers, outputs, strict=False):
            layer["detail"] = " ".join(str(each.array.shape) for each in output)

        batch = next((len(x.array) for x in named_arrays("x", self._whole.reading.x) if x.array.ndim), 0)
        shown = [each for step in self._steps for group in step.groups.values() for each in group]
        arrays, numbers = packed(shown, batch)
        steps = [
            {
                "layer": rows[step.call],
                "direction": step.direction,
                "title": sentences.title(step.call) if step.call else f"the loss ({self._loss_name})",
                "sentence": step.sentence,
                "formula": self._formula(step),
                "groups": [
                    {
                        "role": role,
                        "heading": _HEADINGS[role],
                        "arrays": [[a.name, numbers[a]] for a in group],
                    }
                    for role, group in step.groups.items()
                    if group
                ],
            }
            for step in self._steps
        ]
        mode = "In training" if self._whole.is_training else "At inference"
        return dict(layers=layers, steps=steps, arrays=arrays, batch=batch, notes=self._notes, mode=mode)

    def text(self) -> str:
        """A table of the steps, with the shape of each array."""

        def shapes(group: list[Named]) -> str:
            return ", ".join(f"{each.name} {each.array.shape}" for each in group)

        def row(number: int, step: _Step) -> list[str]:
            layer = (
                [step.call.reading.path, step.call.reading.name] if step.call else ["loss", self._loss_name]
            )
            return [
                str(number),
                step.direction,
                *layer,
                shapes(step.groups["gets"]),
                shapes(step.groups["gives"] + step.groups.get("grads", [])),
            ]

        columns = {"step": "right"} | dict.fromkeys(["direction", "path", "layer", "gets", "gives"], "left")
        table = render(columns, (row(number, step) for number, step in enumerate(self._steps, start=1)))
        advice = 'To see the values, show this in a notebook, or call .save("steps.html") and open the file.'
        return "\n".join([table, *self._notes, advice])

    def _formula(self, step: _Step) -> str:
        layer = step.call.place.layer if step.call else self._loss
        return sentences.formula_of(layer, step.direction) if layer else ""

    def _forward(self, call: ProbedCall) -> _Step:
        groups = {
            "gets": named_arrays("x", call.reading.x),
            "gives": named_arrays("y", call.reading.y),
            "weights": _own_weights(call)[0],
            "cache": self._caches[call],
        }
        sentence = sentences.going_forward(call) + sentences.on_state(call, groups["weights"])
        sentence += sentences.on_cache(groups["cache"], bool(call.parts))
        return _Step(call, "forward", sentence, groups)

    def _backward(self, call: ProbedCall) -> _Step:
        reading, (weights, grads) = call.reading, _own_weights(call)
        groups = {
            "gets": named_arrays("dy", reading.dy),
            "gives": named_arrays("dx", reading.dx),
            "grads": grads,
            "cache": self._caches[call],
            "kept": named_arrays("x", reading.x) + named_arrays("y", reading.y) + weights,
        }
        sentence = sentences.going_back(call, self._log.loss is not None) + sentences.on_state(call, grads)
        return _Step(call, "backward", sentence, groups)

    def _loss_steps(self) -> Iterator[_Step]:
        if not (loss := self._log.loss):
            return
        given = named_arrays("y", self._whole.reading.y) + named_arrays("target", loss.target)
        made = [*named_arrays("losses", loss.losses), *named_arrays("penalties", loss.penalties)]
        total = "Their mean, plus the network's penalties," if loss.penalties else "Their mean"
        sentence = (
            "The loss compares the network's output y with the target, and gives one number for each "
            f"example. {total} is {float(loss.mean):.4g}."
        )
        cache = cached_arrays(self._log.loss_cache, given)
        groups = {"gets": given, "gives": made + named_arrays("mean", loss.mean), "cache": cache}
        yield _Step(None, "forward", sentence + sentences.on_cache(cache, has_parts=False), groups)
        sentence = (
            "The backward pass starts here. The loss gives dy, the gradient of the mean loss with respect to "
            f"the network's output y. The mean is over {counted(len(loss.losses), 'example')}, so each "
            f"example's own gradient is divided by {len(loss.losses)}: dlosses is 1/{len(loss.losses)}."
        )
        groups = {"gets": [], "gives": named_arrays("dy", loss.dy), "cache": cache, "kept": given}
        yield _Step(None, "backward", sentence, groups)


def _cache(call: ProbedCall) -> list[Named]:
    values = {"x": call.reading.x, "y": call.reading.y, "weights": call.weights}
    return cached_arrays(call.cache, [each for pair in values.items() for each in named_arrays(*pair)])


def _depth(call: ProbedCall) -> int:
    return 1 + _depth(call.parent) if call.parent else 0


def _first_and_last(calls: list[ProbedCall]) -> dict[ProbedCall, None]:
    """The calls to show, in order: those near either end, and the combinators around them."""
    half = _MOST_CALLS // 2
    kept = {*calls[:half], *calls[-half:]}
    for call in reversed(calls):
        if call in kept and call.parent:
            kept.add(call.parent)
    return dict.fromkeys(call for call in calls if call in kept)


def _own_weights(call: ProbedCall) -> tuple[list[Named], list[Named]]:
    """A call's weights and their gradients, without those that the steps of its parts show already."""
    weights, grads = named_arrays("weights", call.weights), named_arrays("grads", call.reading.grads)
    if not call.parts:
        return weights, grads
    inner = [part for part in call.inside() if not sentences.is_chain(part)]
    known_weights = set(fingerprints([part.weights for part in inner]))
    known_grads = set(fingerprints([part.reading.grads for part in inner]))
    new = {each.path for each in weights if known_weights.isdisjoint(fingerprints(each.array))}
    new |= {each.path for each in grads if known_grads.isdisjoint(fingerprints(each.array))}
    return [each for each in weights if each.path in new], [each for each in grads if each.path in new]


@dataclass(frozen=True, repr=False)
class StepThrough:
    """A view of one pass. A notebook shows the view itself, and `print` lists its steps.

    Attributes:
        html: The whole web page, which loads nothing from elsewhere.
    """

    html: str
    _text: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to an `.html` file, which any browser can open."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"cannot write a web page to {path}: its name must end in .html")
        Path(path).write_bytes(self.html.encode())

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        """In a frame, the view's styles, ids and keys meet neither the notebook's nor another view's."""
        return (
            '<iframe title="A network, step by step" sandbox="allow-scripts" '
            'style="width: 100%; height: 640px; border: 1px solid #8886; box-sizing: border-box" '
            f'srcdoc="{html.escape(self.html)}"></iframe>'
        )


def step_through(
    net: Layer,
    weights: Weights,
    x: Tree,
    dy: Tree = None,
    mode: Mode = INFERENCE,
    *,
    loss: Layer | None = None,
    target: Tree = None,
) -> StepThrough:
    """Run `net` forward on `x` and back, and return a view that steps through its layers' values.

    The pass goes back from `dy`, or from the batch's mean loss if `loss` and `target` are given, as in
    `probe`. One of the two is required. A notebook shows the view, and its `save` writes it as one HTML
    file, which holds your examples, your weights, and the source of your layers that state no `formula`.

    To keep the file small, it has the first 8 examples and at most 16 channels, long axes are thinned, and
    of more than 300 calls the middle ones are left out. A chain has no step of its own, and nor have the
    operations of a `wire`. The pass is compiled, so every layer must be written with `jax.numpy`.
    """
    if is_traced((weights, x, dy, mode, target)):
        raise TypeError("step_through needs real values, so call it outside jit and vmap; probe works there")
    log = Log(keeps_all=True)
    logged_pass(log, net, weights, x, dy, mode, loss, target)
    story = Story(log, loss)
    return StepThrough(_page(story.data()), story.text())


def _page(data: dict[str, Any]) -> str:
    def read(name: str) -> str:
        return files("funnet.inspect.stepper").joinpath(name).read_text("utf-8")

    # With no < in the data, no name can end its script element. The script only ever sets names as text.
    encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    script = read("arrays.js") + "\n" + read("page.js")
    return Template(read("page.html")).substitute(style=read("page.css"), script=script, data=encoded)
