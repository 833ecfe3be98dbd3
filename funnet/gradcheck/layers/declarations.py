"""Whether what a layer states of itself is true, which other features take on trust.

Each declaration is tested against the layer's own forward and backward, which have been found right by then.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Cache, Cursor, Layer, LayerError, Mode, PartKey, Tree, Weights
from funnet.core.channels import opened
from funnet.core.decoding import after_step, decode_pass, with_room
from funnet.core.layer import own_independence, unwrapping, walk
from funnet.core.part import output_like, round_trip
from funnet.gradcheck.engine.arrays import differing, is_input, is_output
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.report import Finding
from funnet.gradcheck.subjects.trees import Floats, flat
from funnet.inspect.recording import Call
from funnet.ops.products import showing
from funnet.transforms.per_example.gradients import ExampleGradients
from funnet.transforms.per_example.network import batch_of
from funnet.transforms.per_example.separable import differ
from funnet.utils.errors import quote
from funnet.utils.gradients import is_float
from funnet.utils.jit import jit_quickly
from funnet.utils.padded import Padded, expand, is_padded, without_masks
from funnet.utils.trees import by_path, join, keys_of, shapes_by_path, subtree
from funnet.validation.inputs import is_array


class _Case:
    """A call of a layer in float64, with other values in any constant array, which could hide a fault."""

    def __init__(self, layer: Layer, call: Call, subject: Subject) -> None:
        self.layer, self.call, self.subject, self.rng = layer, call, subject, np.random.default_rng(0)
        constant = {name: array for name, array in subject.point.items() if (array == array.flat[0]).all()}
        self.point = subject.point | subject.varied(constant, 0.5, self.rng)
        self.dy = subject.random_dy(self.rng)

    def run(self, function: Callable[..., Tree], *more: Tree) -> Tree:
        """The result of `function(weights, x, mode, *more)`."""
        given = Floats({"dx": self.call.x, "grads": self.call.weights}).tree(self.point, wide=True)
        with jax.enable_x64(True):
            return jax.device_get(jit_quickly(function)(given["grads"], given["dx"], self.call.mode, *more))

    def differ(self, expected: np.ndarray, found: np.ndarray, floor: float = 0) -> bool:
        """A layer may compute in narrower floats than it takes and gives, so the tolerance is wide."""
        is_lost = bool((np.isfinite(expected) & ~np.isfinite(found)).any())
        return is_lost or differ(expected, found, max(0.02, 16 * self.subject.epsilon), floor)

    def agree(self, expected: Tree, found: Tree) -> bool:
        """Whether two outputs are the same."""
        first, second = flat({"y": expected}), flat({"y": found})
        is_alike = shapes_by_path(first) == shapes_by_path(second)
        return is_alike and not any(self.differ(array, second[name]) for name, array in first.items())


def declaration_findings(layer: Layer, call: Call, subject: Subject) -> Iterator[Finding]:
    """A fault for each declaration that this call shows to be false."""
    case, tests = _Case(layer, call, subject), dict(independent=_independence, takes_padded=_padding)
    tests |= dict(decode=_decoding, products=_products, routing=_routing)
    for name, test in tests.items():
        try:
            cause = test(case)
        except Exception as error:  # Whatever a user's function raises is a finding.
            cause = f"it raised {quote(error)}"
        if cause:
            yield Finding(name, "declaration", cause)


def _independence(case: _Case) -> str | None:
    """If some examples or steps change, the results of the others must stay. One alone must agree too."""
    stated, call = case.layer.independent, case.call
    leaves = jax.tree.leaves(call.x)
    share_a_first_axis = len({np.shape(leaf)[:1] for leaf in leaves}) == 1
    if stated is None or not share_a_first_axis or np.ndim(leaves[0]) < (2 if is_float(leaves[0]) else 1):
        return None  # With no batch axis, there are no examples to tell apart.
    axes = ["example", "step"] if stated == "steps" and _has_steps(call.x) else ["example"]
    for axis, what in enumerate(axes):
        if _is_mixed(case, axis):
            return f'it states independent="{stated}", but the results of one {what} depend on the others'
        if not call.mode.training and not _is_same_alone(case, axis):
            return f'it states independent="{stated}", but the last {what} gives another output on its own'
    return None


def _has_steps(x: Tree) -> bool:
    """Whether all the arrays have one second axis, which is not their features, under at most one mask."""
    leaves, masks = jax.tree.leaves(x), sum(map(is_padded, jax.tree.leaves(x, is_leaf=is_padded)))
    has_rank = all(np.ndim(leaf) >= 2 + is_float(leaf) for leaf in leaves)
    return has_rank and masks < 2 and len({np.shape(leaf)[:2] for leaf in leaves}) == 1


def _is_mixed(case: _Case, axis: int) -> bool:
    size, dy = np.shape(jax.tree.leaves(case.call.x)[0])[axis], case.dy
    first = case.subject.backward(case.point, dy)

    def changed(name: str, array: np.ndarray, kept: np.ndarray) -> np.ndarray:
        if name.startswith("grads") or array.shape[axis : axis + 1] != (size,):
            return array
        other = np.roll(array, 1) * case.rng.uniform(-3, 3, array.shape)
        return np.where(np.expand_dims(kept, tuple(range(1, array.ndim - axis))), array, other)

    # For any two, one of these choices keeps the first and changes the second.
    for bit, value in itertools.product(range((size - 1).bit_length()), (0, 1)):
        kept = np.arange(size) >> bit & 1 == value
        point, other_dy = ({at: changed(at, a, kept) for at, a in each.items()} for each in (case.point, dy))
        for name, array in case.subject.backward(point, other_dy).items():
            is_own = not name.startswith("grads") and array.shape[axis : axis + 1] == (size,)
            if is_own and case.differ(first[name].compress(kept, axis), array.compress(kept, axis)):
                return True
    return False


def _is_same_alone(case: _Case, axis: int) -> bool:
    last = partial(jax.tree.map, partial(jax.lax.slice_in_dim, start_index=-1, limit_index=None, axis=axis))
    both = case.run(lambda w, x, mode: (last(case.layer(w, x, mode)), case.layer(w, last(x), mode)))
    return case.agree(*both)


def _padding(case: _Case) -> str | None:
    """No result may depend on what the padding holds, and a padded sequence must get what it gets alone."""
    layer, x = case.layer, case.call.x
    if name := _changed_by_padding(case):
        return f"its {name} depends on the values in the padding; leave them out with the mask"
    is_stated = layer.independent and all(each.takes_padded for _, each in walk(layer))
    if case.call.mode.training or not (is_stated and is_padded(x) and np.ndim(x.mask) == 2):
        return None

    def alone(number: int, weights: Weights, given: Padded, mode: Mode) -> Tree:
        return layer(weights, given.values[number, np.flatnonzero(x.mask[number])][None], mode)

    def own(number: int, y: Any) -> Any:
        return np.asarray(y.values)[number, y.mask[number]] if is_padded(y) else np.asarray(y)[number]

    together = case.run(layer)
    for number in np.flatnonzero(x.mask.any(axis=1) & ~x.mask.all(axis=1))[:4].tolist():
        try:
            expected = case.run(partial(alone, number))
        except LayerError:  # The sequence alone may be shorter than a window.
            continue
        found = jax.tree.map(partial(own, number), together, is_leaf=is_padded)
        if not case.agree(jax.tree.map(partial(own, 0), expected), found):
            return f"sequence {number} gets another output in the padded batch than on its own"
    return None


def _changed_by_padding(case: _Case) -> str | None:
    """An output or a weight's gradient that changes with the padding, outside the output's own padding."""
    changed = []
    for path, x in jax.tree.leaves_with_path({"dx": case.call.x}, is_leaf=is_padded):
        if not is_padded(x) or (name := join(*keys_of(path), "values")) not in case.point:
            continue

        def blanked(a: Any, mask: Any = x.mask, fill: Any = 0) -> Any:
            return np.where(expand(mask, a.ndim), a, fill) if a.shape[: mask.ndim] == mask.shape else a

        other = blanked(case.point[name], fill=case.rng.uniform(1, 9, case.point[name].shape))
        dy = jax.tree.map(blanked, case.dy)
        runs = (case.subject.backward(point, dy) for point in (case.point, case.point | {name: other}))
        first, second = ({at: blanked(a) if is_output(at) else a for at, a in run.items()} for run in runs)
        changed += differing(first, second, 10 * case.subject.tolerance)
    return next((name for name in reversed(changed) if not is_input(name)), None)


def _decoding(case: _Case) -> str | None:
    """A prompt with padding in front, and then two single steps, must give what the forward gives."""
    layer, call = case.layer, case.call
    if call.mode.training or layer.independent == "steps" or not _can_decode(layer):
        return None
    if not (is_array(without_masks(call.x)) and _has_steps(call.x)):
        return None

    def both(weights: Weights, x: Tree, mode: Mode) -> Tree:
        x = without_masks(x)
        x = jnp.nan_to_num(x) if is_float(x) else x
        (batch, time), y = x.shape[:2], layer(weights, x)
        prompt = max(time - 2, 1)

        def at(column: int, count: int) -> Cursor:
            positions = jnp.broadcast_to(column - 2 + jnp.arange(count), (batch, count))
            return Cursor(positions, column, _columns=time + 3 if column else 0)

        padded = jnp.concatenate([x[:, -1:], x[:, -1:], x[:, :prompt]], axis=1)
        first, state = decode_pass(layer, weights, padded, None, at(0, prompt + 2))
        outputs, state = [first], with_room(state, time + 3)
        for step in range(prompt, time):
            output, new = decode_pass(layer, weights, x[:, step, None], state, at(step + 2, 1))
            outputs, state = [*outputs, output], after_step(state, new, step + 2)

        def joined(like: jax.Array, *pieces: jax.Array) -> jax.Array:
            if pieces[0].shape == pieces[-1].shape == like.shape:
                return pieces[-1]  # It has no time axis, as after `last_step`.
            if like.ndim == 4 and pieces[-1].shape[2:] != like.shape[2:]:  # It is a bias for attention.
                rows = [jnp.pad(each, [(0, 0)] * 3 + [(0, time)])[..., 2 : time + 2] for each in pieces]
                return jnp.tril(jnp.concatenate(rows, axis=2)[: len(like), :, 2:]) + jnp.triu(like, 1)
            return jnp.concatenate(pieces, axis=1)[:, 2:]

        return y, jax.tree.map(joined, y, *outputs)

    try:
        found = case.run(both)
    except LayerError as error:
        return None if error.__cause__ is None else error.reason  # A layer may refuse to decode.
    return None if case.agree(*found) else "a padded prompt and single steps give other outputs than forward"


def _can_decode(layer: Layer) -> bool:
    """Whether the layer and all that is in it state how they take one step at a time."""
    if layer.independent == "steps":
        return True
    inner = unwrapping("rule", "tap", "automatic")(layer).parts.values()
    return (layer.decode is not None or own_independence(layer) == "steps") and all(map(_can_decode, inner))


def _products(case: _Case) -> str | None:
    """Each example's share, times any number, is the gradient of its `dy` times that number."""
    shown, call = showing(case.layer), case.call
    if shown is None or not case.layer.exact:
        return None
    dy, scales = case.dy, case.rng.uniform(0.5, 2, batch_of(call.x))

    def summed(weights: Weights, x: Tree, mode: Mode, dy: Tree) -> Tree:
        found = round_trip(shown, weights, x, mode, dy)
        grads, messages = opened(found["grads"])
        return found["dx"], ExampleGradients(grads, messages, len(scales)).scaled_mean(jnp.asarray(scales))

    y = Floats({"y": output_like(case.layer, call.weights, call.x, call.mode)})
    dx, grads = case.run(summed, y.gradient(dy, wide=True)["y"])
    scaled = case.subject.backward(case.point, {name: (array.T * scales).T for name, array in dy.items()})
    expected = scaled | {at: a for at, a in case.subject.backward(case.point, dy).items() if is_input(at)}
    floor = max(np.linalg.norm(array) for name, array in expected.items() if name.startswith("grads")) / 100
    for name, array in flat({"dx": dx, "grads": grads}).items():
        if case.differ(expected[name], array, floor):
            return f"its {name} disagrees with that of backward"
    return None


def _routing(case: _Case) -> str | None:
    """Each part must be called once, on the very weights under its own key, or on one block of them."""
    layer, call, counts = case.layer, case.call, Counter[PartKey]()
    if (rebuild := layer.rebuild) is None or layer.routing in (None, "shared"):
        return None

    def forward(whole: Weights, key: PartKey, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        own, given = by_path(subtree(whole, str(key))), by_path(weights)
        is_same = operator.is_ if layer.routing == "once" else lambda a, b: a.shape == b.shape[1:]
        is_own = own.keys() == given.keys() and all(is_same(given[at], own[at]) for at in own)
        counts[key] += 1 if is_own else 2
        return layer[key].forward(weights, x, mode)

    def run(weights: Weights, x: Tree, mode: Mode) -> Tree:
        parts = {at: part.replace(forward=partial(forward, weights, at)) for at, part in layer.parts.items()}
        return rebuild(parts)(weights, x, mode)

    jax.eval_shape(run, call.weights, call.x, call.mode)
    if wrong := [key for key in layer.parts if counts[key] != 1]:
        return f'its part {wrong[0]!r} is not called as routing="{layer.routing}" says, on its own weights'
    return None
