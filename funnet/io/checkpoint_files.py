"""One checkpoint: a safetensors file with a run's arrays, a record of the rest, and a checksum."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import jax
import numpy as np

from funnet.core import Tree
from funnet.io.processes import Processes
from funnet.io.run import OPTIONAL_ARRAYS, Run, rejoined
from funnet.io.tensors import Checksum, Damaged, Entry, Tensors, opened, require_format, write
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
