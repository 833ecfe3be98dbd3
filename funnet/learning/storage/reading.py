"""Reading a safetensors file, one tensor at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.learning.storage.entries import CODES, DTYPES, Entry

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
