"""Named arrays of any dtype in a safetensors file, which is written whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core.errors import describe
from funnet.core.tracers import is_key, unwrap_key

# safetensors has a type for these. Any other array is stored as its bytes, on a new last axis.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"}
_NATIVE |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES, _KEY = "funnet.dtypes", "key:"

# Other libraries write these. safetensors cannot hand them to NumPy, so their bytes are read here.
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PACKED = {"F4", "F6_E2M3", "F6_E3M2"}


class Damaged(ValueError):
    """A file is not what was written."""


class Tensors:
    """An open file: its `header` of strings, and the `shapes` of its arrays by name."""

    def __init__(self, file: Any, path: str | os.PathLike[str]) -> None:
        self._file, self._path = file, path
        self.header: dict[str, str] = file.metadata() or {}
        self._dtypes = json.loads(self.header.get(_DTYPES, "{}"))
        self.shapes = {
            name: tuple(file.get_slice(name).get_shape()[: -1 if name in self._dtypes else None])
            for name in file.keys()  # noqa: SIM118
        }

    def stored(self, name: str) -> np.ndarray:
        """An array as the file has it."""
        dtype = self._file.get_slice(name).get_dtype()
        if dtype in _PACKED:
            raise ValueError(
                f"{name} in {self._path} is {dtype}, with values packed into less than a byte, "
                "which funnet does not read; convert it to an 8-bit float or a wider one"
            )
        if dtype not in _FLOAT8:
            return self._file.get_tensor(name)
        start, end = self._byte_ranges[name]
        content = np.fromfile(self._path, np.uint8, count=end - start, offset=start)
        return content.view(jnp.dtype(_FLOAT8[dtype])).reshape(self.shapes[name])

    def on_host(self, name: str) -> Any:
        """An array as it was given to `encoded`. It is NumPy's, unless it holds random keys."""
        tensor, dtype = self.stored(name), self._dtypes.get(name)
        if dtype and dtype.startswith(_KEY):
            return jax.random.wrap_key_data(jnp.asarray(tensor), impl=dtype.removeprefix(_KEY))
        return tensor.view(jnp.dtype(dtype))[..., 0] if dtype else tensor

    def array(self, name: str) -> jax.Array:
        """The same, as a JAX array."""
        tensor = self.on_host(name)
        if not is_key(tensor) and jnp.result_type(tensor) != tensor.dtype:
            raise ValueError(
                f"{name} in {self._path} is {tensor.dtype}, which needs jax_enable_x64 to load whole"
            )
        return jnp.asarray(tensor)

    @cached_property
    def _byte_ranges(self) -> dict[str, tuple[int, int]]:
        """Where each tensor is. A file has its header's length in 8 bytes, the header, and then the data."""
        with Path(self._path).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        offsets = {name: header[name]["data_offsets"] for name in self.shapes}
        return {name: (start + first, start + last) for name, (first, last) in offsets.items()}


def encoded(arrays: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors that stand for `arrays`, and what the header needs to turn them back."""
    tensors, dtypes = {}, {}
    for name, array in arrays.items():
        tensor = np.asarray(unwrap_key(array))
        if not (jnp.issubdtype(tensor.dtype, jnp.number) or tensor.dtype == bool):
            raise TypeError(f"weights must be arrays, but {name or 'the one given'} is {describe(array)}")
        tensor = np.asarray(tensor, None if tensor.dtype.isnative else tensor.dtype.newbyteorder("="), "C")
        if is_key(array):
            dtypes[name] = f"{_KEY}{jax.random.key_impl(array)}"
        elif tensor.dtype.name not in _NATIVE:
            dtypes[name], tensor = tensor.dtype.name, tensor[..., None].view(np.uint8)
        tensors[name] = tensor
    return tensors, {_DTYPES: json.dumps(dtypes)} if dtypes else {}


def write(
    path: str | os.PathLike[str], tensors: dict[str, np.ndarray], header: dict[str, str], draft: str = ""
) -> None:
    """Write a file named `draft` beside `path`, and rename it once it is on the disk."""
    import safetensors.numpy  # Here, so that a machine without it can still train.

    content, target = safetensors.numpy.save(tensors, header), Path(path).resolve()
    partial = target.with_name(draft or f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # The new name should outlast a power cut too. Windows cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Tensors]:
    """The file at `path`, for reading."""
    import safetensors

    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file of weights")
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield Tensors(file, path)
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise Damaged(f"{path} is damaged, or is not a safetensors file ({error})") from error


def require_format(path: str | os.PathLike[str], version: str, known: str) -> None:
    """Refuse a file from a later release."""
    if version != known:
        raise ValueError(f"{path} has format {version}, and this funnet reads {known}; upgrade funnet")
