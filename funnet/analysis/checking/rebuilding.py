"""A combinator's `rebuild`, by which its oracle is made, must give the same combinator again."""

from dataclasses import replace

import jax
import numpy as np

from funnet.analysis.checking.report import Finding
from funnet.analysis.recording import Call, jit_quickly
from funnet.core.layer import Layer
from funnet.core.tracers import unwrap_key

_FAULT = Finding(
    "rebuild",
    "rebuild",
    "from its own parts it makes a layer with other outputs: it must pass on every setting",
)


def rebuild_faults(layer: Layer, calls: list[Call]) -> list[Finding]:
    """A fault if `layer`, rebuilt from the parts that it has, differs on the first call in either mode."""
    if not (layer.parts and layer.rebuild):
        return []
    again = layer.rebuild(dict(layer.parts))
    firsts = {call.mode_name: call for call in reversed(calls)}
    modes = [mode for mode, call in firsts.items() if _bits(layer, call) != _bits(again, call)]
    return [replace(_FAULT, modes=tuple(sorted(modes, reverse=True)))] if modes else []


def _bits(layer: Layer, call: Call) -> list[bytes] | None:
    """The output's bytes, which one program gives again each time."""
    try:
        y = jit_quickly(layer)(call.weights, call.x, call.mode)
    except Exception:  # Failing is an outcome too, which the two must share.
        return None
    return [np.asarray(unwrap_key(leaf)).tobytes() for leaf in jax.tree.leaves(y)]
