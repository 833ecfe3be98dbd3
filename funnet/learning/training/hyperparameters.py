"""The numbers that `optax.inject_hyperparams` keeps in an optimiser's state, and so in a resumed run."""

from collections.abc import Callable
from typing import Any

from funnet.core import Tree, Weights
from funnet.core.compiling import compiled
from funnet.core.paths import by_path, replaced
from funnet.learning.run import Run, with_hyperparameters
from funnet.learning.transfers import whole_on_host


def with_new_hyperparameters(
    run: Run, optimizer: Any, weights: Weights, placed: Callable[[Tree], Tree]
) -> Run:
    """`run`, with each number that this optimiser sets otherwise than the one that `run` was trained with.

    The others stay as the state has them, since a schedule or the user may have changed them there.
    """
    if not (held := _among(run.optimizer_state)):
        return run
    first = {path: whole_on_host(value) for path, value in _first(optimizer, weights).items()}
    old, new = run._hyperparameters, {path: value.tolist() for path, value in first.items()}
    changed = {
        path: placed(first[path].astype(held[path].dtype)) for path in held if old.get(path) != new[path]
    }
    return with_hyperparameters(run, replaced(run.optimizer_state, changed), new)


@compiled(fixed=1)
def _first(optimizer: Any, weights: Weights) -> dict[str, Any]:
    """Compiled, this makes none of the rest of the state."""
    return _among(optimizer.init(weights))


def _among(state: Tree) -> dict[str, Any]:
    return {path: leaf for path, leaf in by_path(state).items() if "hyperparams" in path.split("/")[:-1]}
