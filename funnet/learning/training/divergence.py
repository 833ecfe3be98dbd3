"""Finding what turned a training step into NaN."""

import jax
import numpy as np

from funnet.analysis.probe import probe
from funnet.core import Mode, Tree, Weights
from funnet.core.gradients import is_float
from funnet.core.objective import objective
from funnet.core.paths import by_path
from funnet.display.table import label
from funnet.guards.guarded import cast_floats
from funnet.learning.data import Batch, count, slices
from funnet.learning.run import Diverged, Run
from funnet.learning.training.passes import Recipe, mode_of


def diverged(recipe: Recipe, run: Run, batch: Batch | None, key: jax.Array, nonfinite: Weights) -> Diverged:
    """The error for the step after `run`. `nonfinite` says which weights it left NaN or infinite.

    The step is run again outside `jit`, to find the layer at fault. A process that has only a part of the
    batch or of the weights cannot do that, and gives no `batch`.
    """
    weight = next((path for path, bad in by_path(nonfinite).items() if bad), None)
    if batch is None:
        path, cause = None, f"{weight or 'the loss'} is not finite; one process alone could name the layer"
    else:
        in_update = None, f"every layer's values are finite, but the update to {weight or 'a weight'} is not"
        path, cause = _first_cause(recipe, run.weights, batch, mode_of(key, run.steps)) or in_update
    epoch = run.position.place.epochs + 1
    error = Diverged(f"training diverged at step {run.steps + 1}, in epoch {epoch}: {cause}")
    error.run, error.step, error.path = run, run.steps + 1, path
    error.add_note("This error's .run has the weights from before that step.")
    return error


def _first_cause(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> tuple[str | None, str] | None:
    """The cause in the first microbatch that has one."""
    size = recipe.microbatch_size or count(batch)
    assert mode.key is not None
    causes = (
        _cause(recipe, weights, piece, mode if size >= count(batch) else mode_of(mode.key, number))
        for number, piece in enumerate(slices(batch, size))
    )
    return next(filter(None, causes), None)


def _cause(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> tuple[str | None, str] | None:
    """The path of the layer at fault, if it is one, and the cause in words."""
    (weights, x), target = cast_floats((weights, batch[0]), recipe.compute_dtype), batch[1]
    output, cache = recipe.net.forward(weights, x, mode)
    loss, penalties, dy, _ = objective(recipe.net, recipe.loss, output, cache, target, mode)
    seen = probe(recipe.net, weights, x, mode=mode, loss=recipe.loss, target=target)
    made = [(what, at) for what, at in (("an infinity", seen.first_infinity), ("NaN", seen.first_nan)) if at]
    forward = [(what, at) for what, at in made if at.direction == "forward" and not _finite(output)]
    if not forward and not _finite((loss, dy)):
        for what, values in ("input", x), ("target", target):
            if not _finite(values):
                return None, f"the batch's {what} holds NaN or an infinity"
        if name := next((name for name, value in penalties.items() if not _finite(value)), None):
            return None, f"the output is finite, but the penalty named {name!r} is not"
        return None, f"the output is finite, but the loss ({recipe.loss.name}) or its gradient is not"
    if not made:
        return None
    what, at = (forward or [(what, at) for what, at in made if at.direction == "backward"] or made)[0]
    return at.path, f"{label(at.path, at.name)} is the first to make {what}, going {at.direction}"


def _finite(tree: Tree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in map(np.asarray, jax.tree.leaves(tree)) if is_float(leaf))
