"""An experiment: the arguments of `train` that decide its result. A checkpoint belongs to just one."""

import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import optax

from funnet.core import Weights
from funnet.io.processes import Processes
from funnet.io.run import Run, losses_by_span
from funnet.ops.native import choice
from funnet.trainer import fingerprints
from funnet.trainer.data import batches, is_pair, take
from funnet.trainer.devices import Devices
from funnet.trainer.feed import Feed
from funnet.trainer.fingerprints import Record, are_alike, of_examples
from funnet.trainer.passes import Recipe, augmented_like
from funnet.trainer.plan import Watch
from funnet.utils.gradients import abstract

_ARGUMENTS = (
    *("net", "weights", "data", "loss", "optimizer", "batch_size", "key", "shuffle", "validation", "resume"),
    *("microbatch_size", "compute_dtype", "clip_examples", "keep_best", "average", "augment"),
)
_DRIFT = 0.05  # The share by which a run's losses may differ when it is repeated on other devices.
_MOST_EXAMPLES, _MOST_BATCHES = 64, 1000  # How many of a loader's examples are looked for, and how far.
_MOST_NAMED = 3  # An error names no more of one argument's differences than this.


def allowed_changes(names: Any) -> set[str]:
    """`train`'s `allow_changes`, checked."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if unknown := [name for name in given if name not in _ARGUMENTS]:
        raise ValueError(f"allow_changes takes names from {', '.join(_ARGUMENTS)}, and not {unknown[0]!r}")
    return set(given)


class Experiment:
    """One call of `train`, as its checkpoints record it. Every process must make one."""

    def __init__(
        self,
        recipe: Recipe,
        weights: Weights,
        given: Run,
        like: Run,
        feed: Feed,
        key: list[int],
        watch: Watch,
        devices: Devices,
        allowed: set[str],
    ) -> None:
        self._recipe, self._given, self._like, self._feed = recipe, given, like, feed
        self._watch, self._allowed = watch, allowed
        self._surroundings, self._batch = _surroundings(devices), abstract(feed.first_batch)
        plain = {
            "batch_size": feed.batch_size,
            "shuffle": feed.is_shuffled,
            "key": key,
            "microbatch_size": recipe.microbatch_size,
            "compute_dtype": recipe.compute_dtype and recipe.compute_dtype.name,
            "clip_examples": recipe.clip_examples,
            "average": "a function" if callable(watch.average) else watch.average,
        }
        readers, alone = Processes(are_several=devices.readers > 1), Processes(are_several=False)
        self._parts: dict[str, Record] = {
            **fingerprints.of_functions(recipe, like, self._batch),
            **{name: {"facts": {name.replace("_", " "): value}} for name, value in plain.items()},
            "weights": fingerprints.of_weights(recipe.net, weights, augmented_like(recipe, self._batch)[0]),
            "data": fingerprints.of_data(feed.known_batches(), "data", readers) | {"facts": feed.sizes()},
        }
        self._parts["data"]["examples"] = of_examples(take(feed.first_batch, slice(_MOST_EXAMPLES)))
        self._parts["resume"] = fingerprints.of_resumed(given)
        if callable(watch.average):
            self._parts["average"] |= fingerprints.of_average(watch.average, recipe.net, like)
        if (validation := watch.validation) is not None and (is_pair(validation) or type(validation) is list):
            self._parts["validation"] = fingerprints.of_data(batches(validation), "validation data", alone)

    @property
    def programs(self) -> tuple[str, ...]:
        """The digests of what its functions compute now. A global that they read may have changed."""
        return tuple(part["digest"] for part in self._parts.values() if "numbers" in part)

    def record(self, run: Run) -> dict[str, Any]:
        """The experiment as JSON values, for a checkpoint of `run`."""
        shapes = [[list(leaf.shape), leaf.dtype.name] for leaf in jax.tree.leaves(self._batch)]
        known = self._parts | {"keep_best": self._choice_of_the_best(run)}
        return {"parts": known, "surroundings": self._surroundings, "batch": shapes}

    def carry_on_from(self, run: Run, held: Mapping[str, Any], folder: Path) -> None:
        """Accept the `run` in a checkpoint, whose experiment is `held`, or refuse it with what differs."""
        # The run's origin is handed on if only the weights' shapes were given, or a later stage of the run.
        self._parts["weights"] = self._parts["weights"] or held["parts"].get("weights", {})
        origin = held["parts"].get("resume", {})
        if self._given.steps and self._parts["resume"]["facts"] != origin.get("facts"):
            self._parts["resume"] = origin
        found = {
            name: faults
            for name, faults in self._differences(run, held).items()
            if faults and name not in self._allowed
        }
        if "data" in found and self._may_be_the_same_loader(held["parts"]["data"].get("examples", [])):
            found["data"] = _other_facts(held["parts"]["data"], self._parts["data"])
        if names := [name for name in found if found[name]]:
            faults = "; ".join(fault for name in names for fault in found[name][:_MOST_NAMED])
            raise ValueError(
                f"the checkpoint in {folder} is from a different run: {faults}. Use another folder for this "
                f"one or, to carry on from that checkpoint on purpose, pass fn.train allow_changes={names}"
            )

    def _differences(self, run: Run, held: Mapping[str, Any]) -> dict[str, list[str]]:
        """How each argument differs. What only one of the two records has is not compared."""
        own = self.record(run)
        old, new = dict(held["parts"]), own["parts"]
        is_same = {name: held["surroundings"].get(name) == each for name, each in self._surroundings.items()}
        if held["batch"] != own["batch"] and len(held["batch"]) == len(own["batch"]):
            leaves = [jax.ShapeDtypeStruct(*leaf) for leaf in held["batch"]]  # A trace depends on them.
            batch = jax.tree.unflatten(jax.tree.structure(self._batch), leaves)
            new |= fingerprints.of_functions(self._recipe, self._like, batch)

        found, saved, given = dict[str, list[str]](), losses_by_span(run), losses_by_span(self._given)
        if shared := sorted(saved.keys() & given.keys()):  # The run to resume shows where it came from.
            old.pop("weights", None)
            first, second = ([losses[span] for span in shared] for losses in (saved, given))
            if not np.allclose(first, second, 0 if all(is_same.values()) else _DRIFT, 0, equal_nan=True):
                found["resume"] = ["its history is not that of the run given as resume"]
        if not is_same["funnet"] and old.get("weights", {}).get("init") != new["weights"].get("init"):
            old.pop("weights", None)  # A key gives other first weights than it did.

        for name in _ARGUMENTS:
            if name in old and name in new:
                differences = _other_program if "numbers" in new[name] else _other_arrays
                faults = _other_facts(old[name], new[name])
                found[name] = found.get(name) or faults or differences(name, old[name], new[name], is_same)
        return found

    def _may_be_the_same_loader(self, held: list[int]) -> bool:
        """Whether a loader's own shuffling or augmenting explains why it did not start with those examples.

        It does not if another pass starts as this one did, or brings back only this start's examples.
        """
        own, again = self._parts["data"]["examples"], self._feed.another_pass()
        if again is None or (first := of_examples(next(again)))[:_MOST_EXAMPLES] == own:
            return False
        seen = {*first, *itertools.chain(*map(of_examples, itertools.islice(again, _MOST_BATCHES)))}
        own_share, held_share = (len(seen & set(each)) / max(len(set(each)), 1) for each in (own, held))
        return own_share < 0.75 or held_share > own_share / 2

    def _choice_of_the_best(self, run: Run) -> Record:
        """A function that scores the entries is known by the score that it gives the best."""
        score, facts = self._watch.score, dict[str, Any](keep_best=self._watch.score is not None)
        if score is not None and run.best is not None:
            facts["best score"] = None
            with suppress(LookupError, TypeError):  # It may read a figure that the entry lacks.
                facts["best score"] = float(score(run.best))
        return {"facts": facts}


def _other_facts(old: Record, new: Record) -> list[str]:
    held = old.get("facts", {})
    return [
        f"its {name} is {held[name]}, not {value}"
        for name, value in new.get("facts", {}).items()
        if name in held and held[name] != value
    ]


def _other_arrays(name: str, old: Record, new: Record, is_same: Mapping[str, bool]) -> list[str]:
    """Where arrays may have been computed in another way, they may differ by rounding."""
    held, sketches = old.get("sketches", {}), new.get("sketches", {})
    shared = [array for array in sketches if array in held]
    if unlike := [f"its {array} differs" for array in shared if not are_alike(held[array], sketches[array])]:
        return unlike
    is_exact = all(is_same.values()) or not shared
    is_other = "digest" in old and "digest" in new and old["digest"] != new["digest"]
    return [f"its {name} had other values"] if is_exact and is_other else []


def _other_program(name: str, old: Record, new: Record, is_same: Mapping[str, bool]) -> list[str]:
    """Other software may trace the same function to another program, but it keeps the user's numbers."""
    if old.get("digest", new["digest"]) == new["digest"] or not (is_same["funnet"] or name == "optimizer"):
        return []
    before, now = (Counter(dict(part["numbers"])) for part in (old, new))
    lost, gained = (
        ", ".join(f"{number:g}" for number in list(only)[:_MOST_NAMED])
        for only in (before - now, now - before)
    )
    if lost and gained:
        return [f"its {name} computes with {lost}, not {gained}"]
    return [f"its {name} computes something else"] if is_same["funnet"] and is_same["platform"] else []


def _surroundings(devices: Devices) -> dict[str, Any]:
    """What may change a digest although the experiment is the same."""
    versions = [module.__version__ for module in (jax, jaxlib, optax, np)]
    return {
        "funnet": _checksum_of_the_source(),
        "platform": [*versions, jax.local_devices()[0].device_kind, choice().instruction_set],
        "devices": [jax.device_count(), devices.sharding and list(devices.sharding.mesh.devices.shape)],
    }


@functools.cache
def _checksum_of_the_source() -> int:
    """Unlike funnet's version, this also tells apart two installs from between the same releases."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))
