"""Whether what a layer states of itself is true, which other features take on trust.

Each declaration is tested against the layer's own forward and backward, which have been found right by then.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Cache, Cursor, Layer, LayerError, Mode, PartKey, Tree, Weights
from funnet.core.channels import opened
from funnet.core.decoding import after_step, decode_pass, with_room
from funnet.core.layer import own_independence, unwrapping, walk
from funnet.core.part import round_trip
from funnet.gradcheck.differences import flat, with_noise
from funnet.gradcheck.report import Finding
from funnet.gradcheck.subject import Subject
from funnet.ops.products import showing
from funnet.transforms.per_example.gradients import ExampleGradients
from funnet.transforms.per_example.network import batch_of
from funnet.transforms.per_example.separable import differ
from funnet.utils.errors import quote
from funnet.utils.gradients import is_float
from funnet.utils.jit import jit_quickly
from funnet.utils.padded import Padded, is_padded, without_masks
from funnet.utils.trees import by_path, shapes_by_path, subtree
from funnet.validation.inputs import is_array


def declaration_findings(subject: Subject, rng: np.random.Generator) -> Iterator[Finding]:
    """A fault for each declaration that this call shows to be false."""
    subject = copy.copy(subject)
    subject.point = with_noise(subject.point, rng)  # A weight of zero could hide any of these faults.
    tests = dict(
        independent=_independence,
        takes_padded=_padding,
        decode=_decoding,
        products=_products,
        routing=_routing,
    )
    for name, test in tests.items():
        try:
            cause = test(subject, rng)
        except Exception as error:  # Whatever a user's function raises is a finding.
            cause = f"it raised {quote(error)}"
        if cause:
            yield Finding(name, "declaration", cause)


def _independence(subject: Subject, rng: np.random.Generator) -> str | None:
    """If some examples or steps change, the results of the others must stay. One alone must agree too."""
    stated, call = subject.passes.layer.independent, subject.call
    leaves = jax.tree.leaves(call.x)
    share_a_first_axis = len({np.shape(leaf)[:1] for leaf in leaves}) == 1
    if stated is None or not share_a_first_axis or np.ndim(leaves[0]) < (2 if is_float(leaves[0]) else 1):
        return None  # With no batch axis, there are no examples to tell apart.
    axes = ["example", "step"] if stated == "steps" and _has_steps(call.x) else ["example"]
    for axis, what in enumerate(axes):
        if _is_mixed(subject, axis, rng):
            return f'it states independent="{stated}", but the results of one {what} depend on the others'
        if not call.mode.training and not _is_same_alone(subject, axis):
            return f'it states independent="{stated}", but the last {what} gives another output on its own'
    return None


def _has_steps(x: Tree) -> bool:
    """Whether all the arrays have one second axis, which is not their features, under at most one mask."""
    leaves, masks = jax.tree.leaves(x), sum(map(is_padded, jax.tree.leaves(x, is_leaf=is_padded)))
    has_rank = all(np.ndim(leaf) >= 2 + is_float(leaf) for leaf in leaves)
    return has_rank and masks < 2 and len({np.shape(leaf)[:2] for leaf in leaves}) == 1


def _is_mixed(subject: Subject, axis: int, rng: np.random.Generator) -> bool:
    size, dy = np.shape(jax.tree.leaves(subject.call.x)[0])[axis], subject.random_dy(rng)
    first = subject.by_hand(subject.point, dy)

    def changed(name: str, array: np.ndarray, kept: np.ndarray) -> np.ndarray:
        if name.startswith("grads") or array.shape[axis : axis + 1] != (size,):
            return array
        other = np.roll(array, 1) * rng.uniform(-3, 3, array.shape)
        return np.where(np.expand_dims(kept, tuple(range(1, array.ndim - axis))), array, other)

    # For any two, one of these choices keeps the first and changes the second.
    for bit, value in itertools.product(range((size - 1).bit_length()), (0, 1)):
        kept = np.arange(size) >> bit & 1 == value
        point, other_dy = (
            {at: changed(at, a, kept) for at, a in each.items()} for each in (subject.point, dy)
        )
        for name, array in subject.by_hand(point, other_dy).items():
            is_own = not name.startswith("grads") and array.shape[axis : axis + 1] == (size,)
            if is_own and _differ(subject, first[name].compress(kept, axis), array.compress(kept, axis)):
                return True
    return False


def _is_same_alone(subject: Subject, axis: int) -> bool:
    def last(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, -1, None, axis=axis), tree)

    def both(weights: Weights, x: Tree, mode: Mode, dy: Tree) -> Tree:
        return last(subject.passes.layer(weights, x, mode)), subject.passes.layer(weights, last(x), mode)

    return _agree(subject, *subject.run(jit_quickly(both), subject.point, {}))


def _padding(subject: Subject, rng: np.random.Generator) -> str | None:
    """A padded sequence must get what it gets alone."""
    layer, x = subject.passes.layer, subject.call.x
    is_stated = layer.independent and all(each.takes_padded for _, each in walk(layer))
    if subject.call.mode.training or not (is_stated and is_padded(x) and np.ndim(x.mask) == 2):
        return None

    def alone(number: int, weights: Weights, given: Padded, mode: Mode, dy: Tree) -> Tree:
        return layer(weights, given.values[number, np.flatnonzero(x.mask[number])][None], mode)

    def own(number: int, y: Any) -> Any:
        return np.asarray(y.values)[number, y.mask[number]] if is_padded(y) else np.asarray(y)[number]

    together = jax.device_get(subject.run(subject.passes.by_hand, subject.point, subject.random_dy(rng))["y"])
    for number in np.flatnonzero(x.mask.any(axis=1) & ~x.mask.all(axis=1))[:4].tolist():
        try:
            expected = subject.run(jit_quickly(partial(alone, number)), subject.point, {})
        except LayerError:  # The sequence alone may be shorter than a window.
            continue
        found = jax.tree.map(partial(own, number), together, is_leaf=is_padded)
        if not _agree(subject, jax.tree.map(partial(own, 0), expected), found):
            return f"sequence {number} gets another output in the padded batch than on its own"
    return None


def _decoding(subject: Subject, rng: np.random.Generator) -> str | None:
    """A prompt with padding in front, and then two single steps, must give what the forward gives."""
    layer, call = subject.passes.layer, subject.call
    if call.mode.training or layer.independent == "steps" or not _can_decode(layer):
        return None
    if not (is_array(without_masks(call.x)) and _has_steps(call.x)):
        return None

    def both(weights: Weights, x: Tree, mode: Mode, dy: Tree) -> Tree:
        x = without_masks(x)
        x = jnp.nan_to_num(x) if is_float(x) else x
        (batch, time), y = x.shape[:2], layer(weights, x)
        prompt = max(time - 2, 1)

        def at(column: int, count: int) -> Cursor:
            return Cursor(jnp.broadcast_to(column - 2 + jnp.arange(count), (batch, count)), column)

        padded = jnp.concatenate([x[:, -1:], x[:, -1:], x[:, :prompt]], axis=1)
        first, state = decode_pass(layer, weights, padded, None, at(0, prompt + 2))
        outputs, state = [first], with_room(state, time + 3)
        for step in range(prompt, time):
            output, new = decode_pass(layer, weights, x[:, step, None], state, at(step + 2, 1))
            outputs, state = [*outputs, output], after_step(state, new, step + 2)

        def joined(like: jax.Array, *pieces: jax.Array) -> jax.Array:
            if pieces[0].shape == pieces[-1].shape == like.shape:
                return pieces[-1]  # It has no time axis, as after `last_step`.
            return jnp.concatenate(pieces, axis=1)[:, 2:]

        return y, jax.tree.map(joined, y, *outputs)

    try:
        found = subject.run(jit_quickly(both), subject.point, {})
    except LayerError as error:
        return None if error.__cause__ is None else error.reason  # A layer may refuse to decode.
    if _agree(subject, *found):
        return None
    return "a prompt with padding in front, and then single steps, give other outputs than forward"


def _can_decode(layer: Layer) -> bool:
    """Whether the layer and all that is in it state how they take one step at a time."""
    if layer.independent == "steps":
        return True
    inner = unwrapping("rule", "tap", "automatic")(layer).parts.values()
    return (layer.decode is not None or own_independence(layer) == "steps") and all(map(_can_decode, inner))


def _products(subject: Subject, rng: np.random.Generator) -> str | None:
    """Each example's share, times any number, is the gradient of its `dy` times that number."""
    shown, call = showing(subject.passes.layer), subject.call
    if shown is None or not subject.passes.layer.exact:
        return None
    dy, scales = subject.random_dy(rng), rng.uniform(0.5, 2, batch_of(call.x))

    def summed(weights: Weights, x: Tree, mode: Mode, dy: Tree) -> Tree:
        found = round_trip(shown, weights, x, mode, dy)
        grads, messages = opened(found["grads"])
        return found["dx"], ExampleGradients(grads, messages, len(scales)).scaled_mean(jnp.asarray(scales))

    dx, grads = subject.run(jit_quickly(summed), subject.point, dy)
    scaled_dy = {name: array * scales.reshape(-1, *(1,) * (array.ndim - 1)) for name, array in dy.items()}
    expected = subject.by_hand(subject.point, dy) | {
        name: array
        for name, array in subject.by_hand(subject.point, scaled_dy).items()
        if name.startswith("grads")
    }
    floor = max(np.linalg.norm(array) for name, array in expected.items() if name.startswith("grads")) / 100
    for name, array in flat({"dx": dx, "grads": grads}).items():
        if _differ(subject, expected[name], array, floor):
            return f"its {name} disagrees with that of backward"
    return None


def _routing(subject: Subject, rng: np.random.Generator) -> str | None:
    """Each part must be called once, on the very weights under its own key, or on one block of them."""
    layer, call, counts = subject.passes.layer, subject.call, Counter[PartKey]()
    if (rebuild := layer.rebuild) is None or layer.routing in (None, "shared"):
        return None

    def forward(whole: Weights, key: PartKey, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        own, given = by_path(subtree(whole, str(key))), by_path(weights)
        is_own = own.keys() == given.keys() and all(
            given[at] is own[at] if layer.routing == "once" else given[at].shape == own[at].shape[1:]
            for at in own
        )
        counts[key] += 1 if is_own else 2
        return layer[key].forward(weights, x, mode)

    def run(weights: Weights, x: Tree, mode: Mode) -> Tree:
        parts = {
            key: part.replace(forward=partial(forward, weights, key)) for key, part in layer.parts.items()
        }
        return rebuild(parts)(weights, x, mode)

    jax.eval_shape(run, call.weights, call.x, call.mode)
    if wrong := [key for key in layer.parts if counts[key] != 1]:
        return f'its part {wrong[0]!r} is not called as routing="{layer.routing}" says, on its own weights'
    return None


def _agree(subject: Subject, expected: Tree, found: Tree) -> bool:
    first, second = flat({"y": expected}), flat({"y": found})
    return shapes_by_path(first) == shapes_by_path(second) and not any(
        _differ(subject, array, second[name]) for name, array in first.items()
    )


def _differ(subject: Subject, expected: np.ndarray, found: np.ndarray, floor: float = 0) -> bool:
    """A layer may compute in narrower floats than it takes and gives, so the tolerance is wide."""
    is_lost = bool((np.isfinite(expected) & ~np.isfinite(found)).any())
    return is_lost or differ(expected, found, max(0.02, 16 * subject.epsilon), floor)
