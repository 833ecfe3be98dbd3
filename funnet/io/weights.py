"""Weights in a safetensors file, one tensor a path."""

import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, overload

import jax

from funnet.core import Weights, describe
from funnet.io.files import replacing
from funnet.io.tensors import Damaged, opened, require_format, write
from funnet.utils.arguments import require_arrays, require_flag
from funnet.utils.foreign import as_arrays
from funnet.utils.trees import by_path, differences, is_under, join, shapes_by_path

_FORMAT, _VERSION = "funnet.format", "1"
_METADATA = "funnet.metadata"

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Unmatched:
    """The weights that `load(..., strict=False)` could not match. It is false if everything matched.

    Each weight is named by the path that it has, or would have, in the file.

    Attributes:
        missing: The weights that are in `like`, but not in the file.
        unused: The arrays that are in the file, but not in `like`.
        wrong_shape: For each weight whose shapes differ, the pair `(shape in the file, shape in like)`.
    """

    missing: tuple[str, ...]
    unused: tuple[str, ...]
    wrong_shape: dict[str, tuple[_Shape, _Shape]]

    def __bool__(self) -> bool:
        return bool(self.missing or self.unused or self.wrong_shape)

    def __str__(self) -> str:
        lines = [f"missing: {path}" for path in self.missing] + [f"unused: {path}" for path in self.unused]
        for path, (held, wanted) in self.wrong_shape.items():
            lines.append(f"wrong shape: {path} is {held} in the file, instead of {wanted}")
        return "\n".join(lines) or "every weight matches"


def save(path: str | os.PathLike[str], weights: Weights, metadata: Mapping[str, Any] | None = None) -> None:
    """Save weights in a safetensors file.

    The write is atomic: an existing file is either replaced completely or left as it was. Only a file
    of weights is ever replaced.

    If a weight is sharded so that some process lacks a part of it, every process must call `save`. Only
    process 0 then writes the file.

    Args:
        metadata: A dict of values that JSON can hold, to store with the weights. `load_metadata` reads it.
    """

    def destination() -> AbstractContextManager[BinaryIO]:
        require_destination(path)
        return replacing(path)

    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"metadata must be a dict, not {describe(metadata)}")
    header = {_FORMAT: _VERSION, _METADATA: json.dumps(dict(metadata or {}), default=_json_value)}
    write(destination, by_path(as_arrays(weights)), header)


@overload
def load(path: str | os.PathLike[str], *, part: str | int = "") -> dict[str, Any]: ...
@overload
def load(
    path: str | os.PathLike[str], like: Weights, *, part: str | int = "", strict: Literal[True] = True
) -> Weights: ...
@overload
def load(
    path: str | os.PathLike[str], like: Weights, *, part: str | int = "", strict: Literal[False]
) -> tuple[Weights, Unmatched]: ...
def load(
    path: str | os.PathLike[str], like: Weights = None, *, part: str | int = "", strict: bool = True
) -> Any:
    """Load weights from a safetensors file, exactly as they were saved.

    Args:
        path: A file from `save`, or from another library.
        like: A template for the result, such as the weights from `net.init` or their `ShapeDtypeStruct`s. The
            result is nested in the same way, and the file's shapes must match. Where the template is sharded
            over several devices, so is the result. Without `like`, you get a flat dict of NumPy arrays by
            path.
        part: The path of one layer in the file, such as `"encoder"`. Only that layer's weights are read, and
            `like` is a template for that layer alone.
        strict: If false, only the weights whose path and shape match are loaded, and the others keep the
            values that they have in `like`. The result is then `(weights, unmatched)`, where `unmatched`
            lists what did not match.
    """
    require_flag(strict, "strict")
    require_arrays(like)
    if like is None and not strict:
        raise ValueError("strict=False needs like, the weights that the file's are matched with")
    part = str(part).strip("/")
    wanted = {join(part, name): shape for name, shape in shapes_by_path(like).items()}
    with opened(path) as file:
        require_format(path, file.header.get(_FORMAT, _VERSION), _VERSION)
        held = {name: shape for name, shape in file.shapes.items() if is_under(name, part)}
        if part and (wanted or like is None) and not held:
            raise ValueError(f"{path} has no weights under {part!r}; it holds {describe(list(file.shapes))}")
        if like is None:
            start = len(f"{part}/") if part else 0
            return {name[start:]: file.on_host(name) for name in held}
        if (
            "funnet.checkpoint" in file.header
            and not part
            and "weights" not in {n.split("/")[0] for n in wanted}
        ):
            raise ValueError(f"{path} is a checkpoint; load its weights with part='weights'")
        if strict and (faults := differences(held, wanted)):
            raise ValueError(f"{path} holds the weights of another network: {faults}")
        leaves = [
            file.array(name, own) if held.get(name) == shape else own
            for (name, shape), own in zip(wanted.items(), jax.tree.leaves(like), strict=True)
        ]
    weights = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return weights if strict else (weights, _unmatched(held, wanted))


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the dict of metadata that was given to `save`. It is empty if there was none."""
    with opened(path) as file:
        require_format(path, file.header.get(_FORMAT, _VERSION), _VERSION)
        return json.loads(file.header.get(_METADATA, "{}"))


def require_destination(path: str | os.PathLike[str], is_for_weights: bool = True) -> None:
    """Refuse a path that `save` could not write, so that a caller can ask before doing the work."""
    target = Path(path).resolve()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"cannot save to {path}: it is a folder; name a file")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    if is_for_weights and target.exists() and target.stat().st_size and not _holds_weights(target):
        raise FileExistsError(
            f"cannot save to {path}: that file is not one of weights, and would be lost; "
            "choose another name, or delete it first"
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot save to {path}: the folder {target.parent} is not writable")


def _holds_weights(path: Path) -> bool:
    """Whether a file is safetensors, and no checkpoint. A damaged one is known only by its name."""
    with suppress(Damaged), opened(path) as tensors:
        return "funnet.checkpoint" not in tensors.header
    return path.suffix == ".safetensors"


def _unmatched(held: Mapping[str, _Shape], wanted: Mapping[str, _Shape]) -> Unmatched:
    return Unmatched(
        missing=tuple(name for name in wanted if name not in held),
        unused=tuple(name for name in held if name not in wanted),
        wrong_shape={
            name: (held[name], shape) for name, shape in wanted.items() if held.get(name, shape) != shape
        },
    )


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"metadata must hold JSON values, not a {type(value).__name__}")
