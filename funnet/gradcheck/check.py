"""Check every layer of a network on its own, parts first, so that only the guilty are named."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from funnet.combinators.wire import wire
from funnet.core import INFERENCE, Layer, LayerError, Tree, Weights
from funnet.core.layer import require_layer, rewrite
from funnet.core.places import Place, places, rewrite_places
from funnet.gradcheck.authorship import autodiff_findings
from funnet.gradcheck.bridge import NumpyPasses, bridged, keeping_numpys_generator, stand_in
from funnet.gradcheck.declarations import declaration_findings
from funnet.gradcheck.differences import is_output
from funnet.gradcheck.form import form_faults, ignores_mode, rebuild_faults
from funnet.gradcheck.numpy_layers import (
    CHANGING_OUTPUT,
    changing_output,
    is_numpy,
    numpy_findings,
    results_of,
)
from funnet.gradcheck.report import NUMPY_HINT, Finding, Report, needs_values, raised
from funnet.gradcheck.subject import Passes, Subject
from funnet.gradcheck.values import precision_findings, value_findings
from funnet.inspect.recording import Call, arguments, fingerprints, record
from funnet.transforms import native
from funnet.transforms.automatic import automatic
from funnet.utils.errors import is_the_users, quote
from funnet.utils.jit import jit_quickly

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

    def run(net: Layer) -> tuple[list[Call], np.random.Generator]:
        """Every call of every layer in both modes, and the source of the random choices that remain."""
        net = bridged(net) if numpy else net
        with jax.disable_jit() if numpy else nullcontext():
            own_weights, own_x, mode, rng = arguments(net, x, weights, key)
            return record(net, own_weights, own_x, mode, INFERENCE), rng

    with keeping_numpys_generator(), np.errstate(all="ignore"):
        try:
            calls, rng = run(layer)
        except Exception as error:
            if by_hand and (fault := _failed_forward(layer, run)):
                return Report(faults=(fault,), inexact=(), notes=(), layers=len(places(layer)))
            if isinstance(error, LayerError) and not numpy and needs_values(error):
                reason = f"{error.reason}\nIn short, {NUMPY_HINT}."
                raise LayerError(reason, error.path, error.name) from error.__cause__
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
        with jax.default_matmul_precision("highest"):
            # A combinator as the user made it still has its NumPy parts, which must not be traced.
            traceable = place.layer if numpy_places.isdisjoint(place.inside) else layer
            if in_numpy := numpy and is_numpy(layer, firsts):
                numpy_places.add(place.number)
                uses = {other.number for other in places(net) if other.layer.forward == place.layer.forward}
                peers = [call for call in every_call if call.place.number in uses]
                passes = NumpyPasses(layer, seed=int(rng.integers(2**32)))
                found = _merged(_judged(passes, calls, peers, rng, repaired=False))
            else:
                repaired = layer is not place.layer
                found = _merged(_judged(Passes(layer, jit), calls, [], rng, repaired))
            if not in_numpy and any(is_output(finding.where) for finding in found):
                causes = (changing_output(layer, call) or rebuild_faults(traceable, call) for call in firsts)
                found = _merged(zip(firsts, causes, strict=True)) or found
            if not calls:
                found = [Finding("y", "unchecked", "it did not run on this input")]
            found += _merged((call, autodiff_findings(traceable, call, by_hand, in_numpy)) for call in firsts)
        findings.append([replace(finding, path=place.path, name=place.name) for finding in found])
        if in_numpy or any(finding.kind == CHANGING_OUTPUT.kind for finding in found):
            return stand_in(layer, calls)
        return layer if all(finding.kind in _AS_IT_IS for finding in found) else automatic(layer)

    rewrite_places(net, examine)
    return findings


def _judged(
    passes: Passes, calls: list[Call], peers: list[Call], rng: np.random.Generator, repaired: bool
) -> Iterator[tuple[Call, list[Finding]]]:
    """Each call with what it shows. Equal calls, as those of the two modes often are, are judged once.

    `peers` are a NumPy layer's calls at every place where the network has it.
    """
    forms: dict[Any, tuple[list[Finding], bool]] = {}
    judged: dict[Any, list[Finding]] = {}
    for call in calls:
        # A NumPy layer has no program to compare, so its form and its results are looked at in every call.
        if redraw := passes.in_numpy or call.signature not in forms:
            faults = form_faults(passes, call, repaired)
            forms[call.signature] = faults, not faults and ignores_mode(passes, call)
        faults, modeless = forms[call.signature]
        if faults:
            yield call, faults
            continue
        same = replace(call, mode=INFERENCE) if modeless else call
        known = call.weights, call.x, results_of(passes, call) if passes.in_numpy else same.mode
        if (identity := (jax.tree.structure(known), fingerprints(known))) not in judged:
            if isinstance(passes, NumpyPasses):
                judged[identity] = list(numpy_findings(passes, call, peers, rng))
            else:
                judged[identity] = list(_values(passes, same, rng, repaired, redraw))
        yield call, judged[identity]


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
    if not repaired and all(finding.kind in _NOTES for finding in findings):
        yield from declaration_findings(wide, np.random.default_rng(0))
    dy = narrow.random_dy(own_rng if passes.layer.parts else rng)
    only_routes = bool(passes.layer.parts) and passes.layer.made_by not in (None, wire, native.connect)
    if only_routes or narrow.epsilon < 1e-12:
        return
    if all(finding.kind in (*_NOTES, "inexact") for finding in findings):
        yield from precision_findings(narrow, wide, dy, own_rng)
