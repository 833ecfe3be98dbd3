"""Faults that show without an oracle: in structure, shapes, dtypes, caches and a combinator's `rebuild`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Mode, Part, Tree, Weights, describe
from funnet.core.layer import plain_of
from funnet.core.part import round_trip
from funnet.core.state import next_state
from funnet.gradcheck.report import Finding, raised
from funnet.gradcheck.subject import Passes
from funnet.inspect.recording import Call, fingerprints, random_gradient
from funnet.utils.errors import quote
from funnet.utils.gradients import abstract, is_float
from funnet.utils.jaxprs import operations_in
from funnet.utils.jit import jit_quickly
from funnet.utils.trees import by_path, join

_JIT = (
    "the cache cannot cross jit: keep only arrays in it, wrap each Python value such as a shape in fn.Static "
    "and read it back with .value, and pass nothing from forward to backward in any other way"
)


def form_faults(passes: Passes, call: Call, repaired: bool) -> list[Finding]:
    """The faults in the form of the results, and for a JAX layer, in that of its cache.

    `repaired` says that stand-ins have replaced some of the layer's parts.
    """
    layer, args = passes.layer, (call.weights, call.x, call.mode)

    def comparable(tree: Tree) -> Tree:
        """NumPy widens dtypes freely, so a NumPy layer's are not compared."""
        return jax.tree.map(_in_float64, tree) if passes.in_numpy else tree

    try:
        y = passes.shapes(layer, *args)  # A part that sums over a named axis needs the vmap around it.
        if repaired:  # A stand-in needs a part that autodiff can differentiate.
            passes.by_autodiff.eval_shape(*args, y)
    except Exception as error:
        why = "with stand-ins for its parts" if repaired else "on its own"
        return [Finding("y", "unchecked", f"it cannot run {why} ({quote(error)})")]
    plain_y = passes.shapes(layer.plain, *args) if layer.plain else y
    faults = list(_mismatches("y", comparable(y), comparable(plain_y)))
    dy = random_gradient(y, np.random.default_rng(0))
    try:
        found = passes.shapes(passes.round_trip, *args, dy)
    except Exception as error:  # Whatever a user's backward raises is a finding.
        return [*faults, raised(error)]
    needed = {"dx": _gradient_like(call.x), "grads": _gradient_like(call.weights)}
    wrong = _gradient_faults(comparable(found), comparable(needed))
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


def _gradient_faults(found: dict[str, Tree], needed: dict[str, Tree]) -> list[Finding]:
    """Where `dx` and `grads` are not formed as they must be."""
    wrong = [fault for name, like in needed.items() for fault in _mismatches(name, found[name], like)]
    if not wrong:
        return []
    if not any(_mismatches("", (found["grads"], found["dx"]), (needed["dx"], needed["grads"]))):
        return [Finding("backward", "structure", "it returns (grads, dx), and must return (dx, grads)")]
    if needed["grads"] == () and not any(_mismatches("", (found["dx"], found["grads"]), needed["dx"])):
        cause = "it returns only dx; a layer with two inputs and no weights returns (first, second), ()"
        return [Finding("backward", "structure", cause)]
    return wrong


def rebuild_faults(layer: Layer, call: Call) -> list[Finding]:
    """A combinator's `rebuild`, by which its oracle is made, must give the same combinator again."""

    def bits(layer: Layer) -> Any:
        try:
            return fingerprints(jit_quickly(layer)(call.weights, call.x, call.mode))
        except Exception:  # Failing is an outcome too, which the two must share.
            return None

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
    try:
        here, at_inference = (jax.jit(both).trace(*args, mode) for mode in (call.mode, INFERENCE))
        return not _calls_python(here.jaxpr) and here.lower().as_text() == at_inference.lower().as_text()
    except Exception:  # If inference fails, that is its own call's finding.
        return False


def _calls_python(program: Any) -> bool:
    """Whether a traced program has a callback, whose work does not show when it is lowered."""
    return any("callback" in step.params for step in operations_in(program))


def _in_float64(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, np.float64) if hasattr(leaf, "shape") else leaf


def _gradient_like(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, abstract(tree))


def _mismatches(name: str, found: Tree, needed: Tree) -> Iterator[Finding]:
    """Where the result `name` differs from `needed` in structure, shape or dtype."""
    if len({jax.tree.structure(found), jax.tree.structure(needed)}) > 1:
        missing = [path for path in by_path(needed) if path not in by_path(found)]
        hint = "; an integer or boolean has None" if name == "dx" and not missing else ""
        where = join(name, missing[0]) if len(missing) == 1 else name
        cause = f"wrong structure: {name} is {describe(found)}, and must be {describe(needed)}{hint}"
        yield Finding(where, "structure", cause)
        return
    for (path, leaf), like in zip(by_path(found).items(), jax.tree.leaves(needed), strict=True):
        where = join(name, path)
        if not hasattr(leaf, "shape"):
            yield Finding(where, "structure", f"it is {leaf!r}, and must be an array like {describe(like)}")
        elif leaf.shape != like.shape:
            kind, cause = _wrong_shape(leaf.shape, like.shape)
            yield Finding(where, kind, f"{cause}: it has shape {leaf.shape}, and must have {like.shape}")
        elif leaf.dtype != like.dtype:
            hint = "" if name == "y" or is_float(leaf) else "; was it multiplied by dy?"
            yield Finding(where, "dtype", f"wrong dtype: it is {leaf.dtype}, and must be {like.dtype}{hint}")


def _wrong_shape(found: tuple[int, ...], needed: tuple[int, ...]) -> tuple[str, str]:
    if sorted(found) == sorted(needed):
        return "transposed", "transposed"
    extra = len(found) - len(needed)
    fits = extra >= 0 and all(n in (1, m) for n, m in zip(needed, found[extra:], strict=True))
    if fits and [n for n in found if n != 1] != [n for n in needed if n != 1]:
        is_square = extra > 0 and len(found) > 1 and found[-1] == found[-2]
        return (
            "sum",
            "a sum is missing, or a column was broadcast against a row" if is_square else "a sum is missing",
        )
    return "shape", "wrong shape"
