"""What weights and caches hold besides arrays: static facts, and state with its next values."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from funnet.utils.errors import LayerError, describe
from funnet.utils.trees import Cache, Tree, Weights, join, keys_of, serializable

T = TypeVar("T", bound=Hashable)
R = TypeVar("R")


@dataclass_transform(frozen_default=True)
def record(kind: type[R]) -> type[R]:
    """Make a class an immutable dataclass whose fields are a pytree's children."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(kind))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static(Generic[T]):
    """Wraps a Python value in a cache, such as a shape, so that `jit` does not turn it into an array.

    The value must be hashable. Read it as `.value`.
    """

    value: T


@record
class Exact:
    """Wraps arrays in a cache that `compress` must not round, such as a divisor, or scores that may be −∞.

    Read them as `.value`.
    """

    value: Tree


@dataclass(frozen=True)
class State:
    """Marks a weight that `forward` updates and no gradient trains, such as a running mean.

    It wraps an array of floats, which you read as `.value`. `forward` puts the next value in its cache, and
    `update_state` writes that into the weights.
    """

    value: jax.Array


class RuleState(State):
    """State that a rule updates in the backward pass. The forward pass leaves it as it is."""


def _register(kind: type[State]) -> None:
    # The empty key keeps the wrapper out of paths: a running mean is `norm/mean`, not `norm/mean/value`.
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda state: ([(jax.tree_util.DictKey(""), state.value)], None),
        lambda _, children: kind(*children),
    )
    serializable(kind)


_register(State)
_register(RuleState)


@record
class Kept:
    """A cache in a layout of your own, for a layer that has state.

    `update_state` usually expects a cache to be nested like the weights. If yours is not, return
    `Kept(next, rest)` as the cache.

    Attributes:
        next: The next values, nested like the weights, with `None` for a weight that has none. Every array
            here overwrites the weight at the same place, even if that weight is not a `State`.
        rest: Anything else that `backward` needs, in any layout.
    """

    next: Tree
    rest: Cache


@record
class Wrapped:
    """The base of caches that add fields to another layer's. Next values are looked for in `inner`."""

    inner: Cache


def find_next_values(weights: Weights, cache: Cache) -> Tree:
    """As `next_state`, but unchecked, and with `None` for a state that has no next value."""

    def find(key_path: jax.tree_util.KeyPath[Any], weight: Any) -> Any:
        found, kept = _follow(cache, key_path)
        return found if kept or isinstance(weight, State) else None

    return jax.tree.map_with_path(find, weights, is_leaf=is_state)


def next_state(weights: Weights, cache: Cache) -> Tree:
    """Extract the next values of a layer's state from its cache.

    The result is nested like `weights`, with `None` for each weight that has no next value. Use it in a
    combinator whose cache has a layout of its own, and return `Kept(next_state(weights, cache), rest)`.
    """

    def checked(key_path: jax.tree_util.KeyPath[Any], weight: Any, found: Any) -> Any:
        if found is None and not isinstance(weight, State):
            return None
        old, new = (value.value if isinstance(value, State) else value for value in (weight, found))
        path = join(*keys_of(key_path))
        if new is None:
            raise LayerError(
                f"the cache has no next value for the state {path}; forward must leave it at the same "
                "place in the cache, or return Kept(next, rest)"
            )
        if getattr(new, "shape", None) != jnp.shape(old):
            raise LayerError(f"{path} has shape {jnp.shape(old)}, but its next value is {describe(new)}")
        if isinstance(weight, State) and not jnp.issubdtype(jnp.result_type(old), jnp.inexact):
            raise LayerError(f"the state {path} must be a float array, even for a count, not {describe(old)}")
        new = new.astype(jnp.result_type(old))
        return type(weight)(new) if isinstance(weight, State) else new

    return jax.tree.map_with_path(checked, weights, find_next_values(weights, cache), is_leaf=is_state)


def update_state(weights: Weights, cache: Cache) -> Weights:
    """Return `weights` with their state, such as running statistics, set to the next values in `cache`.

    In a training loop of your own, call it after you apply the optimiser's update. It then overwrites
    whatever the optimiser did to the state and to frozen weights.
    """
    return _overwritten(weights, next_state(weights, cache))


def after_call(weights: Weights, cache: Cache) -> Weights:
    """`update_state` between two calls of one layer. A state with no next value stays as it is."""
    return update_state(weights, Kept(_overwritten(weights, find_next_values(weights, cache)), ()))


def latest_values(latest: Weights, cache: Cache) -> Tree:
    """The next values of a layer that ran several times: those of `latest` for which `cache` has one."""
    next_values = find_next_values(latest, cache)
    return jax.tree.map(lambda new, old: None if old is None else new, latest, next_values, is_leaf=is_state)


def state_of(weights: Weights, kind: type[State] = State) -> Tree:
    """The state of this kind in `weights`, with `None` for other weights."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, kind) else None, weights, is_leaf=is_state)


def without_state(weights: Weights) -> Tree:
    """`weights`, with `None` for each `State`."""
    return jax.tree.map(lambda leaf: None if is_state(leaf) else leaf, weights, is_leaf=is_state)


def with_state(weights: Weights, state: Tree) -> Weights:
    """`weights` with the `state_of` others, as a constant. A layer's second call starts from these."""
    return _overwritten(weights, jax.lax.stop_gradient(state))


def is_state(node: object) -> bool:
    """Whether `node` is a `State`, for use as `is_leaf`."""
    return isinstance(node, State)


def _overwritten(weights: Weights, next_values: Tree) -> Weights:
    return jax.tree.map(lambda old, new: old if new is None else new, weights, next_values, is_leaf=is_state)


def _follow(cache: Cache, key_path: jax.tree_util.KeyPath[Any]) -> tuple[Any, bool]:
    """What is at `key_path` in `cache`, or `None`, and whether the way there led through a `Kept`."""
    kept = False
    for entry in (*key_path, None):
        while isinstance(cache, Kept | Wrapped):
            cache, kept = (cache.next, True) if isinstance(cache, Kept) else (cache.inner, kept)
        if entry is not None:
            cache = _child(cache, entry)
    return cache, kept


def _child(node: Any, entry: Any) -> Any:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return node[entry.idx] if isinstance(node, tuple | list) and entry.idx < len(node) else None
    if isinstance(entry, jax.tree_util.DictKey) and isinstance(node, Mapping):
        return node.get(entry.key)
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return next((child for key_path, child in children if key_path == (entry,)), None)
