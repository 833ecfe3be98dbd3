"""The IDX format: two zero bytes, a type, a number of axes, big-endian sizes, then the values."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

_UNSIGNED_BYTES = 0x08
_PIECE = 2**24


def read_idx(path: Path) -> np.ndarray:
    """The unsigned bytes in an IDX file, which may be gzipped whatever its name says."""
    with path.open("rb") as raw:
        try:
            return _parse(gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw, path)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged or truncated gzip file ({error})") from error


def _parse(file: BufferedIOBase, path: Path) -> np.ndarray:
    start = file.read(4)
    if len(start) < 4 or start[:2] != b"\0\0":
        raise ValueError(
            f"{path} is not an IDX file: " + (f"it starts with {start!r}" if start else "it is empty")
        )
    if start[2] != _UNSIGNED_BYTES:
        raise ValueError(f"{path} holds IDX type {start[2]:#04x}, and only unsigned bytes (0x08) are read")
    shape = struct.unpack(f">{start[3]}I", _read(file, 4 * start[3], path, "its header"))
    values = _read(file, math.prod(shape), path, f"the shape {shape} in its header")
    if file.read(1):
        raise ValueError(f"{path} holds more than the shape {shape} in its header")
    return np.frombuffer(values, np.uint8).reshape(shape)


def _read(file: BufferedIOBase, size: int, path: Path, what: str) -> bytearray:
    """Read in pieces, so that memory follows what the file holds and not what it claims."""
    content = bytearray()
    while len(content) < size:
        piece = file.read(min(size - len(content), _PIECE))
        if not piece:
            raise ValueError(
                f"{path} is truncated: {what} needs {size:,} bytes, but there are {len(content):,}"
            )
        content += piece
    return content
