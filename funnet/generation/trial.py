"""A user's layer, tried on random values: once on whole sequences, and once step by step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.checking.report import quote
from funnet.analysis.recording import jit_quickly
from funnet.analysis.trials import random_weight
from funnet.core.builtin import unedited
from funnet.core.gradients import is_float, wide
from funnet.core.layer import Layer
from funnet.core.state import is_state
from funnet.core.types import Tree, Weights
from funnet.generation.past import Past, updated, with_room
from funnet.generation.stepping import stepping

ONLY_BUILT_INS = "leave that to attention, recurrent layers, conv1d, position_embedding and last_step"


def objection(layer: Layer, length: int, weights: Weights, x: Tree) -> str | None:
    """Run it on two random sequences at once, and on the first alone with its last steps one by one."""
    has_steps = [_has_steps(leaf, length) for leaf in jax.tree.leaves(x)]
    if not any(has_steps):
        return None  # It comes after `last_step`.
    if not all(has_steps):
        return "its input has arrays both with steps and without"
    rng = np.random.default_rng(0)
    weights, x = jax.tree.map(lambda a: a.update(dtype=wide(a.dtype)) if is_float(a) else a, (weights, x))
    draws = rng.normal, partial(rng.uniform, 0.1, 0.9)  # A logarithm needs positive values.
    inputs = [jax.tree.map(partial(_random_input, draw), x) for draw in draws]
    weights = jax.tree.map(partial(random_weight, rng), weights, is_leaf=is_state)
    try:
        with jax.default_matmul_precision("highest"):
            run = jit_quickly(partial(_both_ways, layer, length)).lower(weights, inputs[0]).compile()
        pairs = [pair for given in inputs for pair in jax.device_get(run(weights, given))]
    except Exception as error:  # A user's code may raise anything.
        advice = (
            "; your combinator must call its parts outside any scan or jit"
            if unedited(layer) is None and layer.parts
            else ""
        )
        return f"on part of a sequence it fails with {quote(error)}{advice}"
    if any(_differ(whole, by_steps) for whole, by_steps in pairs):
        return (
            "on random input, a step's output depends on other steps, on other examples, or on its position; "
            + ONLY_BUILT_INS
        )
    return None


def _both_ways(layer: Layer, length: int, weights: Weights, x: Tree) -> list[tuple[jax.Array, jax.Array]]:
    """Pairs of results that should be equal."""
    whole, pairs = jax.tree.leaves(layer(weights, x)), []
    first, memory, start = jnp.zeros(1, jnp.int32), None, 0
    for stop in range(max(length - 2, 1), length + 1):
        past = Past(first, start, memory)
        y = stepping(layer, past)(weights, jax.tree.map(lambda a: a[:1, start:stop], x))  # noqa: B023
        for at_once, own in zip(whole, jax.tree.leaves(y), strict=True):
            if _has_steps(at_once, length):
                pairs.append((at_once[:1, start:stop], own))
            elif stop == length:
                pairs.append((at_once[:1], own))
        memory = with_room(past.new, length) if memory is None else updated(memory, past.new, start)
        start = stop
    return pairs


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    """By more than rounding. A typical entry sets the scale, since a masked logit may be huge."""
    if a.shape != b.shape:
        return True
    tolerance = max(1e-3, 8 * float(jnp.finfo(a.dtype).eps)) if is_float(a) else 0  # type: ignore[no-untyped-call]
    a, b = a.astype(float), b.astype(float)
    sizes = abs(a[np.isfinite(a) & (a != 0)])
    typical = np.median(sizes) if sizes.size else 0
    return not np.allclose(a, b, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _has_steps(leaf: Any, length: int) -> bool:
    """Ids are `(batch, time)`. Floats need features too, or the layers after them would mix steps."""
    return leaf.shape[:2] == (2, length) and (leaf.ndim > 2 or not is_float(leaf))


def _random_input(draw: Any, like: Any) -> np.ndarray:
    values = draw(size=like.shape)
    return (values if is_float(like) else values > 0.5).astype(like.dtype)  # Any table has the ids 0 and 1.
