"""Whether each example has a gradient of its own. It has none if a layer lets one example affect another."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from funnet.analysis.places import Place, intercepted, places
from funnet.analysis.recording import jit_quickly
from funnet.core import Cache, Layer, LayerError, Mode, Tree, Weights, describe
from funnet.core.builtin import kind_inside
from funnet.core.calls import Part, call
from funnet.core.channels import PenaltyNote, map_notes, notes_in, opened
from funnet.core.gradients import ShapeTree, as_gradient, is_float
from funnet.core.layer import layers_in, under_rules
from funnet.core.paths import by_path
from funnet.core.state import is_state
from funnet.per_example.batches import batch_of, is_plain_builtin, with_batch
from funnet.per_example.gradients import ExampleGradients
from funnet.per_example.rewrite import showing_products

_NO_OWN_GRADIENT = "so an example has no gradient of its own"
_FEW = 7  # A prime, so that few shifts or groupings of the batch leave every example in its place.
_PASSED = WeakKeyDictionary[Layer, set[Any]]()


def require_separable(net: Layer, weights: Weights, x: Tree, mode: Mode) -> None:
    """Refuse the innermost layer that ties examples together.

    Of the built-ins, only a batch norm in training does. Other code is tried on random examples.
    """
    if all(is_plain_builtin(layer) and not _is_batch_norm(layer) for _, layer in layers_in(net)):
        return
    signature = ShapeTree.of((weights, x)), mode.training
    if signature in _PASSED.setdefault(net, set()):
        return
    every, calls = places(net, under_rules), _calls_in(net, weights, x, mode)
    for place in every:
        if _is_batch_norm(place.layer) and any(each.is_training for each in calls[place.number]):
            advice = "use layer_norm or group_norm, or freeze it"
            reason = f"its batch statistics tie the examples together, {_NO_OWN_GRADIENT}; {advice}"
            raise LayerError(reason, place.path, place.name)

    @cache
    def objection_to(call: _Call) -> str | None:
        own, given = call.arguments.tree
        is_batched = batch_of(given) == batch_of(x)
        return _objection(call.layer, own, given, call.is_training) if is_batched else None

    def fault_of(place: Place) -> str | None:
        return next(filter(None, map(objection_to, calls[place.number])), None)

    # Only the outermost count, since inside a `wire` the axes may be in any order. Parts take the blame.
    unknown = [place for place in every if not is_plain_builtin(place.layer)]
    for outer in unknown:
        if not any(outer.number in other.inside for other in unknown) and fault_of(outer):
            place = next(each for each in unknown if each.number >= outer.inside.start and fault_of(each))
            raise LayerError(str(fault_of(place)), place.path, place.name)
    _PASSED[net].add(signature)


class _Call(NamedTuple):
    """A layer, and the shapes of its weights and its input."""

    layer: Layer
    arguments: ShapeTree
    is_training: bool


def _calls_in(net: Layer, weights: Weights, x: Tree, mode: Mode) -> dict[int, list[_Call]]:
    """The calls of each layer, by the number of its place."""
    calls: dict[int, list[_Call]] = defaultdict(list)

    def forward(place: Place, layer: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        calls[place.number].append(_Call(place.layer, ShapeTree.of((weights, x)), mode.training))
        return call(layer, "forward", weights, x, mode)

    jax.eval_shape(intercepted(net, forward, under_rules), weights, x, mode)
    return calls


def _is_batch_norm(layer: Layer) -> bool:
    return kind_inside(layer) == "batch_norm"


class _Results(NamedTuple):
    """`by_example` are arrays with the batch first. `summed` adds up the examples' shares of `grads`."""

    by_example: Tree
    norms: jax.Array
    grads: Weights
    summed: Weights


def _objection(layer: Layer, weights: Weights, x: Tree, is_training: bool) -> str | None:
    """Why the layer fails a trial on random examples, if it does. `weights` and `x` are shapes."""

    def mode() -> Mode:
        return Mode(is_training, jax.random.key(0))

    for batch in _FEW, batch_of(x):
        inputs = with_batch(x, batch)
        try:
            y = jax.eval_shape(lambda weights, x: layer(weights, x, mode()), weights, inputs)
        except Exception:  # It may take only some batch sizes.
            continue
        if any(leaf.shape[:1] != (batch,) for leaf in jax.tree.leaves(y)):
            return (
                f"it turns {describe(inputs)} into {describe(y)}, whose first axis is not the batch, "
                f"{_NO_OWN_GRADIENT}; put it inside one wire, with the layers that bring the batch back"
            )
        try:
            with jax.default_matmul_precision("highest"):
                run = jit_quickly(partial(_results, layer, mode)).lower(weights, inputs, y).compile()
            return _judged(run, weights, (inputs, y), batch)
        except Exception:  # It closes over traced values, or has a fault that the real pass will name.
            continue
    return None


def _results(layer: Layer, mode: Callable[[], Mode], weights: Weights, x: Tree, dy: Tree) -> _Results:
    def there_and_back(layer: Layer) -> Any:
        y, kept = Part(layer).forward(weights, x, mode())
        kept = map_notes(kept, PenaltyNote, lambda note: replace(note, dvalues=jnp.ones_like(note.values)))
        dx, grads = Part(layer).unchecked_backward(weights, kept, as_gradient(dy, y))
        return (y, dx, [note.values.T for note in notes_in(kept, PenaltyNote)]), *opened(grads)

    by_example, grads, _ = there_and_back(layer)
    each = ExampleGradients(grads, there_and_back(showing_products(layer))[2], batch_of(x))
    return _Results(by_example, each.quick_norms, grads, each.scaled_mean(jnp.ones(batch_of(x))))


def _judged(run: Callable[..., _Results], weights: Weights, inputs: Tree, batch: int) -> str | None:
    rng = np.random.default_rng(0)
    weights = jax.tree.map(partial(_random_weight, rng), weights, is_leaf=is_state)

    def draw(id_: int, least: float) -> Tree:
        x, dy = jax.tree.map(partial(_random_input, rng, id_, least), inputs)
        return x, jax.tree.map(lambda d: rng.normal(size=d.shape).astype(d.dtype) if is_float(d) else d, dy)

    first, others = draw(1, 0.1), [draw(0, 0.1), draw(0, -9)]
    found = run(weights, *first)
    for kept, second in itertools.product(_halves(batch), others):
        other = run(weights, *jax.tree.map(partial(_mixed, kept), first, second))
        pairs = zip(jax.tree.leaves(found.by_example), jax.tree.leaves(other.by_example), strict=True)
        # The others may decide which way a norm is computed, and so how it rounds.
        for a, b, tolerance in (*((a, b, 1e-6) for a, b in pairs), (found.norms, other.norms, 1e-3)):
            if a.shape[:1] == (batch,) and _differ(np.asarray(a)[kept], np.asarray(b)[kept], tolerance):
                return f"one example's results depend on the others in the batch, {_NO_OWN_GRADIENT}"
    grads, summed = by_path(found.grads), by_path(found.summed)
    floor = max(map(_length, grads.values()), default=0) / 100
    for path, grad in grads.items():
        if _differ(np.asarray(grad), np.asarray(summed[path]), 1e-3, floor):
            return (
                f"a batch's gradient of {path or 'its weight'} is not the mean of the examples' own. "
                "Look for products that disagree with the backward, a rule that is not linear in dy, or a "
                "use of the batch size"
            )
    return None


def _halves(batch: int) -> Iterator[np.ndarray]:
    """Masks such that for any two examples, one mask has the first and not the second."""
    for bit in range((batch - 1).bit_length()):
        is_set = np.arange(batch) >> bit & 1 == 1
        yield from (is_set, ~is_set)


def _mixed(kept: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`first`, with the examples of `second` wherever they are not kept."""
    if first.shape[:1] != kept.shape:
        return first
    return np.where(kept.reshape(-1, *(1,) * (first.ndim - 1)), first, second)


def _random_input(rng: np.random.Generator, id_: int, least: float, like: Any) -> np.ndarray:
    """Values from 0.1 to 0.9 suit most functions, and small ids any table. A mask is all true."""
    if is_float(like):
        return rng.uniform(least, max(0.9, -least), like.shape).astype(like.dtype)
    return np.full(like.shape, True if like.dtype == bool else id_, like.dtype)


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float, floor: float = 0) -> bool:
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
