"""Faults that show without an oracle: in structure, shapes, dtypes, caches and a combinator's `rebuild`."""

from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Mode, Part, Tree, Weights
from funnet.core.layer import plain_of
from funnet.core.part import round_trip
from funnet.core.state import next_state
from funnet.gradcheck.layers.passes import Passes
from funnet.gradcheck.report import Finding, raised
from funnet.gradcheck.subjects.trees import mismatches
from funnet.inspect.recording import Call, fingerprints, random_gradient
from funnet.transforms.automatic import reference
from funnet.utils.errors import quote
from funnet.utils.gradients import abstract, is_float
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import jit_quickly

_JIT = (
    "the cache cannot cross jit: keep only arrays in it, wrap each Python value such as a shape in fn.Static "
    "and read it back with .value, and pass nothing from forward to backward in any other way"
)


def form_faults(passes: Passes, call: Call, repaired: bool) -> list[Finding]:
    """The faults in the form of the results, and of a JAX layer's cache. `repaired` parts are stand-ins."""
    layer, args = passes.layer, (call.weights, call.x, call.mode)
    differences = partial(mismatches, dtypes=not passes.in_numpy)  # NumPy widens dtypes freely.
    try:
        y = passes.shapes(layer, *args)  # A part that sums over a named axis needs the vmap around it.
        if repaired:  # A stand-in needs a part that autodiff can differentiate.
            passes.shapes(partial(round_trip, reference(layer)), *args, y)
    except Exception as error:
        why = "with stand-ins for its parts" if repaired else "on its own"
        return [Finding("y", "unchecked", f"it cannot run {why} ({quote(error)})")]
    faults = list(differences("y", y, passes.shapes(layer.plain, *args))) if layer.plain else []
    dy = random_gradient(abstract(y), np.random.default_rng(0))
    try:
        found = passes.shapes(passes.round_trip, *args, dy)
    except Exception as error:  # Whatever a user's backward raises is a finding.
        return [*faults, raised(error, under_jit=True)]
    wrong = _gradient_faults(found, _gradient_like(call.x), _gradient_like(call.weights), differences)
    if passes.in_numpy:
        return faults + wrong
    if not wrong:
        try:
            cache = jax.eval_shape(Part(layer).forward, *args)[1]
            for closed_over in jax.make_jaxpr(Part(layer).unchecked_backward)(call.weights, cache, dy).consts:
                jnp.copy(closed_over)  # This raises for a value that leaked from forward.
        except Exception as error:
            wrong.append(Finding("cache", "cache", f"{_JIT} ({quote(error)})"))
    if not repaired and call.mode.training:
        try:
            jax.eval_shape(lambda w, x, mode: next_state(w, layer.forward(w, x, mode)[1]), *args)
        except LayerError as error:
            wrong.append(Finding("cache", "state", error.reason))
    return faults + wrong


def _gradient_faults(found: Tree, dx: Tree, grads: Tree, differences: Any) -> list[Finding]:
    """Where the gradients that were `found` are not formed like `dx` and `grads`."""
    if not (wrong := [*differences("dx", found["dx"], dx), *differences("grads", found["grads"], grads)]):
        return []
    if not any(differences("", (found["grads"], found["dx"]), (dx, grads))):
        return [Finding("backward", "structure", "it returns (grads, dx), and must return (dx, grads)")]
    if grads == () and not any(differences("", (found["dx"], found["grads"]), dx)):
        cause = "it returns only dx; a layer with two inputs and no weights returns (first, second), ()"
        return [Finding("backward", "structure", cause)]
    return wrong


def rebuild_faults(layer: Layer, call: Call) -> list[Finding]:
    """A combinator's `rebuild`, by which its oracle is made, must give the same combinator again."""

    def bits(layer: Layer) -> Any:
        with suppress(Exception):  # Failing is an outcome too, which the two must share.
            return fingerprints(jit_quickly(layer)(call.weights, call.x, call.mode))

    if layer.parts and layer.rebuild and bits(layer) != bits(layer.rebuild(dict(layer.parts))):
        cause = "from its own parts it makes a layer with other outputs: it must pass on every setting"
        return [Finding("rebuild", "rebuild", cause)]
    return []


def ignores_mode(passes: Passes, call: Call) -> bool:
    """Whether this call is not at inference, but the layer and its definition lower as if it were."""
    if passes.in_numpy or (call.mode.key is None and not call.mode.training):
        return False
    layer = passes.layer

    def both(weights: Weights, x: Tree, dy: Tree, mode: Mode) -> Tree:
        return round_trip(layer, weights, x, mode, dy), plain_of(layer)(weights, x, mode)

    args = call.weights, call.x, _gradient_like(jax.eval_shape(layer, call.weights, call.x, call.mode))
    with suppress(Exception):  # If inference fails, that is its own call's finding.
        here, at_inference = (jax.jit(both).trace(*args, mode) for mode in (call.mode, INFERENCE))
        calls_python = any("callback" in step.params for step in operations_in(here.jaxpr))
        return not calls_python and here.lower().as_text() == at_inference.lower().as_text()
    return False


def _gradient_like(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, abstract(tree))
