"""Check the backward of every layer in a network."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from funnet.core import INFERENCE, Layer, LayerError, Tree, Weights
from funnet.core.layer import require_layer, rewrite
from funnet.core.places import places
from funnet.gradcheck.layers.bridge import bridged
from funnet.gradcheck.layers.network import findings_by_layer
from funnet.gradcheck.report import NUMPY_HINT, Finding, Report, needs_values, raised
from funnet.inspect.recording import Call, arguments, record
from funnet.utils.errors import is_the_users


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

    Each layer is judged on the input that it gets when `layer` runs on `x`, in training and at inference. A
    combinator is reported only for a fault of its own, and not for those of its parts.

    Args:
        x: A few examples, or `ShapeDtypeStruct`s to fill with random values.
        weights: By default, those of `init`.
        key: The source of every random choice.
        by_hand: Whether to grade an exercise. A backward that calls autodiff is then a fault, as are a
            layer that is not verified and a forward that raises an error.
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

    with ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(np.random.set_state, np.random.get_state())  # A layer may draw from it.
        try:
            calls, rng = run(layer)
        except Exception as error:
            if by_hand and (fault := _failed_forward(layer, run)):
                return Report.of([fault], layers=len(places(layer)))
            if isinstance(error, LayerError) and not numpy and needs_values(error):
                reason = f"{error.reason}\nIn short, {NUMPY_HINT}."
                raise LayerError(reason, error.path, error.name) from error.__cause__
            raise
        findings = findings_by_layer(layer, calls, rng, numpy, by_hand)
    every = [finding for found in findings for finding in found]
    return Report.of(every, ("autodiff", "unchecked") if by_hand else (), layers=len(findings))


def _failed_forward(net: Layer, run: Callable[[Layer], object]) -> Finding | None:
    """The layer that is to blame, if one is. In grading, one line helps a student more than a traceback."""

    def forward(layer: Layer, *args: Tree) -> Tree:
        try:
            return layer.forward(*args)
        except LayerError:
            raise
        except Exception as error:  # Only a `LayerError` is given a path.
            raise LayerError(str(error)) from error

    try:
        run(rewrite(net, lambda path, one: one if one.parts else one.replace(forward=partial(forward, one))))
    except LayerError as error:
        original = error.__cause__ or error
        in_users_code = any(map(is_the_users, traceback.extract_tb(original.__traceback__)))
        fault = Finding("forward", "error", error.reason)
        fault = raised(original, "forward", under_jit=True) if in_users_code else fault
        return None if error.path is None else replace(fault, path=error.path, name=error.name or net.name)
    return None
