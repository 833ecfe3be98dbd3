"""Named arrays of any dtype in a safetensors file, which is written whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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
        return self._file.get_tensor(name)

    def array(self, name: str) -> jax.Array:
        """An array as it was given to `encoded`."""
        tensor, dtype = self.stored(name), self._dtypes.get(name)
        if dtype and dtype.startswith(_KEY):
            return jax.random.wrap_key_data(jnp.asarray(tensor), impl=dtype.removeprefix(_KEY))
        if dtype:
            tensor = tensor.view(jnp.dtype(dtype))[..., 0]
        if jnp.result_type(tensor) != tensor.dtype:
            raise ValueError(
                f"{name} in {self._path} is {tensor.dtype}, which needs jax_enable_x64 to load whole"
            )
        return jnp.asarray(tensor)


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
