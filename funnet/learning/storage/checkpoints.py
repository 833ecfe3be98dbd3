"""A folder of checkpoints, each one safetensors file with all that a run needs to carry on."""

import hashlib
import json
import os
import re
import tempfile
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from funnet.core.paths import by_path, differences, shapes_by_path
from funnet.learning.processes import Processes
from funnet.learning.run import Run, arrays_of, progress_of, rejoined
from funnet.learning.storage.tensors import Damaged, Tensors, encoded, opened, require_format, write

_FORMAT, _VERSION = "funnet.checkpoint", "1"
_RUN, _DIGEST = "funnet.run", "funnet.sha256"
_NAME = re.compile(r"step-(\d+)\.safetensors")


class Checkpoints:
    """The checkpoints of the run that `facts` describe. The folder keeps the newest two.

    A checkpoint with other `facts` is refused, and one with other `notes` is used with a warning.
    Without a folder, nothing is found and nothing is kept.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        seconds: float,
        facts: Mapping[str, object],
        notes: Mapping[str, object],
        processes: Processes,
    ) -> None:
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise TypeError(f"checkpoints must be the path of a folder, not {folder!r}")
        self._folder = None if folder is None else Path(folder).expanduser()
        self._seconds, self._processes = seconds, processes
        self._facts, self._notes = dict(facts), dict(notes)
        self._tried = time.monotonic()
        self._kept = 0, 0, 0  # The newest sound one's step, epochs and `stopped_short_of`.
        if self._folder is not None and processes.is_leader:
            if self._folder.exists() and not self._folder.is_dir():
                raise NotADirectoryError(f"{folder} is a file; checkpoints need a folder")
            self._folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self._folder, os.W_OK):
                raise PermissionError(f"cannot keep checkpoints in {folder}: it is not writable")

    @property
    def due(self) -> bool:
        """Whether it is time for another."""
        return self._folder is not None and time.monotonic() - self._tried >= self._seconds

    def restored(self, start: Run) -> tuple[Run, int]:
        """The newest sound checkpoint, or else `start`; and the `epochs` of a run that was stopped early."""
        if self._folder is None:
            return start, 0
        path = self._newest_sound() if self._processes.is_leader else None
        if not self._processes.are_several:
            return self._read(path, start) if path else (start, 0)
        if not (content := self._processes.broadcast_bytes(path.read_bytes() if path else b"")):
            return start, 0
        with tempfile.TemporaryDirectory() as copies:  # The processes may have no file system in common.
            (copy := Path(copies, "checkpoint")).write_bytes(content)
            return self._read(copy, start)

    def keep(self, run: Run, stopped_short_of: int = 0) -> None:
        """Write `run`. If that fails, warn: stopping would lose the work that could not be written."""
        stage = run.steps, len(run.history), stopped_short_of
        if self._folder is None or not self._processes.is_leader or stage == self._kept:
            return
        tensors, header = encoded(by_path(arrays_of(run)))
        record = {"facts": self._facts, "notes": self._notes, **progress_of(run)}
        header[_FORMAT] = _VERSION
        header[_RUN] = json.dumps({**record, "stopped_short_of": stopped_short_of})
        header[_DIGEST] = _digest(header, tensors)
        try:
            write(
                self._folder / f"step-{run.steps:09}.safetensors", tensors, header, draft=".checkpoint.part"
            )
            for steps, path in self._files():
                if steps < self._kept[0] < run.steps:
                    path.unlink()
            self._kept = stage
        except OSError as error:
            warnings.warn(
                f"could not write a checkpoint in {self._folder} ({error.strerror}); "
                "training goes on, and the earlier ones are intact",
                stacklevel=2,
            )
        self._tried = time.monotonic()

    def _files(self) -> list[tuple[int, Path]]:
        """Each checkpoint's step and path, newest first."""
        assert self._folder is not None
        names = ((_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted(((int(name[1]), path) for name, path in names if name), reverse=True)

    def _newest_sound(self) -> Path | None:
        faults: list[str] = []
        for _, path in self._files():
            try:
                with opened(path) as file:
                    if file.header.get(_DIGEST) != _digest(
                        file.header, {n: file.stored(n) for n in file.shapes}
                    ):
                        raise Damaged(f"{path} is damaged: its checksum is wrong")
            except Damaged as error:
                faults.append(str(error))
                continue
            if faults:
                warnings.warn(f"{'; '.join(faults)}; carrying on from {path.name}", stacklevel=2)
            return path
        if faults:
            raise Damaged(f"no checkpoint is sound: {'; '.join(faults)}. Use an empty folder to start again")
        return None

    def _read(self, path: Path, like: Run) -> tuple[Run, int]:
        with opened(path) as file:
            require_format(path, file.header[_FORMAT], _VERSION)
            record = json.loads(file.header[_RUN])
            arrays = self._arrays_like(arrays_of(like), file, record["facts"])
        if changed := [note for note, value in self._notes.items() if record["notes"].get(note) != value]:
            warnings.warn(
                f"carrying on from the checkpoint in {self._folder}, although the "
                f"{' and the '.join(changed)} changed since it was written; an empty folder starts again",
                stacklevel=2,
            )
        run = rejoined(arrays, record)
        self._kept = run.steps, len(run.history), record["stopped_short_of"]
        return run, record["stopped_short_of"]

    def _arrays_like(self, like: Any, file: Tensors, facts: Mapping[str, object]) -> Any:
        """The arrays in `file`, unless it is from another run."""
        faults = [
            "its data had other labels, or another order"
            if fact == "labels"
            else f"its {fact} is {facts.get(fact)}, not {value}"
            for fact, value in self._facts.items()
            if facts.get(fact) != value
        ]
        for part in "weights/", "optimizer_state/":  # Other weights would bring a list of other states too.
            own = (
                {n: shape for n, shape in s.items() if f"{n}/".startswith(part)}
                for s in (file.shapes, shapes_by_path(like))
            )
            if unlike := differences(*own):
                faults.append(unlike)
                break
        arrays = {} if faults else {name: file.array(name) for name in by_path(like)}
        dtypes = ((name, arrays[name].dtype, leaf.dtype) for name, leaf in by_path(like).items() if arrays)
        faults += [f"{name} is {held}, not {needed}" for name, held, needed in dtypes if held != needed]
        if faults:
            raise ValueError(
                f"the checkpoint in {self._folder} is from a different run: {'; '.join(faults)}. "
                "Use another folder for this one"
            )
        return jax.tree.unflatten(jax.tree.structure(like), arrays.values())


def _digest(header: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    """A checksum of everything else in the file. It is the same in every format, so it is checked first."""
    digest = hashlib.sha256(
        json.dumps(sorted(item for item in header.items() if item[0] != _DIGEST)).encode()
    )
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
