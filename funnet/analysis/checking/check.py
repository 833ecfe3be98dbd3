"""Check every layer of a network on its own, parts first, so that only the guilty are named."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from funnet.analysis.automatic import automatic
from funnet.analysis.checking.authorship import autodiff_findings
from funnet.analysis.checking.eager import (
    is_users,
    keeping_numpys_generator,
    record_eagerly,
    runnable,
    stand_in,
    with_untraced_inits,
)
from funnet.analysis.checking.form import form_faults, ignores_mode, rebuild_faults
from funnet.analysis.checking.memory import CHANGING_OUTPUT, changes_between_traces
from funnet.analysis.checking.numpy_layers import is_numpy, numpy_findings
from funnet.analysis.checking.precision import precision_findings
from funnet.analysis.checking.report import (
    NUMPY_HINT,
    Finding,
    Report,
    is_the_users,
    needs_values,
    quote,
    raised,
)
from funnet.analysis.checking.subject import Passes, Subject, is_output
from funnet.analysis.checking.values import value_findings
from funnet.analysis.places import Place, places, rewrite_places
from funnet.analysis.recording import Call, fingerprints, jit_quickly, record
from funnet.analysis.samples import arguments
from funnet.core.builtin import unedited
from funnet.core.calls import round_trip
from funnet.core.errors import LayerError
from funnet.core.layer import Layer, require_layer, rewrite
from funnet.core.mode import INFERENCE
from funnet.core.types import Tree, Weights

_SMALL = 2**18  # Elements in the largest input of any layer.
# Notes after which a layer needs no stand-in.
_AS_IT_IS = ("surrogate", "constant", "differences", "precision", "unchecked", "autodiff")
_NOTES = (*_AS_IT_IS, "kink", "oracle", "numpy", "writes", "outside")
_FAULTS_IN_GRADING = "autodiff", "unchecked"


def check(
    layer: Layer,
    x: Tree,
    *,
    weights: Weights = None,
    key: jax.Array | None = None,
    by_hand: bool = False,
    numpy: bool = False,
) -> Report:
    """Test the backward of every layer in `layer`, and report each one that is wrong, with the likely cause.

    A layer is compared with autodiff and with finite differences, on the input that it gets when `layer` runs
    on `x`. This is done in float64 and in the dtypes as given, in training and at inference. A combinator is
    reported only for a fault of its own, and not for those of its parts.

    Args:
        x: A few examples, or `ShapeDtypeStruct`s to fill with random values.
        weights: By default, those of `init`.
        key: The source of every random choice.
        by_hand: Whether to grade an exercise. A backward that calls autodiff is then a fault, and not just
            a note. So is a forward that raises an error, which otherwise passes through `check`, and so
            is a layer that could not be checked.
        numpy: Whether layers may be written in plain NumPy. Central differences alone then judge those.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> net = fn.dense(3) >> fn.activation(jnp.cos, jnp.sin)
        >>> [(fault.path, fault.cause) for fault in check(net, jnp.ones((4, 2))).faults]
        [('1', 'the sign is flipped')]
    """
    require_layer(layer, "what check is given")
    with keeping_numpys_generator() if numpy else nullcontext():
        run = partial(_recorded, x=x, weights=weights, key=key, numpy=numpy)
        try:
            calls, rng = run(layer)
        except Exception:
            if by_hand and (fault := _failed_forward(layer, run)):
                return Report(faults=(fault,), inexact=(), notes=(), layers=len(places(layer)))
            raise
        findings = _by_layer(layer, calls, rng, numpy, by_hand)
    every = [finding for found in findings for finding in found]
    notes = set(_NOTES) - set(_FAULTS_IN_GRADING) if by_hand else set(_NOTES)
    return Report(
        faults=tuple(finding for finding in every if finding.kind not in (*notes, "inexact")),
        inexact=tuple(finding for finding in every if finding.kind == "inexact"),
        notes=tuple(finding for finding in every if finding.kind in notes),
        layers=len(findings),
    )


def _recorded(
    layer: Layer, x: Tree, weights: Weights, key: jax.Array | None, numpy: bool
) -> tuple[list[Call], np.random.Generator]:
    """Every call of every layer in both modes, and the source of the random choices that remain."""
    try:
        net = layer
        if numpy:  # With weights given, init is traced for their structure.
            net = runnable(layer if weights is None else with_untraced_inits(layer))
        weights, x, mode, rng = arguments(net, x, weights, key, jit=not numpy)
        calls = (record_eagerly if numpy else record)(layer, weights, x, mode, INFERENCE)
    except LayerError as error:
        if numpy or not needs_values(error):
            raise
        raise LayerError(
            f"{error.reason}\nIn short, {NUMPY_HINT}.", error.path, error.name
        ) from error.__cause__
    return calls, rng


def _failed_forward(net: Layer, run: Callable[[Layer], object]) -> Finding | None:
    """Why `run(net)` fails, or `None` if no layer is to blame, as when an argument of `check` is wrong.

    In grading, that is a fault: one line helps a student more than a long traceback.
    """
    try:
        run(rewrite(net, _with_layer_errors))
    except LayerError as error:
        if error.path is None:
            return None
        original = error.__cause__ or error
        in_users_code = any(map(is_the_users, traceback.extract_tb(original.__traceback__)))
        fault = raised(original, "forward") if in_users_code else Finding("forward", "error", error.reason)
        return replace(fault, path=error.path, name=error.name or net.name)
    return None


def _with_layer_errors(path: str, layer: Layer) -> Layer:
    """`layer`, raising any error of its forward as a `LayerError`, since only those are given a path."""

    def forward(*args: Any) -> Any:
        try:
            return layer.forward(*args)
        except LayerError:
            raise
        except Exception as error:
            raise LayerError(str(error)) from error

    return layer if layer.parts else layer.replace(forward=forward)


def _by_layer(
    net: Layer, every_call: list[Call], rng: np.random.Generator, numpy: bool, by_hand: bool
) -> list[list[Finding]]:
    """The findings of each layer, parts first."""
    calls_at = defaultdict(list)
    for call in every_call:
        calls_at[call.place.number].append(call)
    sizes = (np.size(leaf) for call in every_call for leaf in jax.tree.leaves(call.x))
    jit = jit_quickly if max(sizes, default=0) <= _SMALL else jax.jit
    findings: list[list[Finding]] = []
    numpy_places: set[int] = set()

    def examine(place: Place, layer: Layer) -> Layer:
        calls = calls_at.pop(place.number, [])
        firsts = _firsts(calls)
        # By default a GPU rounds the factors of float32 products to TF32, which would look like a fault.
        with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
            # A combinator as the user made it still has its NumPy parts, which must not be traced.
            traceable = place.layer if numpy_places.isdisjoint(place.inside) else layer
            if not calls:
                found = [Finding("y", "unchecked", "it did not run on this input")]
            elif numpy and is_numpy(layer, firsts):
                numpy_places.add(place.number)
                peers = [call for call in every_call if call.place.layer.forward == place.layer.forward]
                found = _merged(numpy_findings(layer, calls, peers, rng))
            else:
                found = _merged(_judged(Passes(layer, jit), calls, rng, repaired=layer is not place.layer))
                if traceable is place.layer and any(is_output(finding.where) for finding in found):
                    found = _merged((call, rebuild_faults(traceable, call)) for call in firsts) or found
            in_numpy = place.number in numpy_places
            found += _merged((call, autodiff_findings(traceable, call, by_hand, in_numpy)) for call in firsts)
        findings.append([replace(finding, path=place.path, name=place.name) for finding in found])
        if in_numpy or any(finding.kind == CHANGING_OUTPUT.kind for finding in found):
            return stand_in(layer, calls)
        return layer if all(finding.kind in _AS_IT_IS for finding in found) else automatic(layer)

    rewrite_places(net, examine)
    return findings


def _judged(
    passes: Passes, calls: list[Call], rng: np.random.Generator, repaired: bool
) -> Iterator[tuple[Call, list[Finding]]]:
    forms: dict[Any, tuple[list[Finding], bool]] = {}
    judged: dict[Any, list[Finding]] = {}
    for call in calls:
        if redraw := call.signature not in forms:
            faults = _form(passes.layer, call, repaired)
            forms[call.signature] = faults, not faults and ignores_mode(passes.layer, call)
        faults, modeless = forms[call.signature]
        same = replace(call, mode=INFERENCE) if modeless else call  # Equal calls are judged once.
        identity = same.signature, fingerprints((same.weights, same.x, same.mode))
        if not faults and identity not in judged:
            judged[identity] = list(_values(passes, same, rng, repaired, redraw))
            is_y_wrong = any(is_output(each.where) and each.index is not None for each in judged[identity])
            if is_y_wrong and is_users(passes.layer) and changes_between_traces(passes.layer, call):
                judged[identity] = [CHANGING_OUTPUT]
        yield call, faults or judged[identity]


def _merged(judged: Iterable[tuple[Call, list[Finding]]]) -> list[Finding]:
    """The first finding about each result, with all the modes that show one."""
    merged: dict[tuple[str, bool, bool], Finding] = {}
    for call, findings in judged:
        for finding in findings:
            topic = finding.where, finding.kind in _NOTES, finding.kind == "unchecked"
            first = merged.get(topic, finding)
            merged[topic] = replace(first, modes=tuple(dict.fromkeys((*first.modes, call.mode_name))))
    return list(merged.values())


def _firsts(calls: list[Call]) -> list[Call]:
    """The first call in each mode."""
    firsts: dict[str, Call] = {}
    for call in calls:
        firsts.setdefault(call.mode_name, call)
    return list(firsts.values())


def _form(layer: Layer, call: Call, repaired: bool) -> list[Finding]:
    args = call.weights, call.x, call.mode
    try:
        y = jax.eval_shape(layer, *args)  # A part that sums over a named axis needs the vmap around it.
        if repaired:  # A stand-in needs a part that autodiff can differentiate.
            jax.eval_shape(partial(round_trip, automatic(layer)), *args, y)
    except Exception as error:
        why = "with stand-ins for its parts" if repaired else "on its own"
        return [Finding("y", "unchecked", f"it cannot run {why} ({quote(error)})")]
    return form_faults(layer, call, with_state=not repaired)


def _values(
    passes: Passes, call: Call, rng: np.random.Generator, repaired: bool, redraw: bool
) -> Iterator[Finding]:
    narrow = Subject(passes, call, wide=False)
    try:
        wide = Subject(passes, call, wide=True)
        obstacle = wide.obstacle(passes.by_hand)
    except Exception as error:
        obstacle = error
    if obstacle:
        yield Finding(
            "y", "precision", f"it is checked in the dtypes as given, since float64 fails ({quote(obstacle)})"
        )
        yield from value_findings(narrow, rng, repaired, redraw)
        return
    if wide.epsilon > 1e-3:
        yield Finding(
            "y", "precision", "its output is too coarse for errors under 3%, or 25% in a few entries"
        )
    findings = list(value_findings(wide, rng, repaired, redraw))
    yield from findings
    [own_rng] = rng.spawn(1)  # How far this step goes must not change the values that other layers get.
    dy = narrow.random_dy(own_rng if passes.layer.parts else rng)
    # A built-in combinator only routes its parts' results. `wire` and fused chains compute too.
    only_routes = bool(passes.layer.parts) and unedited(passes.layer) not in (None, "wire", "native connect")
    if only_routes or narrow.epsilon < 1e-12:
        return
    if all(finding.kind in (*_NOTES, "inexact") for finding in findings):
        yield from precision_findings(narrow, wide, dy, own_rng)
