"""Draw the manual's diagrams, from the code on its pages and from the source's imports. It needs Graphviz."""

import contextlib
import graphlib
import io
import re
import tempfile
from pathlib import Path

import funnet as fn
from funnet.display.picture import Arrow, Box, draw

ROOT = Path(__file__).resolve().parent.parent
PICTURES = ROOT / "docs" / "pictures"


def names_on(page):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    with (
        tempfile.TemporaryDirectory() as room,
        contextlib.chdir(room),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        exec("".join(code), names := {})
    return names


def packages():
    """The imports between funnet's packages, without those that a longer path implies."""
    imports = {}
    for path in *sorted(ROOT.glob("funnet/[a-z]*/**/*.py")), ROOT / "funnet" / "models.py":
        own = path.relative_to(ROOT / "funnet").parts[0].removesuffix(".py")
        found = re.findall(r"^ *from funnet\.(\w+)", path.read_text("utf-8"), re.MULTILINE)
        imports.setdefault(own, set()).update(set(found) - {own})
    below = {}
    for name in graphlib.TopologicalSorter(imports).static_order():
        below[name] = imports[name].union(*(below[other] for other in imports[name]))
    numbers = {name: number for number, name in enumerate(imports)}
    arrows = [
        Arrow(numbers[name], numbers[other])
        for name, others in imports.items()
        for other in sorted(others.difference(*(below[other] for other in others)))
    ]
    return draw(
        [Box(numbers[name], [name], "plain" if imports[name] else "source") for name in imports], arrows
    )


if __name__ == "__main__":
    packages().save(PICTURES / "packages.png")
    names_on("graphs.md")["g"].picture().save(PICTURES / "graph.png")
    tour, writing = names_on("index.md"), names_on("writing.md")
    fn.diagram(tour["block"], tour["jnp"].ones((8, 16))).save(PICTURES / "gated.png")
    net = fn.connect(body=fn.dense(8) >> writing["skip"](fn.relu()), head=fn.dense(2))
    fn.diagram(net, writing["x"]).save(PICTURES / "diagram.png")
