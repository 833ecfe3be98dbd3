"""New backward rules for the layers of an existing network, and taps that watch the old ones."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from funnet.core import Cursor, Layer, LayerError, Mode, Part, Tree, Weights, describe
from funnet.core.channels import Message, PenaltyNote, message, notes_in, opened, sent
from funnet.core.layer import Wrapping, plain_of, set_fields, tap_around, under_rules, unwrapping, walk
from funnet.core.part import call, input_like
from funnet.core.places import places, rewrite_places
from funnet.core.state import Kept, RuleState, find_next_values, is_state
from funnet.transforms.seen import Seen, Watched, keeping_forward_weights, seen_of, watched_forward
from funnet.utils.errors import outline
from funnet.utils.gradients import is_float, zero_gradient
from funnet.utils.trees import by_path, differences, shapes_by_path

Rule = Callable[[Weights, Seen, Tree], tuple[Any, ...]]
StateInit = Callable[[jax.Array, Weights, Tree], Tree]
Paths = str | int | Iterable[str | int] | None
Names = str | Iterable[str] | None


def swap_backward(
    net: Layer,
    rule: Rule,
    *,
    path: Paths = None,
    name: Names = None,
    exact: bool = False,
    init: StateInit | None = None,
) -> Layer:
    """Return a copy of `net` in which the chosen layers use `rule` as their backward.

    The forward pass does not change. Choose the layers with `path`, `name` or both. If you give both, a layer
    must match both.

    A combinator and its parts can both have rules. The parts' run when the combinator's calls
    `seen.backward`, which it must do if there is a penalty inside. Reports treat a combinator with a rule as
    one layer. Other weights that you give `seen.backward` are used only for going back, unless the layer is a
    combinator of your own with no `routing`.

    Each chosen layer has its own state, and so has each block of a `repeat`. It is handed from call to call
    in the order of the backward pass, is updated after each microbatch, and never changes inside `frozen`.

    Args:
        rule: A function of `(weights, seen, dy)` that returns `(dx, grads)`. `seen` is a `Seen`, which has
            the layer's input and output and its original backward.
        path: One or several paths of layers, such as `"body/1"`. A wrapper such as `residual` has the same
            path as the layer inside it, and the path alone chooses the wrapper.
        name: One or several kinds of layer, such as `"relu"`.
        exact: Pass `True` if the rule should give the true gradient, and `check` will test that it does.
        init: For a rule with state, a function of `(key, weights, x)` that returns the first state. Each
            chosen layer keeps its own state among its weights, so make those with the new network's `init`.
            The rule reads `seen.state`, and returns `(dx, grads, next_state)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> def guided(weights, seen, dy):
        ...     return seen.backward(weights, jnp.maximum(dy, 0))
        >>> net = swap_backward(fn.dense(8) >> fn.relu() >> fn.dense(2), guided, name="relu")
    """
    if not callable(rule):
        raise TypeError(f"the rule must be a function of (weights, seen, dy), not {rule!r}")
    if not (init is None or callable(init)):
        raise TypeError(f"init must be a function of (key, weights, x), not {init!r}")
    return edited(net, path, name, lambda at, layer: _swapped(at, rule, exact, init, layer))


def tap(
    net: Layer, f: Callable[[Weights, Seen, Tree], Tree], *, path: Paths = None, name: Names = None
) -> Layer:
    """Return a copy of `net` that records something in the backward pass of the chosen layers.

    A tap changes no result. `backprop` returns what was recorded in `.taps`, a dict by path. Each array there
    has a new first axis, with an entry for each call of the layer.

    A path can have only one tap.

    Args:
        f: A function of `(weights, seen, dy)` that returns the arrays to record. `seen` is a `Seen`, which
            has the layer's input and output.
        path: One or several paths of layers, as for `swap_backward`.
        name: One or several kinds of layer, such as `"dense"`.

    Examples:
        >>> import funnet as fn
        >>> net = fn.repeat(fn.dense(8) >> fn.tanh(), 4)
        >>> watched = tap(net, lambda weights, seen, dy: abs(dy).mean(), name="dense")
    """
    if not callable(f):
        raise TypeError(f"a tap must be a function of (weights, seen, dy), not {f!r}")
    tapped = edited(net, path, name, lambda at, layer: _tapped(at, f, layer))
    tapped_paths(tapped)  # This refuses two taps on one path.
    return tapped


def tapped_paths(net: Layer) -> dict[str, str]:
    """The name of each layer that has a tap, by path."""
    found: dict[str, str] = {}
    for path, layer in walk(net, unwrapping("rule", "tap")):
        if tap_around(layer) is not None:
            if path in found:
                raise LayerError("its path has two taps; return both results from one", path, layer.name)
            found[path] = layer.name
    return found


def edited(net: Layer, path: Paths, name: Names, edit: Callable[[str, Layer], Layer]) -> Layer:
    """`net`, with `edit(path, layer)` for each chosen layer, even under a combinator that has a rule."""
    if path is None and name is None:
        raise ValueError("choose the layers with path=, name= or both; the whole network's path is ''")
    chosen = places(net, under_rules)
    for field, wanted in ("path", path), ("name", name):
        if wanted is None:
            continue
        values = [str(value) for value in ([wanted] if isinstance(wanted, str | int) else wanted)]
        present = list(dict.fromkeys(getattr(place, field) for place in chosen))
        if missing := [value for value in values if value not in present]:
            among = " at that path" if field == "name" and path is not None else ""
            raise ValueError(f"no layer{among} has the {field} {missing[0]!r}; the {field}s are {present}")
        chosen = [place for place in chosen if getattr(place, field) in values]
    if name is None:
        chosen = list({place.path: place for place in chosen}.values())  # A wrapper comes after its part.
    return rewrite_places(
        net, lambda place, layer: edit(place.path, layer) if place in chosen else layer, under_rules
    )


def _swapped(path: str, rule: Rule, exact: bool, init: StateInit | None, original: Layer) -> Layer:
    layer = keeping_forward_weights(original)
    forward = partial(watched_forward, layer, ("rule", path))

    def backward(weights: Weights, cache: Watched, dy: Tree) -> tuple[Tree, Weights]:
        (dx, grads), heard = _run_rule(rule, layer, weights, cache, dy)
        return dx, sent(grads, heard)

    def decode(weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
        return Part(original).decode(
            weights if init is None else parted(weights)[0], x, state, at, is_last=True
        )

    changes = dict(forward=forward, backward=backward, plain=plain_of(original))
    if init is not None:
        changes = _with_state(layer, rule, init, forward, plain_of(original))
    again = partial(_swapped, path, rule, exact, init)
    ruled = original.replace(**changes, exact=exact, decode=decode, takes_padded=original.takes_padded)
    return set_fields(ruled, wrapping=Wrapping(original, again, "rule"))


def _with_state(
    layer: Layer, rule: Rule, state_init: StateInit, own_forward: Any, own_plain: Any
) -> dict[str, Any]:
    """The functions of a layer whose weights hold its rule's state too."""

    def init(key: jax.Array, x: Tree) -> Weights:
        weights = layer.init(key, x)
        return with_new_state(weights, state_init(jax.random.fold_in(key, 2**31 - 1), weights, input_like(x)))

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Kept]:
        own, state = parted(weights)
        y, cache = own_forward(own, x, mode)
        return y, Kept(joined(find_next_values(own, cache), state), cache)

    def plain(weights: Weights, x: Tree, mode: Mode) -> Tree:
        return own_plain(parted(weights)[0], x, mode)

    def backward(weights: Weights, kept: Kept, dy: Tree) -> tuple[Tree, Weights]:
        (own, state), cache = parted(weights), kept.rest
        (dx, grads, new), heard = _run_rule(rule, layer, own, cache, dy, values_in(state))
        next_state = next_state_messages(own, state, new)
        if cache.note.is_heard and cache.mode.training:
            heard += next_state
        return dx, sent(joined(grads, zero_gradient(state)), heard)

    return dict(init=init, forward=forward, backward=backward, plain=plain)


def _run_rule(
    rule: Rule, layer: Layer, weights: Weights, cache: Watched, dy: Tree, state: Tree = None
) -> tuple[Any, list[Message]]:
    """What the rule returns, and the messages from inside its layer."""
    passes: list[list[Message]] = []
    result = rule(weights, seen_of(layer, weights, cache, passes, state), dy)
    for note in notes_in(cache.inner, PenaltyNote):
        if note.dvalues is not None and not passes:
            raise LayerError(
                f"its rule never calls seen.backward, so its penalty {note.name!r} gives no gradient"
            )
    names = ("dx", "grads") if state is None else ("dx", "grads", "state")
    if not (isinstance(result, tuple | list) and len(result) == len(names)):
        raise LayerError(f"its rule must return ({', '.join(names)}), but returned {describe(result)}")
    return result, [each for messages in passes for each in messages]


def _tapped(path: str, f: Callable[[Weights, Seen, Tree], Tree], layer: Layer) -> Layer:
    def backward(weights: Weights, cache: Watched, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = call(layer, "backward", weights, cache.inner, dy)
        if not cache.note.is_heard:
            return dx, grads
        result = jax.tree.map(jax.numpy.asarray, f(weights, seen_of(layer, weights, cache, []), dy))
        grads, messages = opened(grads)
        return dx, sent(grads, [*messages, message("tap", "", result)])

    again, rebuild = partial(_tapped, path, f), layer.rebuild
    tapped = dataclasses.replace(
        layer,
        forward=partial(watched_forward, layer, ("tap", path)),
        backward=backward,
        rebuild=None if rebuild is None else lambda parts: again(rebuild(parts)),
        products=None,
    )
    return set_fields(tapped, wrapping=Wrapping(layer, again, "tap"))


# A rule's state sits among its layer's weights, so that whatever carries those carries it too.
_KEY = "rule"


def with_new_state(weights: Weights, state: Tree) -> Weights:
    """A layer's weights, with what the rule's `init` returned."""
    if not isinstance(weights, Mapping | tuple | list):
        raise LayerError(f"a rule's state needs weights in a dict or a tuple, not {describe(weights)}")
    if isinstance(weights, Mapping) and _KEY in weights:
        raise LayerError(
            f"a rule's state goes under the key {_KEY!r}, which this layer's weights already have"
        )
    if not jax.tree.leaves(state):
        raise LayerError(f"the rule's init must return its state, but returned {state!r}")
    for path, leaf in by_path(state).items():
        if not is_float(leaf):
            raise LayerError(
                f"a rule's state must be floats, even for a count, but {path or 'it'} is {describe(leaf)}"
            )
    return joined(weights, jax.tree.map(lambda leaf: RuleState(jnp.asarray(leaf)), state))


def joined(weights: Weights, state: Tree) -> Weights:
    """`weights`, with `state` under the key `rule`, or as a last entry."""
    return {**weights, _KEY: state} if isinstance(weights, Mapping) else (*weights, state)


def parted(weights: Weights) -> tuple[Weights, Tree]:
    """What `joined` was given."""
    own, state = weights, None
    if isinstance(weights, Mapping):
        own, state = {key: value for key, value in weights.items() if key != _KEY}, weights.get(_KEY)
    elif isinstance(weights, tuple | list) and weights:
        own, state = tuple(weights[:-1]), weights[-1]
    leaves = jax.tree.leaves(state, is_leaf=is_state)
    if not (leaves and all(isinstance(leaf, RuleState) for leaf in leaves)):
        raise LayerError(
            f"its rule has state, which is missing from the weights, {outline(weights)}; "
            "pass the weights that the init of the network with the rule made"
        )
    return own, state


def values_in(state: Tree) -> Tree:
    """The state as the rule sees it, in plain arrays."""
    return jax.tree.map(lambda leaf: leaf.value, state, is_leaf=is_state)


def next_state_messages(own: Weights, state: Tree, new: Tree) -> list[Message]:
    """A message for each array of the `new` state, at its path among the weights."""
    if faults := differences(shapes_by_path(new), shapes_by_path(state)):
        raise LayerError(f"the rule must return a state like the one that it was given, but {faults}")
    nothing = jax.tree.map(lambda weight: None, own, is_leaf=is_state)
    old, new = by_path(joined(nothing, state)), by_path(joined(nothing, new))
    return [message("state", path, jnp.asarray(new[path], leaf.dtype)) for path, leaf in old.items()]
