"""Reading and writing a safetensors file, one tensor at a time. The library writes only all at once."""

import hashlib
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import describe
from funnet.io.processes import Processes
from funnet.io.transfers import bytes_of, is_on_devices, is_scattered, on_host, placed_like, whole_bits
from funnet.utils.jit import is_key, unwrap_key

# safetensors has a code for these. Any other array is stored as its bytes, on a new last axis.
CODES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"}
CODES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
CODES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}

DTYPES = "funnet.dtypes"  # The header's record of each `Entry.original`.
_KEY = "key:"


class Entry(NamedTuple):
    """A tensor's dtype and shape in a file, and the dtype of its `original` array if that is another."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    original: str | None = None

    @property
    def nbytes(self) -> int:
        """The tensor's size."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def key_impl(self) -> str | None:
        """The generator, if the array holds random keys."""
        return self.original.removeprefix(_KEY) if self.original and self.original.startswith(_KEY) else None

    @property
    def array_dtype(self) -> Any:
        """The dtype of the array that the tensor stands for."""
        return (
            jax.random.key_dtype(self.key_impl) if self.key_impl else jnp.dtype(self.original or self.dtype)
        )

    def encoded(self, array: Any) -> np.ndarray:
        """The tensor that stands for `array`, or for another with the same bits."""
        return bytes_of(on_host(array)).view(self.dtype).reshape(self.shape)

    def decoded(self, tensor: np.ndarray) -> Any:
        """The array that `tensor` stands for. It is NumPy's, unless it holds random keys."""
        if self.key_impl:
            return self.placed(tensor, None)
        return tensor.view(self.array_dtype)[..., 0] if self.original else tensor

    def placed(self, tensor: np.ndarray, like: Any) -> jax.Array:
        """The same as a JAX array, which is sharded as `like` is."""
        if self.key_impl:
            return jax.random.wrap_key_data(placed_like(tensor, like), impl=self.key_impl)
        return placed_like(self.decoded(tensor), like)


def entry_for(name: str, leaf: Any) -> Entry:
    """How `leaf` will be stored. Nothing is fetched from a device."""
    if is_key(leaf):
        data = unwrap_key(leaf)
        return Entry(data.dtype, data.shape, f"{_KEY}{jax.random.key_impl(leaf)}")
    array = leaf if is_on_devices(leaf) else np.asarray(leaf)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"weights must be arrays, but {name or 'the one given'} is {describe(leaf)}")
    if array.dtype.name in CODES:
        return Entry(jnp.dtype(array.dtype.name), array.shape)
    return Entry(np.dtype(np.uint8), (*array.shape, array.dtype.itemsize), array.dtype.name)


class Checksum:
    """The SHA-256 of a header, less its own `field`, and then of the tensors in the order of their names."""

    def __init__(self, header: Mapping[str, str], field: str) -> None:
        rest = sorted(item for item in header.items() if item[0] != field)
        self._digest = hashlib.sha256(json.dumps(rest).encode())

    def add(self, name: str, tensor: np.ndarray) -> None:
        """Take in the next tensor."""
        self._digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        self._digest.update(bytes_of(tensor).data)

    def __str__(self) -> str:
        return self._digest.hexdigest()


# Other libraries write these. safetensors cannot hand them to NumPy, so their bytes are read here.
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_NAMES = {code: name for name, code in CODES.items()} | _FLOAT8


class Damaged(ValueError):
    """A file is not what was written."""


class Tensors:
    """An open file: its `path`, its `header` of strings, and the `shapes` of its arrays by name."""

    def __init__(self, file: Any, path: str | os.PathLike[str]) -> None:
        self._file, self.path = file, path
        self.header: dict[str, str] = file.metadata() or {}
        self._dtypes = json.loads(self.header.get(DTYPES, "{}"))
        self.shapes = {
            name: tuple(file.get_slice(name).get_shape()[: -1 if name in self._dtypes else None])
            for name in file.keys()  # noqa: SIM118
        }

    def entry(self, name: str) -> Entry:
        """How an array is stored."""
        tensor = self._file.get_slice(name)
        if (code := tensor.get_dtype()) not in _NAMES:
            raise ValueError(
                f"{name} in {self.path} is {code}, with values packed into less than a byte, "
                "which funnet does not read; convert it to an 8-bit float or a wider one"
            )
        return Entry(jnp.dtype(_NAMES[code]), tuple(tensor.get_shape()), self._dtypes.get(name))

    def stored(self, name: str) -> np.ndarray:
        """An array as the file has it."""
        entry = self.entry(name)
        if entry.dtype.name in CODES:
            with _blaming(self.path):
                return self._file.get_tensor(name)
        content = np.fromfile(self.path, np.uint8, count=entry.nbytes, offset=self._starts[name])
        return content.view(entry.dtype).reshape(entry.shape)

    def on_host(self, name: str) -> Any:
        """An array as it was saved. It is NumPy's, unless it holds random keys."""
        return self.entry(name).decoded(self.stored(name))

    def array(self, name: str, like: Any) -> jax.Array:
        """The same as a JAX array, which is sharded as `like` is."""
        entry = self.entry(name)
        if not entry.key_impl and jax.dtypes.canonicalize_dtype(entry.array_dtype) != entry.array_dtype:
            raise ValueError(
                f"{name} in {self.path} is {entry.array_dtype}, which needs jax_enable_x64 to load whole"
            )
        return entry.placed(self.stored(name), like)

    @cached_property
    def _starts(self) -> dict[str, int]:
        """Where each tensor is. A file has its header's length in 8 bytes, the header, and then the data."""
        with Path(self.path).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: file.tell() + header[name]["data_offsets"][0] for name in self.shapes}


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Tensors]:
    """The file at `path`. It is not mapped into memory, where all that had been read would stay."""
    import safetensors  # Here, so that a machine without it can still train.

    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file of weights")
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    with ExitStack() as stack:
        with _blaming(path):
            file = stack.enter_context(safetensors.safe_open(path, framework="numpy", backend="pread"))
            tensors = Tensors(file, path)
        yield tensors


def require_format(path: str | os.PathLike[str], version: str, known: str) -> None:
    """Refuse a file from a later release."""
    if version != known:
        raise ValueError(f"{path} has format {version}, and this funnet reads {known}; upgrade funnet")


@contextmanager
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    import safetensors

    try:
        yield
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise Damaged(f"{path} is damaged, or is not a safetensors file ({error})") from error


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
