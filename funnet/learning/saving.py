"""Weights in a safetensors file, one tensor a path."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from funnet.core.calls import require_arrays
from funnet.core.errors import describe
from funnet.core.paths import by_path, differences, join, shapes_by_path
from funnet.core.types import Weights

_FORMAT, _VERSION = "funnet.format", "1"
_METADATA = "funnet.metadata"


def save(path: str | os.PathLike[str], weights: Weights, metadata: Mapping[str, Any] | None = None) -> None:
    """Write `weights`, and a dict of JSON values. A file already there is replaced whole or not at all."""
    require_destination(path)
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"metadata must be a dict, not {describe(metadata)}")
    header = {_FORMAT: _VERSION, _METADATA: json.dumps(dict(metadata or {}), default=_json_value)}
    tensors = {name: _tensor(name, weight) for name, weight in by_path(weights).items()}
    content = safetensors.numpy.save(tensors, header)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], like: Weights, *, part: str | int = "") -> Weights:
    """Read weights, bit for bit, into the structure of `like`, whose shapes they must have.

    `like` may hold `ShapeDtypeStruct`s. With `part`, a layer's path such as `"encoder"`, only that
    layer's weights are read, and `like` is like them.
    """
    require_arrays(like)
    part, needed = str(part).strip("/"), shapes_by_path(like)
    with _opened(path) as file:
        names = [name for name in file.keys() if not part or f"{name}/".startswith(f"{part}/")]  # noqa: SIM118
        if part and needed and not names:
            raise ValueError(f"{path} has no weights under {part!r}; it holds {describe(file.keys())}")
        wanted = {join(part, name): shape for name, shape in needed.items()}
        if faults := differences({name: tuple(file.get_slice(name).get_shape()) for name in names}, wanted):
            raise ValueError(f"{path} holds the weights of another network: {faults}")
        tensors = {name: file.get_tensor(name) for name in wanted}
    for name, tensor in tensors.items():
        if jnp.result_type(tensor) != tensor.dtype:
            raise ValueError(f"{name} in {path} is {tensor.dtype}, which needs jax_enable_x64 to load whole")
    return jax.tree.unflatten(jax.tree.structure(like), map(jnp.asarray, tensors.values()))


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The metadata that was given to `save`."""
    with _opened(path) as file:
        return json.loads((file.metadata() or {}).get(_METADATA, "{}"))


def require_destination(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `save` could not write, so that a caller can ask before doing the work."""
    target = Path(path).resolve()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"cannot save to {path}: it is a folder; name a file")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot save to {path}: the folder {target.parent} is not writable")


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file of weights")
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get(_FORMAT, _VERSION)
            if version != _VERSION:
                raise ValueError(
                    f"{path} has format {version}, and this funnet reads {_VERSION}; upgrade funnet"
                )
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error})") from error


def _tensor(name: str, weight: Any) -> np.ndarray:
    tensor = np.asarray(weight, order="C")
    if tensor.dtype.kind in "OSU":
        raise TypeError(f"weights must be arrays, but {name or 'the one given'} is {describe(weight)}")
    return tensor


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"metadata must hold JSON values, not a {type(value).__name__}")
