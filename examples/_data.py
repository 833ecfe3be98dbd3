"""Where the examples find their data files."""

import os
import sys
from pathlib import Path

SOURCES = {
    "ionosphere/ionosphere.data": "the UCI repository's Ionosphere, https://doi.org/10.24432/C5W01B",
    "sentiment": "the UCI repository's Sentiment Labelled Sentences, https://doi.org/10.24432/C57604",
    "tinyshakespeare/input.txt": "data/tinyshakespeare in https://github.com/karpathy/char-rnn",
}


def find(name, given=None):
    """The path that was `given`, or else `$FUNNET_DATA/name`. If it is missing, say where to get it."""
    root = os.environ.get("FUNNET_DATA")
    path = Path(given) if given else Path(root).expanduser() / name if root else None
    if path is None or not path.exists():
        sys.exit(
            f"{path or name} is missing. Get it from {SOURCES[name]}, "
            f"and give its path or put it at $FUNNET_DATA/{name}"
        )
    return path


def text(path):
    """A file's text, with any kind of line ending read as a newline."""
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")


def records(path, parse, form):
    """`parse` of each line that is not blank. A line that it refuses is named, with the `form` it needs."""
    found = []
    for number, line in enumerate(text(path).split("\n"), start=1):  # splitlines would also cut at U+0085.
        try:
            found += [parse(line.strip())] if line.strip() else []
        except ValueError:
            sys.exit(f"{path}, line {number}, must be {form}, but is {line[:60]!r}")
    return found or sys.exit(f"{path} is empty")
