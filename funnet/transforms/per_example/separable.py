"""Whether each example has a gradient of its own. It has none if a layer lets one example affect another."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from funnet.core import Backward, Cache, Forward, Layer, LayerError, Mode, Part, Tree, Weights, describe
from funnet.core.building import wrap
from funnet.core.channels import PenaltyNote, map_notes, notes_in, opened
from funnet.core.layer import own_independence, under_rules, unwrapping
from funnet.core.part import call
from funnet.core.places import Place, intercepted, places, rewrite_places
from funnet.core.state import is_state, state_of, without_state
from funnet.ops.backend import backend
from funnet.ops.native import using_xla
from funnet.transforms.per_example.gradients import ExampleGradients
from funnet.transforms.per_example.network import batch_of, showing_products, with_batch
from funnet.utils.errors import quote
from funnet.utils.gradients import ShapeTree, as_gradient, is_float
from funnet.utils.jit import compiled, jit_quickly
from funnet.utils.trees import by_path, join
from funnet.validation.independence import (
    IN_ORDER,
    Crossing,
    Reader,
    axes_along,
    layer_scope,
    prime_apart_from,
)

_NO_OWN_GRADIENT = "so an example has no gradient of its own"
_INSIDE = unwrapping("rule", "tap")


def require_separable(net: Layer, weights: Weights, x: Tree, mode: Mode) -> None:
    """Refuse a layer that may tie examples together, unless it states that it is `independent`."""
    if net.independent is None:
        _examine.eval_shape(net, mode.training, weights, x)


@compiled(fixed=2)
def _examine(net: Layer, is_training: bool, weights: Weights, x: Tree) -> None:
    """Only the outermost such layers are examined, since inside a `wire` the axes may be in any order."""
    calls: dict[tuple[Place, ShapeTree, bool], None] = {}
    unknown = [place for place in places(net, under_rules) if own_independence(place.layer) is None]
    outermost = {each.number for each in unknown if not any(each.number in other.inside for other in unknown)}

    def forward(place: Place, layer: Layer, weights: Weights, given: Tree, mode: Mode) -> tuple[Tree, Cache]:
        if place.number in outermost and batch_of(given) == batch_of(x):
            calls[place, ShapeTree.of((weights, given)), mode.training] = None
        return call(layer, "forward", weights, given, mode)

    jax.eval_shape(intercepted(net, forward, under_rules), weights, x, Mode(is_training, jax.random.key(0)))
    for place, arguments, in_training in calls:
        own, given = arguments.tree
        try:
            _require_apart(place.layer, own, given, in_training)
            _require_sums(place.layer, own, given, in_training)
        except LayerError as error:
            raise LayerError(
                error.reason, join(place.path, error.path or ""), error.name or place.name
            ) from None


def _require_apart(layer: Layer, weights: Weights, x: Tree, is_training: bool) -> None:
    """Read the traced forward and backward. The layer's parts that state their independence are trusted."""
    advice = 'if it does keep them apart, say so with independent="examples"'
    if jax.tree.leaves(state_of(weights)) and not layer.parts:
        advice = "in place of batch statistics use layer_norm or group_norm, or freeze it"
    given = _traced(layer, weights, x, is_training, is_telling=False)
    batch = prime_apart_from(given.jaxpr, batch_of(x) + 1)
    try:
        program = _traced(layer, weights, with_batch(x, batch), is_training)
    except Exception as error:  # Whatever a user's layer raises.
        raise LayerError(
            f"funnet cannot tell whether it mixes the examples, since on {batch} it fails with "
            f"{quote(error)}; {advice}"
        ) from error
    y = jax.eval_shape(lambda w, x: layer(w, x, _mode(is_training)), weights, with_batch(x, batch))
    if any(leaf.shape[:1] != (batch,) for leaf in jax.tree.leaves(y)):
        raise LayerError(
            f"it turns {describe(with_batch(x, batch))} into {describe(y)}, whose first axis is not the "
            f"batch, {_NO_OWN_GRADIENT}; put it inside one wire, with the layers that bring the batch back"
        )
    here, there = (Reader("examples", 0, batch, is_strict=False).read(each) for each in (given, program))
    every = places(layer, _INSIDE)
    only_here = {use[:2] for use in here.uses} - {use[:2] for use in there.uses}
    branches = [Crossing("what it does depends on the number of examples", number) for number, _ in only_here]
    for reason, number in there.crossings + sorted(branches):
        raise LayerError(f"{reason}, {_NO_OWN_GRADIENT}; {advice}", every[number].path, every[number].name)


def _traced(layer: Layer, weights: Weights, x: Tree, is_training: bool, is_telling: bool = True) -> Any:
    """The program of the results that belong to the examples: the output, `dx` and any penalties.

    Unless the batch size `is_telling`, other axes may be as long, so a layer's input is taken to be in order.
    """
    batch = batch_of(x)

    def scoped(place: Place, layer: Layer) -> Layer:
        is_declared = own_independence(place.layer) is not None

        def inside(given: Tree) -> Any:
            is_in_order = all(
                leaf.shape[:1] == (batch,)
                and (leaf.ndim > 1 or not is_float(leaf))
                and axes_along(leaf, batch) == [0]
                for leaf in jax.tree.leaves(given)
            )
            return layer_scope(place.number, is_declared and (is_in_order or not is_telling))

        def around_forward(forward: Forward, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            with inside(x):
                return forward(weights, x, mode)

        def around_backward(
            backward: Backward, weights: Weights, cache: Cache, dy: Tree
        ) -> tuple[Tree, Tree]:
            with inside(dy):
                return backward(weights, cache, dy)

        return wrap(layer, around_forward, around_backward)

    def run(weights: Weights, x: Tree, dy: Tree) -> Tree:
        x, dy = checkpoint_name((x, dy), IN_ORDER)
        by_example, _, _ = _there_and_back(
            rewrite_places(layer, scoped, _INSIDE), weights, x, dy, is_training
        )
        with layer_scope(len(places(layer, _INSIDE)) - 1, is_trusted=False):
            return checkpoint_name(by_example, IN_ORDER)

    with using_xla(), backend("gpu"):  # The operations' plainest forms.
        y = jax.eval_shape(lambda weights, x: layer(weights, x, _mode(is_training)), weights, x)
        return jax.make_jaxpr(run)(weights, x, y)


def _there_and_back(layer: Layer, weights: Weights, x: Tree, dy: Tree, is_training: bool) -> Any:
    """The arrays that have the batch first, the gradients of the weights, and the messages."""
    y, kept = Part(layer).forward(weights, x, _mode(is_training))
    kept = map_notes(kept, PenaltyNote, lambda note: replace(note, dvalues=jnp.ones_like(note.values)))
    dx, grads = Part(layer).unchecked_backward(weights, kept, as_gradient(dy, y))
    return (y, dx, [note.values.T for note in notes_in(kept, PenaltyNote)]), *opened(grads)


def _mode(is_training: bool) -> Mode:
    return Mode(is_training, jax.random.key(0))


def _require_sums(layer: Layer, weights: Weights, x: Tree, is_training: bool) -> None:
    """Refuse a layer whose gradient on a few random examples is not the sum of theirs."""
    if not jax.tree.leaves(without_state(weights)):
        return

    def both(weights: Weights, x: Tree, dy: Tree) -> tuple[Weights, Weights]:
        _, grads, _ = _there_and_back(layer, weights, x, dy, is_training)
        _, _, messages = _there_and_back(showing_products(layer), weights, x, dy, is_training)
        return grads, ExampleGradients(grads, messages, batch_of(x)).scaled_mean(jnp.ones(batch_of(x)))

    rng, x = np.random.default_rng(0), with_batch(x, 7)
    try:
        y = jax.eval_shape(lambda weights, x: layer(weights, x, _mode(is_training)), weights, x)
        with jax.default_matmul_precision("highest"):
            run = jit_quickly(both).lower(weights, x, y).compile()
        weights = jax.tree.map(partial(_random_weight, rng), weights, is_leaf=is_state)
        dy = jax.tree.map(lambda like: rng.normal(size=like.shape).astype(like.dtype), y)
        grads, summed = map(by_path, run(weights, jax.tree.map(partial(_random_input, rng), x), dy))
    except Exception:  # It closes over traced values, or has a fault that the real pass will name.
        return
    floor = max(map(_length, grads.values())) / 100
    for path, grad in grads.items():
        if differ(np.asarray(grad), np.asarray(summed[path]), 1e-3, floor):
            raise LayerError(
                f"a batch's gradient of {path or 'its weight'} is not the mean of the examples' own. "
                "Look for products that disagree with the backward, a rule that is not linear in dy, or a "
                "use of the batch size"
            )


def _random_input(rng: np.random.Generator, like: Any) -> np.ndarray:
    """Values from 0.1 to 0.9 suit most functions, and small ids any table. A mask is all true."""
    return (
        rng.uniform(0.1, 0.9, like.shape).astype(like.dtype)
        if is_float(like)
        else np.ones(like.shape, like.dtype)
    )


def differ(a: np.ndarray, b: np.ndarray, tolerance: float, floor: float = 0) -> bool:
    """By more than rounding explains. Entries that are not finite say nothing."""
    if is_float(a):
        tolerance = max(tolerance, 16 * float(jnp.finfo(a.dtype).eps))  # type: ignore[no-untyped-call]
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    is_finite = np.isfinite(a) & np.isfinite(b)
    return _length(a[is_finite] - b[is_finite]) > tolerance * (_length(a[is_finite]) + floor)


def _length(array: Any) -> float:
    return float(np.linalg.norm(np.asarray(array).astype(np.complex128).ravel()))


def _random_weight(rng: np.random.Generator, like: Any) -> Any:
    """A weight that keeps values near 1 in size, or a state that could be a variance."""
    if is_state(like):
        return jax.tree.map(lambda a: rng.uniform(0.5, 1, a.shape).astype(a.dtype), like)
    return np.asarray(rng.normal(size=like.shape) / np.sqrt(max(like.shape[-2:], default=1)), like.dtype)
