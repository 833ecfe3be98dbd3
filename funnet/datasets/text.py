"""From a table's file to its lines of text."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from funnet.datasets import arff
from funnet.datasets.binary import MOST_BYTES, unzipped

_ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"ARROW1"


class Lines:
    """Lines that are kept in one UTF-8 buffer, since a string for each takes longer than parsing them."""

    def __init__(self, pieces: Iterable[str]):
        buffer, ends = io.BytesIO(), [np.array([0])]
        for piece in pieces:
            content = (piece if piece.endswith("\n") else piece + "\n").encode()
            ends.append(np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n")) + buffer.tell() + 1)
            buffer.write(content)
        self.content, self.starts = buffer.getvalue(), np.concatenate(ends)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, at: int) -> str:
        return self.content[self.starts[at] : self.starts[at + 1]].decode()

    def joined(self, which: np.ndarray) -> bytes:
        """These lines, one after another."""
        is_first = np.diff(which, prepend=-2) > 1
        runs = zip(self.starts[which[is_first]], self.starts[which[np.roll(is_first, -1)] + 1], strict=True)
        return b"".join([self.content[start:stop] for start, stop in runs])


def read_lines(path: Path) -> tuple[Lines, str]:
    """The lines, and the name of the file's encoding."""
    import chardet  # Loaded only when there is a table to read.

    with unzipped(path) as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is too large: the limit is {MOST_BYTES:,} bytes")
    if content.startswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook, an archive or a binary table; save its table as CSV")
    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=MOST_BYTES)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not a text table: it starts with {content[:8]!r}")
    text = io.TextIOWrapper(io.BytesIO(content), encoding)
    pieces = iter(lambda: text.read(2**18) + text.readline(), "")
    try:  # Files joined end to end keep their byte-order marks, and some programs pad a file's end.
        lines = Lines(piece.replace("\ufeff", "").rstrip("\0\x1a") for piece in pieces)
    except UnicodeError as error:
        raise ValueError(f"{path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from error
    if b"\0" in lines.content:
        raise ValueError(f"{path} is not a text table: it has zero bytes in it")
    if arff.is_arff(lines.content):
        lines = Lines(arff.as_csv(lines.content.decode(), path))
    return lines, encoding
