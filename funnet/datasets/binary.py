"""Binary files that state their own size: IDX, and NumPy's npz. No claim is believed before it is checked."""

import gzip
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np

MOST_BYTES = 2**30
"""The size of the largest array or table that is read, once decompressed."""

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@contextmanager
def unzipped(path: Path) -> Iterator[IO[bytes]]:
    """The content of a file, which may be gzipped whatever its name says. A web page is refused."""
    with path.open("rb") as raw:
        try:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if (
                file.peek(200)
                .lstrip(b"\xef\xbb\xbf \t\r\n")
                .lower()
                .startswith((b"<!doctype", b"<html", b"<?xml"))
            ):
                raise ValueError(
                    f"{path} is a web page, as a failed download leaves, and not data; fetch it again"
                )
            yield cast(IO[bytes], file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is a damaged or truncated gzip file, by byte {raw.tell():,} ({error})"
            ) from error


def read_whole(path: Path) -> bytes:
    """The content of a file, which is measured before any room is made for it. A pipe cannot be."""
    size = -1
    if path.is_file():
        with unzipped(path) as file:
            size = _count(file, MOST_BYTES) if isinstance(file, gzip.GzipFile) else path.stat().st_size
    if size > MOST_BYTES:
        raise ValueError(f"{path} is too large: the limit is {MOST_BYTES:,} bytes; give train a stream")
    with unzipped(path) as file:
        return file.read(size)


def read_idx(path: Path) -> np.ndarray:
    """An IDX file is two zero bytes, a type, a number of axes, big-endian sizes, and then the values."""
    with unzipped(path) as file:
        start = file.read(4)
        if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in _IDX_TYPES:
            raise ValueError(
                f"{path} is not an IDX file: " + (f"it starts with {start!r}" if start else "it is empty")
            )
        if len(sizes := file.read(4 * start[3])) < 4 * start[3]:
            raise ValueError(
                f"{path} is truncated: its header needs {4 * start[3]} bytes, but there are {len(sizes)}"
            )
        return _values(file, struct.unpack(f">{start[3]}I", sizes), np.dtype(_IDX_TYPES[start[2]]), str(path))


def read_npz(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """The arrays of these names, in any case. An array of Python objects is refused, never unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            if missing := [name for name in names if name not in members]:
                raise ValueError(
                    f"{path} has no array {missing[0]}; it must hold {', '.join(names)}, but holds "
                    f"{', '.join(list(members)[:8]) or 'nothing'}. Unpack an archive of other files first"
                )
            return [_npy(archive.open(members[name]), f"{name} in {path}") for name in names]
    except (zipfile.BadZipFile, EOFError, zlib.error, RuntimeError) as error:
        with unzipped(path):  # It may be a web page.
            raise ValueError(f"{path} is a damaged or truncated npz file ({error})") from error


def _npy(file: IO[bytes], where: str) -> np.ndarray:
    formats = np.lib.format
    with file:
        try:
            start = io.BytesIO(file.read(2**16))  # The header states its own length too.
            first = formats.read_magic(start) == (1, 0)
            shape, by_columns, dtype = (
                formats.read_array_header_1_0 if first else formats.read_array_header_2_0
            )(start)
            file.seek(start.tell())
        except ValueError as error:
            raise ValueError(f"{where} is not a NumPy array ({error})") from error
        if dtype.kind not in "biuf":
            raise ValueError(f"{where} must hold numbers, not {dtype}; funnet never unpickles")
        return (
            _values(file, shape[::-1], dtype, where).T if by_columns else _values(file, shape, dtype, where)
        )


def _values(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, where: str) -> np.ndarray:
    """The rest of `file`, which is counted before any room is made for it."""
    size, start = math.prod(shape) * dtype.itemsize, file.tell()
    claim = f"the shape {shape} in its header needs {size:,} bytes"
    if not 0 <= size <= MOST_BYTES:
        raise ValueError(f"{where} is too large or damaged: {claim}, and the limit is {MOST_BYTES:,}")
    if (held := _count(file, size)) < size:
        raise ValueError(f"{where} is truncated: {claim}, but there are {held:,}")
    if held > size:
        raise ValueError(f"{where} holds more than the shape {shape} in its header")
    file.seek(start)
    try:
        return np.frombuffer(file.read(size), dtype).reshape(shape)
    except MemoryError:
        raise ValueError(f"{where} is too large for the memory that is free: {claim}") from None


def _count(file: IO[bytes], most: int) -> int:
    """The number of bytes in the rest of `file`, or a number over `most`."""
    held = 0
    while held <= most and (piece := file.read(2**20)):
        held += len(piece)
    return held
