"""Record one pass, and write it into a page. The HTML, CSS and JavaScript files here are that page."""

import html
import json
import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from funnet.analysis.probe import Log, logged_pass
from funnet.analysis.stepper.story import Story
from funnet.core import INFERENCE, Layer, Mode, Tree, Weights
from funnet.core.tracers import is_traced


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
    file. Large arrays are cut to keep the file small.
    """
    if is_traced((weights, x, dy, mode, target)):
        raise TypeError("step_through needs real values, so call it outside jit and vmap; probe works there")
    log = Log(keeps_weights=True)
    logged_pass(log, net, weights, x, dy, mode, loss, target)
    story = Story(log)
    return StepThrough(_page(story.data()), story.text())


def _page(data: dict[str, Any]) -> str:
    def read(name: str) -> str:
        return files("funnet.analysis.stepper").joinpath(name).read_text("utf-8")

    # With no < in the data, no name can end its script element. The script only ever sets names as text.
    encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    script = read("arrays.js") + "\n" + read("page.js")
    return Template(read("page.html")).substitute(style=read("page.css"), script=script, data=encoded)
