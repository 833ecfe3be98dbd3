"""Tables as plain text, and pictures as Graphviz's DOT text. They know nothing of what they show."""

import html
import io
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast


class Printed:
    """A report whose `repr` is its text. A notebook shows that text unwrapped, and never as markup."""

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(repr(self))}</pre>'


def label(path: str, name: str) -> str:
    """A layer, as a sentence names it."""
    return printable(f"layer {path} ({name})" if path else f"the layer at the root ({name})")


def render(columns: Mapping[str, str], rows: Iterable[Sequence[str]]) -> str:
    """Align `rows` "left" or "right" under `columns`. No cell is cut, wrapped or read as markup."""
    from rich.console import Console  # Loaded only when there is something to show.
    from rich.table import Column, Table
    from rich.text import Text

    headings = (
        Column(Text(heading), justify=cast(Any, side), no_wrap=True) for heading, side in columns.items()
    )
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    console = Console(file=text, width=100_000, color_system=None, force_terminal=False, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def printable(text: str) -> str:
    """`text` on one line, with any control character shown as its escape."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    """A number of things in words: `1 layer`, `2,000 layers`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


_TEXT, _RENDERED = (".dot", ".gv"), (".svg", ".png", ".pdf")
_FILLS = {"source": "#dbeafe", "weighted": "#fde68a", "plain": "#ffffff", "faint": "#eeeeee"}
_BACK = "dir=back", 'color="#b91c1c"', 'fontcolor="#b91c1c"'
_STROKES = {"plain": (), "back": _BACK, "latest": (*_BACK, "penwidth=3", 'fontname="Helvetica-Bold"')}


class Box(NamedTuple):
    """`kind` chooses the colour: "source", "weighted", "plain" or "faint"."""

    number: int
    lines: Sequence[str]
    kind: str


class Arrow(NamedTuple):
    """From the box numbered `start` to the one numbered `end`.

    `kind` is "plain", "back" for a red arrow with its head at `start`, or "latest" for a bold one of those.
    """

    start: int
    end: int
    label: str = ""
    kind: str = "plain"


class Group(NamedTuple):
    """A titled frame around boxes and other groups."""

    number: int
    title: str
    members: Sequence["Box | Group"]


@dataclass(frozen=True, repr=False)
class Picture:
    """A drawing. `dot` is its text, which is also what it prints as. A notebook shows it rendered."""

    dot: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.dot` or `.gv` text or, with Graphviz installed, `.svg`, `.png` or `.pdf`."""
        suffix = Path(path).suffix.lower()
        if suffix not in _TEXT + _RENDERED:
            raise ValueError(f"cannot draw to {path}: its name must end in {', '.join(_TEXT + _RENDERED)}")
        Path(path).write_bytes(self.dot.encode() if suffix in _TEXT else self._rendered(suffix[1:]))

    def __repr__(self) -> str:
        return self.dot

    def _repr_svg_(self) -> str | None:
        return self._rendered("svg").decode() if shutil.which("dot") else None

    def _rendered(self, form: str) -> bytes:
        if not (program := shutil.which("dot")):
            raise FileNotFoundError(
                f"drawing {form} needs Graphviz's dot program; install it, or save as .dot"
            )
        result = subprocess.run([program, f"-T{form}"], input=self.dot.encode(), capture_output=True)
        if result.returncode:
            raise OSError(f"Graphviz failed: {result.stderr.decode(errors='replace').strip()}")
        return result.stdout


def draw(members: Iterable[Box | Group], arrows: Iterable[Arrow]) -> Picture:
    """Lay out `members` from top to bottom."""
    font = 'fontname="Helvetica", fontsize=11'
    lines = [
        f"graph [{font}, labeljust=l, color=gray, style=rounded, ranksep=0.3];",
        f'node [{font}, shape=box, style="rounded,filled", height=0.3];',
        f"edge [{font}, arrowsize=0.7];",
        *_statements(members),
    ]
    for arrow in arrows:
        options = list(_STROKES[arrow.kind])
        if arrow.label:
            options.insert(0, f"label={_quoted([' ' + arrow.label + '  '])}")
        edge = f"n{arrow.start} -> n{arrow.end}"
        lines.append(f"{edge} [{', '.join(options)}];" if options else f"{edge};")
    return Picture("digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n")


def _statements(members: Iterable[Box | Group]) -> Iterator[str]:
    for member in members:
        if isinstance(member, Box):
            yield f'n{member.number} [label={_quoted(member.lines)}, fillcolor="{_FILLS[member.kind]}"];'
        else:
            yield f"subgraph cluster_{member.number} {{"
            yield f"  label={_quoted([member.title])};"
            yield from (f"  {line}" for line in _statements(member.members))
            yield "}"


def _quoted(lines: Sequence[str]) -> str:
    """In a DOT string, quotes end it, backslashes start escapes, and ampersands start entities."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
