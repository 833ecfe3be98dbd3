"""The record of a checkpoint in format 1, as today's format would hold it. The arrays are laid out alike."""

import math
from typing import Any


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
