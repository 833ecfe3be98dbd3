"""Check every layer of a network on its own, parts first, so that only the guilty are named."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from funnet.combinators.wire import wire
from funnet.core import INFERENCE, Layer
from funnet.core.places import Place, places, rewrite_places
from funnet.gradcheck.engine.arrays import Arrays, differing, is_output
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.examination import examine
from funnet.gradcheck.layers.authorship import autodiff_findings
from funnet.gradcheck.layers.bridge import has_numpy_forward, is_users, stand_in
from funnet.gradcheck.layers.declarations import declaration_findings
from funnet.gradcheck.layers.form import form_faults, ignores_mode, rebuild_faults
from funnet.gradcheck.layers.passes import NumpyPasses, Passes
from funnet.gradcheck.report import Finding, has_fault
from funnet.inspect.recording import Call, fingerprints
from funnet.layers.activations import stop_gradient
from funnet.transforms import native
from funnet.transforms.automatic import reference
from funnet.utils.gradients import is_float
from funnet.utils.jit import jit_quickly

_IN_NUMPY = "it is checked in NumPy, by central differences in float64, and not under jit"
_CHANGING = (
    "its output changes from call to call, and under jit it would keep its first random numbers for ever; "
    "draw them from mode.key, or pass numpy=True to check if it is meant to be plain NumPy"
)


def findings_by_layer(
    net: Layer, every_call: list[Call], rng: np.random.Generator, numpy: bool, by_hand: bool
) -> list[list[Finding]]:
    """Autodiff stands in for a part that is faulty or inexact, and a smooth function for one in NumPy."""
    sizes = (np.size(leaf) for call in every_call for leaf in jax.tree.leaves(call.x))
    jit = jit_quickly if max(sizes, default=0) <= 2**18 else jax.jit
    findings, numpy_places, calls_at = list[list[Finding]](), set[int](), defaultdict(list)
    for call in every_call:
        calls_at[call.place.number].append(call)

    def visit(place: Place, layer: Layer) -> Layer:
        calls, changing = calls_at[place.number], []
        firsts = list({call.mode_name: call for call in reversed(calls)}.values())[::-1]
        # A combinator as the user made it still has its NumPy parts, which must not be traced.
        traceable = place.layer if numpy_places.isdisjoint(place.inside) else layer
        if in_numpy := numpy and is_users(layer) and _is_numpy(layer, firsts):
            numpy_places.add(place.number)
            uses = {other.number for other in places(net) if other.layer.forward == place.layer.forward}
            peers = [call for call in every_call if call.place.number in uses]
            with jax.enable_x64(True):
                found = _merged(_judged(NumpyPasses(layer), calls, peers, rng, repaired=False))
        else:
            found = _merged(_judged(Passes(layer, jit), calls, [], rng, repaired=layer is not place.layer))
        if not in_numpy and any(is_output(each.where) and each.kind != "precision" for each in found):
            changing = [call for call in firsts if any(map(is_output, _changing(layer, call)))]
            causes = [(call, [Finding("y", "unrepeatable", _CHANGING)]) for call in changing]
            found = _merged(causes or [(call, rebuild_faults(traceable, call)) for call in firsts]) or found
        found += [] if calls else [Finding("y", "unchecked", "it did not run on this input")]
        found += _merged((call, autodiff_findings(traceable, call, by_hand, in_numpy)) for call in firsts)
        findings.append([replace(finding, path=place.path, name=place.name) for finding in found])
        if in_numpy or changing:
            return stand_in(layer, calls)
        return reference(layer) if has_fault(found) or not layer.exact else layer

    # By default a GPU rounds the factors of float32 products to TF32, which would look like a fault.
    with jax.default_matmul_precision("highest"):
        rewrite_places(net, visit)
    return findings


def _judged(
    passes: Passes, calls: list[Call], peers: list[Call], rng: np.random.Generator, repaired: bool
) -> Iterator[tuple[Call, list[Finding]]]:
    """Each call with what it shows. Equal calls, as those of the two modes often are, are judged once.

    `peers` are all the network's calls of a NumPy layer. In a `repaired` layer, some parts are stand-ins.
    """
    forms: dict[Any, tuple[list[Finding], bool]] = {}
    judged: dict[Any, list[Finding]] = {}
    for call in calls:
        # A NumPy layer has no program to compare, so its form and its results are looked at in every call.
        if is_first := passes.in_numpy or call.signature not in forms:
            faults = form_faults(passes, call, repaired)
            forms[call.signature] = faults, not faults and ignores_mode(passes, call)
        faults, modeless = forms[call.signature]
        if faults:
            yield call, faults
            continue
        same = replace(call, mode=INFERENCE) if modeless else call
        known = call.weights, call.x, _results(passes, call) if passes.in_numpy else same.mode
        if (identity := (jax.tree.structure(known), fingerprints(known))) not in judged:
            alike = [peer for peer in peers if peer.mode_name == call.mode_name]
            judged[identity] = _examined(passes, same, alike, rng.spawn(1)[0], repaired, is_first)
        yield call, judged[identity]


def _examined(
    passes: Passes, call: Call, peers: list[Call], rng: np.random.Generator, repaired: bool, redraw: bool
) -> list[Finding]:
    def others(wide: bool) -> Iterator[Subject]:
        """For a JAX layer, the call with up to 32 other keys, and fewer the larger it is."""
        if isinstance(passes, NumpyPasses):
            other = next((peer for peer in peers if peer.signature != call.signature), call)
            yield NumpyPasses(layer, seed=1).subject(other, wide)
        elif redraw and (key := call.mode.key) is not None:
            size = sum(leaf.size for leaf in jax.tree.leaves((call.weights, call.x)))
            for number in range(min(2**19 // (size + 1) + 1, 32)):
                mode = replace(call.mode, key=jax.random.fold_in(key, number))
                yield passes.subject(replace(call, mode=mode), wide)

    layer, floats = passes.layer, [leaf for leaf in jax.tree.leaves(call.x) if is_float(leaf)]
    if any(np.isnan(leaf).any() for leaf in floats):
        return [Finding("dx", "unchecked", "an earlier layer makes its input NaN")]
    only_routes = bool(layer.parts) and layer.made_by not in (None, wire, native.connect)
    subject_in = cache(partial(passes.subject, call))
    findings = examine(subject_in, others, rng, not (only_routes or passes.in_numpy), len(peers) > 1)
    if (repaired or not all(np.isfinite(a).all() for a in floats)) and any(f.kind == "nan" for f in findings):
        return [Finding("dx", "unchecked", "another layer makes its values NaN")]
    if passes.in_numpy:
        return [*findings, Finding("backward", "numpy", _IN_NUMPY)]
    if layer.exact and not (repaired or has_fault(findings)):
        with suppress(Exception):  # It may refuse float64, and has a note of that.
            findings += declaration_findings(layer, call, subject_in(True))
    return [each for each in findings if each.kind != "constant" or layer.made_by is not stop_gradient]


def _merged(judged: Iterable[tuple[Call, list[Finding]]]) -> list[Finding]:
    """The first finding about each result, with all the modes that show one."""
    merged: dict[tuple[str, bool, bool], Finding] = {}
    for call, findings in judged:
        for finding in findings:
            topic = finding.where, has_fault([finding]), finding.kind == "unchecked"
            first = merged.get(topic, finding)
            merged[topic] = replace(first, modes=tuple(dict.fromkeys((*first.modes, call.mode_name))))
    return list(merged.values())


def _is_numpy(layer: Layer, calls: list[Call]) -> bool:
    """Whether a layer answers NumPy's arrays with NumPy's, or fails under `jit`, which is tried last."""
    if any(has_numpy_forward(layer, call.weights, call.x) or _changing(layer, call) for call in calls):
        return True
    faults = (form_faults(Passes(layer, jax.jit), call, repaired=False) for call in calls)
    with suppress(Exception):  # Its plain definition cannot be traced.
        return any(fault.kind in ("error", "cache", "unchecked") for found in faults for fault in found)
    return True


def _changing(layer: Layer, call: Call) -> list[str]:
    """The results that differ between runs, as if the layer draws from NumPy or adds to its own arrays."""
    with suppress(Exception), jax.enable_x64(True):
        first, *others = (_results(NumpyPasses(layer, seed), call) for seed in range(4 * is_users(layer)))
        return [name for other in others for name in differing(first, other, 1e-3)]
    return []


def _results(passes: Passes, call: Call) -> Arrays:
    subject = passes.subject(call, wide=True)
    return subject.backward(subject.point, subject.random_dy(np.random.default_rng(0)))
