"""Tables as plain text, which reads the same in a terminal, a pipe and a notebook."""

import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast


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
