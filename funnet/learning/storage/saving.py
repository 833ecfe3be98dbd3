"""Weights in a safetensors file, one tensor a path."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from funnet.core.arguments import require_arrays
from funnet.core.errors import describe
from funnet.core.paths import by_path, differences, join, shapes_by_path
from funnet.core.types import Weights
from funnet.learning.storage.tensors import encoded, opened, require_format, write

_FORMAT, _VERSION = "funnet.format", "1"
_METADATA = "funnet.metadata"


def save(path: str | os.PathLike[str], weights: Weights, metadata: Mapping[str, Any] | None = None) -> None:
    """Write `weights`, and a dict of JSON values. A file already there is replaced whole or not at all."""
    require_destination(path)
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"metadata must be a dict, not {describe(metadata)}")
    header = {_FORMAT: _VERSION, _METADATA: json.dumps(dict(metadata or {}), default=_json_value)}
    tensors, dtypes = encoded(by_path(weights))
    write(path, tensors, header | dtypes)


def load(path: str | os.PathLike[str], like: Weights, *, part: str | int = "") -> Weights:
    """Read weights, bit for bit, into the structure of `like`, whose shapes they must have.

    `like` may hold `ShapeDtypeStruct`s. With `part`, a layer's path such as `"encoder"`, only that
    layer's weights are read, and `like` is like them.
    """
    require_arrays(like)
    part, needed = str(part).strip("/"), shapes_by_path(like)
    with opened(path) as file:
        require_format(path, file.header.get(_FORMAT, _VERSION), _VERSION)
        held = {
            name: shape
            for name, shape in file.shapes.items()
            if not part or f"{name}/".startswith(f"{part}/")
        }
        if part and needed and not held:
            raise ValueError(f"{path} has no weights under {part!r}; it holds {describe(list(file.shapes))}")
        if (
            "funnet.checkpoint" in file.header
            and not part
            and "weights" not in {n.split("/")[0] for n in needed}
        ):
            raise ValueError(f"{path} is a checkpoint; load its weights with part='weights'")
        wanted = {join(part, name): shape for name, shape in needed.items()}
        if faults := differences(held, wanted):
            raise ValueError(f"{path} holds the weights of another network: {faults}")
        return jax.tree.unflatten(jax.tree.structure(like), [file.array(name) for name in wanted])


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The metadata that was given to `save`."""
    with opened(path) as file:
        require_format(path, file.header.get(_FORMAT, _VERSION), _VERSION)
        return json.loads(file.header.get(_METADATA, "{}"))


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


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"metadata must hold JSON values, not a {type(value).__name__}")
