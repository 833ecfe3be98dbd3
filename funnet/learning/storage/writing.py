"""Writing a safetensors file, one tensor at a time. The library itself needs them all in memory at once."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from funnet.learning.processes import Processes
from funnet.learning.storage.entries import CODES, DTYPES, Checksum, Entry, entry_for
from funnet.learning.transfers import bytes_of, is_scattered, whole_bits

_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000  # In bytes. safetensors opens no file with a longer one.


def writers_of(arrays: Mapping[str, Any]) -> Processes:
    """The processes that must call `write`: all of them if an array is scattered, or else just this one."""
    return Processes(are_several=any(map(is_scattered, arrays.values())))


def write(
    destination: Callable[[], AbstractContextManager[BinaryIO]],
    arrays: Mapping[str, Any],
    header: Mapping[str, str],
    checksum_field: str | None = None,
) -> None:
    """Write `arrays` and a header of strings, to which a checksum is added if it is given a field.

    Of several writers, only the leader opens the `destination`, and all raise any error that it meets.
    """
    writers = writers_of(arrays)
    entries = {name: entry_for(_checked(name), arrays[name]) for name in sorted(arrays)}
    gathered = (whole_bits(arrays[name]) for name in entries)
    with writers.sharing_errors():
        try:
            if writers.is_leader:
                with destination() as file:
                    _fill(file, entries, gathered, dict(header), checksum_field)
        finally:
            if writers.are_several:  # Each takes part in every gather, even a leader that has failed.
                deque(gathered, maxlen=0)


def _fill(
    file: BinaryIO,
    entries: Mapping[str, Entry],
    arrays: Iterator[Any],
    header: dict[str, str],
    field: str | None,
) -> None:
    if originals := {name: entry.original for name, entry in entries.items() if entry.original}:
        header[DTYPES] = json.dumps(originals)
    checksum = Checksum(header, field) if field else None
    table = _table(entries)

    def opening() -> bytes:
        """All that comes before the data. Its length does not change, since a checksum's does not."""
        return _opening({_METADATA: header | ({field: str(checksum)} if field else {}), **table})

    start = len(opening())
    for name, entry in entries.items():
        tensor = entry.encoded(next(arrays))
        if checksum is not None:
            checksum.add(name, tensor)
        try:
            file.seek(start + table[name]["data_offsets"][0])
            file.write(bytes_of(tensor).data)
        finally:
            del tensor  # Or it would stay while the next is fetched, or in an error's traceback.
    file.seek(0)
    file.write(opening())


def _table(entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Each tensor's place in the data. The widest dtypes go first, so that every value is aligned."""
    table, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize):
        start, end = end, end + entry.nbytes
        table[name] = {"dtype": CODES[entry.dtype.name], "shape": entry.shape, "data_offsets": [start, end]}
    return table


def _opening(contents: Mapping[str, Any]) -> bytes:
    """The length of the header in 8 bytes, and then the header as JSON, padded to a multiple of 8."""
    text = json.dumps(contents, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(
            f"the metadata and the weights' paths take {len(text):,} bytes, and safetensors allows "
            f"{_LONGEST_HEADER:,}; save large values as arrays"
        )
    return len(text).to_bytes(8, "little") + text


def _checked(name: str) -> str:
    if name == _METADATA:
        raise ValueError(
            f"a weight cannot have the path {name!r}, which safetensors reserves; rename its key"
        )
    try:
        name.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the path {name!r} of a weight is not valid Unicode; rename its key") from None
    return name
