"""A folder of checkpoints. Each is a safetensors file with a run's arrays, a record and a checksum."""

import errno
import json
import math
import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, Self

import jax
import numpy as np

from funnet.core import Tree
from funnet.io.files import Lock, replacing
from funnet.io.processes import Processes
from funnet.io.run import OPTIONAL_ARRAYS, Run, arrays_of, progress_of, rejoined
from funnet.io.tensors import Checksum, Damaged, Entry, Tensors, opened, require_format, write, writers_of
from funnet.utils.trees import by_path, differences, is_under, shapes_by_path


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 left out the fields that had their usual value, and knew little of the experiment."""
    facts, notes, position = record["facts"], record["notes"], record["position"]
    place = position.get("place", [len(record["history"]), position["steps"], position["examples"]])

    limits = record["stopped_short_of"]  # 0 if the run was not stopped, or its epochs, or those and steps.
    limits = limits if isinstance(limits, list) else [limits, None]

    def among_the_facts(*names: str) -> dict[str, Any]:
        return {"facts": {name: facts[name] for name in names if name in facts}}

    parts = {
        "net": {"facts": {"network": notes["network"]}},
        "augment": {"facts": {"augment": None}},
        "batch_size": among_the_facts("batch size"),
        "shuffle": among_the_facts("shuffle"),
        "key": among_the_facts("key"),
        "data": among_the_facts("number of examples", "number of batches"),
    }
    if "labels" in facts:  # Only a pair that was read whole has a checksum of it all.
        parts["data"]["digest"] = notes["data"]
    return {
        "history": record["history"],
        "position": position | {"place": [*place, None]},
        "best": record.get("best"),
        "hyperparameters": {},
        "stopped_short_of": [math.inf if each is None else each for each in limits] if any(limits) else None,
        "experiment": {"parts": parts, "surroundings": {}, "batch": []},
    }


_FORMAT, _RUN, _DIGEST = "funnet.checkpoint", "funnet.run", "funnet.sha256"
_VERSION = "2"


class Experiment(Protocol):
    """What a run is a run of."""

    def record(self, run: Run) -> dict[str, Any]:
        """The experiment as JSON values, for a checkpoint of `run`."""

    def carry_on_from(self, run: Run, held: Mapping[str, Any], folder: Path) -> None:
        """Refuse a checkpoint's `run`, which has no arrays yet, if the record `held` is another's."""


def write_checkpoint(
    destination: Callable[[], AbstractContextManager[BinaryIO]],
    arrays: Mapping[str, Any],
    record: Mapping[str, Any],
) -> None:
    """Write arrays by path, and a record of JSON values."""
    write(destination, arrays, {_FORMAT: _VERSION, _RUN: json.dumps(record)}, checksum_field=_DIGEST)


def read_checkpoint(
    path: Path, like: Mapping[str, Tree], experiment: Experiment, processes: Processes
) -> tuple[dict[str, Tree], dict[str, Any]]:
    """The arrays, sharded as those of `like` are, and the record. A file from another run is refused.

    An optional part that the file lacks is `None`.
    The leader alone opens the file. It reads each tensor once, and sends it to the other processes.
    """
    arrays, contents = {}, None
    with ExitStack() as stack:
        with processes.sharing_errors():
            if processes.is_leader:
                file = stack.enter_context(opened(path))
                contents, checksum = _contents(file, like, experiment), Checksum(file.header, _DIGEST)
        contents = processes.broadcast_object(contents)
        assert contents is not None
        record, entries = contents
        leaves = by_path(like := _held(like, entries))
        for name, entry in entries.items():
            with processes.sharing_errors():
                if processes.is_leader:
                    checksum.add(name, tensor := file.stored(name))
                else:
                    tensor = np.empty(entry.shape, entry.dtype)
            tensor = processes.broadcast(tensor)
            arrays[name] = entry.placed(tensor, leaves[name])
            del tensor  # Or there would be two while the next is read.
        with processes.sharing_errors():
            if processes.is_leader:
                _require_checksum(file, checksum)
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in leaves]), record


def _contents(
    file: Tensors, like: Mapping[str, Tree], experiment: Experiment
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The record, and the entries in the checksum's order, if the header is that of this run."""
    try:
        record, folder = _record(file), Path(file.path).parent
        if faults := _other_arrays(file, _held(like, file.shapes)):
            raise ValueError(
                f"the checkpoint in {folder} is from a different run: {'; '.join(faults)}. "
                "Use another folder for this one"
            )
        experiment.carry_on_from(rejoined({}, record), record["experiment"], folder)
        return record, {name: file.entry(name) for name in sorted(file.shapes)}
    except Exception:
        # Damage can look like any other fault. The checksum is the same in every format, so it can tell.
        checksum = Checksum(file.header, _DIGEST)
        for name in sorted(file.shapes):
            checksum.add(name, file.stored(name))
        _require_checksum(file, checksum)
        raise


def _record(file: Tensors) -> dict[str, Any]:
    if file.header[_FORMAT] == "1":
        return upgraded(json.loads(file.header[_RUN]))
    require_format(file.path, file.header[_FORMAT], _VERSION)
    return json.loads(file.header[_RUN])


def _held(like: Mapping[str, Tree], names: Iterable[str]) -> dict[str, Tree]:
    """`like`, with `None` for each optional part that has no array among `names`."""
    absent = set(OPTIONAL_ARRAYS) - {name.split("/")[0] for name in names}
    return {part: None if part in absent else tree for part, tree in like.items()}


def _other_arrays(file: Tensors, like: Mapping[str, Tree]) -> list[str]:
    """The faults of the first part that has any, since other weights would bring other states too."""
    both = file.shapes, shapes_by_path(like)
    for part in dict.fromkeys([*like, *(name.split("/")[0] for name in file.shapes)]):
        held, needed = ({name: shape for name, shape in s.items() if is_under(name, part)} for s in both)
        if unlike := differences(held, needed):
            return [unlike]
    dtypes = ((name, file.entry(name).array_dtype, leaf.dtype) for name, leaf in by_path(like).items())
    return [f"{name} is {held}, not {needed}" for name, held, needed in dtypes if held != needed]


def _require_checksum(file: Tensors, checksum: Checksum) -> None:
    if file.header.get(_DIGEST) != str(checksum):
        raise Damaged(f"{file.path} is damaged: its checksum is wrong")


_NAME, _DRAFT = re.compile(r"step-(\d{9,})\.safetensors"), ".checkpoint.part"
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class Checkpoints:
    """The checkpoints of one `experiment`. The folder keeps the newest two.

    Use it in a `with` block, which makes the folder and keeps other runs out of it. Without a folder, nothing
    is found and nothing is kept. Only the leader of the `processes` touches the folder.

    Attributes:
        stopped_short_of: The epochs and steps that the newest checkpoint's run was to have, if its callback
            stopped it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        seconds: float,
        experiment: Experiment | None,
        processes: Processes,
    ) -> None:
        if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise TypeError(f"checkpoints must be the path of a folder, not {folder!r}")
        self._folder = None if folder is None else _Folder(Path(folder).expanduser().resolve())
        self._seconds, self._experiment, self._processes = seconds, experiment, processes
        self._tried = time.monotonic()
        self._kept = 0, 0  # The newest sound one's steps, and the length of its history.
        self.stopped_short_of: list[float] | None = None

    def __enter__(self) -> Self:
        if self._folder is not None:
            with self._processes.sharing_errors():
                if self._processes.is_leader:
                    self._folder.open()
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            self._folder.lock.release()

    @property
    def has_folder(self) -> bool:
        """Whether anything is kept."""
        return self._folder is not None

    def is_due(self, after_an_epoch: Run | None = None) -> bool:
        """Whether it is time for another, by this process's clock. It also is after most epochs.

        A checkpoint holds the whole history, so one for each of many short epochs would take quadratic time.
        After an epoch, either a second must have passed, or the history must have grown by a hundredth.
        """
        waited = time.monotonic() - self._tried
        if after_an_epoch is None:
            return waited >= self._seconds
        return waited >= min(self._seconds, 1) or len(after_an_epoch.history) >= 1.01 * self._kept[1]

    def restored(self, start: Run) -> Run:
        """The newest sound checkpoint, or else `start`. One of another experiment is refused.

        Only the shapes, dtypes and shardings of the arrays of `start` are used. Every process must call this.
        """
        if self._folder is None or self._experiment is None:
            return start
        processes, faults = self._processes, []
        with processes.sharing_errors():
            names = [path.name for _, path in self._folder.files()] if processes.is_leader else []
        for name in processes.broadcast_object(names):
            path = self._folder.path / name
            try:
                arrays, record = read_checkpoint(path, arrays_of(start), self._experiment, processes)
            except Damaged as error:
                faults.append(str(error))
                continue
            if faults:
                warnings.warn(f"{'; '.join(faults)}; carrying on from {name}", stacklevel=2)
            run = rejoined(arrays, record)
            self._kept, self.stopped_short_of = (run.steps, len(run.history)), record["stopped_short_of"]
            return run
        if faults:
            raise Damaged(f"no checkpoint is sound: {'; '.join(faults)}. Use an empty folder to start again")
        return start

    def keep(self, run: Run, stopped_short_of: list[float] | None = None) -> None:
        """Write `run`. If that fails, warn: stopping would lose the work that could not be written.

        If an array is scattered over the processes, all must call this. Otherwise the leader needs no other.
        """
        if (folder := self._folder) is None or self._experiment is None:
            return
        arrays, stage, last = by_path(arrays_of(run)), (run.steps, len(run.history)), self._kept[0]
        is_new = (stage, stopped_short_of) != (self._kept, self.stopped_short_of)
        is_needed = self._processes.is_leader and (is_new or (last > 0 and not folder.has(last)))
        if writers_of(arrays).broadcast(is_needed):
            record = progress_of(run) | {"experiment": self._experiment.record(run)}
            record["stopped_short_of"] = stopped_short_of
            try:
                write_checkpoint(lambda: folder.adding(run.steps, last), arrays, record)
                self._kept, self.stopped_short_of = stage, stopped_short_of
            except OSError as error:
                if self._processes.is_leader:
                    earlier = (
                        "the earlier ones are intact"
                        if folder.has(last)
                        else "has no checkpoint to fall back on"
                    )
                    warnings.warn(
                        f"could not write a checkpoint in {folder.path} ({error.strerror or error}); "
                        f"training goes on, and {earlier}",
                        stacklevel=2,
                    )
        self._tried = time.monotonic()


class _Folder:
    """The files in the folder at `path`, and its `lock`."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock(path)

    def open(self) -> None:
        """Make the folder and lock it, or say why it cannot serve."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; checkpoints need a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"cannot keep checkpoints in {self.path}: it is not writable")
        try:
            self.lock.take()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            return  # A full disk does not stop a run. Each checkpoint tries for the lock again.
        with suppress(OSError):
            (self.path / _DRAFT).unlink()  # A killed run may have left one.

    def files(self) -> list[tuple[int, Path]]:
        """Each checkpoint's step and path, newest first."""
        names = ((_NAME.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted(((int(name[1]), path) for name, path in names if name), reverse=True)

    def has(self, steps: int) -> bool:
        """Whether the checkpoint of that step is there."""
        return os.path.isfile(self._file(steps))

    @contextmanager
    def adding(self, steps: int, last: int) -> Iterator[BinaryIO]:
        """The file for a new checkpoint. Once it is written, those before the `last` sound one go."""
        self.path.mkdir(parents=True, exist_ok=True)  # It may have been deleted, and the lock's file with it.
        self.lock.take()
        with replacing(self._file(steps), _DRAFT, model=self._file(last) if self.has(last) else None) as file:
            yield file
        for older, path in self.files():
            if older < last < steps:
                path.unlink(missing_ok=True)

    def _file(self, steps: int) -> Path:
        return self.path / f"step-{steps:09}.safetensors"
