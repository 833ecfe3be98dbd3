"""Whether each example has a gradient of its own. It has none if a layer lets one example affect another."""

from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from funnet.analysis.places import Place, rewrite_places
from funnet.analysis.recording import jit_quickly
from funnet.core.builtin import unedited
from funnet.core.calls import Part, call
from funnet.core.errors import LayerError
from funnet.core.gradients import ShapeTree, abstract, as_gradient, is_float
from funnet.core.layer import Layer, layers_in, under_rules
from funnet.core.mode import Mode
from funnet.core.notes import PenaltyNote, notes_in
from funnet.core.state import is_state
from funnet.core.types import Cache, Tree, Weights

_RUN_USERS_CODE = "activation", "automatic", "lift", "penalty", "wire"
_TIED = "so an example has no gradient of its own"
_PASSED = WeakKeyDictionary[Layer, set[Any]]()


def is_plain_builtin(layer: Layer) -> bool:
    """Whether the layer is a built-in whose own functions run no code of the user's."""
    if (inside := layer._inside) is not None and inside.is_faithful:
        return is_plain_builtin(inside.layer)
    return unedited(layer) not in (None, *_RUN_USERS_CODE)


def batch_of(x: Tree) -> int:
    """The length of the first axis."""
    return (*jax.numpy.shape(jax.tree.leaves(x)[0]), 0)[0]


def with_batch(x: Tree, batch: int) -> Tree:
    """The shapes of `x` for another number of examples."""
    size = batch_of(x)
    return jax.tree.map(
        lambda a: a.update(shape=(batch, *a.shape[1:])) if a.shape[:1] == (size,) else a, abstract(x)
    )


def require_separable(net: Layer, weights: Weights, x: Tree, mode: Mode) -> None:
    """Refuse the innermost layer that ties examples together.

    Of the built-ins, only a batch norm in training does. Other code is tried on three random examples.
    """
    if all(is_plain_builtin(layer) and not _is_batch_norm(layer) for _, layer in layers_in(net)):
        return
    signature = ShapeTree.of((weights, with_batch(x, 3))), mode.training
    if signature in _PASSED.setdefault(net, set()):
        return
    calls: dict[Any, str] = {}

    def recording(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, given: Tree, mode: Mode) -> tuple[Tree, Cache]:
            result = call(layer, "forward", weights, given, mode)
            if batch_of(given) == batch_of(x) or _is_batch_norm(place.layer):
                like = ShapeTree.of((weights, with_batch(given, 3)))
                calls.setdefault((place.layer, like, mode.training), place.path)
            return result

        return layer.replace(forward=forward)

    jax.eval_shape(rewrite_places(net, recording, under_rules), weights, x, mode)
    for (layer, like, is_training), path in calls.items():
        if _is_batch_norm(layer) and is_training:
            advice = "use layer_norm or group_norm, or freeze it"
            raise LayerError(
                f"its batch statistics tie the examples together, {_TIED}; {advice}", path, layer.name
            )
        if not is_plain_builtin(layer) and _mixes_examples(layer, like.tree[0], like.tree[1], is_training):
            raise LayerError(
                f"one example's results depend on the others in the batch, {_TIED}", path, layer.name
            )
    _PASSED[net].add(signature)


def _is_batch_norm(layer: Layer) -> bool:
    if (inside := layer._inside) is not None:
        return _is_batch_norm(inside.layer)
    return unedited(layer) == "batch_norm"


def _mixes_examples(layer: Layer, weights: Weights, x: Tree, is_training: bool) -> bool:
    """Whether the middle example's output, penalties or `dx` change with the two beside it."""
    rng = np.random.default_rng(0)

    def run(weights: Weights, x: Tree, dy: Tree) -> Tree:
        y, cache = Part(layer).forward(weights, x, Mode(is_training, jax.random.key(0)))
        dx, _ = Part(layer).unchecked_backward(weights, cache, as_gradient(dy, y))
        return y, dx, [note.values.T for note in notes_in(cache, PenaltyNote)]

    def draw_weight(like: Any) -> Any:
        if is_state(like):
            return jax.tree.map(lambda a: rng.uniform(0.5, 1, a.shape).astype(a.dtype), like)
        return (rng.normal(size=like.shape) / np.sqrt(max(like.shape[-2:], default=1))).astype(like.dtype)

    def draw_twice(like: Any) -> np.ndarray:
        """Two batches with the same middle example. Positive values suit most functions."""
        if is_float(like):
            both = rng.uniform(0.1, 0.9, (2, *like.shape)).astype(like.dtype)
        else:
            both = np.stack([np.full(like.shape, value, like.dtype) for value in (1, like.dtype == bool)])
        both[1, ...] = np.where(_is_others(like.shape), both[1], both[0])
        return both

    try:
        dy = jax.eval_shape(lambda w, x: layer(w, x, Mode(is_training, jax.random.key(0))), weights, x)
        compiled = jit_quickly(run).lower(weights, x, dy).compile()
    except Exception:  # It takes only one batch size, or closes over traced values. Then it is trusted.
        return False
    own, inputs = jax.tree.map(draw_weight, weights, is_leaf=is_state), jax.tree.map(draw_twice, (x, dy))
    first, second = (compiled(own, *jax.tree.map(lambda both, at=at: both[at], inputs)) for at in (0, 1))
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        if a.shape[:1] == (3,):
            a, b = (np.asarray(each)[1].astype(np.complex128) for each in (a, b))
            if not np.allclose(a, b, rtol=1e-5, atol=1e-6 * np.nanmax(abs(a), initial=0), equal_nan=True):
                return True
    return False


def _is_others(shape: tuple[int, ...]) -> np.ndarray:
    """True for the first and the last of three examples. An array without them stays the same."""
    is_batched = shape[:1] == (3,)
    return (
        np.array([True, False, True]).reshape(3, *(1,) * (len(shape) - 1)) if is_batched else np.array(False)
    )
